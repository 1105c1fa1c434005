import contextlib

import pytest

from gateway import Gateway
from gateway.mcp.proxy.approvals import InteractiveCalls
from gateway.mcp.proxy.dispatch import Proxy
from gateway.mcp.upstream import Proxying
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import open_session
from tests.mcp.harness import Client, Toy


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path / "toy")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def opened(stack):
    """A Gateway that is closed after the test."""
    return lambda policy, **options: stack.enter_context(Gateway(policy, **options))


@pytest.fixture
def proxied(stack):
    """A client of a proxy in this process."""

    def connect(policy, protocol_kind="handshake", capabilities=None, patience=30):
        runtime = Runtime(policy, proxying=Proxying())
        stack.callback(runtime.close)
        proxy = Proxy(InteractiveCalls(open_session(runtime), patience))
        client = Client(protocol_kind, capabilities).attach(proxy)
        client.approvals = runtime.approvals
        stack.callback(client.close)
        return client

    return connect
