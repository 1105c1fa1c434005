"""Saying what the sandbox refused, and which line of the policy would allow it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gateway.base.running import Blocked
from gateway.base.text import shorten, visible
from gateway.sandbox.layout import is_hidden
from gateway.sandbox.plan import Access, lies_in

_KEYS = {
    **dict.fromkeys(("read", "list", "run", "open"), "read"),
    **dict.fromkeys(("write", "create", "remove", "change"), "write"),
}
DENIED = "Permission denied"
# As programs put it: `cat: /x: Permission denied`, `open '/x': ...`, `... denied: '/x'`.
_NAMED_BEFORE = re.compile(r"([^\s:'\"‘’\\]+)['\"’]?: $")
_NAMED_AFTER = re.compile(r": '([^']+)'")
_WRITING = re.compile(r"cannot (create|touch|remove|move)|writ", re.IGNORECASE)
_MAX_MENTIONS = 10


@dataclass(frozen=True)
class PathJudge:
    access: Access
    hidden: Sequence[str]
    read_only: Sequence[str]
    working_folder: str

    def refusal(self, action: str, path: str) -> Blocked | None:
        """The words come from a worker, so only those that are true of the grants are kept."""
        key = _KEYS.get(action)
        if key is None or not path.startswith("/") or len(path) > 4096:
            return None
        path = os.path.normpath("/" + path.lstrip("/"))
        if self.access.allows("write" if key == "write" else action, path):
            return None
        target = os.path.dirname(path) if action in ("create", "remove") else path
        protected = (*self.hidden, *(self.read_only if key == "write" else ()))
        grantable = not (
            is_hidden(path, self.hidden)
            or lies_in(path, {"/proc"})
            or any(lies_in(file, {target}) for file in protected)
        )
        line = f"{key}: [{_as_yaml(target)}]" if grantable else None
        return Blocked(f"{action} {visible(shorten(path, 300))}", line)

    def mentioned_in(self, text: str) -> Iterator[Blocked]:
        """Refusals that only an error message shows, as with a program that the tool ran."""
        place = 0
        for _ in range(_MAX_MENTIONS):
            if (found := text.find(DENIED, place)) < 0:
                return
            place = found + len(DENIED)
            before = text[max(0, found - 500) : found].rpartition("\n")[2]
            named = _NAMED_AFTER.match(text, place, place + 500) or _NAMED_BEFORE.search(before)
            with contextlib.suppress(OSError, ValueError):
                if named and (blocked := self._judge_mention(named[1], before)):
                    yield blocked

    def _judge_mention(self, name: str, before: str) -> Blocked | None:
        path = os.path.join(self.working_folder, name)
        if path.startswith(("/proc/", "/dev/fd/")):
            return None  # here, these would name the host's own
        path = os.path.realpath(path)
        writing = _WRITING.search(before.replace(name, ""))
        if not os.path.exists(path):
            could_create = writing and os.path.isdir(os.path.dirname(path))
            return self.refusal("create", path) if could_create else None
        return self.refusal(
            "write" if writing or self.access.allows("read", path) else "read", path
        )


def _as_yaml(path: str) -> str:
    return path if re.fullmatch(r"[\w/.@+-]+", path) else visible(json.dumps(path))
