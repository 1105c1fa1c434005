"""The states of a call and of an approval request, and the legal moves between them.

The store changes a state only through `check_move`, and only from the state that the same
transaction read. So two processes can never both make one move, such as PENDING to RUNNING.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum


class CallState(StrEnum):
    NEW = "new"  # nothing is stored yet
    PENDING = "pending"  # it has an approval request, and has not started
    RUNNING = "running"  # it is recorded and its spend is reserved, so the tool may have started
    REFUSED = "refused"  # final: it never started
    FINISHED = "finished"  # final: the process that ran it recorded the outcome
    ABANDONED = "abandoned"  # final: its process died, so the outcome is not known


class RequestState(StrEnum):
    NEW = "new"  # nothing is stored yet
    OPEN = "open"  # it waits for an answer, or for more approvals
    APPROVED = "approved"  # it waits for a caller to run the call
    REJECTED = "rejected"  # it waits for a caller to collect the refusal
    CLOSED = "closed"  # final: its call has left PENDING, so no answer can be used again


CALL_MOVES: Mapping[CallState, set[CallState]] = {
    CallState.NEW: {CallState.PENDING, CallState.RUNNING, CallState.REFUSED},
    # PENDING to PENDING: the answer does not cover the call, so a person is asked again.
    CallState.PENDING: {CallState.PENDING, CallState.RUNNING, CallState.REFUSED},
    CallState.RUNNING: {CallState.FINISHED, CallState.ABANDONED},
    CallState.REFUSED: set(),
    CallState.FINISHED: set(),
    CallState.ABANDONED: set(),
}

REQUEST_MOVES: Mapping[RequestState, set[RequestState]] = {
    RequestState.NEW: {RequestState.OPEN},
    RequestState.OPEN: {RequestState.APPROVED, RequestState.REJECTED, RequestState.CLOSED},
    # APPROVED to OPEN: the approval does not cover the call, so a person is asked again.
    RequestState.APPROVED: {RequestState.OPEN, RequestState.CLOSED},
    RequestState.REJECTED: {RequestState.CLOSED},
    RequestState.CLOSED: set(),
}

FINAL_STATES = frozenset(state for state, moves in CALL_MOVES.items() if not moves)


class IllegalMove(RuntimeError):
    """A fault in the gateway. The transaction is rolled back, so nothing runs."""


def check_move(old: CallState | RequestState, new: CallState | RequestState) -> None:
    """Raise IllegalMove unless the tables above list this move."""
    if new not in (CALL_MOVES[old] if isinstance(old, CallState) else REQUEST_MOVES[old]):
        raise IllegalMove(f"A {type(old).__name__} can't move from {old} to {new}.")
