"""A server may start a relative path from any folder, so no rule can tell where it leads."""

import pytest

from tests.mcp.harness import READ, policy_for


@pytest.mark.parametrize(
    "rule", ['inside(args.path, "private")', 'resolved(args.path).endsWith("/private/a")']
)
def test_a_relative_path_is_not_judged_from_the_gateways_folder(
    toy, opened, tmp_path, monkeypatch, rule
):
    monkeypatch.chdir(tmp_path)
    rules = [{"deny": rule}, {"deny": 'named(args.path, "*.key")'}]
    session = opened(policy_for(toy.source(), tools={"echo": READ | {"rules": rules}})).session()
    refused = session.call("echo", {"path": "a"})
    assert refused.status == "denied" and "full path" in refused.content
    assert session.call("echo", {"path": f"{tmp_path}/a"}).ok
    assert session.call("echo", {"path": f"{tmp_path}/private/a"}).status == "denied"
