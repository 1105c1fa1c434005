"""Explains what the sandbox denied, and which line of the policy would allow it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gateway.base.running import Blocked
from gateway.base.text import shorten, visible
from gateway.sandbox.config import Access, is_within
from gateway.sandbox.layout import is_hidden

_KEYS = {
    **dict.fromkeys(("read", "list", "run", "open"), "read"),
    **dict.fromkeys(("write", "write beside", "create", "remove", "change"), "write"),
}
DENIED = "Permission denied"
# Programs write `cat: /x: Permission denied`, `open '/x': ...` or `... denied: '/x'`.
_NAMED_BEFORE = re.compile(r"([^\s:'\"‘’\\]+)['\"’]?: $")
_NAMED_AFTER = re.compile(r": '([^']+)'")
_WRITING = re.compile(r"cannot (create|touch|remove|move)|writ", re.IGNORECASE)
_MAX_MENTIONS = 10
_MOVE_IT = " (its folder can't be granted, so such files belong in a subfolder)"
_MAKE_IT_FIRST = " (its folder can't be granted, so the file must exist first or be in a subfolder)"


@dataclass(frozen=True)
class DenialExplainer:
    access: Access
    hidden: Sequence[str]
    read_only: Sequence[str]
    working_folder: str
    session_roots: Sequence[str] = ()  # they hold other sessions' files, so no grant is suggested
    since: float = field(default_factory=time.time)

    def denial(self, action: str, path: str) -> Blocked | None:
        """Explain a denial that a worker reported.

        A worker is not trusted, so this returns None unless the permissions really deny the action.
        """
        key = _KEYS.get(action)
        if key is None or not path.startswith("/") or len(path) > 4096:
            return None
        path = os.path.normpath("/" + path.lstrip("/"))
        folder = os.path.dirname(path)
        needed = folder if action == "write beside" else path
        if self.access.allows("write" if key == "write" else action, needed):
            return None
        line = self._line(key, folder if action in ("create", "remove") else needed)
        tried = f"{action} {visible(shorten(path, 300))}"
        changes_folder = action in ("create", "remove", "write beside")
        if changes_folder and not line and (own_line := self._line(key, path)):
            # The folder can't be granted, because it holds the policy, the program or the store.
            line = own_line if action == "create" else None
            tried += _MAKE_IT_FIRST if line else _MOVE_IT
        return Blocked(tried, None if is_hidden(path, self.hidden) else line)

    def _line(self, key: str, target: str) -> str | None:
        protected = (*self.hidden, *self.session_roots, *(self.read_only if key == "write" else ()))
        if is_within(target, {"/proc", *self.session_roots}):
            return None
        if any(is_within(file, {target}) for file in protected):
            return None
        return f"{key}: [{_as_yaml(target)}]"

    def mentioned_in(self, text: str, known: Sequence[Blocked] = ()) -> Iterator[Blocked]:
        """Find denials in error messages. Those of a tool's child programs show nowhere else."""
        place = 0
        for _ in range(_MAX_MENTIONS):
            if (found := text.find(DENIED, place)) < 0:
                return
            place = found + len(DENIED)
            before = text[max(0, found - 500) : found].rpartition("\n")[2]
            named = _NAMED_AFTER.match(text, place, place + 500) or _NAMED_BEFORE.search(before)
            with contextlib.suppress(OSError, ValueError):
                if named and (blocked := self._explain_mention(named[1], before, known)):
                    yield blocked

    def _explain_mention(self, name: str, before: str, known: Sequence[Blocked]) -> Blocked | None:
        path = os.path.join(self.working_folder, name)
        if path.startswith(("/proc/", "/dev/fd/")):
            return None  # in the host, these paths would lead to the host's own files
        path = os.path.realpath(path)
        shown = visible(shorten(path, 300))
        if any(_without_advice(blocked.tried).endswith(f" {shown}") for blocked in known):
            return None
        writing = _WRITING.search(before.replace(name, ""))
        if not os.path.exists(path):
            could_create = writing and os.path.isdir(os.path.dirname(path))
            return self.denial("create", path) if could_create else None
        key = "write" if path in self.access.write else "read"
        by_itself = path in self.access.read or path in self.access.write
        if by_itself and (key == "write" or not writing) and os.stat(path).st_ctime > self.since:
            # Landlock ties a rule to an inode, so a file that was replaced has lost its grant.
            if path.endswith(".py"):
                return Blocked(f"open {shown} (edited since the start: restart the program)", None)
            tried = f"open {shown} (saved anew since its sandbox started)"
            return Blocked(tried, self._line(key, os.path.dirname(path)))
        return self.denial("write" if writing or self.access.allows("read", path) else "read", path)


def _without_advice(tried: str) -> str:
    return tried.removesuffix(_MOVE_IT).removesuffix(_MAKE_IT_FIRST)


def _as_yaml(path: str) -> str:
    return path if re.fullmatch(r"[\w/.@+-]+", path) else visible(json.dumps(path))
