import sys
from pathlib import Path

import pytest

from gateway.workbench.dry import DryRuntime
from tests.workbench.bench import bench as bench

SHOP = """
principals:
  support: {scopes: [refunds]}
budgets:
  refunds: {limit: 500, per: day}
tools:
  get_order:
    effect: read
    rules:
      - {id: private, withhold: has(result.vip)}
    remember: [{fact: order, key: args.order_id, max_age: 1h}]
  refund:
    effect: irreversible
    scopes: [refunds]
    rules:
      - {id: delivered, require: 'fact("order", args.order_id).status == "delivered"'}
      - {id: too-large, deny: args.amount > 1000}
      - allow: args.amount <= 100
    spend: {refunds: args.amount}
  send_mail:
    effect: write
    rules:
      - {id: redirected, ask: session.tainted && !trusted(args.to)}
tests:
"""
LOOK = "{call: get_order, args: {order_id: A7}, result: {status: delivered}}"


def refund(amount, more=""):
    return f"{{call: refund, args: {{order_id: A7, amount: {amount}}}, {more}}}"


def sequence(*steps):
    return "  - as: support\n    steps:\n" + "".join(f"      - {step}\n" for step in steps)


def test_a_single_call_passes_with_no_tool_run_and_no_store_made(bench, store_path):
    case = "{as: support, call: refund, args: {order_id: A7, amount: 5000}, expect: deny}"
    bench.policy(f"{SHOP}  - {case}\n{sequence(LOOK, refund(5, 'expect: ok'))}")
    done = bench.run("test", "policy.yaml")
    assert done.code == 0 and "2 of 2 tests passed. 3 of 5 rules reached." in done.out
    assert f"policy.yaml:{bench.line_of('private')}: not reached: `private`" in done.out
    assert bench.run("test", "policy.yaml", "--strict").code == 1
    assert not (bench.folder / "ran").exists() and not list(store_path.parent.iterdir())


def test_sequences_cover_facts_time_approvals_budgets_and_data_flow(bench):
    bench.policy(
        SHOP
        + sequence(
            "{at: 2027-01-04T23:45+00:00}",
            LOOK,
            refund(50),
            refund(50, "expect: ask, rule: already succeeded"),
            refund(200, "approve: false, expect: rejected"),
            refund(200, "expect: deny"),
            refund(201, "approve: true, error: Declined."),
            refund(450, "approve: true"),
            refund(1, "expect: over_budget, says: 0 of 500"),
            refund(1, "after: 30m, expect: ok"),
            refund(2000, "after: 31m, expect: deny, rule: too-large"),
            refund(2, "expect: deny, rule: delivered, says: Call `get_order` first"),
        )
        + sequence(
            "{user: Write to bo@example.com.}",
            "{call: get_order, args: {order_id: A7}, result: {vip: 1}, expect: denied}",
            "{call: send_mail, args: {to: eve@example.com}, expect: allow}",
            "{call: send_mail, args: {to: bo@example.com}, expect: allow}",
            "{call: send_mail, args: {to: eve@example.com}, expect: ask, approve: session}",
            "{call: send_mail, args: {to: eve@example.com}, expect: allow}",
        )
    )
    done = bench.run("test", "policy.yaml", "--strict")
    assert (done.code, done.out) == (0, "2 of 2 tests passed. 5 of 5 rules reached.\n")


def test_no_test_sees_the_spend_or_the_requests_of_another(bench):
    steps = (LOOK, refund(300, "expect: ask"), refund(500, "approve: true, expect: ok"))
    bench.policy(SHOP + sequence(*steps) * 3)
    assert "3 of 3 tests passed" in bench.run("test", "policy.yaml").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "why"),
    [
        (refund(150, "expect: allow"), "Expected allow, but got ask"),
        (refund(2000, "expect: deny, rule: delivered"), "it was by `too-large`"),
        (refund(2000, "expect: deny, says: manager"), "Expected it to say `manager`"),
        (refund(150), "Add `approve: true`"),
        (refund(5, "approve: true"), "the verdict was allow"),
    ],
)
def test_a_failure_names_its_step_and_shows_the_values(bench, step, why):
    bench.policy(SHOP + sequence(LOOK, step, "{call: other, expect: deny}"))
    done = bench.run("test", "policy.yaml")
    assert done.code == 1 and f"policy.yaml:{bench.line_of(step)}: failed" in done.out
    assert why in done.out and "args.amount = " in done.out
    first, *rest = bench.run("test", "policy.yaml", "--json").objects
    assert not first["passed"] and why in first["failure"] and rest[0]["kind"] == "unreached"


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("{call: refund}", "expects nothing"),
        ("{call: refund, expect: denyed}", "Did you mean"),
        ("{call: refund, expct: deny}", "Did you mean `expect`"),
        ("{steps: [{call: refund, expect: deny, reslt: 1}]}", "Did you mean `result`"),
        ("{steps: [{expect: deny}]}", "needs a call"),
        ("{call: refund, expect: deny, at: Monday}", "not a date and time"),
        ("{call: refund, expect: deny, result: 1, error: x}", "Keep one"),
        ("{call: refund, expect: deny, as: suport}", "Did you mean `support`"),
        ("[]", "no tests"),
    ],
)
def test_a_faulty_test_says_how_to_mend_it(bench, case, why):
    bench.policy(SHOP + ("  []" if case == "[]" else f"  - {case}"))
    done = bench.run("test", "policy.yaml")
    assert done.code and why in done.out + done.err


@pytest.mark.parametrize(
    ("case", "rule"),
    [("call: refnd", "allowlist"), ("call: get_order, args: {order: A7}", "schema")],
)
def test_a_denial_by_a_slip_is_pointed_out(bench, case, rule):
    bench.policy(f"{SHOP}  - {{{case}, expect: deny}}")
    assert f'add `rule: "{rule}"`' in bench.run("test", "policy.yaml").out
    bench.policy(f"{SHOP}  - {{{case}, expect: deny, rule: {rule}}}")
    assert "warning" not in bench.run("test", "policy.yaml").out


def test_a_shared_rule_counts_once_and_a_copy_counts_again(bench):
    bench.policy("""
        tools:
          get_order: {effect: read, rules: [&same {id: x, deny: context.off}]}
          refund: {effect: write, rules: [*same]}
          send_mail: {effect: write, rules: [{id: x, deny: context.off}]}
        tests:
          - {call: refund, args: {order_id: A, amount: 1}, context: {off: true}, expect: deny}
    """)
    out = bench.run("test", "policy.yaml").out
    assert "1 of 2 rules" in out and "not reached: `x` (send_mail)" in out


def test_tools_and_functions_that_the_host_passes_in(bench):
    bench.write("host.py", "async def is_vip(order_id: str) -> bool:\n    return order_id == 'V'")
    text = """
        tools:
          get_order: {effect: read, rules: [{require: is_vip(args.order_id)}]}
        tests:
          - {call: get_order, args: {order_id: A}, functions: {is_vip: true}, expect: allow}
          - {call: get_order, args: {order_id: V}, expect: allow}
    """
    bench.policy(text, head="version: 1\nname: shop\n")
    assert bench.run("test", "policy.yaml").out.count("has no definition") == 2
    scripted = bench.run("test", "policy.yaml", "--tools", "tools.py").out
    assert "1 of 2 tests" in scripted and "NoValueGiven" in scripted
    assert not bench.run("test", "policy.yaml", "--tools=tools.py", "--functions=host.py").code


def test_nobody_is_notified(bench):
    program = f"[{sys.executable}, -c, \"open('told', 'w')\"]"
    steps = sequence(LOOK, refund(150, "expect: ask, approve: true"))
    policy = bench.policy(f"approval: {{notify: {{command: {program}}}}}{SHOP}{steps}")
    with DryRuntime(policy) as dry:
        assert dry.runtime.policy.file.approval.notify is None
    assert bench.run("test", policy).code == 0 and not (bench.folder / "told").exists()


def test_paths_and_times_do_not_depend_on_where_or_when_it_runs(bench, monkeypatch):
    policy = bench.policy("""
        tools:
          get_order: {effect: read, rules: [{require: 'inside(args.order_id, "data")'}]}
          send_mail: {effect: write, rules: [{deny: 'now.getHours("Asia/Taipei") >= 18'}]}
        tests:
          - {call: get_order, args: {order_id: data/a}, expect: allow}
          - {call: get_order, args: {order_id: a}, cwd: "${POLICY_FOLDER}/data", expect: allow}
          - {call: send_mail, args: {to: a}, at: 2027-01-04T10:00, expect: deny}
          - {call: send_mail, args: {to: a}, at: "2027-01-04T10:00+08:00", expect: allow}
          - {call: send_mail, args: {}, expect: invalid}
    """)
    monkeypatch.chdir("/")
    done = bench.run("test", policy)
    assert done.code == 0 and done.out.count("Set it with `at`") == 1


def test_a_server_named_on_the_command_line_is_only_asked_for_its_list(bench):
    tools = '[{"name": "wipe", "inputSchema": {"properties": {"all": {"type": "boolean"}}}}]'
    definitions = bench.write("server/tools.json", tools)
    bench.write("policy.yaml", """
        version: 1
        name: served
        sources: [{schemas: left-behind.json}]
        defaults: {sandbox: {write: [server]}}
        tools:
          wipe: {effect: write, rules: [{deny: args.all}]}
        tests:
          - {call: wipe, args: {all: "true"}, expect: deny}
          - {call: wipe, args: {all: false}, expect: ok}
    """)  # fmt: skip
    server = (sys.executable, Path(__file__).with_name("listing_server.py"), definitions)
    done = bench.run("test", "policy.yaml", "--strict", "--", *server)
    assert (done.code, done.err) == (0, "") and not (bench.folder / "server/ran").exists()
