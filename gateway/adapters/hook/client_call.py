"""A call that Claude Code runs. To the runtime it is one attempt, which ends with a report."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from gateway.adapters.wire import Json, text_of
from gateway.base.caller import Caller, Event
from gateway.base.running import CallInfo, Outcome
from gateway.base.text import visible
from gateway.core import wording

CLIENT = "claude-code"
LONGEST_CALL = 86_400.0


def decision(verdict: str | None, reason: str = "", **more: Any) -> Json:
    """Make a PreToolUse hook's output. With no verdict, Claude Code's own permissions apply."""
    if verdict:
        more |= {"permissionDecision": verdict}
        more |= {"permissionDecisionReason": visible(reason, keep="\n")}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **more}} if more else {}


def unreported(why: str) -> Outcome:
    return Outcome("crashed", detail=why, still_running=True)


class ClientRunner:
    """The runner of Claude Code's tools, for a call that did not come from Claude Code."""

    isolation = "none"

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        return Outcome("not_started", detail="only Claude Code runs it", stopped_by=CLIENT)


class ClientCall(ClientRunner):
    """Runs one call by telling Claude Code to go ahead, and waiting for its report."""

    def __init__(self, event: Json, caller: Caller) -> None:
        self.session, self.id = event["session_id"], text_of(event.get("tool_use_id"))
        self.agent, self.arguments = event.get("agent_id"), event["tool_input"]
        self.tool, self.caller = event["tool_name"], caller
        self.answer: Future[Json] = Future()  # for the PreToolUse hook
        self.answer.set_running_or_notify_cancel()
        self.recorded, self._reported = Event(), Event()
        self._reports: list[Outcome] = []

    def report(self, outcome: Outcome) -> None:
        """Say how the call ended. The first report counts."""
        self._reports.append(outcome)
        self._reported.set()

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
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
        if await caller.wait(self._reported, deadline - time.monotonic()):
            return self._reports[0]
        if caller.cancelled:
            return unreported("the hook was stopped")
        return unreported("Claude Code did not report on it within a day")
