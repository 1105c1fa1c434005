"""Each case runs in a process with caps on its memory and its processor time."""

import pytest

from tests.fuzz import growth, past_limits

pytestmark = pytest.mark.slow

# These spend seconds of processor time, because that is the limit that they reach.
SLOW = {
    past_limits.pattern_that_scans_again_at_each_step,
    past_limits.pattern_time_over_many_values,
    past_limits.rule_time,
}


def _params(cases):
    return [
        pytest.param(case, id=case.__name__, marks=[pytest.mark.slow] if case in SLOW else [])
        for case in cases
    ]


@pytest.mark.parametrize("case", _params(past_limits.CASES))
def test_past_a_limit_the_refusal_names_it_and_the_fix(capped, case):
    said = capped.run(case).text
    for words in past_limits.CASES[case]:
        assert words in said


@pytest.mark.parametrize("case", _params(growth.CASES))
def test_below_the_limits_a_large_input_is_affordable(capped, case):
    size, outcome = growth.CASES[case]
    assert outcome in capped.run(case, size).text


def hog():
    return len(bytearray(2**31))


def test_the_cap_on_memory_is_in_force(capped):
    with pytest.raises(AssertionError, match="MemoryError"):
        capped.run(hog)
