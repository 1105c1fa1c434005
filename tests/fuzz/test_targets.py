"""The fuzzer's targets, on seeded inputs. `python -m tests.fuzz.run` searches further."""

import pytest

from tests.fuzz.catalog import TARGETS, seeded_inputs
from tests.fuzz.draw import Draw

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TARGETS)
def test_its_properties_hold(name):
    target, count = TARGETS[name]
    for data in seeded_inputs(count):
        target(Draw(data))
