"""Helpers that many tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

from gateway import Gateway, Tool
from gateway.audit.calls import calls
from gateway.store import Store

ROOT = Path(__file__).parent.parent


def policy(tools, **top):
    """A policy whose tools run in the host process, so that tests can watch them."""
    return {"version": 1, "name": "test", "defaults": {"sandbox": "none"}, "tools": tools, **top}


def session_for(function, entry=None, *, approver=None, functions=(), context=None, **top):
    """A session with one tool, a read unless `entry` says otherwise."""
    name = function.name if isinstance(function, Tool) else function.__name__
    entries = {name: {"effect": "read", **(entry or {})}}
    gateway = Gateway(
        policy(entries, **top), tools=[function], approver=approver, functions=functions
    )
    return gateway.session(context=context)


def echo(schema, name="echo"):
    return Tool({"name": name, "input_schema": schema}, lambda **arguments: arguments)


def logged_calls(path=None):
    store = Store(path, create=False)
    try:
        return list(calls(store))
    finally:
        store.close()


def records(kind=None, path=None):
    store = Store(path, create=False)
    with store.snapshot() as snapshot:
        bodies = snapshot.rows("SELECT body FROM records ORDER BY position")
    store.close()
    return [r for (body,) in bodies if kind in (None, (r := json.loads(body))["kind"])]


def stored_bytes(store):
    """All that someone who can read the database could see."""
    if isinstance(store, Path):
        return [file.read_bytes() for file in store.parent.iterdir() if file.is_file()]
    from tests.store.server import connect

    with connect(store) as connection:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
        tables = [name for (name,) in connection.execute(sql)]
        return [repr(connection.execute(f"TABLE {name}").fetchall()).encode() for name in tables]


def eventually(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never came true"
        time.sleep(0.02)
    return value


def cli(*arguments, **options):
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def reply(*calls, id="msg_1", stop=None):
    """An Anthropic response that makes these (name, arguments) calls."""
    blocks = [
        {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "content": blocks or [{"type": "text", "text": "Done."}],
        "stop_reason": stop or ("tool_use" if calls else "end_turn"),
        "usage": {"input_tokens": 10, "output_tokens": 10},
    }
