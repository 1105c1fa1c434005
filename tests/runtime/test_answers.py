"""Which answers are taken, and how far an approval or a grant reaches."""

import time

import pytest

from gateway import Answer, ApprovalError, Gateway, SessionError, Tool
from gateway.core.quorum import Quorum
from gateway.runtime import recovery
from gateway.workbench.dry import going_by
from tests.support import policy, records

SEND = {"effect": "irreversible"}
TWO = {"approval": {"required": 2}}


def send(amount: int, to: str = "ann", password: str = ""):
    if amount < 0:
        raise ConnectionError
    return to


def rules(entry=None, **top):
    return policy({"send": SEND | (entry or {}), "post": SEND}, **top)


def start(entry=None, confinement="", **top):
    tools = [Tool.from_function(send, name=name) for name in ("send", "post")]
    tools[0].confinement = confinement
    return Gateway(rules(entry, **top), tools=tools)


def park(session, amount=1, tool="send", **more):
    result = session.call(tool, {"amount": amount, **more}, wait=False)
    assert result.status == "pending"
    return result.id


def waiting(gateway):
    return [request.id for request in gateway.approvals.list()]


@pytest.mark.parametrize(
    ("approved", "fields", "named"),
    [
        ("no", {}, "True or False"),
        (True, {"grant": -5}, "`grant`"),
        (True, {"grant": "session", "free": "amount"}, "`free`"),
        (True, {"free": ["amount"]}, "`free`"),
        (True, {"verified": "no", "by": "ann"}, "`verified`"),
        (True, {"verified": True, "by": " "}, "`verified`"),
    ],
)
def test_an_answer_that_makes_no_sense_cannot_be_made(approved, fields, named):
    with pytest.raises((TypeError, ValueError), match=named):
        Answer(approved, **fields)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"args": {"amount": object()}}, "must be a JSON object"),
        ({"args": {"amount": 2}, "grant": "session"}, "only once"),
        ({"grant": "session", "free": ["to"]}, "can't be left free"),
    ],
)
def test_an_answer_that_cannot_be_used_leaves_the_request_open(answer, message):
    gateway = start({"bind": {"to": "'bob'"}})
    id = park(gateway.session())
    with pytest.raises(ApprovalError, match=message):
        gateway.approvals.approve(id, **answer)
    assert (waiting(gateway), gateway.approvals.grants()) == ([id], [])


def test_only_a_request_of_this_policy_can_be_answered_or_resumed():
    gateway = start()
    for id in ("0" * 32, park(start(name="another").session())):
        with pytest.raises(ApprovalError, match="There is no request"):
            gateway.approvals.approve(id)
        with pytest.raises(ApprovalError, match="No call"):
            gateway.session().resume(id, wait=False)


def test_a_request_that_is_overdue_or_has_been_ended_takes_no_answer():
    gateway = start()
    id, store = park(gateway.session()), gateway._runtime.store
    with going_by(lambda: time.time() + 301), pytest.raises(ApprovalError, match="has expired"):
        gateway.approvals.approve(id)
    assert recovery.end_overdue_requests(store, time.time() + 301) == 1
    with pytest.raises(ApprovalError, match="has expired"):
        gateway.approvals.approve(id)


def test_a_session_with_fewer_scopes_cannot_resume_a_call():
    session = start(principals={"clerk": {"scopes": ["pay"]}}).session("clerk")
    with pytest.raises(SessionError, match="scopes that this session lacks"):
        session.child([]).resume(park(session), wait=False)


@pytest.mark.parametrize("loss", ["its row", "its context"])
def test_a_request_whose_session_is_gone_is_not_finished_by_another(loss):
    gateway = start()
    id, store = park(gateway.session(id="maker")), gateway._runtime.store
    with store.transaction():
        maker = store.sessions.find("test", "maker")
        store.sessions.save("test", "maker", maker._replace(context=None))
        if loss == "its row":
            store.database.change("DELETE FROM sessions")
    assert gateway.session().call("send", {"amount": 1}, wait=False).id != id
    if loss == "its row":
        with pytest.raises(SessionError):
            gateway.session().resume(id)
    else:
        assert f"request {id} is gone" in gateway.session().resume(id).content


def test_an_approval_does_not_cover_a_value_that_the_host_has_changed_since():
    gateway = start({"bind": {"to": "context.to"}})
    id = park(gateway.session(id="s", context={"to": "ann"}))
    gateway.approvals.approve(id)
    session = gateway.session(id="s", context={"to": "bob"})
    assert session.resume(id, wait=False).status == "pending"
    assert gateway.approvals.get(id).args["to"] == "bob"


def test_an_approval_is_used_up_and_keeps_no_arguments():
    gateway = start()
    session = gateway.session()
    first = park(session)
    gateway.approvals.approve(first)
    assert session.resume(first).ok
    assert gateway._runtime.store.requests.find(first).details is None
    assert park(session) != first


def test_a_rejected_call_keeps_its_result_and_each_repeat_is_recorded():
    gateway = start()
    session = gateway.session()
    id = park(session)
    assert park(gateway.session()) == id
    gateway.approvals.reject(id, "No.")
    assert session.resume(id) == session.resume(id)
    assert [record["how"] for record in records("repeat")] == ["joined", "replayed"]


def test_a_reason_that_quotes_a_secret_argument_is_masked():
    gateway = start()
    id = park(gateway.session(), password="plum-and-pear")
    gateway.approvals.reject(id, "Is it really plum-and-pear?")
    assert records("answer")[0]["reason"] == "Is it really [masked]?"


def test_a_quorum_counts_each_verified_person_once():
    approvals = [("Ann Lee", True), ("ann lee", True), ("bob", False)]
    assert Quorum(required=2).counted(approvals) == ["Ann Lee"]


class TestGrants:
    def test_one_answers_no_request_of_another_tool_session_or_confinement(self):
        gateway = start()
        session = gateway.session(id="s")
        others = [park(session, 2, "post"), park(gateway.session(), 3)]
        others.append(park(start(confinement="looser").session(id="s"), 4))
        gateway.approvals.approve(park(session), grant="session", free=["amount"])
        assert waiting(gateway) == others

    def test_one_does_not_answer_a_request_that_somebody_has_edited(self):
        gateway = start(TWO)
        session = gateway.session()
        edited = park(session, 2)
        gateway.approvals.approve(edited, args={"amount": 2, "to": "bob"}, by="cy", verified=True)
        gateway.reload(rules())
        gateway.approvals.approve(park(session), grant="session", free=["amount"])
        assert waiting(gateway) == [edited]

    def test_none_can_be_made_for_a_call_that_may_have_happened(self):
        gateway = start({"effect": "write"})
        assert gateway.session().call("send", {"amount": -1}).status == "unknown"
        with pytest.raises(ApprovalError, match="only once"):
            gateway.approvals.approve(park(gateway.session(), -1), grant=60)

    def test_withdrawing_a_person_ends_their_grants_and_is_synced(self, monkeypatch):
        gateway, synced = start(), []
        desk, session = gateway.approvals, gateway.session()
        id = park(session)
        desk.approve(id, grant=60, by="ann", verified=True)
        database = gateway._runtime.store.database
        monkeypatch.setattr(database, "sync", lambda: synced.append(desk.grants()))
        assert (desk.withdraw("Ann", by="bob"), synced) == (2, [[], []])
        assert session.resume(id, wait=False).status == "pending"

    def test_making_and_revoking_one_is_recorded_and_a_revocation_is_synced(self, monkeypatch):
        gateway, synced = start(), []
        gateway.approvals.approve(park(gateway.session()), grant=60, by="ann")
        (grant,) = gateway.approvals.grants()
        with pytest.raises(ApprovalError, match="There is no grant"):
            gateway.approvals.revoke("0" * 32)
        database = gateway._runtime.store.database
        monkeypatch.setattr(database, "sync", lambda: synced.append(gateway.approvals.grants()))
        gateway.approvals.revoke(grant.id, by="bob")
        logged = [(one["grant"], one["by"]) for one in records("grant") + records("revoke")]
        assert (logged, synced) == ([(grant.id, "ann"), (grant.id, "bob")], [[]])
