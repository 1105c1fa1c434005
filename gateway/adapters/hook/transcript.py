"""Claude Code's transcript. It alone tells of a call that the user refused or interrupted."""

from __future__ import annotations

import contextlib
import json
import os

from gateway.adapters.hook.handover import Json
from gateway.adapters.wire import member, objects

_TAIL_BYTES = 8 * 1024 * 1024


def denials(path: str) -> dict[str, Json]:
    """The recent entries that deny a call, by the call's id."""
    found = {}
    for line in _tail(path).splitlines():
        if b'"toolDenialKind"' not in line:
            continue
        # The first line, and one that is still being written, may be cut.
        with contextlib.suppress(ValueError, RecursionError):
            entry = json.loads(line)
            if isinstance(entry, dict) and entry.get("toolDenialKind"):
                for block in objects(member(entry, "message").get("content")):
                    found[str(block.get("tool_use_id"))] = entry
    return found


def _tail(path: str) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read(_TAIL_BYTES)
    return b""
