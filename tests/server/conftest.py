import contextlib

import pytest

from tests.server.harness import serving
from tests.server.office import POLICY, Office


@pytest.fixture
def office():
    office = Office()
    yield office
    office.gate.set()


@pytest.fixture
def start(office):
    """Starts a node for the office. All of a test's nodes share its store."""
    with contextlib.ExitStack() as stack:

        def start(policy=POLICY, **options):
            node = stack.enter_context(serving(policy, office.tools(), **options))
            stack.callback(office.gate.set)
            return node

        yield start


@pytest.fixture
def node(start):
    return start()
