"""Calls that a tool in the host makes while it runs, as a sub-agent does."""

from __future__ import annotations

from collections.abc import Collection

from gateway.base.caller import Caller
from gateway.base.running import CallInfo


class NestedCall:
    """One such call, from its start until `close`."""

    def __init__(self, outer: CallInfo, caller: Caller) -> None:
        self.outer, self.caller = outer, caller
        self.outer_ids = (outer.id, *outer.within)  # the calls that it is inside, innermost first
        self.outer_sessions = (outer.session, *outer.outer_sessions)
        self.waits_for: Collection[str] = ()
        _live[self] = None
        if outer.abandoned:
            caller.cancel()

    def close(self) -> None:
        del _live[self]

    def is_awaited_by(self, id: str) -> bool:
        """Whether that running call can't end until one of this call's outer calls has ended."""
        needed, ahead, live = set[str](), [id], list(_live)
        while ahead:
            if (one := ahead.pop()) not in needed:
                needed.add(one)
                ahead += (
                    other for call in live if one in call.outer_ids for other in call.waits_for
                )
        return not needed.isdisjoint(self.outer_ids)


_live: dict[NestedCall, None] = {}


def abandon(call: CallInfo) -> None:
    """A tool's thread can't be stopped, but the calls that it makes through a gateway can."""
    call.abandoned = True
    for nested in list(_live):
        if nested.outer is call:
            nested.caller.cancel()
