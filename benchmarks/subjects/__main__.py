"""One subject. For each line of seconds and pause that it reads, it prints a median."""

import contextlib
import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path


def median(work, seconds, pause):
    samples, until = [], time.perf_counter() + seconds
    while not samples or time.perf_counter() < until:
        if pause:
            time.sleep(pause)
        samples.append(next(work))
    return statistics.median(samples)


def serve(name, options, _peer, less):
    module, function = name.split(".")
    generator = getattr(importlib.import_module(f"benchmarks.subjects.time_{module}"), function)
    with contextlib.ExitStack() as stack:

        def started(options):
            folder = Path(tempfile.mkdtemp(dir=Path.home()))
            return stack.enter_context(contextlib.closing(generator(folder, **options)))

        work, baseline = started(options), less and started(options | less)
        for line in sys.stdin:
            pace = [float(number) for number in line.split()]
            print(median(work, *pace) - (median(baseline, *pace) if baseline else 0), flush=True)


serve(*json.loads(sys.argv[1]))
