"""A tool that runs elsewhere, as in a worker or a server, and whose attempts end as scripted."""

from gateway import Gateway, Tool
from gateway.base.caller import Caller, run_blocking
from gateway.base.failure import describe
from gateway.base.running import Outcome
from gateway.runtime.messages import CallOptions
from tests.support import policy

BUDGET = {"budgets": {"money": {"limit": 100, "per": "month"}}}


class Script:
    isolation = "none"

    def __init__(self, *outcomes):
        self.left = list(outcomes)

    async def run(self, arguments, call, deadline, caller):
        return self.left.pop(0)


def raised(error, **more):
    return Outcome("raised", failure=describe(error), **more)


def scripted(script, entry=None, others=None, **top):
    """A gateway with the scripted read `work`, and `probe`, which is denied after taint."""
    work = Tool({"name": "work", "input_schema": {"additionalProperties": True}}, print)
    work.runner = script
    tools = {
        "work": {"effect": "read", **(entry or {})},
        "probe": {"effect": "read", "rules": [{"deny": "session.tainted"}]},
        **(others or {}),
    }
    return Gateway(policy(tools, **top), tools=[work, Tool({"name": "probe"}, print)])


def submit(session, name, args=None, key=None, caller=None, **options):
    """Make a call through the entrance, as a way in does. Returns its receipt."""
    call = session._session.submit(name, args, caller or Caller(), key, CallOptions(**options))
    return run_blocking(call)


def request_approval(session, name, args, key):
    return run_blocking(session._session.request_approval(name, args, Caller(), key))


def is_tainted(session):
    return session.check("probe").verdict == "deny"


def spent(gateway):
    return sum(balance.used for balance in gateway._runtime.store.counters.current())
