"""Whose approval a call needs, and how many people's."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass


def person(name: str) -> str:
    """Equal for names that differ only in case, spacing or the form of their letters."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in letters if char.isprintable() and not char.isspace())


@dataclass(frozen=True, slots=True)
class Quorum:
    approvers: tuple[str, ...] = ()  # none: anybody
    required: int = 1

    @property
    def needs_names(self) -> bool:
        """Whether it matters who answers, so that only a verified name counts."""
        return bool(self.approvers) or self.required > 1

    def includes(self, name: str) -> bool:
        return not self.approvers or person(name) in map(person, self.approvers)

    def counted(self, approvals: Iterable[tuple[str, bool]]) -> list[str]:
        """The people whose approvals count. Each comes as a name, and whether it was verified."""
        people: dict[str, str] = {}
        for name, verified in approvals:
            if (verified or not self.needs_names) and self.includes(name):
                people.setdefault(person(name), name)
        return list(people.values())

    def is_met_by(self, approvals: Iterable[tuple[str, bool]]) -> bool:
        return len(self.counted(approvals)) >= self.required

    def __str__(self) -> str:
        """As in "It needs the approval of …"."""
        if not self.approvers:
            return "one person" if self.required == 1 else f"{self.required} different people"
        *others, last = self.approvers
        if not others:
            return last
        if self.required == 1:
            return f"{', '.join(others)} or {last}"
        some = "" if self.required == len(self.approvers) else f"{self.required} of "
        return f"{some}{', '.join(others)} and {last}"
