import asyncio
import json

from edictum import Edictum, EdictumDenied, FileAuditSink

from benchmarks.subjects import job


def _rule(id, tool, when, action="block"):
    then = {"action": action, "message": id}
    return {"id": id, "type": "pre", "tool": tool, "when": when, "then": then}


def _text(tools):
    large = {"all": [{"args.amount": {"gt": 100}}, {"args.amount": {"lte": 1000}}]}
    rules = [
        _rule("too-large", "refund", {"args.amount": {"gt": 1000}}),
        _rule("large", "refund", large, "ask"),
        _rule("email", "refund", {"not": {"args.email": {"ends_with": "@example.com"}}}),
        _rule("pages", "document", {"args.pages": {"gt": 10}}),
        *(_rule(f"other-{i}", f"tool_{i}", {"args.n": {"gt": 10}}) for i in range(tools - 2)),
    ]
    ruleset = {"apiVersion": "edictum/v1", "kind": "Ruleset", "metadata": {"name": "benchmark"}}
    return json.dumps(ruleset | {"defaults": {"mode": "enforce"}, "rules": rules})


def guard(folder, text=None):
    sink = FileAuditSink(folder / "audit.jsonl")
    one = Edictum.from_yaml_string(text or _text(20), audit_sink=sink)
    one.limits.max_attempts = one.limits.max_tool_calls = 10**9
    return one


def _allows(one):
    return lambda args: one.evaluate("refund", args).decision == "allow"


def _caller(folder, name, function):
    one = guard(folder)

    async def call(args):
        try:
            return await one.run(name, args, function)
        except EdictumDenied:
            return None

    return call


def _blocking(call):
    loop = asyncio.new_event_loop()
    return lambda args: loop.run_until_complete(call(args))


def check(folder, tools=20):
    return job.decisions(_allows(guard(folder, _text(tools))))


def load(folder, tools):
    text = _text(tools)
    return job.loads(lambda: _allows(guard(folder, text)))


def read(folder):
    return job.refunds(_blocking(_caller(folder, "refund", job.refund)))


def async_read(folder, calls=1):
    return job.awaited(_caller(folder, "refund", job.async_refund), calls)


def sized(folder, **payload):
    from benchmarks.subjects import payloads

    call = _caller(folder, "document", payloads.tool(**payload))
    return payloads.calls(_blocking(call), **payload)
