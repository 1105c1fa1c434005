"""A call that Claude Code runs. To the pipeline it is one attempt, from "go" to the report."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from gateway.base.caller import Caller
from gateway.base.running import CallInfo, Outcome
from gateway.base.text import visible
from gateway.core import wording

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

CLIENT = "claude-code"
LONGEST_CALL = 86_400.0

Json = dict[str, Any]


def decision(verdict: str | None, reason: str = "", **more: Any) -> Json:
    """The output of a PreToolUse hook. With no verdict, Claude Code's own permissions apply."""
    if verdict:
        more |= {"permissionDecision": verdict}
        more |= {"permissionDecisionReason": visible(reason, keep="\n")}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **more}} if more else {}


def unreported(why: str) -> Outcome:
    return Outcome("crashed", detail=why, still_running=True)


class Handover(Caller):
    def __init__(self, event: Json, loop: AbstractEventLoop | None) -> None:
        super().__init__(loop)
        self.session, self.id = event["session_id"], event.get("tool_use_id")
        self.agent, self.arguments = event.get("agent_id"), event["tool_input"]
        self.tool: str = event["tool_name"]
        self.answer: Future[Json] = Future()  # for the PreToolUse hook
        self.answer.set_running_or_notify_cancel()
        self.recorded = threading.Event()
        self._reports: SimpleQueue[Outcome] = SimpleQueue()

    def report(self, outcome: Outcome) -> None:
        """The first one counts."""
        self._reports.put(outcome)

    def run(self, arguments: Mapping[str, Any], call: CallInfo, deadline: float) -> Outcome:
        changes: Json = {}
        if arguments != self.arguments:
            changes["updatedInput"] = self.arguments = dict(arguments)
            if call.approver:
                changes["additionalContext"] = wording.edited(self.arguments)
        if call.question:
            self.answer.set_result(decision("ask", call.question, **changes))
        elif call.approver:  # nobody is asked twice
            self.answer.set_result(decision("allow", f"Approved by {call.approver}.", **changes))
        else:
            self.answer.set_result(decision(None, **changes))
        try:
            with self.on_cancel(lambda: self.report(unreported("the hook was stopped"))):
                return self._reports.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            return unreported("Claude Code did not report on it within a day")


class ClientRunner:
    isolation = "none"

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        if not isinstance(caller, Handover):
            return Outcome("not_started", detail="only Claude Code runs it", stopped_by=CLIENT)
        return caller.run(arguments, call, deadline)
