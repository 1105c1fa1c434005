"""Times the audit log with many calls stored, in a scratch store that it removes afterwards.

The store is filled with the records of a few real calls, repeated through the log's own `append`
under new ids, sessions and times. Commands are timed whole, start-up included.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from gateway import Gateway, ToolError
from gateway.store import Store, blocks, log

POLICY = {
    "version": 1,
    "name": "benchmark",
    "defaults": {"sandbox": "none"},
    "principals": {"support": {"scopes": []}},
    "tools": {"refund": {"effect": "read", "rules": [{"id": "big", "deny": "args.amount > 1000"}]}},
}
HEADER = ("v", "chain", "seq", "prev", "time", "kind", "call")
CALLS_A_SESSION, CALLS_A_SECOND = 20, 10
# Reports a command's own peak memory, which a child of this large process would not.
LAUNCHER = """
import atexit, pathlib, re, sys
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
from gateway.cli import main
main()
"""


def refund(order_id: str, amount: float, email: str):
    if amount == 13:
        raise ToolError("The card has expired.")
    return {"refunded": amount, "order": order_id}


def arguments(number, amount=25):
    return {"order_id": f"A{number}", "amount": amount, "email": "c1@example.com"}


def real_records(path):
    """Those of a call that works, of one that is denied, and of one that fails."""
    with Gateway(POLICY, tools=[refund], store=path) as gateway:
        session = gateway.session("support")
        ids = [session.call("refund", arguments(0, amount)).id for amount in (25, 5000, 13)]
    with contextlib.closing(Store(path)) as store:
        bodies = [json.loads(body) for (body,) in store.database.rows("SELECT body FROM records")]
    return [
        [(r["kind"], {k: r[k] for k in r if k not in HEADER}) for r in bodies if r["call"] == id]
        for id in ids
    ]


def fill(path, calls):
    """Returns the first call's id."""
    usual, denied, failed = real_records(path.with_name("templates.db"))
    now = time.time() - calls / CALLS_A_SECOND
    clock = mock.Mock(wraps=time)
    clock.time, clock.time_ns = lambda: now, lambda: int(now * 1e9)
    first = None
    with contextlib.closing(Store(path)) as store, mock.patch.object(log, "time", clock):
        for batch in range(0, calls, 10_000):
            with store.transaction():
                for number in range(batch, min(batch + 10_000, calls)):
                    id, now = log.new_id(), now + 1 / CALLS_A_SECOND
                    first = first or id
                    rare = failed if number % 50_000 == 7 else denied
                    (kind, decision), *rest = usual if number % 50 != 7 else rare
                    session, args = f"chat-{number // CALLS_A_SESSION}", arguments(number)
                    store.log.append(kind, id, decision | {"session": session, "args": args})
                    for kind, fields in rest:
                        store.log.append(kind, id, fields)
        while blocks.catch_up(store.database, 256):
            pass
    return first


def appending(full, empty):
    """The median time of a whole call with each store, in turns so that noise falls on both."""
    numbers, samples = itertools.count(), ([], [])
    with contextlib.ExitStack() as stack:
        gateways = [Gateway(POLICY, tools=[refund], store=path) for path in (full, empty)]
        sessions = [stack.enter_context(gateway).session("support") for gateway in gateways]
        for _ in range(20):
            for session, times in zip(sessions, samples, strict=True):
                for _ in range(250):
                    args, start = arguments(next(numbers)), time.perf_counter()
                    assert session.call("refund", args).ok
                    times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e6 for times in samples]


def command(words, output, rounds):
    """Its median time and its mean processor time in seconds, and its peak memory in MB."""
    times, before = [], sum(os.times()[2:4])
    for _ in range(rounds):
        start = time.perf_counter()
        with open(output, "wb") as file:
            launch = [sys.executable, "-c", LAUNCHER, "audit", *map(str, words)]
            done = subprocess.run(launch, stdout=file, stderr=subprocess.PIPE, check=True)
        times.append(time.perf_counter() - start)
    busy = (sum(os.times()[2:4]) - before) / rounds
    return statistics.median(times), busy, int(done.stderr.split()[-1]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--all", action="store_true", help="also time CSV, stats and the report")
    options = parser.parse_args()
    calls = options.calls
    with tempfile.TemporaryDirectory() as scratch:
        store, export = Path(scratch, "full.db"), Path(scratch, "export.jsonl")
        first = fill(store, calls)
        os.environ["GATEWAY_STORE"] = str(store)
        with contextlib.closing(Store(store)) as opened, opened.snapshot() as snapshot:
            records = snapshot.last
        print(f"{calls:,} calls, {records:,} records, {store.stat().st_size / 1e6:,.0f} MB\n")
        print("| Command | Time | Processor | Peak memory | Load |\n|---|---|---|---|---|")
        hours = calls / CALLS_A_SECOND / 3600
        quick = [
            "list",
            "list --session chat-3",
            "list --status error",
            "list --status unknown",
            "list --principal support --rule big",
            "list --tool never_called",
            f"list --until {hours * 0.9:.2f}h",
            "list --text c1@example",
            "list --text nowhere",
            f"show {first[-8:]}",
        ]
        slow = ["verify", "export", f"verify {export}"]
        if options.all:
            slow += ["export --format csv", "stats", f"report -o {scratch}/report.html"]
        for line in quick + slow:
            output = export if line == "export" else os.devnull
            seconds, busy, peak = command(line.split(), output, 3 if line in quick else 1)
            rate = f" ({records / seconds:,.0f} records/s)" if line.startswith("verify") else ""
            shown, load = line.replace(f"{scratch}/", ""), os.getloadavg()[0]
            cost = f"{seconds:.2f} s{rate} | {busy:.2f} s | {peak:.0f} MB"
            print(f"| `{shown}` | {cost} | {load:.1f} |", flush=True)
        full, empty = appending(store, Path(scratch, "empty.db"))
        print(f"\nA read takes {full:.0f} µs with this store and {empty:.0f} µs with an empty one.")


if __name__ == "__main__":
    main()
