"""The sentences that tell a model what happened."""

from decimal import Decimal

import pytest

from gateway.core import wording
from gateway.core.budgets import over_budget
from gateway.core.refusals import Code, Refusal
from gateway.core.types import Result
from tests.core.values import RULE, budget


@pytest.mark.parametrize(
    ("refusal", "part"),
    [
        (RULE, "Denied; nothing ran. No. Repeating"),
        (RULE._replace(fields={"reason": ""}), "Denied; nothing ran. Repeating"),
        (RULE._replace(code=Code.CANCELLED), "Nothing ran. The call was cancelled."),
        (Refusal(Code.REJECTED, "r", {"reason": None}), "nothing ran. Do not send"),
        (Refusal(Code.REJECTED, "r", {"reason": "Late"}), "ran. Their reason: Late. Do not"),
        (Refusal(Code.NOT_STARTED, "r", {"detail": "why."}), "could not be started: why. "),
        (over_budget([budget(amount=Decimal("2E+1"))]), "It needs 20 from the budget `money`"),
        (over_budget([budget(amount=20)]), "has 10 of 10 left today. Stay"),
    ],
)
def test_a_refusal_reads_as_whole_sentences(refusal, part):
    assert part in wording.refused(refusal) + " "


def test_a_failure_says_whether_the_call_may_have_had_its_effect():
    assert wording.failure("error", "why") == "The tool failed: why."
    assert wording.failure("timeout", "why").startswith("Timed out: why.")
    assert "may or may not" in wording.failure("unknown", "why")
    assert "may or may not" in wording.withheld("unknown", "Private.")
    assert wording.withheld("ok", "Private.").startswith("The call succeeded, but")


def test_a_long_result_is_cut_to_the_limit():
    assert wording.bounded("x" * 100, 100) == "x" * 100
    cut = wording.bounded("x" * 101, 100)
    assert len(cut) == 100 and "has 101 characters" in cut


def test_only_ok_is_ok_and_only_a_broken_policy_is_the_policys_fault():
    assert [Result("", "", status, "").ok for status in ("ok", "unknown")] == [True, False]
    assert Refusal(Code.RULE_ERROR, "r").is_policy_fault and not RULE.is_policy_fault
