"""Hook events, translated for the pipeline. The command hook and the Agent SDK share this."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gateway.adapters.hook import catalog, transcript
from gateway.adapters.hook.handover import (
    CLIENT,
    ClientRunner,
    Handover,
    Json,
    decision,
    unreported,
)
from gateway.adapters.wire import member, objects, text_of
from gateway.base import threads
from gateway.base.diagnostics import log
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import load
from gateway.base.running import Outcome, Reply, encode_result
from gateway.core.refusals import Refusal
from gateway.core.types import Result
from gateway.policy.evaluate import printable
from gateway.policy.library.paths import callers_folder
from gateway.runtime.life import CallLife
from gateway.runtime.messages import ReplayKey
from gateway.runtime.session import RuntimeSession

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_LONGEST_TEXT = 100_000
_RECORD_SECONDS = 20
_STOPS = ("Stop", "StopFailure", "SubagentStop")
# How Claude Code words a call that it gave up on, perhaps after starting it.
_CUT_OFF = re.compile("interrupt|cancel|abort|while running", re.IGNORECASE)
# Claude Code also submits prompts of its own, such as a sub-agent's <task-notification>.
_ENVELOPE = re.compile(r"<[a-z]+-[a-z-]+[ >]")
# What the model schedules with these comes back as a prompt, which may look like any other.
_SCHEDULERS = {"CronCreate", "ScheduleWakeup"}


class BadEvent(GatewayError):
    """The hook's input is not what Claude Code sends."""


def check_call(event: Json) -> None:
    for key in ("session_id", "tool_name", "cwd"):
        if not text_of(event.get(key)):
            raise BadEvent(f"The hook's input has no `{key}`.")
    if not os.path.isabs(event["cwd"]):
        raise BadEvent("The `cwd` in the hook's input is not an absolute path.")
    if not isinstance(event.get("tool_input"), dict):
        raise BadEvent("The `tool_input` in the hook's input is not an object.")


def _unless_claude_codes(session: RuntimeSession, name: str) -> Refusal | None:
    """The pipeline would run its own tool of that name, where Claude Code means another."""
    entry = session.runtime.current_policy().by_any_name.get(name)
    if entry is None or isinstance(entry.tool.runner, ClientRunner):
        return None
    return Refusal("denied", "allowlist", f"The policy's `{entry.name}` is another tool.")


def _not_handed_over(result: Result) -> Json:
    if result.status == "pending":
        return decision("defer")
    if result.status in ("ok", "error", "unknown"):
        return decision("deny", f"This very call has run already. {result.content}")
    return decision("deny", result.content)


def hear_prompt(session: RuntimeSession, event: Json) -> None:
    """A UserPromptSubmit event. The agent must not renew its limits, or vouch for its own words."""
    prompt, source = text_of(event.get("prompt")), event.get("source")
    if source not in (None, "user", "sdk") or _ENVELOPE.search(prompt):
        session.taint(CLIENT, prompt)
        return
    session.new_turn()
    if source or _SCHEDULERS.isdisjoint(session.runtime.policy.tools):
        session.trust(prompt)


def text_in(blocks: Any) -> str:
    """The text of MCP content, with that of its resources and the addresses of its links."""
    texts = (
        block.get("text") or member(block, "resource").get("text") or block.get("uri")
        for block in objects(blocks)
    )
    return "\n".join(filter(None, map(text_of, texts)))


class Bridge:
    """The calls between their PreToolUse event and their end."""

    def __init__(self) -> None:
        self._calls: dict[Handover, None] = {}
        self._lock = threading.Lock()

    def calls(self) -> list[Handover]:
        with self._lock:
            return list(self._calls)

    def begin(
        self,
        session: RuntimeSession,
        event: Json,
        context: Mapping[str, Any],
        *,
        client_asks: bool = False,
        wait: bool = True,
        refused: Refusal | None = None,
        loop: AbstractEventLoop | None = None,
    ) -> Handover:
        """Start on a PreToolUse event. With `refused`, the call is only recorded."""
        call, who = Handover(event, loop), session.identity
        who = dataclasses.replace(who, context={**context, **who.context})
        # Claude Code runs whatever is let through, so a stored result can't stand in for a call.
        origin = ReplayKey(None, printable(call.id)) if call.id else None
        name, asker = event["tool_name"], CLIENT if client_asks else None

        def live() -> Json:
            callers_folder.set(event["cwd"])
            forced = refused or _unless_claude_codes(session, name)
            arguments = catalog.as_it_is_read(name, call.arguments)
            life = CallLife(session.runtime, who, name, arguments, origin, forced, asker)
            return _not_handed_over(life.live(call, wait))

        def ended(answer: Json, error: BaseException | None) -> None:
            with self._lock:
                del self._calls[call]
            if error is not None:
                log("error", f"A hooked call failed in the gateway: {error!r}")
                answer = decision("deny", f"Nothing ran. The gateway failed: {error!r}")
            if not call.answer.done():
                call.answer.set_result(answer)
            call.recorded.set()

        with self._lock:
            self._calls[call] = None
        threads.start(live, ended)
        return call

    def observe(self, event: Json) -> None:
        """Settle the calls that any other event tells of. Returns once they are recorded."""
        session, ended = event.get("session_id"), []
        running = [call for call in self.calls() if call.session == session and call.answer.done()]
        entries = _transcribed(event, {text_of(call.id) for call in running})
        for call in running:
            if outcome := _outcome(event, call, entries.get(text_of(call.id))):
                call.report(outcome)
                ended.append(call)
        for call in ended:
            call.recorded.wait(_RECORD_SECONDS)

    def abandon(self) -> None:
        """Withdraw the calls that wait for a person, and record the running ones as unknown."""
        calls = self.calls()
        for call in calls:
            call.cancel()
        for call in calls:
            call.recorded.wait(_RECORD_SECONDS)


def _transcribed(event: Json, ids: set[str]) -> dict[str, Json]:
    """What the transcript says of the calls whose reports are overdue."""
    kind, path = event.get("hook_event_name"), transcript.path_for(event)
    if kind == "PostToolBatch":
        batch = {text_of(one.get("tool_use_id")) for one in objects(event.get("tool_calls"))}
        return transcript.awaited_results(path, ids & batch)
    between_turns = kind in (*_STOPS, "SessionEnd", "UserPromptSubmit")
    return transcript.results(path, ids) if between_turns else {}


def _outcome(event: Json, call: Handover, entry: Json | None) -> Outcome | None:
    """`entry` is the call's result in the transcript."""
    kind = event.get("hook_event_name")
    if kind in ("PostToolUse", "PostToolUseFailure") and event.get("tool_use_id") == call.id:
        outcome = _success(event) if kind == "PostToolUse" else _failure(event)
        if event.get("tool_input", call.arguments) != call.arguments:
            ran = printable(event["tool_input"], 2000)
            outcome.notes = (f"The arguments were changed after the check, to {ran}",)
        return outcome
    if kind == "PostToolBatch":
        for one in objects(event.get("tool_calls")):
            if one.get("tool_use_id") == call.id:
                return _passed_over(one.get("tool_response"), call, entry)
    if entry and entry.get("toolDenialKind"):
        return _denied(entry)
    # Sub-agents share the session, and may work on after the main agent has stopped.
    if kind == "SessionEnd" or (kind in _STOPS and event.get("agent_id") == call.agent):
        return unreported("Claude Code never reported how it ended")
    return None


def _success(event: Json) -> Outcome:
    response = event.get("tool_response")
    try:
        value = load(encode_result(response))
    except ValueError:  # too large, or not valid Unicode: it ran all the same
        value = printable(response, _LONGEST_TEXT)
    text = text_in(value) if isinstance(value, list) else ""
    return Outcome("returned", value, reply=Reply(text, text) if text else None)


def _failure(event: Json) -> Outcome:
    if event.get("is_interrupt"):
        return Outcome("cancelled", still_running=True)
    text = printable(event.get("error") or "The tool failed.", _LONGEST_TEXT)
    return Outcome("returned", text, reply=Reply(text, text, is_error=True))


def _denied(entry: Json) -> Outcome:
    if entry.get("toolDenialBeforeRun") is not True:
        return Outcome("cancelled", still_running=True)
    who = "the user" if entry.get("toolDenialByPerson") else "Claude Code"
    return Outcome("not_started", detail=f"{who} refused it", stopped_by=CLIENT)


def _passed_over(response: Any, call: Handover, entry: Json | None) -> Outcome:
    """Its batch is over with no report on it, as when Claude Code's own rules refuse it."""
    denial = entry.get("toolDenialKind") if entry else None
    # A refusal names the tool, which may well be called `cancel_order`.
    cut_off = not isinstance(response, str) or _CUT_OFF.search(response.replace(call.tool, ""))
    if not denial or (cut_off and denial != "permission-rule"):
        return unreported("Claude Code did not report how it ended")
    detail = f"Claude Code refused it ({printable(response, 500)})"
    return Outcome("not_started", detail=detail, stopped_by=CLIENT)
