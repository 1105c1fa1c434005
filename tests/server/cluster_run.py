"""Three nodes take calls from 64 clients while one is killed and the database crashes.

    python -m tests.server.cluster_run 20000

A client sends a call again, with the same key, until some node gives it a result. One call in ten
is sent to two nodes at once. The cap is reached after both faults.
"""

import asyncio
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from gateway.audit.calls import calls
from gateway.audit.verify import verify
from gateway.store import Store
from tests.server.cluster import Client, Cluster
from tests.support import eventually

CLIENTS, NODES = 64, 3
OUTAGE = 2.0  # seconds


class Run:
    def __init__(self, cluster, total):
        self.cluster, self.total, self.chance = cluster, total, random.Random(1)
        self.nodes = [cluster.start_node() for _ in range(NODES)]
        self.numbers = iter(range(total))
        self.results, self.answers = {}, collections.Counter()
        self.away = ()

    async def play(self):
        await self.approve_elsewhere()
        clients = map(Client, self.cluster.tokens("agent", CLIENTS))
        await asyncio.gather(self.break_things(), *map(self.work, clients))

    async def approve_elsewhere(self):
        agent, person = (Client(*self.cluster.tokens(role, 1)) for role in ("agent", "approver"))
        first, second, third = self.nodes
        status, pending = await agent.call(first, "pay", "approved", 101)
        assert status == 202, pending
        result = asyncio.create_task(agent.send(third, "GET", f"/v1/calls/{pending['id']}?wait=60"))
        path = f"/v1/requests/{pending['id']}/answer"
        assert (await person.send(second, "POST", path, {"approved": True}))[0] == 200
        self.results["approved"] = (await result)[1]
        assert self.results["approved"]["approver"] == "approver-0"

    async def work(self, client):
        for number in self.numbers:
            reference, amount = f"r{number}", 1 + number % 3
            copies = [self.insist(client, reference, amount) for _ in range(1 + (number % 10 == 0))]
            first, *others = await asyncio.gather(*copies)
            assert all(other["id"] == first["id"] for other in others), (first, others)
            self.results[reference] = first

    async def insist(self, client, reference, amount):
        while True:
            status, body = await client.call(
                self.chance.choice(self.nodes), "pay", reference, amount
            )
            self.answers[str(status)] += 1
            if status == 200:
                return body
            assert status in (None, 503), body
            await asyncio.sleep(0.1)

    async def break_things(self):
        await self.reached(0.25)
        victim = self.nodes[0]
        victim.kill()
        await asyncio.sleep(1)
        self.nodes.remove(victim)
        await self.reached(0.5)
        await asyncio.to_thread(self.cluster.database.stop)
        stopped = time.time()
        await asyncio.sleep(OUTAGE)
        self.away = (stopped, time.time())
        await asyncio.to_thread(self.cluster.database.start)

    async def reached(self, share):
        while len(self.results) < self.total * share:
            await asyncio.sleep(0.01)


def cluster_run(folder, total):
    cap = int(total * 2 * 0.85) + 101
    with Cluster(folder, cap, confined=True) as cluster:
        run, began = Run(cluster, total), time.monotonic()
        asyncio.run(run.play())
        seconds = round(time.monotonic() - began)
        with contextlib.closing(Store(cluster.store, create=False)) as store:
            eventually(lambda: not store.calls.running())
            return audit(run, store, cap) | {"seconds": seconds}


def audit(run, store, cap):
    logged, effects = {call["id"]: call for call in calls(store)}, run.cluster.effects()
    happened = {call for _, _, call, _ in effects}
    assert len({reference for reference, *_ in effects}) == len(effects), "Something ran twice."
    for reference, _, id, _ in effects:
        call = logged[id]
        assert call["status"] in ("ok", "unknown") and call["args"]["reference"] == reference
        assert run.results[reference]["id"] == id
    assert all(id in happened for id, call in logged.items() if call["status"] == "ok")
    assert len(run.results) == run.total + 1
    assert all(logged[one["id"]]["status"] == one["status"] for one in run.results.values())

    # A call that was admitted before the crash may finish. No other may start.
    stopped, restarted = run.away
    during = [id for _, _, id, moment in effects if stopped < moment < restarted]
    assert all(datetime.fromisoformat(logged[id]["time"]).timestamp() < stopped for id in during)
    assert run.answers["503"] and run.answers["None"]

    (balance,) = store.counters.current()
    charged = sum(Decimal(call.get("spend", {}).get("money", 0)) for call in logged.values())
    paid = sum(amount for _, amount, _, _ in effects)
    assert paid <= charged == balance.used <= cap < charged + 3
    verdict = verify(store)
    assert verdict.fault is None, verdict.fault
    return {
        "results": collections.Counter(one["status"] for one in run.results.values()),
        "answers": run.answers,
        "effects": len(effects),
        "finished while away": len(during),
        "paid": paid,
        "charged": int(charged),
        "cap": cap,
        "records": verdict.records,
        "chains": len(verdict.heads),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(cluster_run(Path(scratch), int(sys.argv[1]))))
