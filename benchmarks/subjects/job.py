"""The job that every subject does, and the checks that it was done.

`refund(order_id, amount, email)`: allow up to 100, ask up to 1,000, deny above; the email must end
in @example.com. Other tools, with one rule each, fill the policy.
"""

import asyncio
import itertools
import random
import string
import time
from concurrent.futures import ThreadPoolExecutor

SESSIONS = 16

_random = random.Random(2718)
_serials = itertools.count()


def refund(order_id: str, amount: float, email: str):
    """Refund an order."""
    return {"refunded": amount, "order": order_id}


async def async_refund(order_id: str, amount: float, email: str):
    return refund(order_id, amount, email)


def arguments():
    """Never the same call twice, so that no cache can help."""
    prefix = "".join(_random.choices(string.ascii_uppercase, k=_random.randint(1, 4)))
    name = "".join(_random.choices(string.ascii_lowercase + ".", k=_random.randint(2, 14)))
    return {
        "order_id": f"{prefix}-{next(_serials)}",
        "amount": _random.randint(1, 100),
        "email": f"c{name}@example.com",
    }


def timed(work, *args):
    """The seconds that it took, and what it returned."""
    start = time.perf_counter()
    result = work(*args)
    return time.perf_counter() - start, result


def expect(got, wanted):
    if got != wanted:
        raise AssertionError(f"Expected {wanted!r:.300}, but got {got!r:.300}.")


def refunds(work, expected=refund, forbidden=({"amount": 5000}, {"email": "c@example.org"})):
    """Times `work(args)`, once it has shown that it refuses, with None or False, what it should."""
    for change in forbidden:
        expect(work(arguments() | change) or None, None)
    while True:
        args = arguments()
        seconds, result = timed(work, args)
        expect(result, expected(**args))
        yield seconds


def decisions(allows):
    return refunds(allows, lambda **_: True)


def batches(work, calls):
    """Times `work` on a list of that many refunds."""
    expect(work([arguments() | {"amount": 5000}]), [None])
    while True:
        batch = [arguments() for _ in range(calls)]
        seconds, results = timed(work, batch)
        expect(results, [refund(**args) for args in batch])
        yield seconds


def at_once(workers):
    """Times ten refunds by each of these functions, each on a thread of its own."""

    def together(batch):
        shares = [batch[start :: len(workers)] for start in range(len(workers))]
        done = list(pool.map(lambda work, share: list(map(work, share)), workers, shares))
        return [done[n % len(workers)][n // len(workers)] for n in range(len(batch))]

    with ThreadPoolExecutor(len(workers)) as pool:
        yield from batches(together, 10 * len(workers))


def awaited(work, calls):
    """Times that many of a coroutine function's refunds, started at once."""

    async def together(batch):
        return await asyncio.gather(*map(work, batch)) if calls > 1 else [await work(*batch)]

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        yield from batches(lambda batch: loop.run_until_complete(together(batch)), calls)


def loads(load):
    """Times `load`, which returns a function that says whether a refund is allowed."""
    while True:
        seconds, allows = timed(load)
        next(decisions(allows))
        yield seconds
