"""Finds, measures and kills processes. Each worker is the leader of its own session."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

_HAS_PROC = os.path.exists("/proc/self/stat")
_KILL_TIMEOUT = 2.0


class Process(NamedTuple):
    alive: bool = True
    parent: int = 0
    cpu: float = 0.0  # seconds, including the children that it has waited for
    threads: int = 1
    resident: int = 0


def inspect(pid: int) -> Process | None:
    try:
        if not _HAS_PROC:
            os.getsid(pid)  # on macOS, this fails for a zombie too
            return Process()
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b") ")[2].split()
    except OSError:
        return None
    if len(fields) < 22:
        return None
    threads = int(fields[17])
    return Process(
        # If the main thread has ended, the process looks like a zombie while others run.
        alive=fields[0] not in (b"Z", b"X") or threads > 1,
        parent=int(fields[1]),
        cpu=sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
        threads=threads,
        resident=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
    )


def proportional_memory(pid: int, process: Process) -> int:
    """Return the process's resident bytes, with each shared page divided among its users."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        for line in file:
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) * 1024
    return process.resident


def _all_pids() -> list[int]:
    if _HAS_PROC:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]
    import subprocess

    return [int(pid) for pid in subprocess.check_output(["/bin/ps", "-axo", "pid="]).split()]


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except (OSError, OverflowError):
        return None


def in_session(session: int) -> list[int]:
    return [pid for pid in _all_pids() if session_of(pid) == session]


def descendants(root: int, but_not_under: Collection[int] = ()) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in _all_pids() if _HAS_PROC else ():
        if pid not in but_not_under and (process := inspect(pid)):
            children.setdefault(process.parent, []).append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def kill_all(find: Callable[[], list[int]]) -> bool:
    """Kill the processes that `find` lists until none is alive. Returns False if some survive."""
    give_up = time.monotonic() + _KILL_TIMEOUT
    clean_passes = 0
    pause = 0.0002
    # Require two clean passes: one may miss a child that was forked while its parent was dying.
    while clean_passes < 2:
        living = [pid for pid in find() if (process := inspect(pid)) and process.alive]
        clean_passes = 0 if living else clean_passes + 1
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        if living:
            if time.monotonic() > give_up:
                return False
            time.sleep(pause)
            pause = min(pause * 2, 0.02)
    return True
