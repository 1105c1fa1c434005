"""Whose approval a call needs, and how many people's."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

UserRule = Literal["any", "only", "never"]


def person(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or letter forms."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in letters if char.isprintable() and not char.isspace())


@dataclass(frozen=True, slots=True)
class Quorum:
    approvers: tuple[str, ...] = ()  # if it is empty, anybody may answer
    required: int = 1
    user_rule: UserRule = "any"  # whether only the call's own user may answer, or never that user
    user: str | None = None  # the call's own user, from `for_user`

    def for_user(self, user: str | None) -> Quorum:
        """Apply a tool's quorum to one call. Under a user rule, nobody may answer without this."""
        return self if self.user_rule == "any" else replace(self, user=user)

    @property
    def needs_names(self) -> bool:
        """Whether it matters who answers, so that only a verified name counts."""
        return bool(self.approvers) or self.required > 1 or self.user_rule != "any"

    @property
    def lacks_user(self) -> bool:
        return self.user_rule != "any" and self.user is None

    def includes(self, name: str) -> bool:
        """Whether this person may answer. Each comparison with the user errs towards no."""
        if self.lacks_user or (self.user_rule == "only" and name != self.user):
            return False
        if self.user_rule == "never" and person(name) == person(self.user or ""):
            return False
        return not self.approvers or person(name) in map(person, self.approvers)

    def counted(self, approvals: Iterable[tuple[str, bool]]) -> list[str]:
        """Return the people whose approvals count, given each name and whether it was verified."""
        people: dict[str, str] = {}
        for name, verified in approvals:
            if (verified or not self.needs_names) and self.includes(name):
                people.setdefault(person(name), name)
        return list(people.values())

    def is_met_by(self, approvals: Iterable[tuple[str, bool]]) -> bool:
        return len(self.counted(approvals)) >= self.required

    def __str__(self) -> str:
        """Complete the sentence "It needs the approval of …"."""
        user = "the session's user" if self.user is None else f"the user {self.user}"
        if self.user_rule == "only":
            return f"{user}, if that is {self._people()}" if self.approvers else user
        return self._people() + (f" other than {user}" if self.user_rule == "never" else "")

    def _people(self) -> str:
        if not self.approvers:
            return "one person" if self.required == 1 else f"{self.required} different people"
        *others, last = self.approvers
        if not others:
            return last
        if self.required == 1:
            return f"{', '.join(others)} or {last}"
        some = "" if self.required == len(self.approvers) else f"{self.required} of "
        return f"{some}{', '.join(others)} and {last}"
