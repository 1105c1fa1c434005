import pytest

from tests.fuzz.capped import Capped


@pytest.fixture(scope="module")
def capped():
    with Capped() as runner:
        yield runner
