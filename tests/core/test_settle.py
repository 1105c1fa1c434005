"""What a call's attempts add up to, what it costs, and the writes that end it."""

from decimal import Decimal

import pytest

from gateway.base.failure import Failure
from gateway.base.running import Blocked, Outcome, Reply
from gateway.core import failures
from gateway.core import writes as w
from gateway.core.budgets import over_budget
from gateway.core.decide import Admit
from gateway.core.refusals import Code, Refusal
from gateway.core.settle import CallOutcome, ResultCheck, abandon, classify_outcome, settle
from gateway.core.states import CallState
from tests.core.values import ANN, RULE, budget, row, tool


def raised(*types, blocked=(), **fields):
    return Outcome("raised", failure=Failure(types, "", **fields), blocked=blocked)


WRITE, READ, TRUSTED = tool(), tool("read"), tool(trusted=True)
RETURNED, NOT_STARTED = Outcome("returned"), Outcome("not_started", detail="why")
BUG, LOST = raised("builtins.KeyError"), raised("builtins.ConnectionError")
HARMLESS = raised("builtins.ConnectionError", nothing_changed=True)
TOOL_ERROR = raised("gateway.base.errors.ToolError")
BLOCKED = (Blocked("connect", None),)


def classified(traits, *attempts, has_withhold_rules=False, **check):
    return classify_outcome(traits, attempts, ResultCheck(**check), has_withhold_rules)


@pytest.mark.parametrize("trusted", [True, False])
@pytest.mark.parametrize(
    ("attempts", "failed", "outcome"),
    [
        ([RETURNED], False, CallOutcome("ok", succeeded=True)),
        ([Outcome("returned", reply=Reply("", None))], False, CallOutcome("ok", succeeded=True)),
        ([Outcome("returned", reply=Reply("", None, True))], False, CallOutcome("error")),
        ([RETURNED], None, CallOutcome("unknown")),
        ([RETURNED], True, CallOutcome("error", changed_nothing=True, rule="failed")),
        ([HARMLESS, RETURNED], True, CallOutcome("error", changed_nothing=True, rule="failed")),
        ([LOST, RETURNED], True, CallOutcome("error", rule="failed")),
        ([TOOL_ERROR], False, CallOutcome("error", changed_nothing=True)),
        ([LOST, TOOL_ERROR], False, CallOutcome("error")),
    ],
)
def test_a_tools_own_words_taint_unless_it_is_trusted(attempts, failed, outcome, trusted):
    expected = outcome._replace(taints=not trusted)
    assert classified(tool(trusted=trusted), *attempts, failed=failed) == expected


@pytest.mark.parametrize(
    ("traits", "attempts", "outcome"),
    [
        (TRUSTED, [BUG], CallOutcome("unknown", taints=True)),
        (READ, [BUG], CallOutcome("error", taints=True)),
        (WRITE, [HARMLESS], CallOutcome("error", changed_nothing=True, taints=True)),
        (WRITE, [LOST, HARMLESS], CallOutcome("unknown", taints=True)),
        (WRITE, [HARMLESS, NOT_STARTED], CallOutcome("error", changed_nothing=True)),
        (WRITE, [Outcome("crashed")], CallOutcome("unknown")),
        (WRITE, [Outcome("crashed", blocked=BLOCKED)], CallOutcome("unknown", taints=True)),
        (READ, [Outcome("timeout")], CallOutcome("timeout")),
        (READ, [Outcome("cancelled")], CallOutcome("error")),
        (tool(repeatable=True), [Outcome("timeout")], CallOutcome("unknown")),
        (tool(repeatable=True), [Outcome("cancelled")], CallOutcome("unknown")),
        (tool(repeatable=True), [Outcome("crashed")], CallOutcome("error")),
    ],
)
def test_how_a_call_that_returned_nothing_ends(traits, attempts, outcome):
    assert classified(traits, *attempts) == outcome


@pytest.mark.parametrize(("stopped_by", "rule"), [("", "sandbox"), ("store", "store")])
def test_a_tool_that_never_started_is_refused_and_costs_nothing(stopped_by, rule):
    refusal = Refusal(Code.NOT_STARTED, rule, {"detail": "why"})
    outcome = classified(WRITE, Outcome("not_started", detail="why", stopped_by=stopped_by))
    assert outcome == CallOutcome("denied", changed_nothing=True, rule=rule, refusal=refusal)


def test_what_is_withheld_does_not_taint_and_only_a_read_is_denied():
    withheld = CallOutcome("ok", succeeded=True, rule="private", withheld=True)
    assert classified(WRITE, RETURNED, withheld_by="private") == withheld
    denied = withheld._replace(status="denied", succeeded=False)
    assert classified(READ, RETURNED, withheld_by="private") == denied
    assert classified(READ, RETURNED, withheld_by="private", failed=True).status == "error"
    assert classified(WRITE, BUG, has_withhold_rules=True) == CallOutcome("unknown", withheld=True)
    assert not classified(WRITE, Outcome("crashed"), has_withhold_rules=True).withheld


ADMIT = Admit("call", None, (), (), "call", True, False)
KEPT, REPEAT = ADMIT._replace(keeps_result=True), ADMIT._replace(idempotency_key="first")
OK, REFUSED = CallOutcome("ok", succeeded=True), CallOutcome("denied", refusal=RULE)
SCOPE = ANN.unknown_scope("write")


@pytest.mark.parametrize(
    ("admit", "effect", "outcome", "paused", "more_writes"),
    [
        (KEPT, "write", OK, False, []),
        (KEPT, "write", REFUSED, False, [w.ReleaseKeys()]),
        (KEPT, "write", CallOutcome("error"), True, [w.ReleaseKeys()]),
        (ADMIT, "write", REFUSED, True, []),
        (ADMIT, "irreversible", OK, False, [w.SetMark(ANN.root, "succeeded")]),
        (ADMIT, "irreversible", CallOutcome("error"), False, []),
        (REPEAT, "write", CallOutcome("unknown"), False, [w.SetMark(SCOPE, "unknown", "first")]),
        (REPEAT, "write", OK, False, [w.ClearUnknown(SCOPE)]),
    ],
)
def test_what_a_settlement_writes(admit, effect, outcome, paused, more_writes):
    finish = w.MoveCall(CallState.RUNNING, CallState.FINISHED, admit.keeps_result)
    assert settle(admit, ANN, tool(effect), outcome, [], paused) == [finish, *more_writes]
    assert settle(admit._replace(has_row=False), ANN, tool(effect), outcome, [], paused) == []


def test_the_real_cost_replaces_the_reservation():
    money, mails = budget(amount=5), budget(name="mails")
    admit = ADMIT._replace(budgets=[money, mails])
    changed = settle(admit, ANN, WRITE, OK, [Decimal(2), Decimal(1)], False)
    assert changed[1:] == [w.Adjust({money.counter: Decimal(-3)})]
    assert settle(admit, ANN, WRITE, OK, [Decimal(5), Decimal(1)], False)[1:] == []


@pytest.mark.parametrize(
    ("used", "amount", "charged_later", "left"),
    [
        (9, 1, False, None),
        (9, 2, False, 1),
        (12, 1, False, 0),
        (10, 0, False, None),
        (10, 0, True, 0),
        (9, 0, True, None),
    ],
)
def test_a_budget_can_be_spent_exactly(used, amount, charged_later, left):
    refusal = over_budget([budget(name="other"), budget(used, amount, "money", charged_later)])
    assert (refusal and refusal.fields["left"]) == left


@pytest.mark.parametrize(
    ("effect", "status"), [("write", "unknown"), ("read", "error"), ("model", "error")]
)
def test_a_dead_processs_call_stays_charged(effect, status):
    call = row(ANN, effect=effect)._replace(unknown_scope="scope", idempotency_key="key")
    move = w.MoveCall(CallState.RUNNING, CallState.ABANDONED, effect != "model")
    marks = [w.SetMark("scope", "unknown", "key")] if status == "unknown" else []
    assert abandon(call) == (status, [move, *marks])


@pytest.mark.parametrize(
    ("traits", "attempt", "retries"),
    [
        (READ, RETURNED, False),
        (READ, BUG, False),
        (READ, LOST, True),
        (READ, raised("builtins.ConnectionError", blocked=BLOCKED), False),
        (READ, raised("mine.ConnectionError"), False),
        (READ, raised("urllib.error.URLError", reason_types=("socket.gaierror",)), True),
        (READ, raised("requests.exceptions.SSLError", "requests.ConnectionError"), False),
        *[(READ, raised(http_status=status), True) for status in (408, 429, 500)],
        *[(READ, raised(http_status=status), False) for status in (404, 501)],
        (WRITE, LOST, False),
        (WRITE, HARMLESS, True),
        (tool("read", errors={"KeyError": "transient"}), BUG, True),
        (tool("read", errors={"KeyError": "nothing_changed"}), LOST, True),
        (tool("read", errors={"ConnectionError": "nothing_changed"}), LOST, False),
    ],
)
def test_another_attempt_is_made_only_if_it_could_work_and_is_safe(traits, attempt, retries):
    assert failures.may_retry(traits, attempt) is retries


def test_the_policy_can_say_that_an_error_changed_nothing():
    assert failures.changed_nothing(BUG.failure, {"KeyError": "nothing_changed"})
    assert not failures.changed_nothing(BUG.failure, {"KeyError": "transient"})


@pytest.mark.parametrize(
    ("attempt", "is_outage"),
    [
        (RETURNED, False),
        (BUG, False),
        (raised("builtins.FileNotFoundError", "builtins.OSError"), False),
        (raised("builtins.OSError"), True),
        (raised("psycopg.OperationalError"), True),
        (raised(http_status=503), True),
        (Outcome("timeout"), True),
    ],
)
def test_what_counts_towards_a_breaker(attempt, is_outage):
    assert failures.is_outage(WRITE, attempt) is is_outage


def test_only_interruptions_and_a_frameworks_signals_are_raised_again():
    assert failures.is_control_flow(KeyboardInterrupt(), BUG.failure)
    assert failures.is_control_flow(Exception(), raised("langgraph.errors.GraphBubbleUp").failure)
    assert not failures.is_control_flow(SystemExit(), BUG.failure)
