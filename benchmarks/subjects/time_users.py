import random
from unittest import mock

from benchmarks.subjects import job
from benchmarks.subjects.time_gateway import RULES, SPEND
from gateway import Gateway

_TENANTS = 100
_REFUND = {"effect": "write", "sandbox": "none", "rules": [*RULES, {"ask": "args.amount > 0"}]}
_POLICY = {
    "version": 1,
    "name": "benchmark",
    "budgets": {"refunds": {"limit": 10**12, "per": "day", "by": "session.user"}},
    "tools": {"refund": _REFUND | SPEND},
}


def _refund(gateway, number, args):
    session = gateway.session(user=f"u{number}", tenant=f"t{number % _TENANTS}")
    return session, session.call("refund", args, call_id=args["order_id"], wait=False)


def _add_user(gateway, number):
    """Give the user a session, a counter, a timed grant and a stored result."""
    args = job.arguments()
    session, pending = _refund(gateway, number, args)
    gateway.approvals.approve(pending.id, grant=3600, free=list(args))
    job.expect(session.resume(pending.id).value, job.refund(**args))


def write(folder, users):
    """One web request: it opens a session, and makes a write that the user's grant covers."""
    options = {"tools": [job.refund], "store": folder / "store"}
    # Filling the store is not timed, so it need not wait for the disk.
    with mock.patch("os.fdatasync", create=True, new=int), Gateway(_POLICY, **options) as gateway:
        for number in range(users):
            _add_user(gateway, number)
    anybody = random.Random(0).randrange
    with Gateway(_POLICY, **options) as gateway:
        job.expect(_refund(gateway, users, job.arguments())[1].status, "pending")  # has no grant
        yield from job.refunds(lambda args: _refund(gateway, anybody(users), args)[1].value)
