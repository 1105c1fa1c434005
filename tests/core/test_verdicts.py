"""The verdict and the exact writes for each step of `decide`."""

import pytest

from gateway.core import approval, wording
from gateway.core import writes as w
from gateway.core.decide import Admit, Ask, Deny, Replay, Wait, decide
from gateway.core.quorum import Quorum
from gateway.core.refusals import Code, Refusal
from gateway.core.states import CallState, RequestState
from gateway.core.types import Call, Earlier, PolicyResult, Result, Running, Snapshot
from tests.core.values import ANN, ARGS, ASKS, BREAKER, RULE, budget, person, request, row, tool

NEW, PENDING, RUNNING, REFUSED = list(CallState)[:4]
OPEN = request(RequestState.OPEN)
AHEAD = Running(row(ANN, RUNNING, "ahead"), "alive", tool())


def verdict(stored=None, **fields):
    """Decide Ann's write. Each field goes to the call, the policy result or the snapshot."""
    earlier = fields.get("earlier") or (stored and Earlier(row(ANN, PENDING), stored))
    call = Call("new", ANN, ANN, based_on=earlier and earlier.version)
    policy = fields.pop("policy", PolicyResult(tool(), ARGS, allowed_by="fine"))
    parts = [
        part._replace(**{name: fields.pop(name) for name in part._fields if name in fields})
        for part in (call, policy, Snapshot(1, earlier))
    ]
    assert not fields
    return decide(*parts)


def denying(effect="write"):
    return PolicyResult(tool(effect), ARGS, RULE)


def ended(status, effect="write"):
    return Earlier(row(ANN, effect=effect), None, Result("call", "pay", status, "data"))


def closing(stored):
    return [w.MoveCall(PENDING, REFUSED, True), w.CloseRequest(stored)]


def grant(maker=ANN):
    question = approval.question_for(maker, tool(), ARGS, ASKS)
    return {"id": "g1", **approval.new_grant(question, [], None, "cy", True)}


def test_a_dead_processs_call_is_abandoned_before_anything_else():
    dead = AHEAD._replace(process="dead", call=row(ANN, RUNNING, "dead"))
    assert verdict(running=[AHEAD, dead], cancelled=True) == Wait(writes=[w.Abandon(dead.call)])


@pytest.mark.parametrize("status", ["ok", "error", "unknown"])
def test_a_stored_result_is_given_only_as_far_as_the_policy_allows(status):
    write, read = ended(status), ended(status, "read")
    for earlier in (write, read):
        received = [w.ReceiveResult(earlier.call)]
        assert verdict(earlier=earlier) == Replay(earlier.result, None, received)
    withheld = Replay(write.result, RULE, [w.ReceiveResult(write.call)])
    assert verdict(earlier=write, policy=denying()) == withheld
    assert verdict(earlier=read, policy=denying("read")) == Deny("new", RULE)


def test_a_stored_refusal_is_given_as_it_is():
    earlier = ended("rejected")
    assert verdict(earlier=earlier, policy=denying()) == Replay(earlier.result, None)


def test_a_stale_evaluation_is_made_again():
    assert verdict(earlier=ended("ok"), based_on="stale") == Wait()
    assert verdict(request(), based_on="stale") == Wait()
    assert verdict(memory_changed=True, policy=denying()) == Wait()


def test_cancelling_withdraws_only_the_submissions_own_request():
    assert verdict(cancelled=True, has_key=True) == Deny(
        "new", Refusal(Code.CANCELLED, "cancelled")
    )
    assert verdict(OPEN, cancelled=True) == Ask("call", ASKS)
    withdrawn = verdict(OPEN, cancelled=True, may_withdraw=True)
    assert withdrawn.refusal.code is Code.WITHDRAWN
    assert withdrawn.writes == [*closing(OPEN), w.ReleaseKeys()]


@pytest.mark.parametrize("maker", [ANN, person("other", "ann")])
def test_a_running_call_is_waited_for_and_never_started_again(maker):
    itself = Running(row(maker, RUNNING), "alive")
    assert verdict(earlier=Earlier(itself.call), running=[itself]) == Wait([itself])


def test_a_call_waits_for_its_blockers_until_one_is_overdue():
    assert verdict(running=[AHEAD], policy=denying()) == Wait([AHEAD])
    blocked = Refusal(Code.BLOCKED, "blocked", {"call": "ahead"})
    assert verdict(running=[AHEAD._replace(is_overdue=True)]) == Deny("new", blocked)
    assert type(verdict(running=[AHEAD._replace(waits_for_us=True)])) is Admit
    assert verdict(running=[AHEAD], policy=PolicyResult(None, refusal=RULE)) == Deny("new", RULE)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"refusal": Refusal(Code.RUN_LIMIT, "run")}, Code.RUN_LIMIT),
        ({"policy": denying(), "breaker": BREAKER}, Code.RULE),
        ({"breaker": BREAKER}, Code.BREAKER_OPEN),
        ({"call_limit": 3, "calls_made": 3}, Code.CALL_LIMIT),
        ({"budgets": [budget(used=10)]}, Code.OVER_BUDGET),
        ({"now": 9}, Code.APPROVAL_LAPSED),
    ],
)
def test_no_approval_or_grant_overrides_a_refusal(fields, code):
    denied = verdict(request(), asks=ASKS, grants=[grant()], **fields)
    assert (type(denied), denied.id, denied.refusal.code) == (Deny, "call", code)
    released = [w.ReleaseKeys()] if code in (Code.RUN_LIMIT, Code.BREAKER_OPEN) else []
    assert denied.writes == closing(request()) + released


def test_only_a_lasting_refusal_is_kept_under_the_replay_key():
    kept = [w.MoveCall(NEW, REFUSED, True), w.ClaimKey("new")]
    assert verdict(policy=denying(), has_key=True) == Deny("new", RULE, kept)
    assert verdict(policy=denying()) == Deny("new", RULE)
    assert verdict(breaker=BREAKER, has_key=True) == Deny("new", BREAKER)


def test_a_rejection_is_remembered_by_the_maker_and_the_sender():
    rejected, sender = request(RequestState.REJECTED, reason="No."), person("other", "ann")
    writes, note = verdict(rejected, sender=sender).writes, ["large", "Their reason: No."]
    assert writes[:2] == closing(rejected)
    assert sorted(writes[2:]) == [w.SetMark(who.root, "rejected", note) for who in (ANN, sender)]
    again = verdict(asks=ASKS, marks={"rejected": note}, grants=[grant()])
    assert again.refusal == Refusal(Code.REJECTED_EARLIER, "large", {"reason": note[1]})
    assert verdict(OPEN, asks=ASKS, marks={"rejected": note}).writes == closing(OPEN)


@pytest.mark.parametrize(
    ("effect", "fields", "more_writes", "has_row", "keeps_result"),
    [
        ("read", {}, [], False, False),
        ("read", {"call_limit": 3, "calls_made": 2}, [w.CountCall(3, 3)], False, False),
        ("read", {"budgets": [budget(9)]}, [w.Reserve([budget(9)])], True, False),
        ("read", {"has_key": True}, [w.ClaimKey("new")], True, True),
        ("write", {}, [], True, False),
    ],
)
def test_what_an_admission_writes(effect, fields, more_writes, has_row, keeps_result):
    writes = [w.MoveCall(NEW, RUNNING)] * has_row + more_writes
    assert verdict(tool=tool(effect), **fields) == Admit(
        "new", "fine", writes, fields.get("budgets", ()), "new", has_row, keeps_result
    )


def test_an_approval_is_used_up_by_the_admission():
    writes = [w.MoveCall(PENDING, RUNNING), w.CloseRequest(request())]
    admit = Admit("call", "large", writes, (), "call", True, True, "bob", request())
    assert verdict(request(), asks=ASKS) == admit


def test_an_approved_repeat_keeps_the_idempotency_key_of_the_unknown_call():
    approved = request(asks={approval.AFTER_UNKNOWN: ""})
    assert verdict(approved, marks={"unknown": "first"}).idempotency_key == "first"


def test_a_grant_answers_for_its_giver():
    others = grant(person("other", "bob"))
    assert type(verdict(asks=ASKS, grants=[others])) is Ask
    admit = verdict(asks=ASKS, grants=[others, grant()])
    assert (admit.rule, admit.approver) == ("grant g1", "cy")
    assert verdict(request(by_grant=True), asks=ASKS, grants=[grant()]).approver == "bob"


def test_a_request_is_opened_once_and_again_if_its_answer_does_not_cover_the_call():
    opening = [w.MoveCall(NEW, PENDING), w.OpenRequest(ASKS, (), None)]
    assert verdict(asks=ASKS) == Ask("new", ASKS, opening)
    assert verdict(asks=ASKS, has_key=True).writes == [*opening, w.ClaimKey("new")]
    assert verdict(OPEN, asks=ASKS) == Ask("call", ASKS)
    again = [w.MoveCall(PENDING, PENDING), w.OpenRequest(ASKS, (), request())]
    assert verdict(request(), asks=ASKS, args={"amount": 2}) == Ask("call", ASKS, again)


def test_an_identical_call_joins_the_open_request():
    joined = Wait(writes=[w.ClaimKey("call")], joins="call")
    assert verdict(asks=ASKS, joinable=OPEN, has_key=True) == joined


def test_a_client_may_ask_its_own_user_unless_names_matter():
    assert verdict(asks=ASKS, client_asks=True).client_must_ask == ASKS
    assert type(verdict(asks=ASKS, client_asks=True, tool=tool(quorum=Quorum(("bob",))))) is Ask


TWIN = AHEAD._replace(is_identical=True, waits_for_us=True)


@pytest.mark.parametrize(
    ("effect", "fields", "reasons"),
    [
        ("irreversible", {}, []),
        ("irreversible", {"marks": {"succeeded": None}}, [wording.ALREADY_SUCCEEDED]),
        ("write", {"marks": {"succeeded": None}}, []),
        ("irreversible", {"running": [TWIN]}, [wording.UNDER_WAY]),
        ("irreversible", {"running": [TWIN._replace(is_identical=False)]}, []),
        ("write", {"marks": {"unknown": "first"}}, [wording.AFTER_UNKNOWN]),
        ("write", {"may_be_repeat": True}, [wording.POSSIBLE_REPEAT]),
        ("read", {"may_be_repeat": True}, []),
    ],
)
def test_the_gateways_own_reasons_to_ask(effect, fields, reasons):
    asked = verdict(tool=tool(effect), asks=ASKS, **fields)
    assert list(asked.asks.values()) == [*reasons, *ASKS.values()]


def test_a_possible_repeat_stays_a_question_until_it_is_answered():
    waiting = request(RequestState.OPEN, asks={approval.POSSIBLE_REPEAT: ""})
    assert type(verdict(waiting)) is Ask
    assert type(verdict(OPEN)) is Admit


@pytest.mark.parametrize("state", [PENDING, RUNNING, CallState.FINISHED])
@pytest.mark.parametrize("changed", ["stored call", "maker"])
def test_a_call_is_kept_from_a_sender_who_does_not_own_it(state, changed):
    bob = person("bob's", "bob")
    stored, maker = (bob, ANN) if changed == "stored call" else (ANN, bob)
    result = ended("ok").result if state is CallState.FINISHED else None
    earlier = Earlier(row(stored, state), request() if state is PENDING else None, result)
    assert verdict(earlier=earlier, maker=maker) == Deny(
        "new", Refusal(Code.OWNER_CHANGED, "owner")
    )


def test_an_overdue_call_that_is_sent_again_is_not_said_to_have_done_nothing():
    itself = Running(row(ANN, RUNNING), "alive", is_overdue=True)
    denied = verdict(earlier=Earlier(itself.call), running=[itself], has_key=True)
    assert denied == Deny("new", Refusal(Code.STILL_RUNNING, "blocked", {"call": "call"}))


def test_a_rule_about_the_user_refuses_a_session_that_has_none():
    nobody, traits = person("s"), tool(quorum=Quorum(user_rule="never"))
    assert type(verdict(asks=ASKS, tool=traits)) is Ask
    assert verdict(asks=ASKS, tool=traits, sender=nobody, maker=nobody).refusal.code is Code.NO_USER
