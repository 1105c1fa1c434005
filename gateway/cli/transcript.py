"""Shows calls, their verdicts and their results in a terminal, as they happen."""

from __future__ import annotations

import json
import threading
from typing import Any

from rich.console import Console
from rich.text import Text

from gateway.base.text import shorten, visible
from gateway.core.types import Result
from gateway.runtime.messages import Observer, ToolCall

_WIDTH = 400  # characters of arguments or result; the audit log has the rest
# Wide and fixed spaces, and the joiners that emoji and some scripts are spelt with.
_PROSE = "\n\t\u3000\u00a0\u202f\u200c\u200d\ufe0f"
_COLOURS = {"ok": "green", "denied": "red", "rejected": "red", "over_budget": "red"}


class Transcript:
    """Pass `observer` to `session.run`, or call `started` and `ended` around a call."""

    def __init__(self, console: Console) -> None:
        self.observer = Observer(self.started, self.ended)
        self._console = console
        self._lock = threading.Lock()
        self._last: ToolCall | None = None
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

    def started(self, call: ToolCall) -> None:
        with self._lock:
            self._last = call
            self._print(("→ ", "dim"), (_line(call.name), "bold"), " ", _arguments(call.args))

    def ended(self, call: ToolCall, result: Result) -> None:
        grounds = [result.rule and f"rule {result.rule}"]
        grounds.append(result.approver and f"answered by {result.approver}")
        verdict = ", ".join(filter(None, grounds))
        with self._lock:
            # Reads run side by side, so a result may not follow its own call.
            subject = "" if call == self._last else f"{_line(call.name)} {_arguments(call.args)} "
            self._last = None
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


def _arguments(arguments: Any) -> str:
    try:
        # Read first, since models often spell 臺北 as escapes.
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        return _line(json.dumps(value, ensure_ascii=False, default=str))
    except ValueError:
        return _line(arguments)
    except RecursionError:
        return "(nested too deeply to show)"
