import pytest

from gateway import Gateway
from tests.adapters.loopback import ModelServer
from tests.support import policy


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def open_gateway():
    """Its tools run in the host unless their entries say otherwise."""
    opened = []

    def open_gateway(entries, *, tools=(), approver=None, **top):
        opened.append(Gateway(policy(entries, **top), tools=tools, approver=approver))
        return opened[-1]

    yield open_gateway
    for gateway in opened:
        gateway.close()
