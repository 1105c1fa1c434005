"""A reader's terminal. A plain `gateway` command is forked, to spare its imports."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from typing import NamedTuple

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = ["anthropic", "openai", "gateway.cli.app", "gateway.api.gateway", "pytest"]
_PRELOADED += [f"gateway.workbench.{name}" for name in ("cases", "check", "evaluate", "explain")]
_PRELOADED += ["gateway.adapters.loop", "gateway.adapters.meter", "genai_prices.data", "structlog"]
_KEPT_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD")
_PATIENCE = 120


class Done(NamedTuple):
    code: int
    out: str
    err: str


class Shell:
    """`cd` and variables last from command to command, as do those that end in `&`."""

    def __init__(self, folder):
        self._folder, self._jobs = folder, []
        _FORKS.set_forkserver_preload(_PRELOADED)
        multiprocessing.forkserver.ensure_running()

    def run(self, command, typed=""):
        files = tempfile.mkdtemp(dir=self._folder)
        with open(f"{files}/0", "w", encoding="utf-8") as stdin:
            stdin.write(typed)
        words = _plain_words(command)
        code = self._fork(words, files) if words[:1] == ["gateway"] else self._bash(command, files)
        return Done(code, _read(f"{files}/1"), _read(f"{files}/2"))

    def _fork(self, words, files):
        child = _FORKS.Process(target=_gateway, args=(words, dict(os.environ), files))
        child.start()
        child.join(_PATIENCE)
        if child.is_alive():
            child.kill()
            child.join()
        return child.exitcode

    def _bash(self, command, files):
        script = f"exec <{files}/0 >{files}/1 2>{files}/2\n{command}\nenv -0 >{files}/env"
        job = subprocess.Popen(["bash", "-aeo", "pipefail", "-c", script], start_new_session=True)
        self._jobs.append(job)
        # Until it is reaped, no other process can take the id of its group.
        ending = os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
        if not os.path.exists(f"{files}/env"):
            return ending.si_status or 1
        variables = dict(one.split("=", 1) for one in _read(f"{files}/env").split("\0")[:-1])
        os.chdir(variables["PWD"])
        os.environ.update({k: v for k, v in variables.items() if k not in _KEPT_BY_BASH})
        return 0

    def close(self):
        while self._jobs:
            job = self._jobs.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)
            job.wait()


def _plain_words(command):
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*"| #.*""", "", command)
    return [] if re.search(r"[|&;<>$`*~(\\\n]", unquoted) else shlex.split(command, comments=True)


def _read(path):
    with open(path, encoding="utf-8") as file:
        return file.read()


def _gateway(words, variables, files):
    from gateway.cli import main

    os.setsid()  # so that it can't prompt on the terminal of whoever runs the tests
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir, sys.argv = None, words
    for number, (name, mode) in enumerate({"stdin": "r", "stdout": "w", "stderr": "w"}.items()):
        os.dup2(os.open(f"{files}/{number}", os.O_RDWR | os.O_CREAT), number)
        setattr(sys, name, os.fdopen(number, mode, encoding="utf-8", closefd=False))
    try:
        main()
    finally:
        atexit._run_exitfuncs()
