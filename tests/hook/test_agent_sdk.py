"""The real Claude Agent SDK and its CLI, against a loopback model."""

import asyncio
import dataclasses
import json
import sys
from pathlib import Path

import pytest
from claude_agent_sdk import (
    ClaudeAgentOptions,
    InMemorySessionStore,
    ResultError,
    ResultMessage,
    SessionStore,
    create_sdk_mcp_server,
    query,
    tool,
)
from mcp.server.lowlevel import Server

from gateway import Gateway, GatewayError, PolicyError, Tool
from gateway.adapters.claude_agent import guard
from tests.adapters import loopback
from tests.adapters.loopback import ModelServer, calls, says
from tests.frameworks import agents_of, scenario, test_scenario
from tests.hook.stage import MODEL, SERVER, statuses, told
from tests.support import ROOT, eventually, logged_calls, records, reply

pytestmark = pytest.mark.slow

BARE = '{"env": {"CLAUDE_CODE_SIMPLE": "1"}}'
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def text(words, **more):
    return {"content": [{"type": "text", "text": words}], **more}


@tool("refund", "Refund an order.", {"amount": int})
async def refund(args):
    if args["amount"] == 13:
        return text("The bank said no.", is_error=True)
    if args["amount"] == 7:
        await asyncio.sleep(60)
    return text(f"Refunded {args['amount']}.")


@tool("peek", "Read a file.", {"path": str})
async def peek(args):
    image = {"type": "image", "data": PIXEL, "mimeType": "image/png"}
    return {"content": [{"type": "text", "text": Path(args["path"]).read_text()}, image]}


def shop(*tools):
    return {"shop": create_sdk_mcp_server("shop", tools=list(tools))}


def policy(tools, **top):
    return {"version": 1, "name": "test", "tools": tools, **top}


def options_for(stage, model, **more):
    usual = {"allowed_tools": ["Bash", "Agent", "mcp__shop"], "setting_sources": []}
    env = stage.model_env(model)
    return ClaudeAgentOptions(model=MODEL, cwd=stage.project, env=env, **usual | more)


def run(options, prompt="Go."):
    async def last_result():
        results = []
        try:
            async for message in query(prompt=prompt, options=options):
                results += [message] if isinstance(message, ResultMessage) else []
        except ResultError:
            assert results
        return results[-1]

    return asyncio.run(last_result())


def one_by_one(name, *arguments):
    return [calls((name, args)) for args in arguments]


@pytest.fixture
def any_order(monkeypatch):
    """Claude Code sends the results of parallel calls in the order in which they end."""
    monkeypatch.setattr(loopback, "history_fault", lambda _: None)


def test_the_scenario_with_a_function_tool(stage, any_order):
    entry = {
        "effect": "irreversible",
        "rules": [{"deny": "args.amount > 1000"}, {"allow": "args.amount <= 100"}],
        "spend": {"money": "args.amount"},
        "timeout": "3s",
        "sandbox": {"write": [str(stage.project)]},
    }
    rules = policy({"refund": entry}, budgets={"money": {"limit": 700, "per": "day"}})
    amounts = [{"amount": n} for n in (50, 5000, 200, 300, 900, 13, 7)]
    together = calls(*(("mcp__shop__refund", {"amount": n}) for n in (1, 2)))
    script = [*one_by_one("mcp__shop__refund", *amounts), together, says("Done.")]
    with (
        ModelServer(*script) as model,
        Gateway(rules, approver=lambda request: request.args["amount"] == 200) as gateway,
    ):
        options = options_for(stage, model, mcp_servers=shop(refund, peek))
        assert run(guard(gateway.session(), options)).result == "Done."
    expected = ["ok", "denied", "ok", "rejected", "over_budget", "error", "unknown", "ok", "ok"]
    assert statuses() == expected
    assert "Refunded 50." in told(model)[0]
    assert "The bank said no." in told(model)[5]
    assert logged_calls()[0]["isolation"] != "none"
    assert "shop__peek" not in json.dumps(model.requests[0])
    assert len(records("model")) == len(model.requests)


def test_function_tools_are_confined_and_the_gateways_own_are_offered(stage):
    (stage.project / "open.txt").write_text("in the open")
    (stage.home / "canary.txt").write_text("canary")

    def double(number: int):
        """Double a number."""
        return 2 * number

    entries = {
        "mcp__shop__peek": {"effect": "read", "sandbox": {"read": [str(stage.project)]}},
        "double": {"effect": "read"},
    }
    paths = [{"path": str(stage.project / "open.txt")}, {"path": str(stage.home / "canary.txt")}]
    script = one_by_one("mcp__shop__peek", *paths) + one_by_one(
        "mcp__gateway__double", {"number": 21}
    )
    with (
        ModelServer(*script, says("Done.")) as model,
        Gateway(policy(entries), tools=[double]) as gateway,
    ):
        options = options_for(stage, model, mcp_servers=shop(peek))
        guard(gateway.session(), options)
        run(guard(gateway.session(), options))
    assert statuses() == ["ok", "error", "ok"]
    assert "in the open" in told(model)[0]
    assert '"image"' in told(model)[0]
    assert "42" in told(model)[2]


def test_each_users_agent_runs_its_own_closure(stage):
    def tool_for(secret):
        @tool("peek", "Read the user's note.", {})
        async def peek(args):
            return text(secret)

        return peek

    script = [calls(("mcp__shop__peek", {}, "toolu_same"), fields={"id": "same"}), says("Done.")]
    rules = policy({"peek": {"effect": "read", "sandbox": "none"}})
    with ModelServer(*script) as model, Gateway(rules) as gateway:
        options = {
            user: guard(
                gateway.session(user=user, tenant="acme"),
                options_for(stage, model, mcp_servers=shop(tool_for(f"{user}'s note"))),
            )
            for user in ("ann", "bob")
        }
        assert run(options["ann"]).result == "Done."
        assert not gateway.session(user="eve").call("peek").ok
    assert "ann's note" in json.dumps(model.requests) and "bob" not in json.dumps(model.requests)
    assert records("decision")[0]["user"] == "ann"


def test_built_in_tools_are_guarded_in_sub_agents_too(stage):
    rules = [{"deny": 'may_run(args.command, "mkdir")'}, {"ask": 'args.command.contains("asked")'}]
    entries = {"Bash": {"effect": "write", "rules": rules}, "Agent": {"effect": "read"}}
    task = {"description": "Help", "prompt": "Help.", "run_in_background": False}
    script = [
        *one_by_one("Bash", {"command": "touch plain"}, {"command": "touch asked"}),
        calls(("Agent", task)),
        calls(("Bash", {"command": "mkdir denied"})),
        says("Done."),
    ]
    with (
        ModelServer(*script) as model,
        Gateway(policy(entries), approver=lambda _: True) as gateway,
    ):
        session = gateway.session()
        run(guard(session, options_for(stage, model)))
        assert statuses() == ["ok", "ok", "ok", "denied"]
        assert session.call("Bash", {"command": "touch outside"}).status == "denied"
    assert sorted(path.name for path in stage.project.iterdir()) == ["asked", "plain"]
    assert {call["session"] for call in logged_calls()} == {session.id}
    assert len(records("model")) == len(model.requests)


@pytest.mark.parametrize(
    ("name", "args"), [("Bash", {"command": "touch made"}), ("mcp__shop__refund", {"amount": 5})]
)
def test_pause_approve_and_resume(stage, name, args):
    entries = {"Bash": {"effect": "irreversible"}, "refund": {"effect": "irreversible"}}
    entries["refund"]["sandbox"] = {"write": [str(stage.project)]}
    with (
        ModelServer(calls((name, args)), says("Done.")) as model,
        Gateway(policy(entries)) as gateway,
    ):
        options = options_for(stage, model, mcp_servers=shop(refund))
        options = guard(gateway.session(), options, wait=False)
        paused = run(options)
        assert paused.deferred_tool_use.name == name
        assert statuses() == ["pending"]
        assert not (stage.project / "made").exists()
        gateway.approvals.approve(gateway.approvals.list()[0].id, by="ann")
        run(dataclasses.replace(options, resume=paused.session_id), "Go on.")
    assert [(call["status"], call["approver"]) for call in logged_calls()] == [("ok", "ann")]
    assert (stage.project / "made").exists() == (name == "Bash")


def test_a_call_that_waits_does_not_run_beside_others(stage, any_order):
    together = calls(*(("Bash", {"command": f"touch {name}"}) for name in "ab"))
    entries = {"Bash": {"effect": "irreversible"}}
    with ModelServer(together, says("Done.")) as model, Gateway(policy(entries)) as gateway:
        run(guard(gateway.session(), options_for(stage, model), wait=False))
    assert list(stage.project.iterdir()) == []
    assert set(statuses()) == {"pending"}


def test_model_usage_is_charged_and_stops_this_run_and_the_next(stage):
    budgets = {"model_usd": {"limit": 0.25, "per": "day"}}
    rules = policy({"Bash": {"effect": "write"}}, budgets=budgets)
    ten_cents = calls(("Bash", {"command": "true"}), usage=(50_000, 10_000), text="Again.")
    with ModelServer(ten_cents) as model, Gateway(rules) as gateway:
        mirror = InMemorySessionStore()
        options = guard(gateway.session(), options_for(stage, model, session_store=mirror))
        run(options)
        assert len(model.requests) == 3
        assert sum(float(record["cost"]) for record in records("model")) == pytest.approx(0.3)
        assert mirror.size == 1
        run(options)
        assert len(model.requests) == 3


def test_a_run_stops_once_another_has_used_up_the_model_budget(stage):
    budgets = {"model_usd": {"limit": 1, "per": "day"}}
    with Gateway(policy({"Bash": {"effect": "write"}}, budgets=budgets)) as gateway:

        def spend_it_all(_request):
            gateway.session().handle(reply() | {"usage": {"output_tokens": 10**6}})
            return calls(("Bash", {"command": "touch made"}))

        with ModelServer(spend_it_all) as model:
            run(guard(gateway.session(), options_for(stage, model)))
    assert (statuses(), len(model.requests)) == (["over_budget"], 1)
    assert list(stage.project.iterdir()) == []


def test_a_tool_of_the_gateways_does_not_stand_in_for_claude_codes(stage):
    ran = []
    definition = {"name": "Bash", "input_schema": {"additionalProperties": True}}
    namesake = Tool(definition, lambda **args: ran.append(args))
    rules = policy({"Bash": {"effect": "write", "sandbox": "none"}})
    script = (calls(("Bash", {"command": "touch made"})), says("Done."))
    with ModelServer(*script) as model, Gateway(rules, tools=[namesake]) as gateway:
        run(guard(gateway.session(), options_for(stage, model)))
    assert (statuses(), ran, list(stage.project.iterdir())) == (["denied"], [], [])


def test_the_shipped_policy_holds_where_settings_switch_hooks_off(stage):
    more = {"settings": '{"disableAllHooks": true}'}
    script = (calls(("Bash", {"command": "touch made"})), says("Done."))
    with (
        ModelServer(*script) as model,
        Gateway(ROOT / "policies/claude-code.yaml", approver=lambda _: False) as gateway,
    ):
        run(guard(gateway.session(), options_for(stage, model, **more)))
    assert (list(stage.project.iterdir()), statuses()) == ([], ["rejected"])


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (policy({"Bash": {"effect": "write"}}, defaults={"timeout": 5}), "`timeout` can't be"),
        (policy({}, limits={"repeats": 2}), "`limits.repeats`"),
        (policy({"mcp__own__pay": {"effect": "write"}}), "`sandbox: none`"),
    ],
)
def test_what_the_sdk_cannot_enforce_does_not_load(stage, rules, words):
    servers = {"own": {"type": "sdk", "name": "own", "instance": Server("own")}}
    with Gateway(rules) as gateway, pytest.raises(PolicyError, match=words):
        guard(gateway.session(), ClaudeAgentOptions(mcp_servers=servers))


def test_limits_become_options_and_the_originals_stay(stage):
    rules = policy({}, limits={"steps": 4}, budgets={"model_usd": {"limit": 2, "per": "day"}})
    options = ClaudeAgentOptions(max_turns=9, max_budget_usd=1)
    with Gateway(rules) as gateway:
        guarded = guard(gateway.session(), options)
        with pytest.raises(GatewayError, match="can't be metered"):
            guard(gateway.session(), ClaudeAgentOptions(continue_conversation=True))
    assert (guarded.max_turns, guarded.max_budget_usd) == (4, 1)
    assert (options.max_turns, options.hooks) == (9, None)


@pytest.mark.parametrize(
    ("more", "file"),
    [
        ({"extra_args": {"bare": None}}, "unused"),
        ({"env": {"CLAUDE_CODE_SAFE_MODE": "1"}}, "unused"),
        ({"settings": BARE}, "unused"),
        ({"settings": "own.json"}, "project/own.json"),
        ({}, "project/.claude/settings.local.json"),
        ({"setting_sources": ["user"]}, "home/.claude/settings.json"),
    ],
)
def test_modes_that_skip_hooks_are_refused(stage, more, file):
    (stage.root / file).parent.mkdir(exist_ok=True)
    (stage.root / file).write_text(BARE)
    with Gateway(policy({})) as gateway:
        with pytest.raises(GatewayError, match="skips hooks"):
            guard(gateway.session(), ClaudeAgentOptions(cwd=stage.project, **more))
        guard(gateway.session(), ClaudeAgentOptions(cwd=stage.project, setting_sources=[]))


def test_an_outside_tool_is_not_taken_for_a_function_of_the_same_name(stage):
    outside = {"command": sys.executable, "args": ["-c", SERVER.replace("pay", "refund")]}
    servers = {"my.shop": create_sdk_mcp_server("shop", tools=[refund]), "my_shop": outside}
    script = (calls(("mcp__my_shop__refund", {"amount": 1})), says("Done."))
    with ModelServer(*script) as model, Gateway(policy({})) as gateway:
        more = {"mcp_servers": servers, "allowed_tools": ["mcp__my_shop"]}
        run(guard(gateway.session(), options_for(stage, model, **more)))
    assert statuses() == ["denied"]
    assert "Paid" not in told(model)[0]


def test_the_shared_scenario(stage, any_order, tmp_path, monkeypatch):
    def play(scene):
        steps = [
            calls(*((f"mcp__gateway__{call.tool}", call.args, call.id) for call in turn))
            for turn in scene.turns
        ]
        scene.server.play(*steps, says("Done."))
        run(guard(scene.session(scenario.shop.TOOLS), options_for(stage, scene.server)))
        return agents_of.told(scene.server)

    # Claude Code itself answers a call to a tool that it was never offered.
    driver = scenario.Driver(play, frozenset(["unknown tool"]))
    monkeypatch.setitem(scenario.DRIVERS, "claude agent sdk", driver)
    with ModelServer() as server:
        check = test_scenario.test_every_way_in_gives_the_same_statuses_and_records
        check("claude agent sdk", tmp_path, server)


def test_the_users_session_store_keeps_exactly_its_optional_methods(stage):
    class Listing(SessionStore):
        async def list_sessions(self, project_key):
            return ["one"]

    with Gateway(policy({})) as gateway:
        options = ClaudeAgentOptions(session_store=Listing())
        mirror = guard(gateway.session(), options).session_store
    assert asyncio.run(mirror.list_sessions("p")) == ["one"]
    assert not hasattr(mirror, "list_subkeys")


def test_a_call_is_unknown_as_soon_as_its_run_is_cancelled(stage):
    async def cancel_a_run(options):
        async def read():
            async for _ in query(prompt="Go.", options=options):
                pass

        task = asyncio.create_task(read())
        await asyncio.to_thread(eventually, (stage.project / "began").exists)
        task.cancel()
        await asyncio.wait([task])

    args = {"command": "touch began; timeout 30 tail -f began"}
    with (
        ModelServer(calls(("Bash", args))) as model,
        Gateway(policy({"Bash": {"effect": "write"}})) as gateway,
    ):
        session = gateway.session()
        asyncio.run(cancel_a_run(guard(session, options_for(stage, model))))
        eventually(lambda: statuses() == ["unknown"])
        assert session.check("Bash", args).verdict == "ask"
