"""Times what the MCP proxy adds to a read on stdio, beside avakill's proxy.

One client calls one small server: directly, and through each proxy with its log on. The gateway
confines the server, and checks the amount. avakill does neither: its rules can't compare numbers.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import run
from subjects import job

run.PEERS["avakill"] = "avakill==1.2.0"
SERVER = """
import json, sys
fields = {"order_id": {"type": "string"}, "amount": {"type": "number"}, "email": {"type": "string"}}
names = ["refund", *(f"tool_{i}" for i in range(19))]
schema = {"type": "object", "properties": fields}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": name, "inputSchema": schema} for name in names]},
    "tools/call": {"content": [{"type": "text", "text": "refunded"}]},
}
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = RESULTS.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
OTHERS = [f"tool_{i}" for i in range(19)]
RULES = [
    {"deny": "args.amount > 1000"},
    {"ask": "args.amount > 100"},
    {"require": "args.email.endsWith('@example.com')"},
]
POLICY = {
    "version": 1,
    "name": "benchmark",
    "tools": {
        "refund": {"effect": "read", "rules": RULES},
        **{name: {"effect": "read", "rules": [{"deny": "args.amount > 10"}]} for name in OTHERS},
    },
}
EMAIL = {"args_match": {"email": ["@example.com"]}}
AVAKILL_POLICY = {
    "version": "1.0",
    "default_action": "deny",
    "policies": [
        {"name": name, "tools": [name], "action": "allow", "conditions": EMAIL}
        for name in ("refund", *OTHERS)
    ],
}


class Client:
    def __init__(self, command, folder):
        self._ids = itertools.count(1)
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(folder)} | run.QUIET,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._exchange("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}})

    def _exchange(self, method, params):
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        line = json.dumps(request).encode() + b"\n"
        start = time.perf_counter()
        os.write(self.process.stdin.fileno(), line)
        reply = self.process.stdout.readline()
        return time.perf_counter() - start, reply

    def call(self, **changed):
        params = {"name": "refund", "arguments": job.arguments(**changed)}
        seconds, reply = self._exchange("tools/call", params)
        return seconds, b'"refunded"' in reply

    def close(self):
        self.process.stdin.close()
        try:
            self.process.wait(3)
        except subprocess.TimeoutExpired:  # avakill does not exit when its input ends
            self.process.kill()

    def median(self, seconds, pause):
        samples, until = [], time.perf_counter() + seconds
        while time.perf_counter() < until:
            took, went_through = self.call()
            assert went_through
            samples.append(took)
            if pause:
                time.sleep(pause)
        return statistics.median(samples)


def clients(folder):
    (folder / "server.py").write_text(SERVER)
    (folder / "gateway.yaml").write_text(json.dumps(POLICY))
    (folder / "avakill.yaml").write_text(json.dumps(AVAKILL_POLICY))
    server = [sys.executable, "server.py"]
    ours = [sys.executable, "-m", "gateway", "mcp", "gateway.yaml", "--store", "store", "--"]
    theirs = [run.peer_python("avakill").with_name("avakill"), "mcp-proxy", "--log-db", "log.db"]
    theirs += [
        "--policy",
        "avakill.yaml",
        "--upstream-cmd",
        server[0],
        "--upstream-args",
        server[1],
    ]
    commands = {"direct": server, "gateway": ours + server, "avakill": theirs}
    started = {name: Client(command, folder) for name, command in commands.items()}
    for name in ("gateway", "avakill"):
        assert not started[name].call(email="c1@example.org")[1], f"{name} enforces nothing"
    assert not started["gateway"].call(amount=5000)[1]
    return started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print("| Work | Gateway | Peers | Against the fastest | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        subjects = clients(Path(scratch))
        for title, pause, target in (("back to back", 0, "2×"), ("10 ms apart", 0.01, "")):
            rounds = [
                {name: client.median(0.2, pause) for name, client in subjects.items()}
                for _ in range(options.rounds + 1)
            ][1:]  # the first only warms up
            ours, theirs = (
                statistics.median(one[name] - one["direct"] for one in rounds) * 1e6
                for name in ("gateway", "avakill")
            )
            print(
                f"| MCP stdio, time added to a read, {title} | {ours:,.0f} µs "
                f"| avakill {theirs:,.0f} µs | {theirs / ours:.1f}× | {target} |",
                flush=True,
            )
        for client in subjects.values():
            client.close()


if __name__ == "__main__":
    main()
