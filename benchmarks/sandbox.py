"""Time `session.call` in a fresh sandbox beside bubblewrap, and look for leaks over many calls.

python benchmarks/sandbox.py           the two speed targets
python benchmarks/sandbox.py --leaks   10,000 calls, some timing out and some crashing
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway import Gateway
from gateway.sandbox import processes

# Seconds between calls, and how many times faster than bubblewrap a call must be.
TARGETS = {"10 ms apart": (0.01, 20), "back to back": (0.0, 8)}
ARGUMENTS = {"order_id": "A7", "amount": 40, "email": "ada@example.com"}
_AS_SCRIPT = (
    "import json, sys; a = json.load(sys.stdin); print(json.dumps({'quoted': a['amount']}))"
)
_SETTLE = 0.5


def quote(order_id: str, amount: int, email: str) -> dict[str, int]:
    """Quote a refund."""
    return {"quoted": amount}


def _time(call: Callable[[], Any], gap: float, count: int) -> list[float]:
    samples = []
    for _ in range(count):
        if gap:
            time.sleep(gap)
        began = time.perf_counter()
        value = call()
        samples.append((time.perf_counter() - began) * 1000)
        if value != {"quoted": ARGUMENTS["amount"]}:
            raise RuntimeError(f"The call returned {value!r}.")
    return samples


def call_in_bubblewrap() -> Any:
    """The same function in a new interpreter, which sees the system and Python, and no network."""
    folders = dict.fromkeys(("/usr", "/lib", "/lib64", "/bin", sys.base_prefix))
    binds = [part for folder in folders for part in ("--ro-bind-try", folder, folder)]
    command = ["bwrap", *binds, "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    command += ["--unshare-all", "--die-with-parent", "--clearenv"]
    command += [os.path.realpath(sys.executable), "-I", "-S", "-c", _AS_SCRIPT]
    done = subprocess.run(command, input=json.dumps(ARGUMENTS), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"bubblewrap failed: {done.stderr.strip()}")
    return json.loads(done.stdout)


def measure_speed(calls: int = 500, rounds: int = 5) -> dict[str, dict[str, float]]:
    """Median milliseconds for each target. The two take turns, so that load falls on both."""
    rules = [{"deny": "args.amount > 1000"}, {"require": 'args.email.endsWith("@example.com")'}]
    policy = {"version": 1, "name": "speed", "tools": {"quote": {"effect": "read", "rules": rules}}}
    results = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Gateway(policy, tools=[quote], store=Path(folder, "store.db")) as gateway,
    ):
        session = gateway.session()

        def call() -> Any:
            return session.call("quote", ARGUMENTS).value

        _time(call, 0, 20)
        for name, (gap, target) in TARGETS.items():
            ours, theirs = [], []
            for _ in range(rounds):
                ours += _time(call, gap, calls // rounds)
                theirs += _time(call_in_bubblewrap, gap, max(1, calls // rounds // 10))
            results[name] = {
                "gateway_ms": statistics.median(ours),
                "gateway_mean_ms": statistics.mean(ours),
                "bubblewrap_ms": statistics.median(theirs),
                "ratio": statistics.median(theirs) / statistics.median(ours),
                "target": target,
            }
    return results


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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--leaks", action="store_true")
    if parser.parse_args().leaks:
        report = measure_leaks()
        for name, figures in report.items():
            print(f"{name:9}{json.dumps(figures)}")
        counted = ("processes", "descriptors", "scratch_folders")
        grew = any(report["late"][key] > report["early"][key] for key in counted)
        return int(grew or any(report["closed"][key] > 0 for key in counted))
    if not shutil.which("bwrap"):
        parser.error("bubblewrap is not installed.")
    results = measure_speed()
    for name, row in results.items():
        print(
            f"{name:13} gateway {row['gateway_ms']:.2f} ms (mean {row['gateway_mean_ms']:.2f})   "
            f"bubblewrap {row['bubblewrap_ms']:.1f} ms   "
            f"{row['ratio']:.1f}x, target {row['target']}x"
        )
    return int(any(row["ratio"] < row["target"] for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
