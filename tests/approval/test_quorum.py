"""Named approvers, and the rule that two must approve."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Answer, Gateway, PolicyError
from gateway.approval.manager import Approvals
from gateway.audit.calls import calls
from gateway.base.errors import ApprovalError, NotCounted
from gateway.core.quorum import Quorum
from tests.support import policy, records

TWO = {"approvers": ["lead", "controller", "cfo"], "required": 2}


def paying(approval=None, *, rules=(), **top):
    entry = {"effect": "irreversible", "rules": list(rules)}
    return policy({"pay": entry | ({"approval": approval} if approval else {})}, **top)


class Office:
    def __init__(self, rules, approver=None):
        self.paid = []

        def pay(amount: int):
            self.paid.append(amount)

        self.gateway = Gateway(rules, tools=[pay], approver=approver)
        self.manager, self.session = self.gateway.approvals, self.gateway.session()

    def ask(self, amount=900):
        result = self.session.call("pay", {"amount": amount}, wait=False)
        assert result.status == "pending"
        return result.id

    def say(self, id, by, approved=True, **more):
        answer = Answer(approved, by=by, verified=True, **more)
        return self.manager.answer(id, answer, shown=self.manager.get(id))

    def finish(self, id):
        return self.session.resume(id, wait=False)


@pytest.fixture
def office():
    opened = []
    yield lambda *args: opened.append(Office(*args)) or opened[-1]
    for one in opened:
        one.gateway.close()


def test_two_listed_people_approve_and_each_is_in_the_log(office):
    here = office(paying(TWO))
    id = here.ask()
    assert here.say(id, "lead") == 1
    assert (here.finish(id).status, here.manager.get(id).approved_by) == ("pending", ("lead",))
    for name in ("lead", " LEAD", "ｌｅａｄ", "intern"):
        with pytest.raises(NotCounted):
            here.say(id, name)
    assert here.say(id, "cfo") == 0
    assert (here.finish(id).approver, here.paid) == ("lead, cfo", [900])
    logged = [(one["by"], one["verified"], one.get("needed")) for one in records("answer")]
    assert logged == [("lead", True, 1), ("cfo", True, None)]


@pytest.mark.parametrize("approval", [TWO, {"required": 2}, {"approvers": "lead"}])
def test_a_name_that_is_only_claimed_can_reject_but_not_approve(office, approval):
    here = office(paying(approval))
    id = here.ask()
    for manager in (here.manager, Approvals(here.manager._store)):
        for name in ("lead", "cfo", None):
            with pytest.raises(NotCounted, match="not verified"):
                manager.approve(id, by=name)
    here.manager.reject(id, by="whoever has the key")
    assert (here.finish(id).status, here.paid) == ("rejected", [])


def test_one_rejection_ends_it_but_not_an_outsiders(office):
    here = office(paying(TWO))
    id = here.ask()
    here.say(id, "lead", args={"amount": 5})
    with pytest.raises(NotCounted, match="may not answer"):
        here.say(id, "intern", False)
    here.say(id, "cfo", False, reason="Not this month.")
    assert "Not this month." in here.finish(id).content and here.paid == []


def test_an_edit_voids_earlier_approvals_and_must_itself_be_seen(office):
    here = office(paying(TWO, rules=[{"allow": "args.amount < 10"}]))
    id = here.ask()
    before = here.manager.get(id)
    here.say(id, "lead")
    assert here.say(id, "cfo", args={"amount": 5}) == 1
    now = here.manager.get(id)
    assert (now.args, now.original, now.approved_by) == ({"amount": 5}, {"amount": 900}, ("cfo",))
    # One person can't make it run by editing it into a call that needs nobody.
    assert here.finish(id).status == "pending"
    with pytest.raises(ApprovalError, match="has changed"):
        here.manager.answer(id, Answer(True, by="lead", verified=True), shown=before)
    with pytest.raises(NotCounted, match="has edited"):
        here.manager.approve(id, by="lead", verified=True)
    assert here.manager.approve(id, args={"amount": 5}, by="lead", verified=True) == 0
    assert (here.finish(id).status, here.paid) == ("ok", [5])


def test_grants_get_round_neither_rule(office):
    here = office(paying())
    here.say(here.ask(1), "intern", grant="session", free=["amount"])
    assert here.session.check("pay", {"amount": 2}).verdict == "allow"

    here.gateway.reload(paying({"approvers": ["lead"]}))
    first, second = here.ask(2), here.ask(3)
    here.say(first, "lead", grant=60, free=["amount"])
    assert [here.finish(id).status for id in (first, second)] == ["ok", "ok"]

    here.gateway.reload(paying(TWO))
    id = here.ask(4)
    with pytest.raises(ApprovalError, match="only once"):
        here.say(id, "lead", grant="session")
    assert (here.manager.get(id).approved_by, here.paid) == ((), [2, 3])


def test_a_policy_that_is_tightened_applies_to_what_waits(office):
    here = office(paying())
    answered, waiting, from_afar = here.ask(1), here.ask(2), here.ask(3)
    here.say(answered, "lead")
    here.gateway.reload(paying(TWO))
    assert here.say(waiting, "lead") == 1
    Approvals(here.manager._store).approve(from_afar)  # as a command would, which has no policy
    for id in (answered, waiting, from_afar):
        assert here.finish(id).status == "pending"
    assert [one.approved_by for one in here.manager.list()] == [(), ("lead",), ()]

    here.gateway.reload(paying(TWO | {"approvers": ["controller", "cfo"]}))
    assert [here.say(waiting, "cfo"), here.say(waiting, "controller")] == [1, 0]
    assert (here.finish(waiting).approver, here.paid) == ("cfo, controller", [2])


def test_a_request_that_is_asked_again_needs_both_again(office):
    here = office(paying(TWO))
    id = here.ask()
    here.say(id, "lead"), here.say(id, "cfo")
    here.gateway.reload(paying(TWO, rules=[{"ask": "args.amount > 500"}]))
    assert (here.finish(id).status, here.manager.get(id).approved_by) == ("pending", ())


@pytest.mark.both_stores
def test_answers_that_race_are_each_counted_once(office):
    here, names = office(paying(TWO)), ["lead", "lead", "lead", "cfo"]

    def approve(id, name):
        with contextlib.suppress(ApprovalError):
            return here.manager.approve(id, by=name, verified=True)

    with ThreadPoolExecutor(len(names)) as pool:
        for amount in range(10):
            needed = list(pool.map(approve, [here.ask(amount)] * len(names), names))
            assert (needed.count(1), needed.count(0)) == (1, 1)


def test_half_an_approval_expires(office, monkeypatch):
    here = office(paying(TWO))
    id = here.ask()
    here.say(id, "lead")
    with monkeypatch.context() as later:
        later.setattr("gateway.audit.calls.timestamp", lambda _: "9999")
        assert [call["status"] for call in calls(here.manager._store)] == ["expired"]


@pytest.mark.parametrize("answer", [True, Answer(True, by="lead", verified=True)])
def test_a_hosts_approver_is_one_person_at_most(office, answer):
    here = office(paying(TWO | {"timeout": 0.4}), lambda request: answer)
    assert (here.session.call("pay", {"amount": 9}).status, here.paid) == ("expired", [])


def test_the_terminal_prompt_is_not_shown_in_place_of_named_approvers(office, monkeypatch, capfd):
    monkeypatch.setattr("gateway.approval.prompt.device.available", lambda: True)
    monkeypatch.setattr("gateway.approval.prompt.queue.prompts._show", lambda _: Answer(False))
    here = office(paying(TWO | {"timeout": 0.4}))
    assert here.session.call("pay", {"amount": 9}).status == "expired"
    assert "the approval of 2 of lead, controller and cfo" in capfd.readouterr().err


def test_each_key_is_inherited_by_itself(office):
    amounts, names = itertools.count(), tuple(TWO["approvers"])
    defaults = {"sandbox": "none", "approval": {"required": 3}}
    for own, expected in [
        ({"timeout": "1h"}, Quorum(names, 3)),
        ({"required": 1}, Quorum(names, 1)),
        ({"approvers": "any"}, Quorum((), 3)),
    ]:
        here = office(paying(own, defaults=defaults) | {"approval": TWO})
        assert here.manager.get(here.ask(next(amounts))).quorum == expected


@pytest.mark.parametrize(
    ("approval", "message"),
    [
        ({"approvers": ["lead"], "required": 2}, "only lead may answer"),
        ({"approvers": ["lead", "Lead"], "required": 2}, "listed twice"),
        ({"approvers": []}, "write `any`"),
        ({"approvers": "lead, cfo"}, "Write a list"),
        ({"required": 0}, "required"),
    ],
)
def test_a_rule_that_nobody_could_meet_does_not_load(office, approval, message):
    with pytest.raises(PolicyError, match=message):
        office(paying(approval))


def test_approvers_on_a_tool_that_never_asks_are_pointed_out(office):
    rules = policy({"pay": {"effect": "write", "approval": TWO}})
    assert "runs without approval" in office(rules).gateway._runtime.policy.warnings[0]


STEP = st.tuples(
    st.sampled_from(["lead", "Lead", "cfo", "controller", "intern"]),
    st.sampled_from([True, True, True, False]),  # verified
    st.sampled_from(["approve"] * 5 + ["edit", "edit", "stale", "grant", "reject"]),
)


@pytest.mark.slow
def test_nothing_runs_but_what_two_listed_people_saw_last(office):
    here, amounts = office(paying(TWO)), itertools.count(1)

    @settings(max_examples=150)
    @given(st.lists(STEP, max_size=8))
    def check(steps):
        here.paid.clear()
        id = here.ask(amount := next(amounts))
        first, people, status = here.manager.get(id), set(), "pending"
        for name, verified, action in steps:
            shown = first if action == "stale" else here.manager.get(id)
            edit = {"amount": next(amounts)} if action == "edit" else None
            grant = "session" if action == "grant" else None
            answer = Answer(action != "reject", args=edit, grant=grant, by=name, verified=verified)
            with contextlib.suppress(ApprovalError):
                here.manager.answer(id, answer, shown=shown)
            if action == "reject":
                status = "pending" if verified and name == "intern" else "rejected"
            elif verified and name != "intern" and not grant and shown.args["amount"] == amount:
                amount, people = (edit["amount"], set()) if edit else (amount, people)
                people.add(name.lower())
                status = "ok" if len(people) == 2 else "pending"
            assert here.finish(id).status == status
            if status != "pending":
                break
        assert here.paid == ([amount] if status == "ok" else [])

    check()
