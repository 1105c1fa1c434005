"""How Claude Code's calls ended. Only its transcript tells for certain of a refusal."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Collection
from typing import Any

from gateway.adapters.hook.client_call import CLIENT, ClientCall, unreported
from gateway.adapters.wire import Json, member, objects, text_of
from gateway.base.jsonvalue import load
from gateway.base.running import Outcome, Reply, encode_result
from gateway.policy.evaluate import printable

_TAIL_BYTES = 8 * 1024 * 1024
_LAG_SECONDS = 2.0
_LONGEST_TEXT = 100_000
_STOPS = ("Stop", "StopFailure", "SubagentStop")
# How Claude Code words a call that it gave up on, perhaps after starting it.
_CUT_OFF = re.compile("interrupt|cancel|abort|while running", re.IGNORECASE)


def deliver(event: Json, running: list[ClientCall]) -> list[ClientCall]:
    """Report the outcome of each call that this event ends, and return those calls."""
    entries, ended = _transcribed(event, {call.id for call in running}), []
    for call in running:
        if outcome := _outcome(event, call, entries.get(call.id)):
            call.report(outcome)
            ended.append(call)
    return ended


def text_in(blocks: Any) -> str:
    """Return the text of MCP content, with that of its resources and the addresses of its links."""
    texts = (
        block.get("text") or member(block, "resource").get("text") or block.get("uri")
        for block in objects(blocks)
    )
    return "\n".join(filter(None, map(text_of, texts)))


def _transcribed(event: Json, ids: set[str]) -> dict[str, Json]:
    """Return what the transcript says of the calls whose reports are overdue."""
    kind, agent = event.get("hook_event_name"), text_of(event.get("agent_id"))
    # A sub-agent has a transcript of its own, which only some events name.
    path = text_of(event.get("transcript_path"))
    path = f"{path.removesuffix('.jsonl')}/subagents/agent-{agent}.jsonl" if agent else path
    path = text_of(event.get("agent_transcript_path")) or path
    if kind != "PostToolBatch":
        return _results(path, ids) if kind in (*_STOPS, "SessionEnd", "UserPromptSubmit") else {}
    # Claude Code writes a batch's results a moment after the batch has ended.
    ids &= {text_of(one.get("tool_use_id")) for one in objects(event.get("tool_calls"))}
    until = time.monotonic() + _LAG_SECONDS
    while len(found := _results(path, ids)) < len(ids) and os.path.isfile(path):
        if time.monotonic() > until:
            break
        time.sleep(0.05)
    return found


def _results(path: str, ids: Collection[str]) -> dict[str, Json]:
    """Return the recent entries that hold the results of these calls, by id."""
    found, marks = {}, [json.dumps(id).encode() for id in ids]
    for line in _tail(path).splitlines() if ids else ():
        if not any(mark in line for mark in marks):
            continue
        # The first line, and one that is still being written, may be cut.
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(entry := json.loads(line), dict):
                for block in objects(member(entry, "message").get("content")):
                    if (id := text_of(block.get("tool_use_id"))) in ids:
                        found[id] = entry
    return found


def _tail(path: str) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read(_TAIL_BYTES)
    return b""


def _outcome(event: Json, call: ClientCall, entry: Json | None) -> Outcome | None:
    """`entry` is the call's result in the transcript."""
    kind = event.get("hook_event_name")
    if (
        kind in ("PostToolUse", "PostToolUseFailure")
        and text_of(event.get("tool_use_id")) == call.id
    ):
        outcome = _success(event) if kind == "PostToolUse" else _failure(event)
        if event.get("tool_input", call.arguments) != call.arguments:
            ran = printable(event["tool_input"], 2000)
            outcome.notes = (f"The arguments were changed after the check, to {ran}",)
        return outcome
    if kind == "PostToolBatch":
        for one in objects(event.get("tool_calls")):
            if text_of(one.get("tool_use_id")) == call.id:
                return _unreported_in_batch(one.get("tool_response"), call, entry)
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


def _unreported_in_batch(response: Any, call: ClientCall, entry: Json | None) -> Outcome:
    """The call's batch ended with no report on it, as when Claude Code's own rules refuse it."""
    denial = entry.get("toolDenialKind") if entry else None
    # A refusal names the tool, which may well be called `cancel_order`.
    cut_off = not isinstance(response, str) or _CUT_OFF.search(response.replace(call.tool, ""))
    if not denial or (cut_off and denial != "permission-rule"):
        return unreported("Claude Code did not report how it ended")
    detail = f"Claude Code refused it ({printable(response, 500)})"
    return Outcome("not_started", detail=detail, stopped_by=CLIENT)
