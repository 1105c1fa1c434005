"""Runs a row's subjects, each in a process of its own.

They take turns in short rounds, so that the machine's noise falls on all alike.
"""

import contextlib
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
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PEERS = {
    "avakill": "avakill==1.2.0",
    "cedarpy": "cedarpy==4.12.2",
    "edictum": "edictum[yaml]==0.19.0",
    "tenuo": "tenuo==0.3.3",
}
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
_FEWEST_ROUNDS = 3
_MOST_OVERTIME = 3  # seconds, spent to reach that many


class Case(NamedTuple):
    """A generator in benchmarks/subjects, which yields the seconds that each piece of work took."""

    name: str  # "gateway.check" is `check` in time_gateway.py
    options: dict
    peer: str | None = None  # whose virtual environment it runs in
    less: dict | None = None  # options of the same generator, whose time is taken off


class Row(NamedTuple):
    title: str
    ours: Case
    others: dict[str, Case]
    target: float | None = None  # for the ratio
    limit: float | None = None  # seconds, under which the target holds whatever the ratio
    pause: float = 0  # before each piece of work
    needs: str | None = None  # a program, without which the row is not run
    rounds: int = 11
    round_seconds: float = 0.08  # for each subject, who does one piece of work at least
    most_seconds: float = 3  # after which no further round starts


class SubjectFailed(Exception):
    pass


def measure(row):
    """The median seconds of the gateway and then of each other, or None without the program."""
    # Debian keeps PostgreSQL's programs off the path.
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if row.needs and not shutil.which(row.needs, path=os.pathsep.join(folders)):
        return None
    with contextlib.ExitStack() as stack:
        subjects = [stack.enter_context(_subject(c)) for c in (row.ours, *row.others.values())]

        def one_round():
            return [subject(row.round_seconds, row.pause) for subject in subjects]

        one_round()  # sets up and warms up
        rounds, until = [], time.monotonic() + row.most_seconds
        while len(rounds) < row.rounds:
            rounds.append(one_round())
            overtime = time.monotonic() - until
            if overtime > (0 if len(rounds) >= _FEWEST_ROUNDS else _MOST_OVERTIME):
                break
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@contextlib.contextmanager
def _subject(case):
    python = _peer_python(case.peer) if case.peer else sys.executable
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as errors:
        # None of the user's keys, proxies or settings.
        env = {"PATH": os.environ["PATH"], "HOME": home, "XDG_RUNTIME_DIR": home, **_NO_TELEMETRY}
        env |= {"BENCH_PYTHON": sys.executable, "BENCH_PACKAGES": sysconfig.get_path("purelib")}
        env["TMPDIR"] = tempfile.gettempdir()
        command = [python, "-m", "benchmarks.subjects", json.dumps(case)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes) as process:

            def median(seconds, pause):
                with contextlib.suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), f"{seconds} {pause}\n".encode())
                if answer := process.stdout.readline():
                    return float(answer)
                errors.seek(0)
                raise SubjectFailed(f"{errors.read()}\n{case.name} failed, with {case.options}.")

            yield median


def _peer_python(name):
    python = ROOT / "benchmarks/.peers" / name / "bin/python"
    installed = python.parent.parent / "installed"
    if not installed.exists() or installed.read_text() != PEERS[name]:
        subprocess.run([sys.executable, "-m", "venv", "--clear", installed.parent], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, PEERS[name]], check=True, stdout=sys.stderr)
        installed.write_text(PEERS[name])
    return python
