"""How long the service takes to list one user's requests and calls, among 10,000 users.

    python -m benchmarks.user_lists [STORE]

Each user has four finished calls, spread over the log, and one call that waits for a person.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gateway import Gateway
from tests.server.harness import serving
from tests.server.office import POLICY, Office

USERS, TENANTS, READS, SAMPLES = 10_000, 100, 4, 30


def fill(store):
    with Gateway(
        POLICY | {"approval": {"timeout": "1h"}}, tools=Office().tools(), store=store
    ) as gw:
        sessions = [
            gw.session("clerk", user=f"u{n}", tenant=f"t{n % TENANTS}") for n in range(USERS)
        ]
        for tool, args in [("look", {})] * READS + [("pay", {"amount": 1})]:
            for session in sessions:
                session.call(tool, args, wait=False)


def measure(client, path, marker, count):
    timings = []
    for number in random.Random(0).sample(range(USERS), SAMPLES):
        start = time.perf_counter()
        text = client.get(path, params={"user": f"u{number}"}).text
        timings.append((time.perf_counter() - start) * 1e3)
        assert text.count(marker) == count, text
    return f"{statistics.median(timings):.1f} ms | {max(timings):.1f} ms"


def main(store):
    fill(store)
    print("| One user's | Median | Slowest |\n|---|---|---|")
    with serving(POLICY, Office().tools(), store=store) as node:
        for role, what, path, page, row, count in [
            ("approver", "requests", "/v1/requests", "", 'class="card request"', 1),
            ("auditor", "calls", "/v1/log", "/log", 'class="row"', READS + 1),
        ]:
            client = node.client(secret := node.token(role))
            home = client.post("/inbox/sign-in", data={"token": secret}).headers["location"]
            print(f"| {what}, from the API | {measure(client, path, 'tenant', count)} |")
            print(f"| {what}, as a page | {measure(client, home + page, row, count)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else Path(scratch) / "gateway.db")
