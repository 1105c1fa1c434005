"""Makes the stores of format version 1 in this folder, with the release that wrote that format.

    git worktree add ../released acb826f       # then install it in a virtual environment
    cd ../released && .venv/bin/python PATH/TO/make.py

The stores are made in the year 2100, so that nothing in them has expired when a test reads them.
"""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
NOW = 4102488000.0  # noon on 1 January 2100, in UTC
SCHEMA = "fixture_v1"
ANA = {"customer": "ana"}

POLICY = {
    "version": 1,
    "name": "shop",
    "budgets": {
        "daily": {"limit": 100, "per": "day", "by": "context.customer"},
        "each": {"limit": 60, "per": "session"},
        "model": {"limit": 1, "per": "day", "meters": "model"},
    },
    "prices": {"small": {"input": 1000, "output": 1000}},
    "defaults": {"sandbox": "none"},
    "tools": {
        "get_order": {"effect": "read", "remember": [{"fact": "order", "key": "args.id"}]},
        "cancel": {
            "effect": "write",
            "rules": [
                {"require": 'fact("order", args.id).open'},
                {"deny": 'history("cancel", "id", args.id) > 0'},
            ],
        },
        "pay": {
            "effect": "irreversible",
            "rules": [{"allow": "true"}],
            "spend": {"daily": "args.amount", "each": "args.amount"},
        },
        "send": {"effect": "irreversible"},
        "post": {"effect": "write", "rules": [{"deny": "session.tainted && !trusted(args.to)"}]},
    },
}
RESPONSE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "small",
    "content": [{"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {"amount": 1}}],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 10, "output_tokens": 10},
}


def tools(ran, on_pay=lambda amount: None):
    """Each tool that has a side effect adds its name and its argument to `ran`."""

    def get_order(id: str):
        return {"open": True}

    def cancel(id: str):
        ran.append(("cancel", id))

    def pay(amount: int):
        ran.append(("pay", amount))
        on_pay(amount)
        return f"receipt for {amount}"

    def send(to: str):
        ran.append(("send", to))
        return f"sent to {to}"

    def post(to: str):
        ran.append(("post", to))

    return [get_order, cancel, pay, send, post]


def fill(store):
    """Use the store, print the ids that tests need, and die in the middle of a call."""
    from gateway import Gateway
    from gateway.server import calls
    from gateway.server.limits import Limits
    from gateway.server.service import Service
    from gateway.testing import Clock

    def on_pay(amount):
        if amount == 13:
            raise ConnectionError
        if amount == 7:
            print(json.dumps(ids, indent=2), flush=True)
            os._exit(0)

    def ask(to):
        return session.call("send", {"to": to}, call_id=to, wait=False).id

    # An id holds the time at which it was made, and results are dropped by that time.
    real, ahead = time.time_ns, int(NOW * 1e9) - time.time_ns()
    time.time_ns = lambda: real() + ahead
    with Clock("2100-01-01T12:00:00"):
        gateway = Gateway(POLICY, tools=tools([], on_pay), store=store)
        session, approvals = gateway.session(id="chat", context=ANA), gateway.approvals
        session.trust("Write to ana@example.com")
        for id in ("A1", "A2"):
            session.call("get_order", {"id": id})
        assert session.call("cancel", {"id": "A1"}).ok
        assert "receipt for 1" in str(session.handle(RESPONSE))
        ids = {"unknown": session.call("pay", {"amount": 13}, call_id="unknown").id}
        names = ("waiting", "approved", "rejected", "finished", "session grant", "timed grant")
        ids |= {name: ask(name) for name in names}
        approvals.approve(ids["approved"], by="Bo")
        approvals.reject(ids["rejected"], "Not now.", by="Bo")
        approvals.approve(ids["finished"], by="Bo")
        assert session.resume(ids["rejected"]).status == "rejected"
        assert session.resume(ids["finished"]).ok
        # The grants' own calls are left unused, so that the identical call is no repeat.
        approvals.approve(ids["session grant"], grant="session", by="Bo")
        approvals.approve(ids["timed grant"], grant=3600, by="Bo")
        service = Service(gateway._engine, "http://127.0.0.1", Limits())
        ids["secret"], token = service.tokens.create(
            "agent", "till", by="Bo", context={"customer": "cy"}
        )
        ids["keyed"] = calls.make(service, token, None, "pay", {"amount": 3}, "key-1").id
        service.store.upkeep.checkpoint()
        # In PostgreSQL, the records from here on are left in the table `arrivals`.
        ids["paid"] = session.call("pay", {"amount": 20}, call_id="paid").id
        session.call("pay", {"amount": 7}, call_id="running")


def make(store, name):
    command = [sys.executable, __file__, store]
    (HERE / f"{name}.json").write_bytes(subprocess.check_output(command))


def main():
    sys.path.insert(0, os.getcwd())
    from tests.store.server import KEY, Server

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "gateway.db")
        Path(f"{store}.key").write_text(f"{KEY}\n")
        make(store, "sqlite")
        with contextlib.closing(sqlite3.connect(store)) as connection:
            connection.execute("VACUUM")
        for ending in ("", ".key", ".checkpoints"):
            shutil.copyfile(f"{store}{ending}", HERE / f"gateway.db{ending}")
    with Server() as server:
        os.environ["GATEWAY_KEY"] = KEY
        make(f"{server.url}?schema={SCHEMA}", "postgresql")
        command = ["pg_dump", "--inserts", "--no-owner", "--schema", SCHEMA, server.url]
        dump = subprocess.check_output(command, text=True)
        # Comments and psql's own commands are left out, so that any client can run the dump.
        (HERE / "postgresql.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump))


if __name__ == "__main__":
    fill(sys.argv[1]) if sys.argv[1:] else main()
