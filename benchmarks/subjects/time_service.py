"""One client's calls through `gateway serve`, and to a PostgreSQL server, all on loopback."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

from benchmarks.subjects import job, time_gateway
from tests.server import harness
from tests.store import server

ENTRIES = {"read": time_gateway.READ, "write": time_gateway.WRITE}


@contextlib.contextmanager
def _postgres():
    os.environ["GATEWAY_KEY"] = server.KEY
    with server.Server() as running:
        yield running.new_store()


def library(folder, work):
    with _postgres() as store:
        yield from time_gateway.read(folder, ENTRIES[work], store=store)


def _policy(folder, entry):
    others = (f"def tool_{number}(n: int):\n    return n\n" for number in range(19))
    (folder / "shop.py").write_text("\n".join((inspect.getsource(job.refund), *others)))
    top = {"sources": [{"python": "shop.py"}], "defaults": {"sandbox": "none"}}
    return time_gateway.policy_file(folder, {"refund": entry}, **top)


def http(folder, work, postgres):
    def call(args):
        # As a careful client sends them: only an effect needs a key against repeats.
        key = {"Idempotency-Key": args["order_id"]} if work == "write" else {}
        body = json.dumps({"tool": "refund", "args": args}).encode()
        connection.request("POST", "/v1/calls", body, {"Authorization": f"Bearer {token}", **key})
        return json.load(connection.getresponse())["value"]

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(_postgres()) if postgres else str(folder / "store")
        os.environ["GATEWAY_STORE"], policy = store, _policy(folder, ENTRIES[work])
        node = stack.enter_context(harness.process(policy, "--rate", 100_000))
        create = [sys.executable, "-m", "gateway", "tokens", "create", policy, "--agent", "bench"]
        token = subprocess.check_output(create, text=True).strip()
        connection = HTTPConnection(urlsplit(node.url).netloc)
        with contextlib.closing(connection):
            yield from job.refunds(call)
