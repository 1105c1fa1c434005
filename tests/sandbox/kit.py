import os
import shutil
import subprocess
import sys
import textwrap
import time

import pytest

from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Caller, run_blocking
from gateway.base.running import CallInfo
from gateway.sandbox import processes
from tests.support import eventually

NOBODY = 65534


def policy_for(functions, sandbox, timeout="60s"):
    entry = {"effect": "read", "timeout": timeout, "attempts": 1, "breaker": "none"}
    tools = {function.__name__: {**entry, "sandbox": sandbox} for function in functions}
    return {"version": 1, "name": "test", "tools": tools}


def needs(program, package=None):
    return shutil.which(program) or pytest.skip(f"needs {package or program}")


def is_alive(pid):
    process = processes.inspect(int(pid))
    return bool(process and process.alive)


def family():
    return set(filter(is_alive, processes.descendants(os.getpid())))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def run_script(folder, name="main.py", **env):
    done = subprocess.run(
        [sys.executable, name], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def value_of(result):
    assert result.status == "ok", result.content
    return result.value


def run(runner, seconds=60, caller=None, **arguments):
    call = CallInfo("call", "session", "key", 1)
    return run_blocking(runner.run(arguments, call, time.monotonic() + seconds, caller or Caller()))


async def arun(runner, seconds=60, **arguments):
    call = CallInfo("call", "session", "key", 1)
    with AsyncCaller() as caller:
        return await runner.run(arguments, call, time.monotonic() + seconds, caller)


def child_in(marker):
    eventually(marker.exists)
    return int(marker.read_text())
