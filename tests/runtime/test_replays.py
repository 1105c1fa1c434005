"""What a replay key keeps, and who may have a stored result."""

import itertools
import time

import pytest
from pydantic import Field

from gateway import Answer, Gateway, SessionError, Tool
from gateway.base.running import Outcome
from tests.runtime.scripted import Script, raised, scripted
from tests.support import policy, records, reply, session_for

pytestmark = pytest.mark.both_stores

DONE = Outcome("returned", "done")


class TestRefusals:
    def test_an_open_breaker_does_not_stick_to_the_key(self, call):
        entry = {"attempts": 1, "breaker": {"failures": 1}}
        gateway = scripted(Script(raised(ConnectionError()), DONE), entry)
        session = gateway.session()
        session.call("work")
        assert call(session, "work", call_id="key").rule == "breaker"
        gateway._runtime.breakers.reset()
        assert call(session, "work", call_id="key").ok

    @pytest.mark.parametrize("entry", [{}, {"effect": "irreversible"}])
    def test_a_tool_that_could_not_start_does_not(self, call, entry):
        gateway = scripted(Script(Outcome("not_started", detail="its queue is full"), DONE), entry)
        gateway._runtime.approval_waiter._approver = lambda request: True
        session = gateway.session()
        assert [call(session, "work", call_id="key").status for _ in range(3)] == [
            "denied",
            "ok",
            "ok",
        ]

    def test_a_rule_that_could_not_be_checked_does_not(self):
        answers = [True]

        def is_open() -> bool:
            return answers.pop()

        session = session_for(
            Tool({"name": "look"}, dict), {"rules": [{"require": "is_open()"}]}, functions=[is_open]
        )
        answers.clear()
        assert "could not be checked" in session.call("look", call_id="key").content
        answers.append(True)
        assert session.call("look", call_id="key").ok

    def test_the_policys_own_refusal_does(self):
        gateway = scripted(Script(DONE), {"rules": [{"deny": "!context.open"}]})
        refused = gateway.session(id="s", context={"open": False}).call("work", call_id="key")
        assert (
            gateway.session(id="s", context={"open": True}).call("work", call_id="key") == refused
        )


class Shop:
    """Every session is served the same model response, as by a cache."""

    def __init__(self, effect, *rules):
        self.ran = []

        def order():
            self.ran.append(len(self.ran))
            return {"owner": "ann", "secret": f"canary {self.ran[-1]}"}

        entries = {"order": {"effect": effect, "rules": list(rules)}}
        self.asked = []
        self.gateway = Gateway(policy(entries), tools=[order], approver=self.approve)

    def approve(self, request):
        self.asked.append(request.rule)
        return True

    def told(self, **session):
        _, results = self.gateway.session(**session).handle(reply(("order", {})))
        return results["content"][0]["content"]


@pytest.mark.parametrize("effect", ["read", "write"])
class TestCachedResponses:
    def test_each_user_and_tenant_has_a_result_of_its_own(self, effect):
        shop = Shop(effect)
        people = [{"user": "ann"}, {"user": "bob"}, {"user": "ann", "tenant": "acme"}]
        for _ in range(2):
            for number, who in enumerate(people):
                assert f"canary {number}" in shop.told(**who)
        assert (shop.ran, shop.asked) == ([0, 1, 2], [])

    def test_with_another_context_only_a_read_is_repeated_unasked(self, effect):
        shop = Shop(effect)
        for _ in range(2):
            for number, name in enumerate(["ann", "bob"]):
                assert f"canary {number}" in shop.told(context={"name": name})
        assert shop.asked == ([] if effect == "read" else ["possible repeat"])

    @pytest.mark.parametrize(
        "rule", [{"require": "context.signed_in"}, {"withhold": "!context.signed_in"}]
    )
    def test_todays_rules_are_judged_before_a_stored_result_is_given(self, effect, rule):
        shop = Shop(effect, rule)
        assert "canary" in shop.told(user="ann", context={"signed_in": True})
        told = shop.told(user="ann", context={"signed_in": False})
        assert "canary" not in told and shop.ran == [0]
        assert told.startswith("Denied" if effect == "read" else "The call succeeded, but")

    def test_a_rule_that_the_call_itself_made_true_does_not_hide_its_result(self, effect):
        shop = Shop(effect, {"deny": "history('order') > 0"})
        assert shop.told(id="s") == shop.told(id="s") and shop.ran == [0]


@pytest.mark.parametrize(
    ("maker", "stranger"),
    [
        ({"user": "ann"}, {"user": "bob"}),
        ({"user": "ann"}, {}),
        ({"user": "ann", "tenant": "a"}, {"user": "ann", "tenant": "b"}),
        ({"context": {"name": "ann"}}, {"context": {"name": "bob"}}),
    ],
)
class TestOwners:
    @pytest.fixture
    def gateway(self):
        return scripted(Script(*[DONE] * 3), {"effect": "irreversible"})

    def test_nobody_else_joins_or_resumes_a_call(self, gateway, maker, stranger):
        id = gateway.session(**maker).call("work", wait=False).id
        assert gateway.session(**stranger).call("work", wait=False).id != id
        gateway.approvals.approve(id)
        for _ in ("approved", "finished"):
            with pytest.raises(SessionError, match="another user's"):
                gateway.session(**stranger).resume(id)
            assert gateway.session(**maker).resume(id).ok

    def test_a_timed_grant_covers_nobody_else(self, gateway, maker, stranger):
        ids = [gateway.session(**who).call("work", wait=False).id for who in (maker, stranger)]
        gateway.approvals.answer(ids[0], Answer(True, grant=3600))
        assert [request.id for request in gateway.approvals.list()] == ids[1:]
        verdicts = [gateway.session(**who).check("work").verdict for who in (maker, stranger)]
        assert verdicts == ["allow", "ask"]

    def test_one_owners_outage_opens_the_breaker_for_that_owner_alone(self, maker, stranger):
        entry = {"attempts": 1, "breaker": {"failures": 2}}
        gateway = scripted(Script(*[raised(ConnectionError())] * 3), entry)
        one, other, third = (gateway.session(**who) for who in (maker, stranger, {"user": "cy"}))
        assert [one.call("work").rule for _ in range(3)] == [None, None, "breaker"]
        assert third.check("work").verdict == "allow"
        assert (other.call("work").status, third.check("work").rule) == ("error", "breaker")


@pytest.mark.parametrize("error", [KeyError("A9"), ValueError(), FileNotFoundError()])
def test_an_error_about_the_arguments_opens_no_breaker(error):
    session = scripted(Script(raised(error), DONE), {"breaker": {"failures": 1}}).session()
    assert [session.call("work").status for _ in range(2)] == ["error", "ok"]


@pytest.mark.parametrize(("effect", "held"), [("write", ["ann"]), ("irreversible", ["ann", "bob"])])
def test_whose_identical_call_is_held_after_unknown(effect, held):
    entry = {"effect": effect, "rules": [{"allow": "true"}] if effect == "irreversible" else []}
    gateway = scripted(Script(raised(NameError())), entry)
    assert gateway.session(user="ann", tenant="acme").call("work").status == "unknown"
    for user in ("ann", "bob"):
        rule = gateway.session(user=user, tenant="acme").check("work").rule
        assert (rule == "after unknown") == (user in held)
        assert gateway.session(user=user, tenant="other").check("work").verdict == "allow"


def test_whoever_resumes_a_call_is_judged_before_it_gets_the_result():
    entry = {"effect": "irreversible", "rules": [{"require": "context.signed_in"}]}
    gateway = scripted(Script(DONE), entry)
    id = gateway.session(user="ann", context={"signed_in": True}).call("work", wait=False).id
    gateway.approvals.approve(id)
    result = gateway.session(user="ann", context={"signed_in": False}).resume(id)
    assert (result.status, result.value) == ("ok", None) and "withheld" in result.content
    assert records("repeat")[-1]["withheld_by"] == result.rule


def test_a_session_keeps_its_user_and_passes_it_on():
    budgets = {"calls": {"limit": 1, "per": "month", "by": "session.user"}}
    entry = {"spend": {"calls": 1}, "rules": [{"require": "session.tenant == 'acme'"}]}
    gateway = scripted(Script(DONE, DONE), entry, budgets=budgets)
    child = gateway.session(id="s", user="ann", tenant="acme").child()
    assert (child.user, child.tenant, child.call("work").status) == ("ann", "acme", "ok")
    statuses = [
        gateway.session(user=user, tenant="acme").call("work").status
        for user in ("ann", "bob", None)
    ]
    assert statuses == ["over_budget", "ok", "denied"]
    assert [record.get("user") for record in records("decision")] == ["ann", "ann", "bob", None]
    for names in ({}, {"user": "bob", "tenant": "acme"}, {"user": "ann"}):
        with pytest.raises(SessionError, match="another `user` or `tenant`"):
            gateway.session(id="s", **names)
    for bad in ("", 17, "a\nb"):
        with pytest.raises(SessionError, match="user must be printable text"):
            gateway.session(user=bad)


class TestChangesMeanwhile:
    @pytest.fixture
    def shop(self):
        def choose(cart: str):
            pass

        def buy(cart: str, serial: int = Field(default_factory=itertools.count().__next__)):
            bought.append(cart)

        def start(effect, approver=None):
            remember = [{"fact": "cart", "value": "args.cart"}]
            entries = {
                "choose": {"effect": "write", "remember": remember},
                "buy": {"effect": effect, "bind": {"cart": "fact('cart')"}},
            }
            session = Gateway(policy(entries), tools=[choose, buy], approver=approver).session()
            session.call("choose", {"cart": "a"})
            return session, bought

        bought = []
        return start

    def test_a_retry_is_known_after_the_fact_that_it_is_bound_to_has_changed(self, shop):
        session, bought = shop("write")
        first = session.call("buy", call_id="call")
        session.call("choose", {"cart": "b"})
        assert (session.call("buy", call_id="call"), bought) == (first, ["a"])

    def test_one_approval_is_enough_for_a_call_with_a_default_that_varies(self, shop):
        answers = [False, True]
        session, bought = shop("irreversible", lambda request: answers.pop())
        assert (session.call("buy").status, bought) == ("ok", ["a"])

    def test_a_pending_call_goes_with_the_context_of_its_session(self):
        def statement(name: str):
            return f"canary of {name}"

        entry = {"effect": "irreversible", "bind": {"name": "context.name"}}
        gateway = Gateway(policy({"statement": entry}), tools=[statement])
        id = gateway.session(id="kiosk", context={"name": "ann"}).call("statement", wait=False).id
        kiosk = gateway.session(id="kiosk", context={"name": "bob"})
        ann = gateway.session(context={"name": "ann"})
        assert ann.call("statement", wait=False).id != id
        assert ann.resume(id, wait=False).rule == "owner"
        for status in ("pending", "ok"):
            gateway.approvals.approve(id)
            assert kiosk.resume(id, wait=False).status == status
        with pytest.raises(SessionError):
            ann.resume(id)

    def test_a_refused_call_under_a_key_does_not_hide_one_that_ran(self):
        shop = Shop("write", {"deny": "has(context.barred)"})
        shop.told(user="ann")
        assert "Denied" in shop.told(context={"barred": True})
        shop.told(context={"name": "perhaps ann"})
        assert shop.asked == ["possible repeat"]

    def test_cancelling_after_the_tool_has_ended_does_not_cut_its_checks_short(self):
        class Leaving(Script):
            async def run(self, arguments, call, deadline, caller):
                caller.cancel()
                return DONE

        def is_failure(result) -> bool:
            time.sleep(0.05)
            return False

        tool = Tool({"name": "work"}, dict)
        tool.runner = Leaving()
        entry = {"effect": "write", "failed": "is_failure(result)"}
        assert session_for(tool, entry, functions=[is_failure]).call("work").ok

    def test_a_call_does_not_queue_behind_any_call_that_it_is_inside(self):
        def work(depth: int):
            inner = [child, parent][depth] if depth < 2 else None
            return inner.call("work", {"depth": depth + 1}).value if inner else "innermost"

        parent = session_for(work, {"effect": "write", "timeout": "20s"})
        child = parent.child()
        assert parent.call("work", {"depth": 0}).value == "innermost"


def test_one_tenants_users_do_not_open_the_breaker_for_another_tenant():
    entry = {"attempts": 1, "breaker": {"failures": 2}}
    gateway = scripted(Script(*[raised(ConnectionError())] * 4), entry)
    for user in ("ann", "bob") * 2:
        assert gateway.session(user=user, tenant="acme").call("work").status == "error"
    assert gateway.session(user="ann", tenant="acme").check("work").rule == "breaker"
    assert gateway.session(user="ann", tenant="globex").check("work").verdict == "allow"


class TestRenewedCredentials:
    @pytest.fixture
    def paid(self):
        return []

    @pytest.fixture
    def signed_in(self, paid):
        def pay(key: str, customer_id: str, amount: int):
            paid.append((key, amount))
            if amount == 13:
                raise ConnectionResetError
            return "paid"

        def signed_in(key, customer="C1", **session):
            return gateway.session(context={"key": key, "customer_id": customer}, **session)

        bind = {"key": "context.key", "customer_id": "context.customer_id"}
        entry = {"effect": "irreversible", "bind": bind, "rules": [{"allow": "true"}]}
        with Gateway(policy({"pay": entry}), tools=[pay]) as gateway:
            yield signed_in

    @pytest.mark.parametrize("session", [{"user": "ann"}, {"id": "chat"}])
    def test_a_response_does_not_run_again(self, signed_in, paid, session):
        for key in ("first secret", "second secret"):
            _, results = signed_in(key, **session).handle(reply(("pay", {"amount": 1})))
            assert results["content"][0]["content"] == "paid"
        assert paid == [("first secret", 1)]

    def test_another_user_or_customer_makes_another_call(self, signed_in, paid):
        turn = reply(("pay", {"amount": 1}))
        signed_in("first secret", user="ann").handle(turn)
        signed_in("second secret", user="bob").handle(turn)
        signed_in("third secret", "C2", user="ann").handle(turn)
        signed_in("fourth secret", "C3").handle(turn)
        signed_in("fifth secret", "C3").handle(turn)
        assert len(paid) == 5

    @pytest.mark.parametrize("user", ["ann", "bob"])
    def test_the_hold_after_unknown_stays(self, signed_in, user):
        first = signed_in("first secret", user="ann", tenant="acme").call("pay", {"amount": 13})
        again = signed_in("second secret", user=user, tenant="acme").check("pay", {"amount": 13})
        assert (first.status, again.rule) == ("unknown", "after unknown")
