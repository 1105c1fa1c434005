"""Runs cases under caps on memory and processor time, each in a fork of one quiet process."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

MEMORY = 1024 * 2**20
SECONDS = 15  # the dearest case takes about 2


class Report(NamedTuple):
    text: str  # what the case returned
    seconds: float


class Capped:
    def __enter__(self):
        command, pipe = [sys.executable, "-m", "tests.fuzz.capped"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
        return self

    def __exit__(self, *details):
        self._process.communicate()

    def run(self, case, *arguments):
        print(json.dumps([case.__module__, case.__name__, arguments]), file=self._process.stdin)
        self._process.stdin.flush()
        status, text, seconds = json.loads(self._process.stdout.readline())
        assert status == 0, f"{case.__name__} ended with status {status}. {text}"
        return Report(text, seconds)


def _in_child(case, arguments, folder):
    for cap, value in {"DATA": MEMORY, "CPU": SECONDS, "CORE": 0}.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{cap}"), (value, value))
    os.dup2(2, 1)
    os.environ["GATEWAY_STORE"] = str(folder / "state/gateway.db")
    (folder / "work").mkdir()
    os.chdir(folder / "work")
    try:
        text, status = str(case(*arguments)), 0
    except BaseException:
        text, status = traceback.format_exc()[-4000:], 1
    (folder / "report").write_text(text[:100_000], errors="replace")
    os._exit(status)


def _serve():
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        case = getattr(importlib.import_module(module), name)
        with tempfile.TemporaryDirectory() as folder:
            if not (child := os.fork()):
                _in_child(case, arguments, Path(folder))
            _, status, used = os.wait4(child, 0)
            report = Path(folder, "report")
            text = report.read_text() if report.exists() else "It passed a cap, or crashed."
        seconds = used.ru_utime + used.ru_stime
        print(json.dumps([os.waitstatus_to_exitcode(status), text, seconds]), flush=True)


if __name__ == "__main__":
    _serve()
