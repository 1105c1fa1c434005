"""A coverage-guided run: `python -m tests.fuzz.run SECONDS [TARGET…]`. It needs atheris.

Each target in turn gets that much processor time. An input that breaks a property is saved, and
`--again FILE` shows the failure. Exits with 1 if there is one.
"""

import argparse
import importlib
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.fuzz.draw import Draw


def search(name, seconds, findings, scratch):
    """In a process of its own, which the fuzzer ends."""
    import atheris

    from tests.fuzz.catalog import INPUT_BYTES, TARGETS, seeded_inputs

    log = os.open(findings / f"{name}.log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    tempfile.tempdir = scratch
    (corpus := Path(scratch, "corpus")).mkdir()
    for number, data in enumerate(seeded_inputs(50)):
        (corpus / str(number)).write_bytes(data)
    target, until, count = TARGETS[name][0], time.process_time() + seconds, 0

    def one(data):
        nonlocal count
        count, failed = count + 1, False
        try:
            target(Draw(data))
        except Exception:
            traceback.print_exc()
            failed = True
            (findings / f"{name}-input").write_bytes(data)
        if failed or time.process_time() > until:
            os.write(log, b"stat::number_of_executed_units: %d\n" % count)
            os._exit(failed)

    options = [f"-max_len={2 * INPUT_BYTES}", "-timeout=120", "-print_final_stats=1"]
    atheris.Setup([name, *options, f"-artifact_prefix={findings}/{name}-", str(corpus)], one)
    atheris.Fuzz()


def holds(name, seconds, findings):
    with tempfile.TemporaryDirectory() as scratch:
        if not (child := os.fork()):
            try:
                search(name, seconds, findings, scratch)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        _, status, used = os.wait4(child, 0)
    log = findings / f"{name}.log"
    runs = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    count, spent = int(runs[1]) if runs else 0, used.ru_utime + used.ru_stime
    verdict = f"FAILED: see {log}" if status else "holds"
    print(f"{name:22}{count:>10,} inputs {spent:4.0f} s  {verdict}", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--again", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.again:
        target, _ = _targets()[options.again.name.partition("-")[0]]
        return target(Draw(options.again.read_bytes()))
    try:
        import atheris
    except ImportError:
        parser.error("Run `pip install atheris` first.")
    os.environ["GATEWAY_LOG"] = "off"
    with atheris.instrument_imports(include=["gateway", "audit"]):
        known = _targets()
    if set(options.targets) - known.keys():
        parser.error(f"The targets are: {', '.join(known)}.")
    findings = Path(tempfile.mkdtemp(prefix="gateway-findings-"))
    verdicts = [holds(name, options.seconds, findings) for name in options.targets or known]
    return int(not all(verdicts))


def _targets():
    return importlib.import_module("tests.fuzz.catalog").TARGETS


if __name__ == "__main__":
    sys.exit(main())
