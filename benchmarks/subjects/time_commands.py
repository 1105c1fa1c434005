"""Whole processes, timed as whoever starts them waits for them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.subjects import job

AVAKILL_POLICY = """
version: "1.0"
default_action: deny
policies:
  - name: no-secrets
    tools: [Bash, shell_execute]
    action: deny
    conditions: {args_match: {command: [".env"]}}
  - {name: commands, tools: [Bash, shell_execute], action: allow}
"""


def _program(name):
    return Path(sys.executable).with_name(name)


def _output(*command):
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)


def _hook_events(folder, hook, *, report=False):
    (project := folder / "project").mkdir()

    def lets_through(kind, command, id):
        event = {"hook_event_name": kind, "session_id": "bench", "cwd": str(project)}
        event |= {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": id}
        text = json.dumps(event)
        done = subprocess.run(hook, input=text, cwd=folder, capture_output=True, text=True)
        return done.returncode == 0 and '"deny"' not in done.stdout

    job.expect(lets_through("PreToolUse", "cat .env", "first"), False)
    while True:
        id = job.arguments()["order_id"]
        for kind in ("PreToolUse", "PostToolUse")[: 1 + report]:
            seconds, allowed = job.timed(lets_through, kind, f"ls {id}", id)
            job.expect(allowed, True)
        yield seconds


def hook(folder, *, report=False):
    policy = shutil.copy("policies/claude-code.yaml", folder)
    try:
        command = [_program("gateway"), "hook", "claude-code", policy]
        yield from _hook_events(folder, command, report=report)
    finally:
        _output(_program("gateway"), "hook", "stop")


def avakill_hook(folder):
    (folder / "policy.yaml").write_text(AVAKILL_POLICY)
    os.environ["AVAKILL_POLICY"] = str(folder / "policy.yaml")
    return _hook_events(folder, [_program("avakill-hook-claude-code")])


def importing(_folder, statement):
    """The statement alone, without the interpreter's own start."""
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    while True:
        yield float(_output(sys.executable, "-c", script))


def first_call(folder, subject):
    """Whatever an import leaves for later is paid for here."""
    script = f"""
import pathlib, sys
from benchmarks.subjects.time_{subject} import read
next(calls := read(pathlib.Path(sys.argv[1])))
calls.close()
"""
    while True:
        yield job.timed(_output, sys.executable, "-c", script, tempfile.mkdtemp(dir=folder))[0]


def helping(_folder, program):
    while True:
        seconds, text = job.timed(_output, _program(program), "--help")
        job.expect("mcp" in text.lower(), True)
        yield seconds
