"""One client calls one small server on stdio: directly, or through a proxy with its log on."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.subjects import job

SERVER = """
import json, sys
fields = {"order_id": {"type": "string"}, "amount": {"type": "number"}, "email": {"type": "string"}}
schemas = {"refund": fields, **{f"tool_{i}": {"n": {"type": "integer"}} for i in range(19)}}
tools = [
    {"name": name, "inputSchema": {"type": "object", "properties": properties}}
    for name, properties in schemas.items()
]
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": tools},
}
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = RESULTS.get(request["method"], {})
        if request["method"] == "tools/call":
            text = "refunded " + request["params"]["arguments"]["order_id"]
            result = {"content": [{"type": "text", "text": text}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def _gateway(folder, server):
    from benchmarks.subjects.time_gateway import READ, policy_file

    policy = policy_file(folder, {"refund": READ})
    return [sys.executable, "-m", "gateway", "mcp", policy, "--store", "store", "--", *server]


def _avakill(folder, server):
    conditions = {"args_match": {"email": ["@example.com"]}}
    rules = [
        {"name": name, "tools": [name], "action": "allow", "conditions": conditions}
        for name in ("refund", *(f"tool_{number}" for number in range(19)))
    ]
    policy = {"version": "1.0", "default_action": "deny", "policies": rules}
    (folder / "policy.yaml").write_text(json.dumps(policy))
    command = [Path(sys.executable).with_name("avakill"), "mcp-proxy", "--log-db", "log.db"]
    command += ["--policy", "policy.yaml"]
    return [*command, "--upstream-cmd", server[0], "--upstream-args", server[1]]


# How each is started, and what it must refuse. avakill's rules can't compare numbers.
PROXIES = {
    None: (lambda _, server: server, ()),
    "gateway": (_gateway, ({"email": "c@example.org"}, {"amount": 5000})),
    "avakill": (_avakill, ({"email": "c@example.org"},)),
}


def read(folder, proxy):
    (folder / "server.py").write_text(SERVER)
    command, forbidden = PROXIES[proxy]
    server, ids = [os.environ["BENCH_PYTHON"], "server.py"], itertools.count(1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command(folder, server), cwd=folder, **pipes)

    def exchange(method, params):
        request = {"jsonrpc": "2.0", "id": next(ids), "method": method, "params": params}
        os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        return json.loads(process.stdout.readline())

    def call(args):
        reply = exchange("tools/call", {"name": "refund", "arguments": args})
        result = reply.get("result", {"isError": True})
        return None if result.get("isError") else result["content"][0]["text"]

    try:
        exchange("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}})
        yield from job.refunds(call, lambda order_id, **_: f"refunded {order_id}", forbidden)
    finally:
        process.stdin.close()
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:  # avakill does not exit when its input ends
            process.kill()
