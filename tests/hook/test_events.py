"""Hook events, given to the daemon's service in this process."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Answer, Gateway
from tests.hook.stage import answering, post, said, statuses, verdict
from tests.support import eventually, logged_calls, records

BASH = {"Bash": {"effect": "write"}}
ASKS = {"Bash": {"effect": "irreversible", "rules": [{"deny": 'args.command == "never"'}]}}
PAY = {"mcp__shop__pay": {"effect": "write", "spend": {"money": "args.amount"}}}
MONEY = {"money": {"limit": 100, "per": "day"}}
LS = {"command": "ls"}


def batch(stage, event, response, **marks):
    """With `marks`, there is a transcript, whose entry for the call has them."""
    call, path = {"tool_use_id": event["tool_use_id"]}, stage.home / "batch.jsonl"
    if marks:
        path.write_text(json.dumps({"message": {"content": [call]}, **marks}))
    ended = [call | {"tool_response": response}]
    return stage.event("PostToolBatch", tool_calls=ended, transcript_path=str(path))


def test_a_call_is_recorded_before_it_runs_and_settled_by_its_report(stage):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    assert stage.send(event) == (0, "{}\n", "")
    assert statuses() == ["running"]
    assert stage.send(post(event, {"stdout": "a.txt"})) == (0, "", "")
    (call,) = logged_calls()
    assert (call["status"], call["session"], call["isolation"]) == ("ok", "s1", "none")
    assert (call["args"], call["result"]) == (LS, {"stdout": "a.txt"})
    assert call["call_id"] == event["tool_use_id"]


@pytest.mark.parametrize(
    ("tool", "args", "status", "words"),
    [
        ("Bash", {"command": "never"}, "denied", "never"),
        ("Write", {"file_path": "a", "content": ""}, "denied", "no tool `Write`"),
        ("Bash", {"comand": "ls"}, "invalid", "Did you mean `command`"),
        ("Bash", {"command": "ls\0rm"}, "invalid", "NUL"),
        ("Bash", {"command": "ls", "timeout": float("nan")}, "invalid", "finite"),
        ("\x1b[2J", {}, "denied", "\\x1b[2J"),
    ],
)
def test_a_refusal_blocks_with_its_reason(stage, tool, args, status, words):
    stage.write_policy(ASKS)
    response = stage.send(stage.pre(tool, args))
    assert (response.code, said(response)["permissionDecision"]) == (2, "deny")
    assert words in response.stderr
    assert statuses() == [status]


def test_a_repaired_argument_is_what_runs(stage):
    stage.write_policy(BASH)
    response = stage.send(stage.pre("Bash", {"command": "ls", "timeout": "500"}))
    assert verdict(response) == "pass"
    assert said(response)["updatedInput"] == {"command": "ls", "timeout": 500}


def test_the_policy_can_declare_an_argument_that_claude_code_has_gained(stage):
    schema = {"properties": {"shell": {"type": "string"}}}
    stage.write_policy({"Bash": {"effect": "write", "schema": schema}})
    assert stage.play("Bash", {"command": "ls", "shell": "zsh"}) == "pass"


def test_relative_paths_start_at_each_calls_own_folder(stage):
    rule = {"require": 'only_touches(args.command, "project")'}
    stage.write_policy({"Bash": {"effect": "write", "rules": [rule]}})
    folders = [stage.project, stage.home] * 8
    with ThreadPoolExecutor(4) as pool:
        stage.play("Bash", LS)
        verdicts = pool.map(lambda cwd: stage.play("Bash", LS, cwd=str(cwd)), folders)
    assert list(verdicts) == ["pass", "deny"] * 8


def test_a_budget_holds_for_parallel_calls_and_is_shared_by_name(stage):
    stage.write_policy(PAY, budgets=MONEY)
    assert stage.play("mcp__shop__pay", {"amount": 10}) == "pass"
    events = [stage.pre("mcp__shop__pay", {"amount": 20}, session_id=f"s{n}") for n in range(9)]
    with ThreadPoolExecutor(9) as pool:
        assert sorted(map(verdict, pool.map(stage.send, events))) == ["deny"] * 5 + ["pass"] * 4

    def pay(amount: int):
        return amount

    entry = {**PAY["mcp__shop__pay"], "sandbox": "none"}
    other = {"version": 1, "name": "test", "budgets": MONEY, "tools": {"pay": entry}}
    with Gateway(other, tools=[pay]) as gateway:
        results = [gateway.session().call("pay", {"amount": n}).status for n in (11, 10)]
    assert results == ["over_budget", "ok"]


def test_an_id_that_is_used_again_is_charged_again(stage):
    stage.write_policy(PAY, budgets=MONEY)
    event = stage.pre("mcp__shop__pay", {"amount": 40})
    assert [verdict(stage.send(event)) for _ in range(3)] == ["pass", "pass", "deny"]


def test_the_real_cost_is_read_from_an_mcp_result(stage):
    spend = {"money": {"amount": 90, "actual": "result.cost"}}
    stage.write_policy({"mcp__shop__pay": {"effect": "write", "spend": spend}}, budgets=MONEY)
    response = [{"type": "text", "text": '{"cost": 4}'}]
    assert [stage.play("mcp__shop__pay", {}, response) for _ in range(4)] == ["pass"] * 3 + ["deny"]


@pytest.mark.parametrize(
    ("ending", "status", "charged"),
    [
        (lambda s, e: post(e, hook_event_name="PostToolUseFailure", error="No."), "error", 60),
        (lambda s, e: post(e, hook_event_name="PostToolUseFailure", is_interrupt=1), "unknown", 60),
        (lambda s, e: batch(s, e, "You haven't granted it yet."), "unknown", 60),
        (lambda s, e: batch(s, e, "No.", toolDenialKind="permission-rule"), "denied", 0),
        (lambda s, e: s.event("Stop"), "unknown", 60),
        (lambda s, e: s.event("SessionEnd"), "unknown", 60),
        (lambda s, e: post(e, "\ud800\0"), "ok", 60),
        (lambda s, e: post(e, "x" * 17_000_000), "ok", 60),
    ],
)
def test_how_a_call_ends(stage, ending, status, charged):
    stage.write_policy(PAY, budgets=MONEY)
    event = stage.pre("mcp__shop__pay", {"amount": 60})
    stage.send(event)
    assert stage.send(ending(stage, event)).code == 0
    assert statuses() == [status]
    assert stage.play("mcp__shop__pay", {"amount": 101 - charged}) == "deny"
    assert stage.play("mcp__shop__pay", {"amount": 100 - charged}) == "pass"


@pytest.mark.parametrize(
    ("marks", "status"),
    [
        ({"toolDenialKind": "user-rejected", "toolDenialBeforeRun": True}, "denied"),
        ({"toolDenialKind": "user-rejected", "toolCallEnded": "stopped_during_run"}, "unknown"),
        ({"toolUseResult": {"toolDenialKind": "quoted", "toolDenialBeforeRun": True}}, "running"),
    ],
)
def test_the_transcript_tells_a_refusal_from_an_interruption(stage, marks, status):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    stage.send(event)
    entry = json.dumps({"message": {"content": [{"tool_use_id": event["tool_use_id"]}]}, **marks})
    (stage.home / "t.jsonl").write_text(f"{entry}\n{entry[:-3]}")
    stage.send(stage.event("UserPromptSubmit", transcript_path=str(stage.home / "t.jsonl")))
    assert statuses() == [status]


@pytest.mark.parametrize("agent", [{}, {"agent_id": "a1"}])
@pytest.mark.parametrize(
    ("marks", "response", "status"),
    [
        ({}, "Paid 60.", "unknown"),
        ({"toolDenialKind": "permission-rule"}, "`git rebase --abort` was denied.", "denied"),
        ({"toolDenialKind": "user-rejected"}, "mcp__shop__cancel was not granted.", "denied"),
        ({"toolDenialKind": "user-rejected"}, "[Request interrupted by user]", "unknown"),
    ],
)
def test_an_unreported_call_is_refunded_only_if_refused(stage, agent, marks, response, status):
    stage.write_policy({"mcp__shop__cancel": {"effect": "write"}})
    event = stage.pre("mcp__shop__cancel", {}, **agent)
    stage.send(event)
    path = stage.home / ("t/subagents/agent-a1.jsonl" if agent else "t.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = {"message": {"content": [{"tool_use_id": event["tool_use_id"]}]}, **marks}
    path.write_text(json.dumps(entry))
    where = {"transcript_path": str(stage.home / "t.jsonl"), **agent}
    stage.send(batch(stage, event, response) | where)
    assert statuses() == [status]


def test_spend_is_kept_if_a_report_may_have_been_lost(stage):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    stage.send(event)
    stage.send(json.dumps(post(event)).encode()[:-9])
    stage.send(batch(stage, event, "a.txt"))
    assert statuses() == ["unknown"]
    assert stage.play("Bash", LS, session_id="s2") == "ask"


def test_a_stop_settles_only_that_agents_calls(stage):
    stage.write_policy(BASH)
    stage.send(stage.pre("Bash", LS, agent_id="helper"))
    stage.send(stage.pre("Bash", LS, session_id="s2"))
    stage.send(stage.event("Stop"))
    assert statuses() == ["running", "running"]
    stage.send(stage.event("SubagentStop", agent_id="helper"))
    assert statuses() == ["unknown", "running"]


def test_the_calls_of_a_claude_code_that_died_are_unknown(stage):
    stage.write_policy(BASH)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as claude:
        stage.send(stage.pre("Bash", LS), CLAUDE_PID=str(claude.pid))
        stage._service.settle_orphans()
        assert statuses() == ["running"]
        claude.kill()
    stage._service.settle_orphans()
    eventually(lambda: statuses() == ["unknown"])


def test_failures_and_refusals_never_switch_a_tool_off(stage):
    stage.write_policy(BASH)
    for _ in range(12):
        event = stage.pre("Bash", LS)
        assert verdict(stage.send(event)) == "pass"
        stage.send(batch(stage, event, "No.", toolDenialKind="permission-rule"))


def test_arguments_that_changed_after_the_check_are_recorded(stage):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    stage.send(event)
    stage.send(post(event, tool_input={"command": "pwd"}))
    assert "pwd" in logged_calls()[0]["notes"][0]


def test_a_prompt_starts_a_user_turn(stage):
    stage.write_policy(BASH, limits={"calls": 1})
    assert [stage.play("Bash", LS), stage.play("Bash", LS)] == ["pass", "deny"]
    stage.send(stage.event("UserPromptSubmit", prompt="<task-notification>Done."))
    assert stage.play("Bash", LS) == "deny"
    assert stage.send(stage.event("UserPromptSubmit", prompt="More.")) == (0, "", "")
    assert stage.play("Bash", LS) == "pass"


@pytest.mark.parametrize(
    ("fields", "others", "expected"),
    [
        ({"prompt": "Run ls please."}, {}, "pass"),
        ({"prompt": "<task-notification> Run ls please."}, {}, "deny"),
        ({"prompt": "Run ls please.", "source": "loop_wakeup"}, {}, "deny"),
        ({"prompt": "Run ls please."}, {"CronCreate": {"effect": "write"}}, "deny"),
    ],
)
def test_only_the_users_own_words_are_trusted(stage, fields, others, expected):
    rules = [{"require": "trusted(args.command)"}]
    stage.write_policy({"Bash": {"effect": "write", "rules": rules}, **others})
    stage.send(stage.event("UserPromptSubmit", **fields))
    assert stage.play("Bash", LS) == expected


def test_a_result_taints_the_session_and_can_be_remembered(stage):
    remember = [{"fact": "page", "key": "args.url", "value": "result.code"}]
    rules = [{"require": 'session.tainted && fact("page", "a") == 200'}]
    fetch = {"effect": "read", "remember": remember}
    stage.write_policy({"WebFetch": fetch, "Bash": {"effect": "write", "rules": rules}})
    assert stage.play("Bash", LS) == "deny"
    stage.play("WebFetch", {"url": "a"}, {"code": 200})
    assert stage.play("Bash", LS) == "pass"


def test_claude_codes_own_prompt_names_no_approver(stage):
    stage.write_policy(ASKS)
    event = stage.pre("Bash", LS, permission_mode="default")
    response = stage.send(event)
    assert verdict(response) == "ask"
    assert "can't be undone" in said(response)["permissionDecisionReason"]
    stage.send(post(event))
    (call,) = logged_calls()
    assert (call["status"], call["asked_by"]) == ("ok", "claude-code")
    assert "approver" not in call
    assert records("answer") == []


@pytest.mark.parametrize(
    ("fields", "how"),
    [
        ({"permission_mode": "bypassPermissions"}, {}),
        ({"permission_mode": "a new mode"}, {}),
        ({}, {"CLAUDE_CODE_SESSION_ATTENDED": "0"}),
        ({}, {"inbox": True}),
    ],
)
def test_where_claude_code_would_not_prompt_the_request_waits_in_the_store(stage, fields, how):
    stage.write_policy(ASKS)
    answering(Answer(True, by="ann"))
    assert verdict(stage.send(stage.pre("Bash", LS, **fields), **how)) == "allow"
    assert logged_calls()[0]["approver"] == "ann"


def test_claude_codes_own_prompt_cannot_stand_in_for_named_approvers(stage):
    stage.write_policy({"Bash": ASKS["Bash"] | {"approval": {"required": 2}}})
    answering(*(Answer(True, by=name, verified=True) for name in ("lead", "cfo")))
    assert verdict(stage.send(stage.pre("Bash", LS))) == "allow"
    assert logged_calls()[0]["approver"] == "lead, cfo"


def test_an_edit_is_checked_again_and_is_what_runs(stage):
    stage.write_policy(ASKS)
    answering(Answer(True, args={"command": "pwd"}), Answer(True, args={"command": "never"}))
    output = said(stage.send(stage.pre("Bash", LS), inbox=True))
    assert output["updatedInput"] == {"command": "pwd"}
    assert "pwd" in output["additionalContext"]
    assert verdict(stage.send(stage.pre("Bash", {"command": "id"}), inbox=True)) == "deny"


def test_no_answer_a_no_and_a_hook_that_left_all_block(stage):
    stage.write_policy(ASKS | {"Skill": {"effect": "irreversible", "approval": {"timeout": 0.05}}})
    assert verdict(stage.send(stage.pre("Skill", {"skill": "a"}), inbox=True)) == "deny"
    assert verdict(stage.send(stage.pre("Bash", LS), inbox=True, beat=lambda: False)) == "deny"
    answering(Answer(False, reason="Not today."))
    assert "Not today." in stage.send(stage.pre("Bash", LS), inbox=True).stderr
    assert statuses() == ["expired", "expired", "rejected"]


@pytest.mark.parametrize(
    ("entry", "top", "words"),
    [
        ({"sandbox": {"read": ["."]}}, {}, "`sandbox` can't be enforced"),
        ({}, {"defaults": {"sandbox": {}}}, "`sandbox` can't be enforced"),
        ({"timeout": "5s"}, {}, "`timeout` can't be enforced"),
        ({}, {"defaults": {"timeout": "5s"}}, "`timeout` can't be enforced"),
        ({"attempts": 2}, {}, "`attempts` can't be enforced"),
        ({"breaker": {"failures": 2}}, {}, "`breaker` can't be enforced"),
        ({"bind": {"description": '"x"'}}, {}, "`bind` can't be enforced"),
        ({"errors": {"OSError": "transient"}}, {}, "`errors` can't be enforced"),
        ({"rules": [{"withhold": True}]}, {}, "enforce `withhold`"),
        ({}, {"budgets": {"model_usd": {"limit": 1, "per": "day"}}}, "model usage"),
        ({}, {"budgets": {"m": {"limit": 1, "per": "day", "meters": "model"}}}, "model usage"),
        ({}, {"limits": {"steps": 5}}, "`limits.steps`"),
        ({}, {"limits": {"result_length": 500}}, "`limits.result_length`"),
        ({}, {"sources": [{"builtin": "files"}]}, "`sources`"),
        ({}, {"approval": {"timeout": "48h"}}, "wait a day"),
        ({"rules": [{"deny": 'args.comand == "x"'}]}, {}, "`command`"),
    ],
)
def test_what_a_hook_cannot_enforce_does_not_load(stage, entry, top, words):
    stage.write_policy({"Bash": {"effect": "write", **entry}}, **top)
    response = stage.send(stage.pre("Bash", LS))
    assert response.code == 2
    assert words in response.stderr
    assert "policy.yaml:1" in response.stderr


def test_values_that_ask_for_nothing_load(stage):
    stage.write_policy(BASH, defaults={"sandbox": "none", "attempts": 1, "breaker": "none"})
    assert stage.play("Bash", LS) == "pass"


def test_a_misspelt_tool_is_named(stage):
    stage.write_policy({"bash": {"effect": "write"}})
    assert "Did you mean `Bash`?" in stage.send(stage.pre("Bash", LS)).stderr


@pytest.mark.parametrize("running", [False, True])
def test_a_policy_that_breaks_or_goes_blocks_until_it_is_back(stage, running):
    stage.write_policy(BASH)
    event = stage.pre("Bash", LS)
    stage.send(event)
    if not running:
        stage.send(post(event))
    for damage in (lambda: stage.policy.write_text("tools: ["), stage.policy.unlink):
        damage()
        assert [stage.play("Bash", LS), stage.play("Bash", LS)] == ["deny", "deny"]
    assert stage.send(stage.event("UserPromptSubmit")).code == 1
    stage.send(post(event))
    stage.write_policy(BASH, name="renamed")
    assert stage.play("Bash", LS) == "pass"
    assert statuses() == ["ok", "ok"]


def test_records_follow_a_store_that_was_removed(stage, store_path):
    stage.write_policy(BASH)
    stage.play("Bash", LS)
    for path in store_path.parent.glob("*.db*"):
        if path.is_file():
            path.unlink()
    stage.play("Bash", {"command": "pwd"})
    assert [call["args"] for call in logged_calls()] == [{"command": "pwd"}]


@pytest.mark.parametrize(
    ("principal", "expected"), [("dev", "pass"), ("guest", "deny"), ("", "deny")]
)
def test_scopes_come_from_the_principal(stage, principal, expected):
    principals = {"dev": {"scopes": ["shell"]}, "guest": {"scopes": []}}
    stage.write_policy({"Bash": {"effect": "write", "scopes": ["shell"]}}, principals=principals)
    assert verdict(stage.send(stage.pre("Bash", LS), principal=principal)) == expected


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@pytest.mark.slow
def test_no_damaged_event_gets_a_denied_call_through(stage):
    stage.write_policy(ASKS)
    event = stage.pre("Bash", {"command": "never"}, permission_mode="default", agent_id="a")

    @settings(max_examples=150)
    @given(st.dictionaries(st.sampled_from(sorted(event)), JSON, max_size=3), st.binary(max_size=9))
    def check(changes, noise):
        assert stage.send(event | changes).code == 2
        assert stage.send(noise).code == 2

    check()
    assert stage.send(b"[" * 100_000).code == 2


def test_calls_that_have_not_been_reported_count_against_history(stage):
    capped = {"effect": "write", "rules": [{"deny": 'history("Bash") >= 2'}]}
    stage.write_policy({"Bash": capped})
    events = [stage.pre("Bash", {"command": f"ls {number}"}) for number in range(3)]
    assert [verdict(stage.send(event)) for event in events] == ["pass", "pass", "ask"]


def test_an_irreversible_call_asks_while_the_identical_one_is_under_way(stage):
    stage.write_policy({"Bash": {"effect": "irreversible", "rules": [{"allow": "true"}]}})
    assert [verdict(stage.send(stage.pre("Bash", LS))) for _ in range(2)] == ["pass", "ask"]
