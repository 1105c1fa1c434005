import contextlib
import dataclasses

import pytest

from gateway import Gateway
from gateway.sandbox import Sandbox, config
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from tests.sandbox.kit import policy_for


@pytest.fixture
def configure(monkeypatch):
    def apply(**settings):
        monkeypatch.setattr(config, "settings", dataclasses.replace(config.settings, **settings))

    return apply


@pytest.fixture
def guard():
    """Opens a gateway for some functions, all with the same sandbox settings."""
    with contextlib.ExitStack() as stack:

        def open_gateway(*functions, timeout="60s", **sandbox):
            policy = policy_for(functions, sandbox, timeout)
            return stack.enter_context(Gateway(policy, tools=functions))

        yield open_gateway


@pytest.fixture
def confined(guard):
    """A session with some functions."""
    return lambda *functions, **settings: guard(*functions, **settings).session()


@pytest.fixture
def sandbox():
    with contextlib.closing(Sandbox(hidden=[], read_only=[])) as opened:
        yield opened


@pytest.fixture
def runner_for(sandbox):
    """Makes the runner of one tool, for tests that need no gateway."""
    return lambda tool, **permissions: sandbox.prepare(
        [ConfinedTool("t", tool, SandboxPermissions(**permissions))]
    )["t"]
