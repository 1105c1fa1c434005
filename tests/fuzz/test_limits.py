"""Each case runs in a process with caps on its memory and its processor time."""

import pytest

from tests.fuzz import growth, past_limits


def _name(case):
    return case.__name__


@pytest.mark.parametrize("case", past_limits.CASES, ids=_name)
def test_past_a_limit_the_refusal_names_it_and_the_fix(capped, case):
    said = capped.run(case).text
    for words in past_limits.CASES[case]:
        assert words in said


@pytest.mark.parametrize("case", growth.CASES, ids=_name)
def test_below_the_limits_a_large_input_is_affordable(capped, case):
    size, outcome = growth.CASES[case]
    assert outcome in capped.run(case, size).text


def hog():
    return len(bytearray(2**31))


def test_the_cap_on_memory_is_in_force(capped):
    with pytest.raises(AssertionError, match="MemoryError"):
        capped.run(hog)
