"""An SDK that the gateway does not know is refused, and the message says what to install."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from gateway import GatewayError
from gateway.adapters import versions
from tests.adapters.asking import ask


def test_the_ranges_are_those_that_pip_is_given():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = set(project["dependencies"]).union(*project["optional-dependencies"].values())
    for package, (oldest, limit) in versions.SUPPORTED.items():
        assert f"{package}>={oldest},<{limit}" in declared


@pytest.mark.parametrize("installed", ["0.1.0", "99.0.0rc1"])
@pytest.mark.parametrize(
    "package, use",
    [
        ("anthropic", lambda session, server: session.meter(server.client("anthropic"))),
        ("openai", lambda session, server: session.meter(server.client("openai"))),
        ("langchain", lambda session, _: session.langchain()),
        ("langgraph", lambda session, _: session.langgraph(None)),
        ("openai-agents", lambda session, _: session.openai_agents(None)),
        ("pydantic-ai-slim", lambda session, _: session.pydantic_ai()),
    ],
)
def test_a_version_outside_the_range_is_refused(shop, server, monkeypatch, package, use, installed):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: installed if n == package else real(n))
    versions.require.cache_clear()
    with pytest.raises(GatewayError, match=f"{package} {installed}.*pip install '{package}>="):
        use(shop.session, server)


def test_a_name_that_a_framework_has_dropped_is_explained(shop, monkeypatch):
    monkeypatch.delattr("langchain_core.tools.base._is_injected_arg_type")
    for name in ("langchain", "langchain_tools"):
        monkeypatch.delitem(sys.modules, f"gateway.adapters.frameworks.{name}", raising=False)
    with pytest.raises(GatewayError, match=r"_is_injected_arg_type.*pip install"):
        shop.session.langchain()


def test_an_sdk_that_sends_past_the_meter_sends_nothing(shop, server, monkeypatch):
    client = server.client("anthropic")
    monkeypatch.setattr(
        type(client), "request", lambda self, *_, **__: self._client.post("/v1/messages", json={})
    )
    with pytest.raises(GatewayError, match="does not work as the gateway expects"):
        ask(shop.session.meter(client), "anthropic")
    assert server.requests == []
