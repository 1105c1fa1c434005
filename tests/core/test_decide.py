"""Properties of the pure core, over every kind of input. No store, clock or tool takes part."""

import itertools
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core import wording
from gateway.core.decide import Admit, Ask, Deny, Replay, decide
from gateway.core.quorum import Quorum
from gateway.core.refusals import Code, Refusal
from gateway.core.states import (
    CALL_MOVES,
    REQUEST_MOVES,
    CallState,
    IllegalMove,
    RequestState,
    check_move,
)
from gateway.core.types import (
    Budget,
    Call,
    Earlier,
    PolicyResult,
    Result,
    Running,
    Snapshot,
    StoredRequest,
    ToolTraits,
)
from gateway.core.writes import ClaimKey, CloseRequest, MoveCall, ReleaseKeys, Reserve
from tests.core.values import ANN, BREAKER, RULE, row
from tests.support import ROOT


@st.composite
def situations(draw):
    def rarely(value, otherwise=None):
        return draw(st.sampled_from([otherwise] * 5 + [value]))

    effect = draw(st.sampled_from(["read", "write", "irreversible"]))
    flags = (effect == "read", effect != "read", True, False, False, False, False)
    tool = ToolTraits("pay", effect, *flags, {}, (), "sandbox", Quorum())
    asks = draw(st.sampled_from([{}, {"large": "It is large."}]))
    policy = PolicyResult(tool, {"amount": 1}, rarely(RULE), asks, None, rarely(3))
    state = draw(st.sampled_from([CallState.NEW, CallState.PENDING, *CallState]))
    earlier, running = None, []
    if state is CallState.PENDING:
        details = {"asks": {"large": ""}, "args": {"amount": rarely(2, 1)}, "created": 0}
        details["confinement"] = rarely("another", "sandbox")
        answered = draw(st.sampled_from(list(RequestState)[1:4]))
        answer = {"approvals": rarely([], [("bob", True)]), "reason": None}
        request = StoredRequest(
            "call", "p", "s", answered, rarely(0, 9), None, "bob", details, answer
        )
        earlier = Earlier(row(ANN, state), request)
    elif state is CallState.RUNNING:
        earlier = Earlier(row(ANN, state))
        running = [Running(earlier.call, draw(st.sampled_from(["alive", "missing", "dead"])))]
    elif state is not CallState.NEW:
        earlier = Earlier(row(ANN, state, effect=effect), None, Result("call", "pay", "ok", "data"))
    used = Decimal(rarely(10, 9))
    budget = Budget(
        ("p", "money", "day", ""), "day", Decimal(1), Decimal(10), used, None, "", False
    )
    snapshot = Snapshot(
        now=1,
        earlier=earlier,
        may_be_repeat=earlier is None and rarely(True, False),
        running=running,
        memory_changed=rarely(True, False),
        breaker=rarely(BREAKER),
        calls_made=rarely(3, 2),
        marks=rarely({"unknown": "first"}, {}),
        budgets=[budget],
    )
    based_on = rarely("stale", earlier and earlier.version)
    has_key, may_withdraw = draw(st.booleans()), draw(st.booleans())
    call = Call("new", ANN, ANN, has_key, based_on, rarely(RULE), rarely(True, False), may_withdraw)
    return call, policy, snapshot


@settings(max_examples=1500)
@given(situations())
def test_what_every_verdict_keeps_to(situation):
    call, policy, snapshot = situation
    verdict, earlier = decide(*situation), snapshot.earlier
    request, writes = earlier and earlier.request, verdict.writes
    state = earlier.call.state if earlier else CallState.NEW
    moves = [write for write in writes if type(write) is MoveCall]
    assert all(move.old is state and move.new in CALL_MOVES[state] for move in moves)
    leaves_pending = any(move.old is CallState.PENDING is not move.new for move in moves)
    assert leaves_pending == any(type(write) is CloseRequest for write in writes)
    assert (type(verdict) is Admit) == any(type(write) is Reserve for write in writes)
    if type(verdict) is Admit:
        assert state in (CallState.NEW, CallState.PENDING)
        assert not (policy.refusal or call.refusal or call.cancelled or snapshot.breaker)
        assert not snapshot.memory_changed and snapshot.budgets[0].used < 10
        assert snapshot.calls_made < (policy.call_limit or 9)
        assert not snapshot.marks and not (snapshot.may_be_repeat and policy.tool.exclusive)
        if request:
            assert request.state is not RequestState.REJECTED and request.expires > snapshot.now
            assert call.based_on == earlier.version
        if policy.asks:
            assert request.state is RequestState.APPROVED and request.answer["approvals"]
            assert (request.details["args"], request.details["confinement"]) == (
                policy.args,
                "sandbox",
            )
    if type(verdict) is Replay:
        assert verdict.withheld_by == policy.refusal and call.based_on == earlier.version
    if type(verdict) is Ask and writes:
        assert not (policy.refusal or snapshot.breaker) and snapshot.budgets[0].used < 10
    if type(verdict) is Deny and verdict.refusal.is_temporary:
        assert not any(type(write) is ClaimKey for write in writes)
        assert leaves_pending == any(type(write) is ReleaseKeys for write in writes)


@pytest.mark.parametrize("table", [CALL_MOVES, REQUEST_MOVES])
def test_only_a_move_that_is_not_in_its_table_raises(table):
    for old, new in itertools.product(table, repeat=2):
        if new in table[old]:
            check_move(old, new)
        else:
            with pytest.raises(IllegalMove):
                check_move(old, new)


def test_the_manual_lists_the_moves_of_a_call():
    page = (ROOT / "docs/architecture.md").read_text()
    for old in CALL_MOVES:
        assert all(f"| `{old}` | `{new}` |" in page for new in CALL_MOVES[old])


@pytest.mark.parametrize("code", Code)
def test_every_refusal_has_a_sentence_that_keeps_its_fields_as_text(code):
    names = "detail measure type tool hint scopes reason limit amount budget left per seconds call"
    fields = dict.fromkeys([*names.split(), "path"], "{0}{rule}")
    told = wording.refused(Refusal(code, "rule", fields))
    assert ("othing ran" in told) != (code is Code.STILL_RUNNING)
    assert "{" not in told.replace("{0}{rule}", "")
