"""Every exception that users raise or catch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


def needs_extra(extra: str) -> str:
    """The end of a sentence about something that can't be imported."""
    return f"needs the extra `{extra}`: run `pip install 'tool-gateway[{extra}]'`"


class GatewayError(Exception):
    """The base of everything that the gateway raises on purpose."""


@dataclass(frozen=True)
class Problem:
    """One fault in a policy: where it is, and the likely fix."""

    message: str
    file: str | None = None
    line: int | None = None
    suggestion: str | None = None
    place: tuple[str | int, ...] = field(default=(), compare=False)  # the keys that lead to it

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        return " ".join(filter(None, (place and f"{place}:", self.message, self.suggestion)))


class PolicyError(GatewayError):
    """The policy does not load. `file`, `line` and `suggestion` are the first problem's."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems
        self.file = problems[0].file
        self.line = problems[0].line
        self.suggestion = problems[0].suggestion

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class SandboxError(GatewayError):
    """A tool can't be confined as the policy asks."""


class StoreError(GatewayError):
    """The store can't be opened, read or written."""


class SessionError(GatewayError, ValueError):
    """A session can't be opened or resumed as asked."""


class ApprovalError(GatewayError):
    """A request or grant is unknown, or was settled already."""


class NotCounted(ApprovalError):
    """The policy does not take this answer from this person. The request still waits."""


class LimitReached(GatewayError):
    """The run must stop. In `messages`, every call has its answer."""

    def __init__(self, message: str, limit: str = "", messages: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.limit = limit
        self.messages = list(messages)
        self.results: list[Any] = []


class Pending(GatewayError):
    """A person must answer. Hand `response` to `handle` again to continue the turn."""

    def __init__(self, ids: Sequence[str]) -> None:
        super().__init__(list(ids))
        self.ids = list(ids)
        self.response: Any = None
        self.messages: list[Any] = []

    def __str__(self) -> str:
        return f"Waiting for a person to answer {', '.join(self.ids)}: see `gateway approvals`."


class ToolError(Exception):
    """Raised by a tool: nothing changed, and this text is for the model."""


class Transient(Exception):
    """Raised by a tool: worth another try, after `retry_after` seconds if given."""

    def __init__(self, retry_after: float | None = None, nothing_changed: bool = False) -> None:
        if not isinstance(retry_after, int | float | None):
            raise TypeError("Transient takes the seconds to wait, as in Transient(retry_after=2).")
        super().__init__(retry_after, nothing_changed)
        self.retry_after = retry_after
        self.nothing_changed = nothing_changed

    def __str__(self) -> str:
        return "a temporary failure"
