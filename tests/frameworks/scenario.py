"""One scenario, and a driver for each way in. test_scenario.py plays it through all of them.

To add a way in, write a function that takes a `Stage`, makes the calls of `stage.turns`, and
returns what the model was told of each, by call id. Register it with `@driver`, naming the cases
that it can't express.
"""

import asyncio
import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gateway import Answer, Gateway
from gateway.adapters.hook.client import VARIABLES
from gateway.adapters.hook.service import Service
from gateway.approval.manager import Approvals
from gateway.store import Store
from tests.adapters import asking
from tests.adapters.loopback import FORMATS, MODELS, ModelServer, calls, says
from tests.frameworks import agents_of, shop


class Call(NamedTuple):
    tool: str
    args: dict
    status: str
    rule: str | None
    told: str  # part of what the model must read
    id: str = ""


def cases(folder, canary):
    """Each is one turn."""

    def refund(amount, *outcome):
        return Call("refund", {"folder": str(folder), "amount": amount}, *outcome)

    def meet(me, other):
        args = {"folder": str(folder), "me": me, "other": other}
        return Call("meet", args, "ok", None, f"Met {other}.")

    return {
        "allow": [Call("get_order", {"order_id": "A7"}, "ok", None, "臺北市")],
        "deny": [refund(5000, "denied", "too-large", "Denied")],
        "invalid": [Call("get_order", {"order_id": ["A8"]}, "invalid", "schema", "order_id")],
        "unknown tool": [Call("erase", {}, "denied", "allowlist", "erase")],
        "reject": [refund(201, "rejected", "effect: irreversible", "")],
        "approve": [refund(200, "ok", "effect: irreversible", "Refunded 200.")],
        "in order": [
            refund(90, "ok", "small", "Refunded 90."),
            refund(80, "over_budget", "budgets.refunds", "Over budget"),
            refund(5, "ok", "small", "Refunded 5."),
        ],
        "over budget": [refund(99, "over_budget", "budgets.refunds", "Over budget")],
        "deadline": [Call("stall", {}, "timeout", None, "Timed out")],
        "parallel": [meet("a", "b"), meet("b", "a")],
        "confined": [Call("peek", {"path": str(canary)}, "error", None, "PermissionError")],
    }


def policy(folder):
    grants = {"write": [str(folder)]}
    return {
        "version": 1,
        "name": "scenario",
        "budgets": {"refunds": {"limit": 295, "per": "session"}},
        "tools": {
            "get_order": {"effect": "read"},
            "refund": {
                "effect": "irreversible",
                "rules": [
                    {"id": "too-large", "deny": "args.amount > 1000"},
                    {"id": "small", "allow": "args.amount < 100"},
                ],
                "spend": {"refunds": "args.amount"},
                "sandbox": grants,
            },
            "stall": {"effect": "read", "timeout": "0.2s"},
            "meet": {"effect": "read", "sandbox": grants},
            "peek": {"effect": "read"},
        },
    }


def decide(args):
    """The person's answer."""
    return args["amount"] == 200


@dataclass
class Stage:
    folder: Path  # the only one that tools may write
    turns: list[list[Call]]
    server: ModelServer
    gateways: list = field(default_factory=list)

    @property
    def policy(self):
        return policy(self.folder)

    def session(self, tools=(), approver=lambda request: decide(request.args)):
        self.gateways.append(Gateway(self.policy, tools=tools, approver=approver))
        return self.gateways[-1].session()

    def write_policy(self, policy):
        path = self.folder.parent / "policy.yaml"
        path.write_text(json.dumps(policy))
        return str(path)

    @contextlib.contextmanager
    def person_at_the_inbox(self):
        store, done = Store(), threading.Event()

        def answer():
            while not done.wait(0.02):
                for request in (inbox := Approvals(store)).list():
                    inbox.answer(request.id, Answer(decide(request.args)))

        person = threading.Thread(target=answer)
        person.start()
        try:
            yield
        finally:
            done.set()
            person.join()
            store.close()

    def script_model(self):
        steps = [calls(*[(call.tool, call.args, call.id) for call in turn]) for turn in self.turns]
        self.server.play(*steps, says("Done."))


class Driver(NamedTuple):
    play: Callable[[Stage], dict]
    cannot: frozenset


DRIVERS = {}


def driver(name, cannot=()):
    def register(play):
        DRIVERS[name] = Driver(play, frozenset(cannot))
        return play

    return register


def handle(format, stage):
    stage.script_model()
    session, client = stage.session(shop.TOOLS), stage.server.client(format)
    messages = list(asking.HELLO)
    for _ in range(len(stage.turns) + 1):
        messages += session.handle(
            asking.ask(client, format, messages, tools=session.tools(format))
        )
    return agents_of.told(stage.server)


def run(format, stage):
    stage.script_model()
    client = stage.server.client(format)
    stage.session(shop.TOOLS).run(client, "Go.", model=MODELS[format], format=format)
    return agents_of.told(stage.server)


def framework(kind, stage, **options):
    stage.script_model()
    # If the framework's own pause is to answer, an approver that was asked would show.
    session = stage.session(approver=None) if "wait" in options else stage.session()
    assert kind(session, stage.server, shop.TOOLS, **options).run(decide=decide) == "Done."
    return agents_of.told(stage.server)


for format in FORMATS:
    driver(f"handle {format}")(functools.partial(handle, format))
    driver(f"run {format}")(functools.partial(run, format))

for name, kind, options in [
    ("tool runner", agents_of.ToolRunner, {}),
    ("tool runner, async stream", agents_of.ToolRunner, {"is_async": True, "stream": True}),
    ("langchain", agents_of.LangChain, {}),
    ("langchain, async pause", agents_of.LangChain, {"is_async": True, "wait": False}),
    ("langgraph, async", agents_of.LangGraph, {"is_async": True}),
    ("langgraph, pause", agents_of.LangGraph, {"wait": False}),
    ("openai agents", agents_of.OpenAIAgents, {}),
    ("openai agents, pause", agents_of.OpenAIAgents, {"wait": False}),
    ("pydantic ai", agents_of.PydanticAI, {}),
    ("pydantic ai, pause", agents_of.PydanticAI, {"wait": False}),
]:
    driver(name)(functools.partial(framework, kind, **options))


def one_by_one(stage, make):
    """For a way in that sees no turns. `make` takes a call and returns its answer."""
    told = {}
    for turn in stage.turns:
        with ThreadPoolExecutor(len(turn) if turn[0].tool == "meet" else 1) as pool:
            told |= zip([call.id for call in turn], pool.map(make, turn), strict=True)
    return told


@driver("wrap")
def wrap(stage):
    def erase() -> None:
        raise AssertionError("It is not in the policy.")

    session = stage.session()
    wrapped = {tool.__name__: session.wrap(tool) for tool in [*shop.TOOLS, erase]}
    return one_by_one(stage, lambda call: str(wrapped[call.tool](**call.args)))


@driver("mcp proxy")
def mcp_proxy(stage):
    from mcp import Client, StdioServerParameters

    policy = stage.write_policy(stage.policy | {"sources": [{"python": shop.__file__}]})
    arguments = ["-m", "gateway", "mcp", policy]
    proxy = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def play():
        async with Client(proxy) as client:
            loop = asyncio.get_running_loop()

            def make(call):
                asked = asyncio.run_coroutine_threadsafe(
                    client.call_tool(call.tool, call.args), loop
                )
                return asked.result().content[0].text

            return await asyncio.to_thread(one_by_one, stage, make)

    with stage.person_at_the_inbox():
        return asyncio.run(play())


@driver("claude code hook", cannot=["deadline", "confined"])
def hook(stage):
    """The driver plays Claude Code, and so runs the tools."""
    policy = stage.policy
    for entry in policy["tools"].values():
        entry.pop("sandbox", None)
        entry.pop("timeout", None)
    # A hook is sent no definitions.
    policy["tools"]["get_order"]["schema"] = {"properties": {"order_id": {"type": "string"}}}
    service = Service(stage.write_policy(policy), "", "")
    variables = dict.fromkeys(VARIABLES, "") | {"CLAUDE_PROJECT_DIR": str(stage.folder)}

    def send(kind, call, **fields):
        event = {"hook_event_name": kind, "session_id": "s1", "cwd": str(stage.folder), **fields}
        event |= {"tool_name": call.tool, "tool_input": call.args, "tool_use_id": call.id}
        return service.answer(json.dumps(event).encode(), variables, True, lambda: True)

    def make(call):
        if (before := send("PreToolUse", call)).code:
            return before.stderr
        result = getattr(shop, call.tool)(**call.args)
        send("PostToolUse", call, tool_response=result)
        return str(result)

    with contextlib.closing(service), stage.person_at_the_inbox():
        return one_by_one(stage, make)
