"""Times the Claude Code hook beside avakill's: the whole process, as Claude Code waits for it.

The two take turns, so that the machine's noise falls on both alike.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import run

ROOT = run.HERE.parent
TARGET = 10
run.PEERS["avakill"] = "avakill==1.2.0"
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


def event(kind, command, folder, number):
    fields = {"hook_event_name": kind, "session_id": "bench", "cwd": str(folder)}
    fields |= {"tool_name": "Bash", "tool_input": {"command": command}}
    return json.dumps(fields | {"tool_use_id": f"toolu_{number}"})


def timed(command, text, env):
    """The seconds that it took, and whether it let the call through."""
    start = time.perf_counter()
    done = subprocess.run(
        command, input=text, env=env, cwd=env["HOME"], capture_output=True, text=True
    )
    return time.perf_counter() - start, done.returncode == 0 and '"deny"' not in done.stdout


def measure(folder, env, gateway, rounds):
    ours = [gateway, "hook", "claude-code", shutil.copy(ROOT / "policies/claude-code.yaml", folder)]
    theirs = [run.peer_python("avakill").with_name("avakill-hook-claude-code")]
    project = folder / "project"
    project.mkdir()
    secret = event("PreToolUse", "cat .env", project, "first")
    first, allowed = timed(ours, secret, env)
    assert not allowed
    assert not timed(theirs, secret, env)[1]
    steps = {
        "gateway": (ours, "PreToolUse"),
        "report": (ours, "PostToolUse"),
        "avakill": (theirs, "PreToolUse"),
        "python": ([sys.executable, "-c", "pass"], ""),
    }
    samples = {name: [] for name in steps}
    for number in range(rounds):
        for name, (command, kind) in steps.items():
            seconds, allowed = timed(command, event(kind, f"ls a{number}", project, number), env)
            assert allowed
            samples[name].append(seconds)
    return {name: statistics.median(all) * 1e3 for name, all in samples.items()}, first * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(ROOT / "gateway", quiet=1)
    gateway = Path(sysconfig.get_path("scripts"), "gateway")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "avakill.yaml").write_text(AVAKILL_POLICY)
        env = run.QUIET | dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), scratch)
        env |= {"PATH": os.environ["PATH"], "AVAKILL_POLICY": str(folder / "avakill.yaml")}
        try:
            millis, first = measure(folder, env, gateway, rounds)
        finally:
            subprocess.run([gateway, "hook", "stop"], env=env, check=True, capture_output=True)
    ours, theirs = millis["gateway"], millis["avakill"]
    print("| Work | Gateway | Peers | Against the fastest | Target |\n|---|---|---|---|---|")
    print(
        f"| Claude Code hook, whole process | {ours:.1f} ms | avakill {theirs:,.0f} ms "
        f"| {theirs / ours:.1f}× | {TARGET}× |"
    )
    print(
        f"\nA report after the call: {millis['report']:.1f} ms. The first event, which starts the "
        f"background process: {first:,.0f} ms. Bare Python: {millis['python']:.1f} ms."
    )


if __name__ == "__main__":
    main()
