"""What the dialogue needs from the place where it is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

POLL_SECONDS = 0.05

Style = Literal["plain", "title", "warning", "added", "removed"]


class Row(NamedTuple):
    """Text that is safe to print, and fits the screen's width."""

    text: str
    style: Style = "plain"


class Closed(Exception):
    """The request needs no answer any more."""


class Interrupted(Exception):
    """The person pressed Ctrl-C or Ctrl-D."""


class Unreachable(Exception):
    """Nobody can answer here: the terminal hung up or went to another job, or the cell ended."""


class Screen(Protocol):
    """Any method that waits may raise Closed, Interrupted or Unreachable."""

    @property
    def size(self) -> tuple[int, int]:
        """Columns and rows."""

    @property
    def can_recall(self) -> bool:
        """Whether `ask` honours `typed` and `recall`."""

    def discard_input(self, seconds: float) -> None:
        """Discard input until none has come for this long."""

    def ring(self) -> None: ...

    def show(self, rows: Iterable[Row]) -> None: ...

    def ask(self, question: Callable[[], str], *, typed: str = "", recall: str = "") -> str:
        """Read a line typed after the question. It starts as `typed`; Up brings `recall`."""
