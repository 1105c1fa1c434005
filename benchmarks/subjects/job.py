"""The job that every subject does, and the loop that times it on request.

`refund(order_id, amount, email)`: allow up to 100, ask up to 1,000, deny above; the email must end
in @example.com. Other tools, with one rule each, fill the policy.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

_orders = itertools.count()


def refund(order_id: str, amount: float, email: str):
    return {"refunded": amount, "order": order_id}


def arguments(**changed):
    """Never the same call twice, so that no cache can help."""
    number = next(_orders)
    usual = {"order_id": f"A{number}", "amount": 1 + number % 100, "email": "c1@example.com"}
    return usual | changed


def confirm(allows):
    """A subject is timed only once it has shown that it enforces the job's rules."""
    assert allows(arguments())
    assert not allows(arguments(amount=5000))
    assert not allows(arguments(email="c1@example.org"))


def serve(cases):
    """Each case takes a scratch folder, and returns a function that says if a call went through."""
    with tempfile.TemporaryDirectory() as scratch:
        ready = {}
        for line in sys.stdin:
            name, seconds, pause = json.loads(line)
            if name not in ready:
                ready[name] = cases[name](Path(tempfile.mkdtemp(dir=scratch)))
                confirm(ready[name])
            print(_median(ready[name], seconds, pause), flush=True)


def _median(work, seconds, pause):
    samples, until = [], time.perf_counter() + seconds
    while time.perf_counter() < until:
        if pause:
            time.sleep(pause)
        args = arguments()
        start = time.perf_counter()
        went_through = work(args)
        samples.append(time.perf_counter() - start)
        assert went_through
    return statistics.median(samples)
