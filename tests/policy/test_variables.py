"""`${NAME}` stands for one of the host's variables."""

from decimal import Decimal

import pytest

from gateway import PolicyError
from gateway.policy import document
from gateway.policy.reading import read_policy

POLICY = """\
version: 1
name: shop
approval:
  notify: {webhook: "${HOOK}"}
budgets:
  refunds: {limit: "${LIMIT}", per: day}
  credits: {limit: 'context.gold ? ${LIMIT} : 1', per: day}
tools:
  query:
    effect: read
    sandbox:
      network: ["${DB_HOST}:5432"]
      write:
        - ${DATA}/${session.tenant}
"""
VALUES = {"HOOK": "https://chat.example/a", "LIMIT": "12.50", "DB_HOST": "db.test", "DATA": "/srv"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def read(**changes):
        for name, value in (VALUES | changes).items():
            monkeypatch.setenv(name, value or "")
            if value is None:
                monkeypatch.delenv(name)
        (tmp_path / "p.yaml").write_text(POLICY)
        return read_policy(document.from_file(tmp_path / "p.yaml", "p.yaml"))

    return read


def test_grants_urls_and_limits_take_the_hosts_values(load):
    file = load()
    assert file.approval.notify.webhook == "https://chat.example/a"
    assert file.budgets["refunds"].limit == Decimal("12.50")
    assert file.budgets["credits"].limit == "context.gold ? 12.50 : 1"
    assert file.tools["query"].sandbox.network == ["db.test:5432"]
    assert file.tools["query"].sandbox.write == ["/srv/${session.tenant}"]


@pytest.mark.parametrize("value", [None, "", " "])
@pytest.mark.parametrize(
    ("name", "line"), [("HOOK", 4), ("LIMIT", 6), ("DB_HOST", 12), ("DATA", 14)]
)
def test_an_unset_variable_is_named_with_its_line(load, name, line, value):
    with pytest.raises(PolicyError, match=f"p.yaml:{line}.*The variable {name} is not set"):
        load(**{name: value})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"LIMIT": "1,000"}, "not a plain number"),
        ({"LIMIT": "1.000"}, "decimals or thousands"),
        ({"LIMIT": "-5"}, "negative"),
        ({"DB_HOST": "a.test,b.test"}, "not a host name"),
        ({"HOOK": "chat.example/canary"}, "not a URL"),
    ],
)
def test_a_value_is_checked_as_if_it_were_written_there(load, changes, words):
    with pytest.raises(PolicyError, match=words) as raised:
        load(**changes)
    assert "canary" not in str(raised.value)
