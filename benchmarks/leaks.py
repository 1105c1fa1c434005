"""Looks for leaks over 10,000 sandboxed calls, of which some time out and some crash."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gateway import Gateway
from gateway.sandbox import processes

_SETTLE = 0.5


def behave(how: str) -> str:
    """Work, litter or crash."""
    if how == "litter":
        tempfile.mkstemp(dir=tempfile.mkdtemp())
        subprocess.Popen(["sleep", "30"], start_new_session=True)
    elif how == "crash":
        os.abort()
    return tempfile.gettempdir()


def hang() -> None:
    """Outlast the deadline."""
    subprocess.run(["sleep", "30"])


def _footprint(scratch_root: Path, others: set[int]) -> dict[str, int]:
    time.sleep(_SETTLE)
    family = [pid for pid in processes.descendants(os.getpid()) if pid not in others]
    found = {pid: item for pid in (os.getpid(), *family) if (item := processes.inspect(pid))}
    return {
        "processes": len(family),
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in found),
        "scratch_folders": len(os.listdir(scratch_root)) if scratch_root.exists() else 0,
        "host_kib": found.pop(os.getpid()).resident // 1024,
        "sandbox_kib": sum(item.resident for item in found.values()) // 1024,
    }


def measure_leaks(calls: int = 10_000) -> dict[str, Any]:
    """What is held after a fifth of the calls, after all of them, and after closing."""
    tools = {"behave": {"effect": "read"}, "hang": {"effect": "read", "timeout": "20ms"}}
    policy = {"version": 1, "name": "leaks", "defaults": {"breaker": "none"}, "tools": tools}
    others = set(processes.descendants(os.getpid()))
    statuses: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        descriptors = len(os.listdir("/proc/self/fd"))
        with Gateway(policy, tools=[behave, hang], store=Path(folder, "store.db")) as gateway:
            session = gateway.session()
            root = Path(session.call("behave", {"how": "work"}).value).parent
            for number in range(1, calls + 1):
                if number % 50 == 1:
                    result = session.call("hang", {})
                else:
                    how = {7: "crash", 17: "litter"}.get(number % 25, "work")
                    result = session.call("behave", {"how": how})
                statuses[result.status] += 1
                if number == calls // 5:
                    early = _footprint(root, others)
            late = _footprint(root, others)
        closed = _footprint(root, others)
    closed["descriptors"] -= descriptors
    return {"statuses": dict(statuses), "early": early, "late": late, "closed": closed}


def main() -> int:
    report = measure_leaks()
    for name, figures in report.items():
        print(f"{name:9}{json.dumps(figures)}")
    counted = ("processes", "descriptors", "scratch_folders")
    grew = any(report["late"][key] > report["early"][key] for key in counted)
    return int(grew or any(report["closed"][key] > 0 for key in counted))


if __name__ == "__main__":
    sys.exit(main())
