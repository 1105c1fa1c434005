"""Claude Code's transcript. It alone tells for certain that a call was refused."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Collection

from gateway.adapters.hook.handover import Json
from gateway.adapters.wire import member, objects, text_of

_TAIL_BYTES = 8 * 1024 * 1024
_LAG_SECONDS = 2.0


def path_for(event: Json) -> str:
    """A sub-agent has a transcript of its own, which only some events name."""
    main, agent = text_of(event.get("transcript_path")), text_of(event.get("agent_id"))
    usual = f"{main.removesuffix('.jsonl')}/subagents/agent-{agent}.jsonl" if agent else main
    return text_of(event.get("agent_transcript_path")) or usual


def results(path: str, ids: Collection[str]) -> dict[str, Json]:
    """The recent entries that hold the results of these calls, by id."""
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


def awaited_results(path: str, ids: Collection[str]) -> dict[str, Json]:
    """Claude Code writes them a moment after the batch has ended, if it keeps a transcript."""
    until = time.monotonic() + _LAG_SECONDS
    while len(found := results(path, ids)) < len(ids) and os.path.isfile(path):
        if time.monotonic() > until:
            break
        time.sleep(0.05)
    return found


def _tail(path: str) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read(_TAIL_BYTES)
    return b""
