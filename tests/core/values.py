"""Plain values for the core's tests. Each test changes only the fields that it is about."""

from decimal import Decimal

from gateway.core.identity import Identity, subject_of
from gateway.core.quorum import Quorum
from gateway.core.refusals import Code, Refusal
from gateway.core.states import CallState, RequestState
from gateway.core.types import Budget, StoredCall, StoredRequest, ToolTraits


def person(session, user=None, context="none", tenant=None, principal=None, scopes=(), root=None):
    names = (user, tenant, subject_of(user, context))
    return Identity(session, root or session, principal, frozenset(scopes), {}, *names)


def row(maker, state=CallState.FINISHED, id="call", effect="write"):
    return StoredCall(id, state, "p", maker.session, maker.root, maker.subject, "pay", effect, "d")


def tool(effect="write", **changes):
    flags = (effect == "read", effect != "read", True, False, False, False, False)
    return ToolTraits("pay", effect, *flags, {}, (), "sandbox", Quorum())._replace(**changes)


def budget(used=0, amount=1, name="money", charged_later=False):
    """A budget whose limit is 10."""
    amounts = map(Decimal, (amount, 10, used))
    return Budget(("p", name, "day", ""), "day", *amounts, None, "", charged_later)


def request(state=RequestState.APPROVED, *, expires=9, args=None, asks=None, **answer):
    details = {"asks": asks or ASKS, "args": args or ARGS, "confinement": "sandbox", "created": 0}
    answer = {"approvals": [("bob", True)], "reason": None, **answer}
    by = None if state is RequestState.OPEN else "bob"
    return StoredRequest("call", "p", "s", state, expires, None, by, details, answer)


ANN = person("ann's", "ann")
ARGS = {"amount": 1}
ASKS = {"large": "It is large."}
RULE = Refusal(Code.RULE, "no", {"reason": "No."})
BREAKER = Refusal(Code.BREAKER_OPEN, "breaker", {"tool": "pay", "seconds": 10})
