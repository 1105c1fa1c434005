import contextlib

import pytest

from gateway import Gateway
from tests.examples.copies import copy_examples


@pytest.fixture
def examples(tmp_path):
    return copy_examples(tmp_path / "我的 examples #1")


@pytest.fixture
def open_example(examples):
    """Opens a session on a copy of an example. A person approves whatever is asked."""
    with contextlib.ExitStack() as opened:

        def session(name, approver=lambda request: True):
            gateway = Gateway(examples / "policies" / f"{name}.yaml", approver=approver)
            opened.enter_context(gateway)
            return gateway.session(next(iter(gateway.policy.principals), None))

        yield session
