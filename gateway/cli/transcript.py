"""Shows calls, their verdicts and their results in a terminal, as they happen."""

from __future__ import annotations

import json
import threading
from typing import Any

from rich.console import Console
from rich.text import Text

from gateway.adapters.turns import CallEnded, CallEvent, CallStarted
from gateway.base.text import shorten, visible
from gateway.core.types import Result

_WIDTH = 400  # characters of arguments or result; the audit log has the rest
# Wide and fixed spaces, and the joiners that emoji and some scripts are spelt with.
_PROSE = "\n\t\u3000\u00a0\u202f\u200c\u200d\ufe0f"
_COLOURS = {"ok": "green", "denied": "red", "rejected": "red", "over_budget": "red"}


class Transcript:
    """Pass `say` and `show` to `session.run`, as `on_text` and `on_event`."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._last_started: str | None = None
        self._mid_line = False

    def say(self, text: str) -> None:
        """Show the model's words, whole or piece by piece."""
        with self._lock:
            self._mid_line = not text.endswith("\n")
            self._console.out(visible(text, keep=_PROSE), end="", highlight=False)

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            self._console.out("")

    def show(self, event: CallEvent) -> None:
        tool, arguments = _line(event.tool), _line(json.dumps(event.args, ensure_ascii=False))
        with self._lock:
            if isinstance(event, CallStarted):
                self._last_started = event.call_id
                self._print(("→ ", "dim"), (tool, "bold"), " ", arguments)
            elif isinstance(event, CallEnded):
                # Reads run side by side, so a result may not follow its own call.
                subject = "" if event.call_id == self._last_started else f"{tool} {arguments} "
                self._last_started = None
                self._print_result(subject, event.result)

    def _print_result(self, subject: str, result: Result) -> None:
        grounds = [result.rule and f"rule {result.rule}"]
        grounds.append(result.approver and f"answered by {result.approver}")
        verdict = ", ".join(filter(None, grounds))
        self._print(
            (f"  ← {subject}", "dim"),
            (result.status, f"bold {_COLOURS.get(result.status, 'yellow')}"),
            (f" ({_line(verdict)})" if verdict else "", "dim"),
            f": {_line(result.content)}",
        )

    def _print(self, *parts: str | tuple[str, str]) -> None:
        self.end_line()
        self._console.print(Text.assemble(*parts), soft_wrap=True)


def _line(value: Any) -> str:
    return visible(shorten(str(value), _WIDTH), keep="\u3000")
