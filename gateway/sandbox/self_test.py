"""Tests what the sandbox enforces on this machine: a real worker tries to reach our canaries."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import SandboxError
from gateway.base.running import CallInfo, Outcome, Runner
from gateway.sandbox import processes
from gateway.sandbox.permissions import MIB, ConfinedTool, SandboxPermissions
from gateway.sandbox.service import Sandbox

# Each statement succeeds unless the sandbox stops it.
_ATTEMPTS = {
    "Reading a file outside the grants": "open(file).read()",
    "Writing a file outside the grants": "open(file, 'a').close()",
    "Truncating a file outside the grants": "os.truncate(file, 0)",
    "Changing a file's mode": "os.chmod(file, 0o600)",
    "Changing a file's times": "os.utime(file)",
    "TCP connections": "socket.create_connection(('127.0.0.1', tcp), 2)",
    "UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', udp))",
    "Unix sockets": "socket.socket(socket.AF_UNIX).connect(unix)",
    "Signals to the gateway": "os.kill(host, 0)",
    "Memory over the limit": f"bytearray({300 * MIB})",
    "Files over the size limit": f"os.truncate(tempfile.mkstemp()[0], {2 * MIB})",
}
_LIMITS = SandboxPermissions(memory=256 * MIB, file_size=MIB)
NEVER_ENFORCED = (
    "Seeing whether a file exists, and its size and times",
    "Total disk use, across many files",
)


@dataclass(frozen=True)
class SelfTestResult:
    isolation: str
    enforced: dict[str, bool]

    @property
    def confines(self) -> bool:
        return all(self.enforced[name] for name in list(_ATTEMPTS)[:3])


def _attempt(statement: str, **canaries: object) -> bool:
    try:
        exec(statement, {"os": os, "socket": socket, "tempfile": tempfile, **canaries})
    except (OSError, MemoryError):
        return False
    return True


def _leave_a_child() -> None:
    child = subprocess.Popen(["sleep", "20"], start_new_session=True)
    print(child.pid, flush=True)
    child.wait()


def _run(runner: Runner, seconds: float, /, **arguments: object) -> Outcome:
    call = CallInfo("doctor", "doctor", "doctor", 1)
    return run_blocking(runner.run(arguments, call, time.monotonic() + seconds, Caller()))


@contextlib.contextmanager
def _canaries() -> Iterator[dict[str, object]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(f"{folder}/s", family=socket.AF_UNIX),
    ):
        udp.bind(("127.0.0.1", 0))
        Path(folder, "canary").write_text("canary")
        ports = {"tcp": tcp.getsockname()[1], "udp": udp.getsockname()[1]}
        yield {"file": f"{folder}/canary", "unix": f"{folder}/s", "host": os.getpid(), **ports}


def check_machine() -> SelfTestResult:
    """Run the self-test. Raises SandboxError, with the cause, if no worker can be confined."""
    attempts = dict(_ATTEMPTS)
    if sys.platform == "linux":
        attempts["Reading the gateway's environment"] = "open(f'/proc/{host}/environ').read()"
    with contextlib.closing(Sandbox(hidden=[], read_only=[])) as sandbox, _canaries() as canaries:
        runners = sandbox.prepare(
            [
                ConfinedTool("attempt", _attempt, _LIMITS),
                ConfinedTool("hang", _leave_a_child, _LIMITS),
            ]
        )
        enforced = {}
        for name, statement in attempts.items():
            outcome = _run(runners["attempt"], 30, statement=statement, **canaries)
            if outcome.kind not in ("returned", "crashed"):
                raise SandboxError(f"A worker did not answer: {outcome.detail or outcome.failure}.")
            enforced[name] = not outcome.value
        hung = _run(runners["hang"], 1)
        started = hung.output.strip().isdigit()
        child = processes.inspect(int(hung.output)) if started else None
        enforced["Deadlines, for detached children too"] = started and not (child and child.alive)
        enforced["Network grants"] = _opens_one_port(sandbox, canaries)
        return SelfTestResult(
            runners["attempt"].isolation, enforced | dict.fromkeys(NEVER_ENFORCED, False)
        )


def _opens_one_port(sandbox: Sandbox, canaries: dict[str, object]) -> bool:
    permissions = SandboxPermissions(network=(f"127.0.0.1:{canaries['tcp']}",))
    try:
        runner = sandbox.prepare([ConfinedTool("attempt", _attempt, permissions)])["attempt"]
    except SandboxError:
        return False
    return _run(runner, 30, statement=_ATTEMPTS["TCP connections"], **canaries).value is True
