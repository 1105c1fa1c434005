"""An approval is single-use, bound to the frozen call, and can be given from anywhere."""

import asyncio
import http.server
import itertools
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field

from gateway import Answer, ApprovalError, Gateway, LimitReached, Pending, SessionError
from gateway.approval import prompt
from gateway.workbench.dry import going_by
from tests.support import logged_calls, policy, records, reply, session_for

pytestmark = pytest.mark.both_stores

RULES = [{"id": "too-large", "deny": "args.amount > 1000"}]
REFUND = {"effect": "irreversible", "rules": RULES, "spend": {"refunds": "args.amount"}}
TOP = {
    "budgets": {"refunds": {"limit": 2000, "per": "day"}},
    "principals": {"clerk": {}, "other": {}},
}


@pytest.fixture(autouse=True)
def no_terminal(monkeypatch):
    monkeypatch.setattr(prompt, "default_approver", lambda: None)


class Shop:
    def __init__(self):
        self.paid, self.asked, self.answers = [], [], []

    def approver(self, request):
        self.asked.append(request)
        return self.answers.pop(0)

    def gateway(self, entry=None, *, approver=True, **top):
        def refund(amount: int, order: str = "A7"):
            self.paid.append(amount)
            return f"refunded {amount}"

        def note(text: str):
            self.paid.append(text)
            return len(self.paid)

        entries = {"refund": REFUND | (entry or {}), "note": {"effect": "write"}}
        return Gateway(
            policy(entries, **TOP | top),
            tools=[refund, note],
            approver=self.approver if approver else None,
        )

    def session(self, *answers, **options):
        self.answers += answers
        return self.gateway(**options).session("clerk")


@pytest.fixture
def shop():
    return Shop()


def first_request(gateway):
    for _ in range(2000):
        if waiting := gateway.approvals.list():
            return waiting[0]
        time.sleep(0.01)
    raise AssertionError("no request came")


def test_the_approver_sees_the_call_its_reason_and_the_budget(shop, call):
    result = call(shop.session(True), "refund", {"amount": "90"})
    (request,) = shop.asked
    assert (request.id, request.tool) == (result.id, "refund")
    assert request.args == {"amount": 90, "order": "A7"}
    assert "can't be undone" in request.reason
    assert (request.budgets[0].amount, request.budgets[0].left) == (90, 2000)
    assert (result.status, logged_calls()[0]["approver"]) == ("ok", "approver approver")


def test_one_approval_covers_one_call(shop, call):
    session = shop.session(True, False, True)
    statuses = [call(session, "refund", {"amount": n}).status for n in (10, 900, 10.0)]
    assert (statuses, shop.paid) == (["ok", "rejected", "ok"], [10, 10])


def test_in_one_turn_only_the_approved_call_runs(shop):
    session = shop.session(True, Answer(False, reason="Not that one."))
    _, results = session.handle(reply(("refund", {"amount": 1}), ("refund", {"amount": 2})))
    assert shop.paid == [1]
    assert "Not that one." in results["content"][1]["content"]


def test_nobody_is_asked_about_a_call_that_could_not_run(shop):
    session = shop.session(budgets={"refunds": {"limit": 5, "per": "day"}})
    statuses = [session.call("refund", {"amount": n}).status for n in (5000, 6, "x")]
    assert (statuses, shop.asked) == (["denied", "over_budget", "invalid"], [])


@pytest.mark.parametrize(
    "answer", [None, "yes", 1, [True], Answer(True, grant="session", free=["x"])]
)
def test_anything_but_an_answer_is_no_approval(shop, answer):
    assert (shop.session(answer).call("refund", {"amount": 1}).status, shop.paid) == (
        "rejected",
        [],
    )


def test_an_approver_that_raises_is_no_approval(shop):
    assert shop.session().call("refund", {"amount": 1}).status == "rejected"


@pytest.mark.parametrize(
    "first, problem",
    [
        (OSError("no route for plum-and-pear"), "OSError: no route for [masked]"),
        ("yes", "returned 'yes'"),
        (Answer(True, grant="session", free=["x"]), "`x` can't be left free"),
    ],
)
def test_a_failed_approver_blames_nobody_and_is_asked_again(first, problem, caplog):
    answers = [True, first]

    def approver(request):
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    def send(password: str):
        return "sent"

    session = session_for(send, {"effect": "irreversible"}, approver=approver)
    result = session.call("send", {"password": "plum-and-pear"}, call_id="1")
    assert result.status == "rejected" and "Nobody said no" in result.content
    (answer,) = records("answer")
    assert answer["approver_failed"] and problem in answer["reason"]
    assert problem in caplog.text and problem not in result.content
    assert session.call("send", {"password": "plum-and-pear"}, call_id="1").ok


def test_an_async_approver(call):
    async def approver(request):
        await asyncio.sleep(0)
        return True

    def send():
        return "sent"

    assert call(session_for(send, {"effect": "irreversible"}, approver=approver), "send").ok


def test_an_allowed_call_that_has_succeeded_asks_before_it_runs_again(shop):
    session = shop.session(False, entry={"rules": [{"allow": "true"}]})
    assert session.call("refund", {"amount": 5, "order": "B"}).ok
    assert session.child().check("refund", '{"order": "B", "amount": 5.0}').verdict == "ask"
    assert session.call("refund", {"order": "B", "amount": 5}).status == "rejected"
    assert not shop.asked[0].grantable


def test_a_refused_call_sent_again_is_not_put_to_anyone_and_stops_the_run(shop):
    session = shop.session(False, True)
    with pytest.raises(LimitReached):
        for number in range(11):
            session.handle(reply(("refund", {"amount": 1}), id=f"msg_{number}"))
    assert (len(shop.asked), number) == (1, 2)
    session.new_turn()
    assert session.call("refund", {"amount": 1}).ok


def test_nobody_answers(shop, call, capsys):
    gateway = shop.gateway({"approval": {"timeout": "300ms"}}, approver=False)
    assert call(gateway.session(), "refund", {"amount": 1}).status == "expired"
    assert (logged_calls()[0]["status"], gateway.approvals.list()) == ("expired", [])


def test_a_late_yes_does_nothing():
    release, ran = threading.Event(), []

    def send():
        ran.append(1)

    entry = {"effect": "irreversible", "approval": {"timeout": "50ms"}}
    session = session_for(send, entry, approver=lambda request: release.wait(30))
    assert session.call("send").status == "expired"
    release.set()
    assert (ran, records("answer")) == ([], [])


def test_the_call_is_decided_again_after_the_answer(shop):
    gateway = shop.gateway(approver=False, budgets={"refunds": {"limit": 100, "per": "day"}})
    parked = [gateway.session().call("refund", {"amount": n}, wait=False) for n in (60, 70)]
    for result in parked:
        gateway.approvals.approve(result.id)
    assert [gateway.session().resume(r.id).status for r in parked] == ["ok", "over_budget"]


def test_cancelling_a_waiting_call_withdraws_its_request(shop):
    gateway = shop.gateway(approver=False)

    async def main():
        task = asyncio.create_task(gateway.session().acall("refund", {"amount": 1}))
        await asyncio.to_thread(first_request, gateway)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert (gateway.approvals.list(), logged_calls()[0]["status"]) == ([], "expired")


class TestEdits:
    def test_an_edit_runs_and_the_model_is_told(self, shop, call):
        result = call(shop.session(Answer(True, args={"amount": 40})), "refund", {"amount": 90})
        assert (shop.paid, len(shop.asked)) == ([40], 1)
        assert result.content == 'A person changed the arguments to {"amount":40}.\nrefunded 40'
        assert logged_calls()[0]["spend"] == {"refunds": "40"}

    @pytest.mark.parametrize(("amount", "status"), [(5000, "denied"), ("x", "invalid")])
    def test_an_edit_is_checked_from_the_top(self, shop, amount, status):
        result = shop.session(Answer(True, args={"amount": amount})).call("refund", {"amount": 90})
        assert (result.status, shop.paid) == (status, [])
        assert shop.asked[0].check_edit({"amount": amount})
        assert shop.asked[0].check_edit({"amount": 3}) is None

    def test_an_edit_with_a_new_reason_to_ask_is_asked_about(self, shop):
        entry = {"rules": [{"id": "large", "ask": "args.amount > 500"}]}
        session = shop.session(Answer(True, args={"amount": 900}), True, entry=entry)
        assert "changed the arguments" in session.call("refund", {"amount": 90}).content
        assert ([r.args["amount"] for r in shop.asked], shop.paid) == ([90, 900], [900])

    def test_an_edit_that_a_validator_changes_is_shown_before_it_runs(self, shop):
        def pay(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]):
            return cents

        shop.answers += [Answer(True, args={"cents": 200}), False]
        session = session_for(pay, {"effect": "irreversible"}, approver=shop.approver)
        assert session.call("pay", {"cents": 3}).status == "rejected"
        assert [request.args["cents"] for request in shop.asked] == [300, 20000]

    def test_a_bound_argument_cannot_be_edited(self, shop):
        gateway = shop.gateway({"bind": {"order": "context.order"}})
        session = gateway.session(context={"order": "mine"})
        parked = session.call("refund", {"amount": 9}, wait=False)
        with pytest.raises(ApprovalError, match="set by the host"):
            gateway.approvals.approve(parked.id, args={"amount": 9, "order": "theirs"})
        gateway.approvals.approve(parked.id, args={"amount": 8, "order": "mine"})
        assert session.resume(parked.id).value == "refunded 8"

    def test_an_edit_that_a_new_policy_cannot_parse_is_invalid(self, shop):
        entry = {"rules": [{"ask": "size(args.order) > 5"}]}
        session = shop.gateway(entry).session()
        parked = session.call("refund", {"amount": 9}, wait=False)
        shop.gateway(entry).approvals.approve(parked.id, args={"amount": 9, "order": "x" * 999})
        assert session.resume(parked.id, wait=False).status == "pending"
        stricter = shop.gateway(entry, limits={"argument_size": "100B"})
        assert stricter.session().resume(parked.id, wait=False).status == "invalid"


class TestGrants:
    def test_a_grant_reaches_exactly_as_far_as_it_says(self, shop):
        shop.answers.append(Answer(True, grant="session", free=["amount"]))
        gateway = shop.gateway({"rules": [*RULES, {"id": "odd", "ask": "args.amount == 13"}]})
        session = gateway.session("clerk")
        assert session.call("refund", {"amount": 1000}).ok
        assert session.call("refund", {"amount": 600}).rule.startswith("grant ")
        verdicts = {
            "pinned differs": session.check("refund", {"amount": 2, "order": "B"}).verdict,
            "another reason": session.check("refund", {"amount": 13}).verdict,
            "another session": gateway.session("clerk").check("refund", {"amount": 2}).verdict,
        }
        assert verdicts == dict.fromkeys(verdicts, "ask")
        assert session.call("refund", {"amount": 1001}).rule == "too-large"
        assert session.call("refund", {"amount": 401}).status == "over_budget"
        (grant,) = gateway.approvals.grants()
        assert (grant.pinned, grant.free) == ({"order": "A7"}, ("amount",))
        gateway.approvals.revoke(grant.id)
        assert session.check("refund", {"amount": 2}).verdict == "ask"

    def test_a_timed_grant_covers_its_principal_and_lapses(self, shop):
        shop.answers.append(Answer(True, grant=60, free=["amount"]))
        gateway = shop.gateway()
        gateway.session("clerk").call("refund", {"amount": 1})
        assert gateway.session("clerk").check("refund", {"amount": 2}).verdict == "allow"
        assert gateway.session("other").check("refund", {"amount": 2}).verdict == "ask"
        with going_by(lambda: time.time() + 61):
            assert gateway.session("clerk").check("refund", {"amount": 2}).verdict == "ask"

    def test_a_grant_does_not_cover_a_repeat_of_what_succeeded(self, shop):
        session = shop.session(Answer(True, grant="session", free=["amount"]))
        session.call("refund", {"amount": 1})
        assert session.check("refund", {"amount": 1}).verdict == "ask"

    def test_a_grant_answers_the_other_requests_that_it_covers(self, shop):
        gateway = shop.gateway()
        session = gateway.session()
        calls = [{"amount": 1}, {"amount": 2}, {"amount": 3, "order": "B"}]
        ids = [session.call("refund", args, wait=False).id for args in calls]
        gateway.approvals.approve(ids[0], grant="session", free=["amount"])
        assert [request.id for request in gateway.approvals.list()] == ids[2:]
        gateway.approvals.revoke(gateway.approvals.grants()[0].id)
        assert [session.resume(id, wait=False).status for id in ids[:2]] == ["ok", "pending"]


class TestDurable:
    def test_a_waiting_call_is_answered_from_elsewhere_and_the_first_answer_wins(
        self, shop, call, capsys
    ):
        waiting, elsewhere = shop.gateway(approver=False), shop.gateway()
        with ThreadPoolExecutor() as pool:
            result = pool.submit(call, waiting.session(), "refund", {"amount": 1})
            request = first_request(elsewhere)
            while "gateway approvals" not in capsys.readouterr().err:
                time.sleep(0.01)
            elsewhere.approvals.approve(request.id[-8:], by="first")
            with pytest.raises(ApprovalError, match="already approved by first"):
                elsewhere.approvals.reject(request.id, by="second")
            assert (result.result().status, result.result().approver) == ("ok", "first")

    def test_a_parked_call_runs_once_however_many_resume_it(self, shop):
        parked = shop.session().call("refund", {"amount": 7}, wait=False)
        assert (parked.status, shop.asked, logged_calls()[0]["status"]) == (
            "pending",
            [],
            "pending",
        )
        gateways = [shop.gateway() for _ in range(6)]
        assert gateways[0].session("clerk").resume(parked.id, wait=False).status == "pending"
        gateways[0].approvals.approve(parked.id)
        with ThreadPoolExecutor(6) as pool:
            results = set(pool.map(lambda g: g.session("clerk").resume(parked.id), gateways))
        assert ([r.value for r in results], shop.paid) == (["refunded 7"], [7])
        with pytest.raises(SessionError, match="another principal"):
            gateways[0].session("other").resume(parked.id)

    def test_identical_calls_join_one_request(self, shop):
        gateway = shop.gateway()
        sessions = [gateway.session("clerk") for _ in "ab"]
        ids = {session.call("refund", {"amount": 7}, wait=False).id for session in sessions}
        strangers = [gateway.session("other"), gateway.session("clerk", context={"user": 2})]
        for session in strangers:
            assert session.call("refund", {"amount": 7}, wait=False).id not in ids
        gateway.approvals.approve(*ids)
        assert gateway.session("clerk").call("refund", {"amount": 7}, wait=False).id not in ids
        assert sessions[0].call("refund", {"amount": 7}).id in ids
        assert (shop.paid, shop.asked) == ([7], [])

    def test_a_joiner_runs_the_call_as_its_maker_and_has_had_it_too(self, shop):
        shop.answers.append(True)
        gateway = shop.gateway(budgets={"refunds": {"limit": 10, "per": "session"}})
        maker, joiner = gateway.session("clerk"), gateway.session("clerk")
        parked = maker.call("refund", {"amount": 4}, wait=False)
        assert joiner.call("refund", {"amount": 4}) == maker.resume(parked.id)
        assert [s.check("refund", {"amount": 7}).verdict for s in (maker, joiner)] == [
            "deny",
            "ask",
        ]
        assert {s.check("refund", {"amount": 4}).rule for s in (maker, joiner)} == {
            "already succeeded"
        }

    @pytest.mark.parametrize("way", ["joins", "resumes"])
    def test_a_caller_that_leaves_takes_only_its_own_request_with_it(self, shop, way, capsys):
        gateway = shop.gateway(approver=False)
        parked = gateway.session().call("refund", {"amount": 4}, wait=False)

        async def main():
            other = gateway.session()
            work = (
                other.acall("refund", {"amount": 4}) if way == "joins" else other.aresume(parked.id)
            )
            task = asyncio.create_task(work)
            while "waits up to" not in capsys.readouterr().err:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])

        asyncio.run(main())
        assert [request.id for request in gateway.approvals.list()] == [parked.id]

    @pytest.mark.parametrize("finished_by", ["handle", "resume"])
    def test_a_parked_turn_goes_on_after_a_restart(self, shop, finished_by):
        turn = reply(("note", {"text": "a"}), ("refund", {"amount": 7}), ("note", {"text": "b"}))
        with shop.gateway() as before, pytest.raises(Pending) as pending:
            before.session("clerk").handle(turn, wait=False)
        assert shop.paid == ["a"]
        after = shop.gateway()
        with pytest.raises(Pending) as again:
            after.session("clerk").handle(turn, wait=False)
        assert again.value.ids == pending.value.ids
        after.approvals.approve(*pending.value.ids)
        if finished_by == "resume":
            after.session("clerk").resume(*pending.value.ids)
        _, results = after.session("clerk").handle(turn, wait=False)
        assert [block["content"] for block in results["content"]] == ["1", "refunded 7", "3"]
        assert shop.paid == ["a", 7, "b"]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("change", "status"),
        [
            ({"rules": [{"deny": "args.amount > 5"}]}, "denied"),
            ({"rules": [{"ask": "args.amount > 5"}]}, "pending"),
            ({"sandbox": {"mode": "warm"}}, "pending"),
            ({"timeout": "9s"}, "ok"),
        ],
    )
    def test_a_changed_policy_is_applied_on_resume(self, change, status):
        def send(amount: int):
            return amount

        def gateway(entry):
            return Gateway(policy({"send": {"effect": "irreversible", **entry}}), tools=[send])

        parked = gateway({}).session().call("send", {"amount": 7}, wait=False)
        gateway({}).approvals.approve(parked.id)
        assert gateway(change).session().resume(parked.id, wait=False).status == status

    def test_a_default_that_varies_runs_as_it_was_shown(self):
        serials = itertools.count()

        def send(
            cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)],
            serial: int = Field(default_factory=lambda: next(serials)),
        ):
            return [cents, serial]

        gateway = Gateway(policy({"send": {"effect": "irreversible"}}), tools=[send])
        parked = gateway.session().call("send", {"cents": 5}, wait=False)
        shown = gateway.approvals.get(parked.id).args["serial"]
        gateway.approvals.approve(parked.id)
        assert gateway.session().resume(parked.id, wait=False).value == [500, shown]

    def test_a_request_that_nobody_came_back_for_expires(self, shop):
        session = shop.session(entry={"approval": {"timeout": "1ms"}})
        parked = session.call("refund", {"amount": 1}, wait=False)
        time.sleep(0.01)
        assert logged_calls()[0]["status"] == "expired"
        restarted = shop.gateway()
        with pytest.raises(ApprovalError, match="expired"):
            restarted.approvals.approve(parked.id)
        assert restarted.session("clerk").resume(parked.id).status == "expired"

    def test_a_request_is_announced_with_its_secrets_masked(self, tmp_path):
        posted = []

        class Hook(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(204)
                self.end_headers()

        def log_in(user: str, password: str):
            pass

        copy = "import sys; open(sys.argv[1], 'w').write(sys.stdin.read())"
        with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
            notify = {
                "command": [sys.executable, "-c", copy, str(tmp_path / "notice")],
                "webhook": f"http://127.0.0.1:{server.server_port}/",
            }
            session = session_for(log_in, {"effect": "irreversible"}, approval={"notify": notify})
            parked = session.call("log_in", {"user": "$(x)", "password": "hunter22"}, wait=False)
            server.handle_request()
        for thread in threading.enumerate():
            if thread.name == "gateway-notify":
                thread.join()
        assert posted == [json.loads((tmp_path / "notice").read_text())]
        assert posted[0]["id"] == parked.id
        assert posted[0]["args"] == {"user": "$(x)", "password": "[masked]"}
