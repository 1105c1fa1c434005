import asyncio
import json

import job
from edictum import Edictum, EdictumDenied, FileAuditSink


def rule(id, tool, when, action="block"):
    then = {"action": action, "message": id}
    return {"id": id, "type": "pre", "tool": tool, "when": when, "then": then}


def guard(folder, tools):
    rules = [
        rule("too-large", "refund", {"args.amount": {"gt": 1000}}),
        rule(
            "large",
            "refund",
            {"all": [{"args.amount": a} for a in ({"gt": 100}, {"lte": 1000})]},
            "ask",
        ),
        rule("email", "refund", {"not": {"args.email": {"ends_with": "@example.com"}}}),
        *(rule(f"other-{i}", f"tool_{i}", {"args.n": {"gt": 10}}) for i in range(tools - 1)),
    ]
    ruleset = {"apiVersion": "edictum/v1", "kind": "Ruleset", "metadata": {"name": "benchmark"}}
    ruleset |= {"defaults": {"mode": "enforce"}, "rules": rules}
    sink = FileAuditSink(folder / "audit.jsonl")
    return Edictum.from_yaml_string(json.dumps(ruleset), audit_sink=sink)


def check(tools):
    def prepare(folder):
        one = guard(folder, tools)
        return lambda args: one.evaluate("refund", args).decision == "allow"

    return prepare


def call(folder):
    one, loop = guard(folder, 20), asyncio.new_event_loop()

    def work(args):
        try:
            # A session for each call, since one is capped at 200.
            call = one.run("refund", args, job.refund, session_id=args["order_id"])
            return loop.run_until_complete(call)
        except EdictumDenied:
            return False

    return work


job.serve({"check 20": check(20), "check 1000": check(1000), "read": call, "async read": call})
