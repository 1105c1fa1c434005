"""Calls a second through `gateway serve` on PostgreSQL, with one node and with three.

    python -m benchmarks.cluster

The clients, the nodes and the database share this machine, so it also says what a call costs each.
"""

import asyncio
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.server.cluster import Client, Cluster

CLIENTS, WARM_UP, SECONDS = 64, 2, 8
WORK = {"look": "Reads", "pay": "Writes on one budget"}

_references = itertools.count()


def processor_seconds(pids):
    """Of these processes and their children."""
    ticks = 0
    for pid in pids:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        ticks += sum(map(int, fields[11:15]))
    children = [Path(f"/proc/{pid}/task/{pid}/children").read_text().split() for pid in pids]
    below = processor_seconds(list(itertools.chain(*children))) if pids else 0
    return ticks / os.sysconf("SC_CLK_TCK") + below


async def load(clients, nodes, tool, seconds):
    """How long each call took."""
    timings, end = [], time.monotonic() + seconds

    async def work(client, node):
        while (start := time.monotonic()) < end:
            reference = f"r{next(_references)}"
            _, result = await client.call(node, tool, reference, 1)
            assert result["value"] == reference, result
            timings.append(time.monotonic() - start)

    await asyncio.gather(*map(work, clients, itertools.cycle(nodes)))
    return timings


async def measure(cluster, clients, nodes, tool):
    await load(clients, nodes, tool, WARM_UP)
    groups = [node.pid for node in nodes], [cluster.database.pid]
    before, start = list(map(processor_seconds, groups)), time.monotonic()
    timings = await load(clients, nodes, tool, SECONDS)
    rate = len(timings) / (time.monotonic() - start)
    used = [processor_seconds(pids) - then for pids, then in zip(groups, before, strict=True)]
    cells = [WORK[tool], len(nodes), f"{rate:,.0f}", f"{statistics.median(timings) * 1e3:.0f} ms"]
    cells += [f"{seconds / len(timings) * 1e3:.2f} ms" for seconds in used]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


async def main(folder):
    print("| Calls | Nodes | A second | Median wait | A node's processor time | The database's |")
    print("|---" * 6 + "|")
    with Cluster(folder, 10**12, confined=False) as cluster:
        nodes = [cluster.start_node() for _ in range(3)]
        clients = list(map(Client, cluster.tokens("agent", CLIENTS)))
        for tool, count in itertools.product(WORK, (1, 3)):
            await measure(cluster, clients, nodes[:count], tool)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
