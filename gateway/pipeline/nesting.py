"""Calls that a tool in the host makes, as a sub-agent does."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from gateway.base.caller import Caller
from gateway.base.running import CallInfo


class Nested:
    """One such call, while it lives."""

    def __init__(self, outer: CallInfo, caller: Caller) -> None:
        self.outer, self.caller = outer, caller
        self.within = {outer.id, *outer.within}
        self._awaited: Collection[str] = ()

    def may_wait_for(self, calls: Collection[str]) -> Collection[str]:
        """Those of these running calls that do not wait in turn for one that this is inside."""
        self._awaited = {call for call in calls if self.within.isdisjoint(_needed_by(call))}
        return self._awaited


_alive: dict[Nested, None] = {}


@contextlib.contextmanager
def inside(outer: CallInfo, caller: Caller) -> Iterator[Nested]:
    nested = Nested(outer, caller)
    _alive[nested] = None
    try:
        if outer.abandoned:
            caller.cancel()
        yield nested
    finally:
        del _alive[nested]


def abandon(call: CallInfo) -> None:
    """Its thread can't be stopped, but all that it does through a gateway can."""
    call.abandoned = True
    for nested in list(_alive):
        if nested.outer is call:
            nested.caller.cancel()


def _needed_by(call: str) -> set[str]:
    """The calls that must end before this one can."""
    needed, ahead, alive = set[str](), [call], list(_alive)
    while ahead:
        if (one := ahead.pop()) not in needed:
            needed.add(one)
            ahead += (
                other for nested in alive if one in nested.within for other in nested._awaited
            )
    return needed
