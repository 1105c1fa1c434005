import asyncio
import itertools
import json

import job

from gateway import Gateway, Tool

RULES = [{"deny": "args.amount > 1000"}, {"require": "args.email.endsWith('@example.com')"}]
ASK = {"ask": "args.amount > 100"}
SPEND = {"spend": {"refunds": "args.amount"}}
PAYMENT = {"effect": "irreversible", "rules": [*RULES, {"allow": "args.amount <= 100"}], **SPEND}
READ = {"effect": "read", "rules": [*RULES, ASK]}
WRITE = READ | {"effect": "write", **SPEND}


def gateway(folder, entry, tools=20, **top):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    others = [
        Tool({"name": f"tool_{i}", "input_schema": schema}, lambda n=0: n) for i in range(tools - 1)
    ]
    filler = {"effect": "read", "rules": [{"deny": "args.n > 10"}]}
    policy = {
        "version": 1,
        "name": "benchmark",
        "defaults": {"sandbox": "none"},
        "tools": {"refund": entry, **{tool.name: filler for tool in others}},
        **top,
    }
    if "spend" in entry:
        policy["budgets"] = {"refunds": {"limit": 1e12, "per": "day"}}
    # From a file, as users have it: the gateway then looks for changes at every call.
    (folder / "policy.yaml").write_text(json.dumps(policy))
    return Gateway(folder / "policy.yaml", tools=[job.refund, *others], store=folder / "store")


def session(*arguments, **top):
    return gateway(*arguments, **top).session()


def check(tools, *, after_a_refund=False):
    def prepare(folder):
        shop = gateway(folder, PAYMENT, tools)
        earlier = shop.session()
        assert earlier.call("refund", job.arguments()).ok  # so that the budget has a row to read
        one = earlier if after_a_refund else shop.session()
        return lambda args: one.check("refund", args).verdict == "allow"

    return prepare


def call(entry):
    def prepare(folder):
        one = session(folder, entry)
        return lambda args: one.call("refund", args).ok

    return prepare


def acall(folder):
    one, loop = session(folder, READ), asyncio.new_event_loop()
    return lambda args: loop.run_until_complete(one.acall("refund", args)).ok


def handle(folder):
    one, ids = session(folder, READ, limits={"steps": 10**9}), itertools.count()

    def work(args):
        response = {
            "id": f"msg_{next(ids)}",
            "type": "message",
            "role": "assistant",
            "model": "claude-haiku-4-5",
            "content": [{"type": "tool_use", "id": "toolu_1", "name": "refund", "input": args}],
            "stop_reason": "tool_use",
            "usage": {"input_tokens": 500, "output_tokens": 50},
        }
        return not one.handle(response)[-1]["content"][0].get("is_error")

    return work


CASES = {
    "check 20": check(20),
    "check 1000": check(1000),
    "check 20 again": check(20, after_a_refund=True),
    "read": call(READ),
    "write": call(WRITE),
    "async read": acall,
    "handle": handle,
}

if __name__ == "__main__":
    job.serve(CASES)
