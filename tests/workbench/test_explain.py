import json

import pytest

from gateway import Gateway
from tests.support import ROOT
from tests.workbench.bench import bench as bench

SHOP = """
principals:
  support: {scopes: [refunds]}
  guest: {}
budgets:
  refunds: {limit: 500, per: day}
tools:
  get_order:
    effect: read
    sandbox: none
    remember: [{fact: order, key: args.order_id}]
    rules: [{id: late, deny: 'has(context.shift) && now.getHours() >= context.shift.ends'}]
  refund:
    effect: irreversible
    sandbox: none
    scopes: [refunds]
    rules:
      - {id: too-large, deny: args.amount > 1000}
      - {id: delivered, ask: 'known("order", args.order_id) && fact("order", args.order_id).late'}
      - allow: args.amount <= 100 && ["slow"].exists(one, one == args.speed)
    spend: {refunds: args.amount}
  send_mail:
    effect: write
    sandbox: none
    rules: [{id: typed, require: 'trusted(args.to) && size(args.password) > 3'}]
tests:
  - name: a late order
    as: support
    steps:
      - {call: get_order, args: {order_id: A7}, result: {late: false}}
      - {call: refund, args: {order_id: A7, amount: 100}, expect: ok}
"""


def explained(bench, tool, args, *options):
    bench.policy(SHOP)
    principal = () if {"--as", "--after"} & {*options} else ("--as", "support")
    text = args if isinstance(args, str) else json.dumps(args)
    done = bench.run("explain", "policy.yaml", tool, text, "--json", *principal, *options)
    assert (done.code, done.err) == (0, "")
    return done.objects[0]


def rules_of(explanation):
    return {rule["id"]: rule for step in explanation["steps"] for rule in step["rules"]}


@pytest.mark.parametrize(
    ("principal", "tool", "args", "last"),
    [
        ("support", "refund", '{"amount": 9', "parse"),
        ("support", "refnd", {}, "allowlist"),
        ("guest", "refund", {}, "scopes"),
        ("support", "refund", {"order_id": "A7"}, "schema"),
        ("support", "refund", {"order_id": "A7", "amount": 2000}, "rules"),
        ("support", "refund", {"order_id": "A7", "amount": 600}, "budgets"),
        ("support", "refund", {"order_id": "A7", "amount": 150}, "run"),
        ("support", "refund", {"order_id": "A7", "amount": "15"}, "run"),
    ],
)
def test_it_stops_where_the_gateway_does(bench, principal, tool, args, last):
    explanation = explained(bench, tool, args, "--as", principal)
    with Gateway(bench.folder / "policy.yaml") as gateway:
        decision = gateway.session(principal).check(tool, args)
    assert tuple(explanation[key] for key in decision._fields) == decision
    assert explanation["steps"][-1]["step"] == last and not (bench.folder / "ran").exists()


def test_rules_show_the_values_that_they_saw_after_a_test(bench):
    args = {"order_id": "A7", "amount": "50"}
    explanation = explained(bench, "refund", args, "--after", "a late order")
    _, delivered, allow = rules_of(explanation).values()
    assert delivered["line"] == bench.line_of("id: delivered")
    assert delivered["values"]['fact("order", args.order_id).late'] is False
    assert (allow["outcome"], allow["values"]) == (
        "allows",
        {"args.amount": 50, "args.speed": "slow"},
    )
    details = {step["step"]: step["detail"] for step in explanation["steps"]}
    assert "400 left of 500" in details["budgets"]
    assert "By default: speed, boxes. Repaired or converted: amount." in details["schema"]
    unknown = rules_of(explained(bench, "refund", args))["delivered"]["missing"]
    assert "Call `get_order` first" in unknown['fact("order", args.order_id).late']


def test_context_and_time_come_from_options(bench):
    options = ("--context", 'shift:={"ends": 18}', "--at", "2027-01-04T19:00Z")
    late = rules_of(explained(bench, "get_order", {"order_id": "A"}, *options))["late"]
    assert (late["outcome"], late["values"]["now.getHours()"]) == ("denies", 19)


def test_secrets_are_masked_and_text_stays_text(bench):
    args = {"to": "bo\x1b[2J\u202e", "password": "hunter2-hunter2"}
    explanation = explained(bench, "send_mail", args, "--user", "Mail bo")
    assert rules_of(explanation)["typed"]["values"]["trusted(args.to)"] is False
    typed = json.dumps(args)
    out = bench.run("explain", "policy.yaml", "send_mail", "-", "--as=guest", typed=typed).out
    assert "Verdict: deny by `typed`" in out and "\x1b" not in out and "\u202e" not in out
    assert "hunter2" not in out + json.dumps(explanation)


def test_a_hook_policy_gets_the_hooks_context(bench):
    policy = ROOT / "policies/claude-code.yaml"
    out = bench.run("explain", policy, "Read", '{"file_path": "/srv/notes.txt"}').out
    assert f'context.project = "{bench.folder}"' in out and "Claude Code would run it" in out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "Choose a principal"),
        (("--as", "suport"), "Did you mean `support`"),
        (("--after", "late order"), "Did you mean `a late order`"),
        (("--at", "noon"), "not a date and time"),
    ],
)
def test_misuse(bench, options, words):
    bench.policy(SHOP)
    done = bench.run("explain", "policy.yaml", "refund", "{}", *options)
    assert done.code == 2 and words in done.err
