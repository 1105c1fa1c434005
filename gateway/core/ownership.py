"""Which stored calls a session may join, resume or get the result of."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.core.identity import Identity, is_named_user
from gateway.core.states import CallState
from gateway.core.types import StoredCall


def find_earlier(sender: Identity, calls: Sequence[StoredCall]) -> tuple[StoredCall | None, bool]:
    """Pick the sender's own call from those that were sent with the same replay key.

    A cache can serve one model response to many users, so the key alone proves nothing. `calls`
    need not hold them all. It holds the call with the sender's subject, and a call that was made
    with no named user and was not refused, if there is one.

    The second value is true if another of the calls may be the same person's: it takes two named
    users to be sure that it is not.
    """
    own = [call for call in calls if sender.owns(call.root, call.subject)]
    if own:
        return max(own, key=lambda call: call.subject == sender.subject), False
    return None, any(
        call.state is not CallState.REFUSED
        and not (is_named_user(call.subject) and is_named_user(sender.subject))
        for call in calls
    )


def why_not_resume(sender: Identity, maker: Identity, call: StoredCall) -> str | None:
    """Return what bars the sender from resuming the call that `maker` made, or None."""
    if maker.principal != sender.principal:
        return "principal"
    if maker.tenant != sender.tenant or not sender.owns(call.root, call.subject):
        return "owner"
    return None if maker.scopes <= sender.scopes else "scopes"
