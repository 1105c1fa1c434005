import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Tool
from gateway.runtime.session import open_session
from gateway.workbench.check_rules import unreachable_rules
from gateway.workbench.dry import DryRuntime, HostInputs
from gateway.workbench.trace import trace_call
from tests.workbench.bench import HEAD
from tests.workbench.bench import bench as bench


def remarks(bench, *options):
    return bench.run("check", "policy.yaml", "--json", *options).objects


def messages(bench, kind):
    return [one["message"] for one in remarks(bench) if one["kind"] == kind]


def test_faults_in_the_format_hide_none_in_the_rules(bench):
    bench.policy("""
        principals:
          support: {scopes: 7}
        budgets:
          refunds: {limit: 500, per: fortnight}
        limits:
          steps:
        tools:
          get_order:
            efect: read
            scopes: [orders]
            rule:
              - deny: args.order == "x"
          refund:
            effect: final
            spend: {refunds: args.amount}
            rules:
              - {deny: true, ask: true}
              - deny:
              - deny: args.amout > 100
              - allow: (args.amount < 5
          send_mail:
        tests:
          - {call: refund}
    """)
    faulty = ["scopes: 7", "fortnight", "steps:", "efect", "rule:", "args.order", "final"]
    faulty += ["ask: true", "amout", "(args", "send_mail", "call: refund"]
    lines = sorted([*map(bench.line_of, faulty), bench.line_of("ask: true") + 1])
    assert [one["line"] for one in remarks(bench)] == lines
    done = bench.run("check", "policy.yaml")
    assert done.code == 1 and "Did you mean `amount`?" in done.out and "13 errors" in done.out


def test_a_source_that_fails_hides_no_other_fault(bench):
    bench.policy("tools: {refund: {effect: write, rules: [{deny: nonsense(1)}]}}")
    bench.write("tools.py", "import missing_package")
    first, second = remarks(bench)
    assert "missing_package" in first["suggestion"] and "nonsense" in second["message"]


def test_a_hook_policy_is_checked_as_a_hook_would_load_it(bench):
    text = "tools:\n  Bash:\n    effect: write\n    timeout: 5s\n    rules: [{deny: args.cmd == 1}]"
    bench.policy(text, head="version: 1\nname: hooked\n")
    first, second = (one["message"] for one in remarks(bench))
    assert "can't be enforced" in first and "no argument `cmd`" in second
    assert [one["kind"] for one in remarks(bench, "--no-hook")] == ["no-definition"]


@pytest.mark.parametrize("text", ["", "- a", "tools: [", "tools: {a: [1]}", "budgets: {a: {}}"])
def test_what_is_hardly_a_policy_gets_an_error(bench, text):
    bench.write("policy.yaml", text)
    done = bench.run("check", "policy.yaml")
    assert (done.code, done.err) == (1, "") and "does not load" in done.out


def test_misuse_is_not_a_finding(bench):
    assert bench.run("check", "absent.yaml").code == 2
    bench.policy("")
    assert "goes after `--`" in bench.run("check", "policy.yaml", "other.yaml").err
    assert "no file absent.py" in bench.run("check", "policy.yaml", "--tools", "absent.py").err


def test_grants_are_judged_against_the_real_store(bench, store_path):
    bench.policy(
        f"tools: {{get_order: {{effect: read, sandbox: {{read: [{store_path.parent}]}}}}}}"
    )
    assert "covers the store" in remarks(bench)[0]["message"]
    assert remarks(bench, "--store", bench.folder / "other.db") == []
    assert not list(store_path.parent.iterdir()) and not (bench.folder / "other.db").exists()


@pytest.mark.parametrize(
    ("rules", "idle"),
    [
        (["deny: args.amount > 100", "ask: args.amount > 200"], [1]),
        (["deny: args.amount > 100", "ask: args.amount >= 100"], []),
        (["deny: args.amount > 5000", "require: args.amount > 0"], [0, 1]),
        (["deny: args.amount > 100 && args.amount < 50"], [0]),
        (["deny: args.amount > 1 && args.amount < 1.01"], []),
        (["deny: has(args.boxes) && args.boxes > 1 && args.boxes < 2"], [0]),
        (["deny: args.boxes > 9"], []),  # it denies a call that leaves `boxes` out
        (["ask: true", "allow: context.vip"], [1]),
        (["deny: false"], [0]),
        (
            [
                "ask: args.speed == 'fast'",
                "deny: args.speed in ['slow']",
                "allow: args.speed != 'fast'",
            ],
            [2],
        ),
        (["deny: args.amount * 2 > 20000", "ask: args.order_id.startsWith('x')"], []),
        (["require: args.order_id == 'A'", "allow: args.order_id == 'B'"], [1]),
    ],
)
def test_unreachable_rules(bench, rules, idle):
    listed = "".join(f"\n      - {rule}" for rule in rules)
    bench.policy(f"tools:\n  refund:\n    effect: irreversible\n    rules:{listed}")
    assert [one["line"] for one in remarks(bench)] == [bench.line_of(rules[at]) for at in idle]


comparisons = st.builds(
    "args.{} {} {}".format,
    st.sampled_from("ab"),
    st.sampled_from(["<", "<=", "==", "!=", ">", ">="]),
    st.integers(-3, 3),
)
conditions = comparisons | st.builds(
    "{} {} !({})".format, comparisons, st.sampled_from(["&&", "||"]), comparisons
)
kinds = st.sampled_from(["deny", "require", "ask", "allow"])


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(kinds, conditions), min_size=1, max_size=4))
def test_no_call_is_ever_decided_by_a_rule_called_unreachable(rules):
    number = {"type": "integer", "minimum": -2, "maximum": 2}
    schema = {"properties": {"a": number, "b": number}, "required": ["a", "b"]}
    listed = [{"id": f"r{at}", kind: text} for at, (kind, text) in enumerate(rules)]
    entry = {"effect": "irreversible", "sandbox": "none", "rules": listed}
    tools = [Tool({"name": "t", "input_schema": schema}, dict)]
    with DryRuntime({"version": 1, "name": "p", "tools": {"t": entry}}, HostInputs(tools)) as dry:
        idle = {f"r{place[3]}" for place, *_ in unreachable_rules(dry.runtime.policy)}
        session, span = open_session(dry.runtime), range(-2, 3)
        trials = [trace_call(session, "t", {"a": a, "b": b}) for a in span for b in span]
    assert idle.isdisjoint(rule for trial in trials for rule in trial.deciding_rules)


def test_scopes_and_facts_that_do_nothing(bench):
    bench.policy("""
        principals:
          clerk: {scopes: [look, spare, senior]}
          payer: {scopes: [pay]}
        tools:
          get_order: {effect: read, remember: [{fact: order}]}
          refund: {effect: write, scopes: [look, pay], rules: [{ask: '"senior" in session.scopes'}]}
    """)
    spare, nobody = messages(bench, "scope")
    assert "`spare`" in spare and "Nobody can call `refund`" in nobody
    assert messages(bench, "unused") == ["No rule reads the fact `order`."]
    assert [bench.run("check", "policy.yaml", *more).code for more in ((), ["--strict"])] == [0, 1]


@pytest.mark.parametrize(
    ("sandbox", "words"),
    [
        ("{read: [/etc]}", "may read all of /etc"),
        ("{read: [private]}", "holds `.env`"),
        ("{write: [data]}", "is a read, but may write"),
        ("{network: ['*']}", "any public host"),
        ("none", "unconfined"),
        ("{read: [data], network: [example.com]}", None),
    ],
)
def test_wide_grants(bench, sandbox, words):
    bench.write("private/.env", "")
    bench.write("data/orders.json", "")
    bench.policy(f"tools: {{get_order: {{effect: read, sandbox: {sandbox}}}}}")
    assert [words in message for message in messages(bench, "wide-grant")] == [True] * bool(words)


def test_weak_definitions_and_a_policy_that_makes_up_for_them(bench):
    nested = {"type": "object", "properties": {"note": {"type": "string"}}}
    fields = {"x": {}, "count": {"type": "integer"}, "lines": {"type": "array", "items": nested}}
    bench.write("tools.json", json.dumps([{"name": "do_it", "parameters": {"properties": fields}}]))
    head = HEAD.replace("python: tools.py", "schemas: tools.json")
    bench.policy("tools: {do_it: {effect: read}}", head)
    assert messages(bench, "weak-definition") == [
        "`do_it` is a vague name.",
        "`do_it` has no description.",
        "`do_it` gives no type for `x`.",
        "`do_it` sets no bound on `count`, `lines`, `lines[].note`.",
    ]
    more = "schema: {properties: {count: {maximum: 5}}}, rules: [{deny: size(args.lines) > 5}]"
    bench.policy(f"tools: {{do_it: {{effect: read, {more}}}}}", head)
    assert len(messages(bench, "weak-definition")) == 3
