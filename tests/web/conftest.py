import pytest

from tests.web.office import open_office


@pytest.fixture
def office():
    with open_office() as opened:
        yield opened
