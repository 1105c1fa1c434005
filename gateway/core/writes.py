"""The changes to the store that `decide` and `settle` ask for. runtime/writer.py makes them.

The writes of one verdict or settlement are made in order, in one transaction, together with its
audit record. So either all of them happen or none does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gateway.core.states import CallState
from gateway.core.types import Budget, Counter, Mark, StoredCall, StoredRequest


class MoveCall(NamedTuple):
    """Change the call's state. With a final state, store its result or else delete its row."""

    old: CallState
    new: CallState
    keeps_result: bool = False


class ClaimKey(NamedTuple):
    """Make the submission's replay key lead to this call."""

    call: str


class ReleaseKeys(NamedTuple):
    """Remove every replay key that leads to the call, so that sending it again starts afresh."""


class OpenRequest(NamedTuple):
    asks: Mapping[str, str]
    budgets: Sequence[Budget]
    replaces: StoredRequest | None  # the call's last request, whose answer is then lost


class CloseRequest(NamedTuple):
    request: StoredRequest


class Reserve(NamedTuple):
    """Add each amount to its budget. A reservation counts as spent until it is adjusted."""

    budgets: Sequence[Budget]


class Adjust(NamedTuple):
    """Add to each counter the difference between the real cost and the reservation."""

    changes: Mapping[Counter, Decimal]


class CountCall(NamedTuple):
    made: int  # in this user turn, with this call
    limit: int


class SetMark(NamedTuple):
    scope: str  # a root session, or an `Identity.unknown_scope`
    mark: Mark
    note: Any = None


class ClearUnknown(NamedTuple):
    scope: str


class Abandon(NamedTuple):
    """Settle another call, whose process has died, with `abandon` in settle.py."""

    call: StoredCall


class ReceiveResult(NamedTuple):
    """Apply a stored result's taint and history to the session that receives it."""

    call: StoredCall


Write = (
    MoveCall
    | ClaimKey
    | ReleaseKeys
    | OpenRequest
    | CloseRequest
    | Reserve
    | Adjust
    | CountCall
    | SetMark
    | ClearUnknown
    | Abandon
    | ReceiveResult
)
