"""`approval.user`: only the call's own user may answer, or anybody but that user."""

import contextlib

import pytest

from gateway import Gateway, PolicyError
from gateway.approval.manager import Approvals
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import NotCounted
from gateway.core.quorum import Quorum
from gateway.runtime.messages import CallOptions
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import open_session
from gateway.store import Store
from tests.approval.test_quorum import paying

ONLY, NEVER = {"user": "only"}, {"user": "never"}


def pay(amount: int):
    return amount


@pytest.fixture
def bank():
    with contextlib.ExitStack() as stack:
        yield lambda rules: stack.enter_context(Gateway(rules, tools=[pay]))


def call(session, amount=900):
    return session.call("pay", {"amount": amount}, wait=False)


@pytest.mark.parametrize(
    ("approval", "refused", "accepted"),
    [
        (ONLY, ["bo", "Ann", "ann ", "\uff41nn"], "ann"),
        (NEVER, ["ann", "Ann", "a nn", "\uff41nn"], "bo"),
        (NEVER | {"approvers": ["ann", "bo"]}, ["ann", "cy"], "bo"),
    ],
)
def test_who_may_answer(bank, store_path, approval, refused, accepted):
    gateway = bank(paying(approval))
    session = gateway.session(user="ann")
    id = call(session).id
    with contextlib.closing(Store(store_path)) as store:
        for manager in (gateway.approvals, Approvals(store)):
            with pytest.raises(NotCounted, match="not verified"):
                manager.approve(id, by=accepted)
            for name in refused:
                for more in ({}, {"args": {"amount": 1}}, {"grant": "session"}):
                    with pytest.raises(NotCounted, match="the user ann"):
                        manager.approve(id, by=name, verified=True, **more)
    gateway.approvals.approve(id, by=accepted, verified=True, args={"amount": 5})
    result = session.resume(id, wait=False)
    assert (result.value, result.approver) == (5, accepted)


def test_two_approvers_are_both_other_than_the_user(bank):
    gateway = bank(paying(NEVER | {"required": 2}))
    id = call(gateway.session(user="ann")).id
    assert gateway.approvals.approve(id, by="bo", verified=True) == 1
    with pytest.raises(NotCounted):
        gateway.approvals.approve(id, by="ann", verified=True)
    assert gateway.approvals.approve(id, by="cy", verified=True) == 0


@pytest.mark.parametrize("approval", [ONLY, NEVER])
def test_a_session_with_no_user_is_denied_only_where_it_would_ask(bank, approval):
    session = bank(paying(approval, rules=[{"allow": "args.amount < 10"}])).session()
    assert call(session, 1).ok
    result = call(session)
    assert (result.status, result.rule) == ("denied", "approval.user")
    assert "open the session with `user`" in result.content
    assert not Quorum(user_rule=approval["user"]).includes("anybody")


@pytest.mark.parametrize(
    ("approval", "by", "status"),
    [(ONLY, "ann", "ok"), (ONLY, "bo", "pending"), (NEVER, "ann", "pending"), (NEVER, "bo", "ok")],
)
def test_earlier_approvals_and_grants_are_judged_by_the_rule_in_force(bank, approval, by, status):
    before = bank(paying())
    id = call(before.session(user="ann")).id
    other = call(before.session(user="ann"), 1).id
    before.approvals.approve(id, by=by, verified=True)
    after = bank(paying(approval))
    assert after.session(user="ann").resume(id, wait=False).status == status
    before.approvals.approve(other, by=by, verified=True, grant=600, free=["amount"])
    assert call(after.session(user="ann"), 2).status == status
    assert call(after.session(user="cy"), 2).status == "pending"


@pytest.mark.parametrize(("approval", "status"), [(None, "ok"), (ONLY, "pending")])
def test_a_clients_own_prompt_does_not_stand_in_for_the_user(approval, status):
    with contextlib.closing(Runtime(paying(approval), [pay])) as runtime:
        options = CallOptions(patience=0, asking_client="a client")
        session = open_session(runtime, user="ann")
        receipt = run_blocking(session.submit("pay", {"amount": 9}, Caller(), None, options))
    assert receipt.result.status == status


def test_the_key_is_inherited_and_one_user_is_never_two_approvers(bank):
    for own, expected in [({"timeout": "1h"}, "only"), ({"user": "any"}, "any")]:
        gateway = bank(paying(own) | {"approval": ONLY})
        request = gateway.approvals.get(call(gateway.session(user=expected)).id)
        assert request.quorum.user_rule == expected
    with pytest.raises(PolicyError, match="only its user may answer"):
        bank(paying({"required": 2}) | {"approval": ONLY})


@pytest.mark.parametrize(("approval", "warns"), [(ONLY, False), (NEVER, True)])
def test_the_operator_is_told_only_of_requests_that_are_not_the_users(
    bank, capsys, approval, warns
):
    session = bank(paying(approval | {"timeout": "0.2s"})).session(user="ann")
    assert session.call("pay", {"amount": 900}).status == "expired"
    assert ("Answer it with" in capsys.readouterr().err) == warns
