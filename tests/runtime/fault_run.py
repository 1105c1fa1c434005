"""Kills a working gateway with SIGKILL at random moments, then audits what really happened.

    python -m tests.runtime.fault_run 1000 [--postgresql] [--async]

Each victim takes up the numbered turns where the last was killed, handing the unfinished one in
again. Every turn has a write, a payment that needs approval, and a payment that may be declined.
"""

import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from decimal import Decimal
from pathlib import Path

from gateway import Gateway, ToolError, current_call
from gateway.audit.calls import calls
from gateway.store import Store
from tests.support import cli, policy, reply

VICTIMS = 2  # at work at any one time, on the same turns and the same budget


def start(folder, cap):
    def leave_effect(name, amount):
        entry = {"name": name, "amount": amount, "call": current_call().id}
        with (folder / "effects").open("a") as effects:
            effects.write(json.dumps(entry) + "\n")

    def note(name: str):
        leave_effect(name, 0)

    def pay(name: str, amount: int):
        if name.startswith("declined"):
            raise ToolError("Declined.")
        leave_effect(name, amount)

    def approver(request):
        return request.rule != "after unknown"

    entries = {
        "note": {"effect": "write"},
        "pay": {
            "effect": "irreversible",
            "rules": [{"allow": "args.amount < 2"}],
            "spend": {"money": "args.amount"},
        },
    }
    top = {"budgets": {"money": {"limit": cap, "per": "month"}}, "limits": {"steps": 10**9}}
    return Gateway(policy(entries, **top), tools=[note, pay], approver=approver)


def turn(number):
    return reply(
        ("note", {"name": f"note {number}"}),
        ("pay", {"name": f"approved {number}", "amount": 2}),
        ("pay", {"name": f"{'declined' if number % 3 else 'allowed'} {number}", "amount": 1}),
        id=f"msg_{number}",
    )


def work(folder, cap, ready, is_async):
    session, loop = start(folder, cap).session(), asyncio.new_event_loop()
    while True:
        os.write(ready, b"x")
        number = (folder / "done").stat().st_size
        if is_async:
            loop.run_until_complete(session.ahandle(turn(number)))
        else:
            session.handle(turn(number))
        if (folder / "done").stat().st_size == number:
            with (folder / "done").open("a") as done:
                done.write("x")


def spawn(folder, cap, is_async):
    waiting, ready = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            work(folder, cap, ready, is_async)
        except BaseException as error:
            (folder / "crash").write_text(repr(error))
        finally:
            os._exit(1)
    os.close(ready)
    return pid, waiting


def fault_run(folder, kills, is_async, seed=1):
    """The store is the one that GATEWAY_STORE names."""
    chance, cap = random.Random(seed), kills + 10
    (folder / "done").touch()
    (folder / "effects").touch()
    with start(folder, cap) as warm_up:  # so that victims find every module imported
        asyncio.run(warm_up.session().ahandle(turn(-3)))
        warm_up.session().handle(turn(-3))  # its warning imports the library for diagnostics
    victims = [spawn(folder, cap, is_async) for _ in range(VICTIMS)]
    for count in range(kills):
        pid, waiting = victims.pop(0)
        # It dies as it starts and settles earlier deaths, in its first turn, or in a later one.
        for _ in range(chance.choices((0, 1, 2), (1, 5, 4))[0]):
            os.read(waiting, 1)
        time.sleep(chance.uniform(0, 0.03))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, (folder / "crash").read_text()
        os.close(waiting)
        if count < kills - VICTIMS:
            victims.append(spawn(folder, cap, is_async))
    return audit(folder, cap)


def audit(folder, cap):
    with start(folder, cap) as gateway:
        gateway.session().handle(turn((folder / "done").stat().st_size))
        assert gateway.session().call("note", {"name": "afterwards"}).ok
    store = Store(None)
    logged = {call["id"]: call for call in calls(store)}
    effects = [json.loads(line) for line in (folder / "effects").read_text().splitlines()]
    (balance,) = store.counters.current()
    assert not store.calls.running()
    store.close()

    assert max(collections.Counter(effect["name"] for effect in effects).values()) == 1
    for effect in effects:
        call = logged[effect["call"]]
        assert call["status"] in ("ok", "unknown") and call["args"]["name"] == effect["name"]
        assert bool(call.get("approver")) == effect["name"].startswith("approved")
    happened = {effect["call"] for effect in effects}
    assert all(id in happened for id, call in logged.items() if call["status"] == "ok")
    charged = sum(Decimal(call.get("spend", {}).get("money", 0)) for call in logged.values())
    paid = sum(effect["amount"] for effect in effects)
    assert paid <= charged == balance.used <= cap
    assert cli("audit", "verify").returncode == 0
    statuses = collections.Counter(call["status"] for call in logged.values())
    return {"effects": len(effects), "paid": paid, "charged": int(charged), "cap": cap, **statuses}


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["GATEWAY_STORE"] = str(folder / "store.db")
        if "--postgresql" in sys.argv:
            from gateway.store.postgres import liveness
            from tests.store import server

            # The server never restarts here, so a lock that is missing belongs to a dead process.
            liveness.GRACE = 0.0
            os.environ["GATEWAY_STORE"] = stack.enter_context(server.Server()).new_store()
            os.environ["GATEWAY_KEY"] = server.KEY
        print(json.dumps(fault_run(folder, int(sys.argv[1]), "--async" in sys.argv)))


if __name__ == "__main__":
    main()
