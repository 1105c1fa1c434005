"""A request's arguments while a person edits them, or picks some to free."""

from __future__ import annotations

import re
from typing import Any

from gateway.approval.request import Request
from gateway.base import jsonvalue
from gateway.base.text import json_text, suggest, visible


class Draft:
    """On bad input a method changes nothing, and raises a ValueError that names the fix."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.args = dict(request.args)
        self.problem: str | None = None  # why the gateway would refuse these arguments

    @property
    def edited(self) -> dict[str, Any] | None:
        same = jsonvalue.canonical(self.args) == jsonvalue.canonical(self._request.args)
        return None if same else self.args

    @property
    def unbound(self) -> list[str]:
        return [name for name in self.args if name not in self._request.bound]

    def pick(self, word: str, *, new: bool = False) -> str:
        """Return the argument that a name or a number stands for."""
        numbered = {str(number): name for number, name in enumerate(self.args, 1)}
        name = word if new else numbered.get(word, word)
        if name in self._request.bound:
            raise ValueError(f"`{name}` is set by the host, so it can't be edited or freed.")
        if not name or (name not in self.args and not new):
            raise ValueError(f"This call has no argument `{name}`. {suggest(name, self.unbound)}")
        return name

    def pick_all(self, words: str) -> list[str]:
        chosen = {self.pick(word) for word in re.split(r"[\s,，、]+", words) if word}
        return [name for name in self.args if name in chosen]

    def holds_text(self, name: str) -> bool:
        return isinstance(self._request.args.get(name, self.args.get(name)), str)

    def as_typed(self, name: str) -> str:
        """Return what a person would type to give the argument its present value."""
        if name not in self.args:
            return ""
        value = self.args[name]
        plain = self.holds_text(name) and isinstance(value, str) and not _quoted(value)
        if plain and value.strip() and visible(value, keep="\n") == value:
            return str(value)
        return json_text(value)

    def set(self, name: str, typed: str) -> None:
        try:
            if self.holds_text(name) and not _quoted(typed):
                value = jsonvalue.checked_copy(typed)
            else:
                value = jsonvalue.parse(typed)
        except jsonvalue.BadJson as error:
            example = 'Write JSON, such as 40, true, "text" or ["a", "b"].'
            raise ValueError(f"Not changed: {error}. {example}") from None
        self._change({**self.args, name: value})

    def remove(self, name: str) -> None:
        self._change({key: value for key, value in self.args.items() if key != name})

    def _change(self, args: dict[str, Any]) -> None:
        # A refused edit is kept: the fix may be a change to another argument.
        self.args = args
        check = self._request.check_edit
        self.problem = check(args) if check and self.edited is not None else None


def _quoted(text: str) -> bool:
    return text.lstrip().startswith('"')
