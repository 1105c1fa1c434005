"""A pytest plugin that collects once, then forks for each check that it turns off."""

import contextlib
import gc
import importlib
import itertools
import json
import os
import re
import resource
import select
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from hypothesis import Phase, settings

from gateway.base import switch
from tests.store import server

_MEMORY = 3 * 2**30  # with a limit on arguments turned off, a test could take any amount
_SURVEY_PATIENCE = 200.0


def pytest_sessionstart():
    settings.register_profile("unshrunk", settings(), phases=[Phase.explicit, Phase.generate])
    settings.load_profile("unshrunk")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    plan = json.loads(Path("plan.json").read_text())
    assert Path(switch.__file__).is_relative_to(Path.cwd()), "the tests must import the copy"
    if session.testsfailed:
        raise session.Interrupted("some tests can't be collected")
    needs_server = any(map(_on_postgresql, session.items))
    with server.Server(fsync="off") if needs_server else contextlib.nullcontext() as postgres:
        trials, verdicts, failing = Trials(postgres), {}, []
        # What the stores share is tried on SQLite, which is quicker.
        items = [i for i in session.items if not _on_postgresql(i) or i.path.parent.name == "store"]
        # The tests that noticed something last time may be all that is needed.
        hints = {hint for *_, hint in plan["checks"]}
        for hinted in (True, False):
            if not (left := [check for check in plan["checks"] if check[1] not in verdicts]):
                break
            failing += trials.survey([item for item in items if (item.nodeid in hints) == hinted])
            for number, name, hint in left:
                if hinted and hint is None:
                    continue
                by, how = trials.turn_off(number, name, hint, plan["seconds"])
                if by or not hinted:
                    verdicts[name] = by
                    if plan["verbose"] or not by:
                        print(f"{name}: {how}", file=sys.stderr, flush=True)
    Path("verdicts.json").write_text(json.dumps({"failing": failing, "verdicts": verdicts}))
    return True


class Trials:
    def __init__(self, postgres):
        self._postgres, self._forks = postgres, itertools.count(1)
        self._seconds, self._feeling = {}, defaultdict(list)
        self._noticers = set()

    def survey(self, items):
        """Learn how long each test takes, and which checks it feels. Returns those that fail."""
        modules, troubles = set(), dict.fromkeys(items, "it, or an earlier one, hung or died")
        for item, report in self._run(items, None):
            if report and not report["passed"]:
                troubles[item] = report["why"]
            elif report:
                del troubles[item]
                self._seconds[item] = report["seconds"]
                modules.update(report["modules"])
                for number in report["felt"]:
                    self._feeling[number].append(item)
        for name in sorted(modules):  # or else every fork would import them again
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        gc.freeze()
        return [f"{item.nodeid}: {why}" for item, why in troubles.items()]

    def turn_off(self, number, name, hint, allowance):
        """Try the likeliest and quickest tests first, for about `allowance` seconds."""
        stems = _stems(name)

        def place(item):
            alike = bool(stems & _stems(item.name))
            cost = self._seconds[item] / (10 if alike else 1) / (3 if item in self._noticers else 1)
            return item.nodeid != hint, not (_is_pure(item) and cost < 0.1), cost

        able = [
            item for item in self._feeling[number] if "[lock]" not in name or _on_postgresql(item)
        ]
        able.sort(key=place)
        before = itertools.accumulate(map(self._seconds.get, able), initial=0)
        chosen = [item for item, spent in zip(able, before, strict=False) if spent < allowance]
        tried = len(chosen)
        while chosen:
            item, how = self._first_to_object(chosen, number)
            if item is None:
                break
            # A busy machine can fail a test too, so a test that is not pure must fail twice.
            if item.nodeid == hint or _is_pure(item) or self._first_to_object([item], number)[0]:
                self._noticers.add(item)
                return item.nodeid, f"{item.nodeid} {how}"
            chosen = chosen[chosen.index(item) + 1 :]
        return None, f"UNNOTICED by {tried} of the {len(able)} tests that reach it"

    def _first_to_object(self, items, off):
        with contextlib.closing(self._run(items, off)) as reports:
            for item, report in reports:
                if report is None or report["failed"]:
                    return item, "fails" if report else "hangs or dies"
        return None, ""

    def _run(self, items, off):
        """Each test with its report. If one gives none in time, it is the last."""
        if not items:
            return
        reading, writing = os.pipe()
        fork = next(self._forks)
        if (child := os.fork()) == 0:
            try:
                self._prepare_child(fork, off)
                _report(items, os.fdopen(writing, "w", buffering=1), survey=off is None)
            finally:
                os._exit(0)
        os.close(writing)
        try:
            with open(reading, "rb", buffering=0) as lines:
                for item in items:
                    patience = _SURVEY_PATIENCE if off is None else 8 + 10 * self._seconds[item]
                    line = select.select([lines], [], [], patience)[0] and lines.readline()
                    yield item, json.loads(line) if line else None
                    if not line:
                        return
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)

    def _prepare_child(self, fork, off):
        os.setsid()
        if off is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
            switch.off, os.environ["GATEWAY_CHECK_OFF"] = off, str(off)
        if self._postgres is None:
            return
        self._postgres._schemas = itertools.count(fork * 10_000)
        own_server = server.Server

        def shared_if_plain(**options):
            plain = options == {"fsync": "off"}
            return contextlib.nullcontext(self._postgres) if plain else own_server(**options)

        server.Server = shared_if_plain


def _report(items, lines, survey):
    known = set(sys.modules)
    for item, following in zip(items, [*items[1:], None], strict=True):
        switch.felt, started = set() if survey else None, time.monotonic()
        phases = runtestprotocol(item, log=False, nextitem=following)
        report = {
            "passed": all(phase.passed for phase in phases),
            "why": "".join(phase.longreprtext for phase in phases).strip()[-300:],
            "failed": any(phase.failed for phase in phases),
            "seconds": time.monotonic() - started,
        }
        if survey:
            new = sys.modules.keys() - known
            known |= new
            report |= {"felt": list(switch.felt), "modules": list(filter(_is_installed, new))}
        print(json.dumps(report), file=lines)
        if report["failed"] and not survey:
            return


def _stems(text):
    return {word[:5] for word in re.findall("[a-z]{5,}", text)}


def _is_installed(module):
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith((sys.prefix, sys.base_prefix, str(Path.cwd() / "gateway")))


def _is_pure(item):
    return item.path.parent.name == "core"


def _on_postgresql(item):
    return hasattr(item, "callspec") and item.callspec.params.get("store_path") == "postgresql"
