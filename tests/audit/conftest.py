import pytest

from tests.audit.shop import trade


@pytest.fixture
def day(store_path):
    """The results of a short day's calls, by what became of each."""
    return trade(store_path)
