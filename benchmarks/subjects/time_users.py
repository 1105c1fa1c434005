import random

from benchmarks.subjects import job
from benchmarks.subjects.time_gateway import RULES, SPEND
from gateway import Answer, Gateway

_TENANTS = 100
_POLICY = {
    "version": 1,
    "name": "benchmark",
    "budgets": {"refunds": {"limit": 10**12, "per": "day", "by": "session.user"}},
    "tools": {
        "refund": {
            "effect": "write",
            "sandbox": "none",
            "rules": [*RULES, {"ask": "args.amount > 0"}],
            **SPEND,
        }
    },
}


def write(folder, users):
    """One web request: it opens a session, and makes a write that the user's timed grant covers.

    Each user starts with a session, a counter, a grant and two stored results.
    """
    asked = []

    def approver(request):
        asked.append(request.user)
        return Answer(True, grant=3600, free=list(request.args))

    def refund(args, number):
        session = gateway.session(user=f"u{number}", tenant=f"t{number % _TENANTS}")
        return session.call("refund", args, call_id=args["order_id"]).value

    with Gateway(_POLICY, tools=[job.refund], store=folder / "store", approver=approver) as gateway:
        for number in [*range(users)] * 2:
            args = job.arguments()
            job.expect(refund(args, number), job.refund(**args))
        anybody = random.Random(0).randrange
        for seconds in job.refunds(lambda args: refund(args, anybody(users))):
            job.expect(len(asked), users)
            yield seconds
