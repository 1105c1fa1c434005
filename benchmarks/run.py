"""Times the gateway beside its peers, each in a process and virtual environment of its own.

Subjects take turns in short rounds, so that the machine's noise falls on all alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PEERS = {"cedarpy": "cedarpy==4.12.2", "edictum": "edictum[yaml]==0.19.0", "tenuo": "tenuo==0.3.3"}
# Each case's description, its peers, and how many times faster than the best the gateway should be.
CASES = {
    "check 20": ("`check`, 20 tools", ("cedarpy", "edictum"), 3),
    "check 1000": ("`check`, 1,000 tools", ("cedarpy", "edictum"), 30),
    "check 20 again": ("`check`, 20 tools, after a refund in the session", (), None),
    "check 20 apart": ("`check`, 20 tools, 5 ms apart", ("cedarpy", "edictum"), None),
    "read": ("`call`, a read, `sandbox: none`", ("tenuo", "edictum"), 3),
    "write": ("`call`, a write with a budget, synced", ("tenuo",), 2),
    "async read": ("`acall`, a read, `sandbox: none`", ("edictum",), 2),
    "handle": ("`handle`, one read, usage priced", (), None),
}
QUIET = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}


def peer_python(name):
    python = HERE / ".peers" / name / "bin/python"
    installed = python.parent.parent / "installed"
    if not installed.exists() or installed.read_text() != PEERS[name]:
        subprocess.run([sys.executable, "-m", "venv", "--clear", installed.parent], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEERS[name]], check=True)
        installed.write_text(PEERS[name])
    return python


class Subject:
    def __init__(self, name):
        self.process = subprocess.Popen(
            [peer_python(name) if name in PEERS else sys.executable, f"time_{name}.py"],
            cwd=HERE / "subjects",
            env=os.environ | QUIET,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def median(self, case, seconds):
        work, apart, _ = case.partition(" apart")
        print(
            json.dumps([work, seconds, 0.005 if apart else 0]), file=self.process.stdin, flush=True
        )
        return float(self.process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {list(CASES)}")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    subjects = {name: Subject(name) for name in ("gateway", *PEERS)}
    print("| Work | Gateway | Peers | Against the fastest | Target |\n|---|---|---|---|---|")
    for case in options.cases or CASES:
        title, peers, target = CASES[case]
        rounds = [
            {name: subjects[name].median(case, 0.15) for name in ("gateway", *peers)}
            for _ in range(options.rounds + 1)
        ][1:]  # the first only warms up
        micros = {name: statistics.median(r[name] for r in rounds) * 1e6 for name in rounds[0]}
        ours = micros.pop("gateway")
        theirs = ", ".join(f"{name} {time:,.0f} µs" for name, time in micros.items())
        ratio = f"{min(micros.values()) / ours:.1f}×" if peers else ""
        goal = f"{target}×" if target else ""
        print(f"| {title} | {ours:,.0f} µs | {theirs} | {ratio} | {goal} |", flush=True)
    for subject in subjects.values():
        subject.process.communicate()


if __name__ == "__main__":
    main()
