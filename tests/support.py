"""Helpers that many tests share."""

import contextlib
import contextvars
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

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


def cli(*arguments, input="", cwd=".", env=None):
    """Run a command in this process, and return what `cli_process` would."""
    from gateway.cli.app import run_app

    words = ["gateway", *map(str, arguments)]
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO(input.encode()), "utf-8"),
        "stdout": io.TextIOWrapper(io.BytesIO(), "utf-8"),
        "stderr": io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace"),
    }
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, env or {}, clear=env is not None),
        mock.patch.multiple(sys, argv=words, path=list(sys.path), **streams),
    ):
        known, code = set(sys.modules), 0
        try:
            contextvars.Context().run(run_app)
        except SystemExit as ended:
            code = ended.code or 0
    imported = [name for name in sys.modules.keys() - known if name.startswith("_gateway_source")]
    assert not imported, "This command imports a policy's sources, so use `cli_process`."
    printed = []
    for stream in (streams["stdout"], streams["stderr"]):
        stream.seek(0)
        printed.append(stream.read())
    return subprocess.CompletedProcess(words, code, *printed)


def cli_process(*arguments, input="", **options):
    """Run a command in a new process with no terminal.

    Use it for signals, prompts, imports, work at exit, a policy's Python sources and servers.
    """
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    options = {"input": input, "start_new_session": True, **options}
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
