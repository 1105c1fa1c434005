"""Rules: what they see, how they combine, and that a fault in one denies."""

import asyncio
import itertools
import threading
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import Gateway, PolicyError, SessionError
from tests.support import echo, logged_calls, policy, session_for

SCHEMA = {
    "type": "object",
    "properties": {
        "amount": {"type": "number"},
        "count": {"type": "integer"},
        "email": {"type": "string"},
        "items": {"type": "array"},
        "anything": {},
    },
}


def with_rules(*rules, effect="read", **options):
    return session_for(echo(SCHEMA), {"effect": effect, "rules": list(rules)}, **options)


@pytest.mark.parametrize(
    "rule",
    [
        "args.amount > 100",
        "args.amount == 150",
        "args.amount in [150, 1]",
        "args.amount * 2 == 300",
        "args.amount * 2 > 299.5",
        "2 * args.amount + 1 - 0.5 == 300.5",
        "args.count * 1.5 == 225",
        "args.count * 2 == 300 && args.count % 4 == 2",
        "args.count / 4 == 37.5",
        "args.count * args.amount == 22500",
        "args.anything * 2 == 300",
        "args.amount * context.rate == 75",
        "-args.amount < 0 && args.amount > 6.1e-05",
        "sum([0.1, 0.2]) == 0.3 && sum(args.items) * 2 == 300",
        "args.anything + context.rate == 150.5 && context.rate - args.anything < 0",
        "lists.range(2) == [0, 1] && args.items.sortBy(x, -x)[0] == 150",
        r"'a//007'.matches(r'\ba') && args.email == null && !(args.email != null)",
        "size(args.items) * 0.5 == 0.5",
        "args.items.all(x, x * 2 == 300)",
        "args.items.map(x, x + 0.5)[0] == 150.5",
        "math.abs(args.amount - 200) == 50",
        "math.greatest(args.amount, 3) == 150",
        "args.?email.orValue('none') == 'none'",
        "string(args.count) == '150'",
        "(args.count > 1 ? args.amount : 0) + 1 == 151",
        "now > timestamp('2020-01-01T00:00:00Z') && now - duration('1h') < now",
        "session.principal == null && size(session.scopes) == 0",
    ],
)
@pytest.mark.parametrize("number", [150, 150.0])
def test_numbers_just_work_however_they_are_spelt(rule, number):
    session = with_rules({"require": rule}, context={"rate": 0.5})
    args = {"amount": number, "count": number, "anything": number, "items": [number]}
    assert session.check("echo", args) == ("allow", None, "")


def test_order_never_matters():
    rules = [
        {"id": "small", "allow": "args.amount <= 500"},
        {"id": "large", "ask": "args.amount > 100"},
        {"id": "huge", "deny": "args.amount > 400"},
        {"id": "positive", "require": "args.amount > 0"},
    ]
    expected = {50: ("allow", "small"), 200: ("ask", "large"), 450: ("deny", "huge")}
    for order in itertools.permutations(rules):
        session = with_rules(*order, effect="irreversible")
        for amount, decision in (expected | {-1: ("deny", "positive")}).items():
            assert session.check("echo", {"amount": amount})[:2] == decision


def test_rules_agree_with_plain_python():
    session = with_rules(
        {"allow": "args.amount * args.count <= 100"},
        {"deny": "args.amount > 1000 || !args.email.endsWith('@example.com')"},
        effect="irreversible",
    )

    @given(
        st.integers(-2000, 2000) | st.floats(-1e6, 1e6),
        st.integers(0, 5),
        st.text(max_size=3).filter(lambda t: "\0" not in t),
        st.sampled_from(["@example.com", "@example.com.evil", ""]),
    )
    def agree(amount, count, name, domain):
        args = {"amount": amount, "count": count, "email": name + domain}
        denied = amount > 1000 or not args["email"].endswith("@example.com")
        expected = "deny" if denied else "allow" if amount * count <= 100 else "ask"
        assert session.check("echo", args).verdict == expected

    agree()


@pytest.mark.parametrize("kind", ["deny", "require", "ask", "allow"])
def test_a_rule_on_an_absent_argument_is_never_skipped(kind):
    result = with_rules({kind: "args.amount > 100"}, effect="irreversible").call("echo", {})
    assert result.status == "denied"
    assert "it needs `amount`, which was not given" in result.content
    assert logged_calls()[0]["rule_error"] is True


def test_has_is_false_for_a_default_of_none():
    def send(cc: str | None = None):
        return cc

    session = session_for(send, {"rules": [{"require": "has(args.cc)"}]})
    assert [session.check("send", a).verdict for a in ({}, {"cc": "a"})] == ["deny", "allow"]


@pytest.mark.parametrize(
    "rule",
    [
        {"deny": "args.env == 'prod'"},
        {"deny": "args.env in ['prod']"},
        {"require": "args.env != 'prod'"},
        {"require": "'env' in args"},
        {"require": "args.env != null"},
        {"deny": "args.?env.orValue('prod') == 'prod'"},
    ],
)
def test_a_default_of_none_is_absent_to_every_kind_of_test(rule):
    def deploy(env: str | None = None):
        pass

    session = session_for(deploy, {"rules": [rule]})
    calls = [{}, {"env": None}, {"env": "test"}]
    assert [session.check("deploy", args).verdict for args in calls] == ["deny", "deny", "allow"]


def test_a_null_in_a_free_form_map_is_still_there():
    session = with_rules({"deny": "has(args.anything.role)"})
    assert session.check("echo", {"anything": {"role": None}}).verdict == "deny"


def test_rules_that_differ_only_in_their_spaces_are_both_kept():
    session = with_rules(*({"deny": f"args.email == '{text}'"} for text in ("a b", "a  b")))
    assert {session.check("echo", {"email": text}).verdict for text in ("a b", "a  b")} == {"deny"}


def test_times_cannot_be_ordered_as_text():
    def book(at: datetime):
        pass

    with pytest.raises(PolicyError, match="timestamp"):
        session_for(book, {"rules": [{"deny": "args.at > '2027-01-01T12:00:00Z'"}]})


@pytest.mark.parametrize("by", ["args.?email", "type(args.email)"])
def test_a_key_that_is_not_data_denies(by):
    budgets = {"b": {"limit": 9, "per": "day", "by": by}}
    session = session_for(echo(SCHEMA), {"spend": {"b": 1}}, budgets=budgets)
    assert session.call("echo", {"email": "a"}).status == "denied"


def test_rules_see_decimals_as_numbers_and_dates_as_text():
    def pay(amount: Decimal, on: date = date(2027, 1, 2)):
        return repr(amount)

    rules = [{"deny": "args.amount > 100"}, {"require": "args.on.startsWith('2027')"}]
    session = session_for(pay, {"rules": rules})
    assert session.call("pay", {"amount": "99.90"}).value == "Decimal('99.90')"
    assert session.call("pay", {"amount": "100.01"}).status == "denied"
    assert session.call("pay", {"amount": "100.0000000000000000001"}).status == "invalid"


def test_defaults_add_up_and_may_test_for_an_argument():
    def ping():
        return "pong"

    rules = [{"deny": "has(args.amount) && args.amount > 5"}]
    entries = {"echo": {"effect": "read", "rules": [{"deny": "args.count > 1"}]}}
    entries["ping"] = {"effect": "read"}
    tools = [echo(SCHEMA), ping]
    session = Gateway(policy(entries, defaults={"sandbox": "none", "rules": rules}), tools=tools)
    session = session.session()
    calls = [{"amount": 6, "count": 0}, {"amount": 1, "count": 2}, {"amount": 1, "count": 0}]
    assert [session.check("echo", args).verdict for args in calls] == ["deny", "deny", "allow"]
    assert session.call("ping").value == "pong"
    unguarded = {"sandbox": "none", "rules": [{"deny": "args.amount > 5"}]}
    with pytest.raises(PolicyError, match=r"for `ping`.*has\(args.NAME\)"):
        Gateway(policy(entries, defaults=unguarded), tools=tools)


class TestTrapsInCel:
    def test_nul_cannot_cut_a_string_short(self):
        rule = {"require": "args.email.endsWith('@example.com')"}
        cut = "a@example.com\0@evil.test"
        assert with_rules(rule).call("echo", {"email": cut}).status == "invalid"
        with pytest.raises(SessionError, match="NUL"):
            with_rules(rule, context={"email": cut})
        session = with_rules(
            {"require": "owner().endsWith('.com')"}, functions={"owner": lambda: cut}
        )
        assert "NUL" in session.call("echo", {}).content

    @pytest.mark.parametrize("rule", ["double(args.email) > 1", "args.amount / args.amount > 1"])
    def test_nan_cannot_slip_under_a_limit(self, rule):
        result = with_rules({"deny": rule}).call("echo", {"email": "NaN", "amount": 0})
        assert (result.status, "no finite number" in result.content) == ("denied", True)

    def test_too_long_a_loop_denies(self):
        session = with_rules({"deny": "args.items.exists(x, x < 0)"})
        assert session.check("echo", {"items": [1] * 5000}).verdict == "allow"
        assert "10,000 items" in session.check("echo", {"items": [1] * 20_000}).reason

    def test_a_huge_integer_denies_only_where_a_rule_reads_it(self):
        session = with_rules({"deny": "args.amount > 100"})
        assert session.call("echo", {"amount": 2**70}).status == "denied"
        assert session.call("echo", {"amount": 1, "count": 2**70}).value["count"] == 2**70


class TestFunctions:
    def test_sync_and_async_functions_get_plain_values(self):
        async def tier(email):
            return {"limit": Decimal("10.5")} if email == "a" else {"limit": 0}

        def first(items, fallback=None):
            return items[0]

        rules = [{"require": "args.amount <= tier(args.email).limit && first(args.items).a == 1"}]
        session = with_rules(*rules, functions=[tier, first])
        args = {"amount": 10, "email": "a", "items": [{"a": 1}]}
        assert session.call("echo", args).status == "ok"
        assert asyncio.run(session.acall("echo", args | {"email": "b"})).status == "denied"

    @pytest.mark.parametrize("rule", ["risky(1)", "risky(1) == true", "risky(1) || false"])
    @pytest.mark.parametrize("behaviour", ["raises", "hangs", "maybe", "nothing"])
    def test_one_that_fails_denies(self, rule, behaviour):
        release = threading.Event()

        def risky(_):
            if behaviour == "raises":
                raise RuntimeError("postgres://user:hunter2@db")
            if behaviour == "hangs":
                release.wait(30)
            return "maybe" if behaviour == "maybe" else None

        limits = {"function_timeout": "50ms" if behaviour == "hangs" else "30s"}
        result = with_rules({"deny": rule}, functions=[risky], limits=limits).call("echo", {})
        release.set()
        assert result.status == "denied"
        assert "hunter2" not in result.content
        assert logged_calls()[0]["rule_error"] is True

    def test_cel_cannot_absorb_a_failure(self):
        session = with_rules({"require": "boom() || true"}, functions={"boom": lambda: 1 / 0})
        assert "boom() failed: it raised ZeroDivisionError" in session.check("echo", {}).reason

    def test_the_number_of_arguments_is_checked_at_load(self):
        with pytest.raises(PolicyError, match="takes 1 arguments, not 2"):
            with_rules({"deny": "vip(1, 2)"}, functions={"vip": lambda who: True})


class TestScopes:
    @pytest.fixture
    def gateway(self):
        entries = {
            "look": {"effect": "read", "scopes": ["read"]},
            "pay": {"effect": "write", "scopes": ["read", "pay"]},
        }
        principals = {"clerk": {"scopes": ["read", "pay"]}, "guest": {"scopes": ["read"]}}
        tools = [echo({}, "look"), echo({}, "pay"), echo({}, "unlisted")]
        return Gateway(policy(entries, principals=principals), tools=tools)

    def test_each_principal_gets_only_its_own(self, gateway):
        def allowed(session):
            return [name for name in ("look", "pay", "unlisted") if session.call(name).ok]

        assert allowed(gateway.session("clerk")) == ["look", "pay"]
        assert allowed(gateway.session("guest")) == ["look"]
        assert allowed(gateway.session("clerk", scopes=["read"])) == ["look"]
        assert allowed(gateway.session()) == []

    def test_a_child_cannot_pass_its_parent(self, gateway):
        parent = gateway.session("clerk", scopes=["read"])
        assert parent.child().call("pay").status == "denied"
        assert parent.child(scopes=["read", "pay"]).call("pay").status == "denied"
        assert parent.child(scopes=[]).call("look").status == "denied"

    def test_a_session_resumes_only_as_it_was_opened(self, gateway):
        gateway.session("clerk", id="s", scopes=["read"])
        assert gateway.session("clerk", id="s").scopes == {"read"}
        with pytest.raises(SessionError, match="principal"):
            gateway.session("guest", id="s")
        with pytest.raises(SessionError, match="scopes"):
            gateway.session("clerk", id="s", scopes=["read", "pay"])
        with pytest.raises(SessionError, match="Did you mean `clerk`"):
            gateway.session("clerc")

    def test_a_hint_names_only_tools_that_the_session_may_call(self, gateway):
        assert "pay" not in gateway.session("guest").call("paz").content
