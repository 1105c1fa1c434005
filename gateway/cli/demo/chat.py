"""Shows the demo's chat. The scripted model's replies go through `session.handle`."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from gateway.api.session import Session
from gateway.audit.calls import calls
from gateway.base.jsonvalue import dump_text
from gateway.base.text import json_text, visible
from gateway.cli.demo.folder import DATA
from gateway.store import Store

_STYLES = {"ok": "bold green", "denied": "bold red", "rejected": "bold red"}
_WIDEST, _NARROWEST = 79, 30
_LABEL_WIDTH = 12
_CHARACTERS_A_SECOND = 160


class Stage:
    def __init__(self, *, paced: bool) -> None:
        self._console = Console(highlight=False)
        self._paced = paced
        self.width = max(_NARROWEST, min(_WIDEST, self._console.width - 1))

    def heading(self, text: str) -> None:
        self.gap()
        self._write("", _styled(text, "bold"))

    def note(self, text: str, style: str = "") -> None:
        self._write("", _styled(text, style))

    def line(self, label: str, text: str, style: str = "") -> None:
        self._write(f"  {label}".ljust(_LABEL_WIDTH), _styled(text, style))

    def verbatim(self, text: str) -> None:
        """Print text without wrapping, so that it can be pasted."""
        self._console.out(visible(text))

    def gap(self) -> None:
        self._console.out("")

    def _write(self, margin: str, text: Text) -> None:
        for row in text.wrap(self._console, self.width - len(margin)):
            row.rstrip()
            self._console.print(Text.assemble((margin, "cyan"), row), soft_wrap=True)
            margin = " " * len(margin)
        if self._paced:
            time.sleep(len(text) / _CHARACTERS_A_SECOND)


def _styled(text: str, style: str) -> Text:
    return Text(visible(text, keep="\n"), style)


class Outcome(NamedTuple):
    """How a call ended, by the audit log."""

    status: str
    rule: str | None
    result: Any


class Chat:
    def __init__(self, session: Session, log: Store, stage: Stage, folder: Path) -> None:
        self._session, self._log, self._stage, self._folder = session, log, stage, folder
        self._numbers = itertools.count(1)
        self.outcomes: list[Outcome] = []

    def customer(self, text: str) -> None:
        self._stage.line("Customer", text)

    def say(self, text: str) -> None:
        self._reply({"type": "text", "text": text}, "end_turn")
        self._stage.line("Model", text)

    def call(self, tool: str, **args: Any) -> Outcome:
        shown = ", ".join(f"{name}={json_text(value)}" for name, value in args.items())
        self._stage.line("Model", f"{tool}({shown})", "bold")
        use = {"type": "tool_use", "id": f"call_{next(self._numbers)}", "name": tool, "input": args}
        _, answers = self._reply(use, "tool_use")
        *_, record = calls(self._log)
        outcome = Outcome(record["status"], record["rule"], record.get("result"))
        grounds = [outcome.status]
        if outcome.rule:
            grounds.append(f"rule {outcome.rule}")
        if approver := record.get("approver"):
            grounds.append(f"answered by {approver}")
        self._stage.line("Gateway", ", ".join(grounds), _STYLES.get(outcome.status, "bold yellow"))
        self._stage.line("", self._readable(answers["content"][0]["content"], outcome), "dim")
        self.outcomes.append(outcome)
        return outcome

    def _readable(self, told: str, outcome: Outcome) -> str:
        """Return what the model was told, with short paths and with spaces in its JSON."""
        spaced = told.replace(dump_text(outcome.result), json_text(outcome.result))
        return spaced.replace(f"{self._folder / DATA}/", ".../")

    def _reply(self, block: dict[str, Any], stop: str) -> list[Any]:
        return self._session.handle(
            {
                "id": f"reply_{next(self._numbers)}",
                "type": "message",
                "role": "assistant",
                "model": "scripted",
                "content": [block],
                "stop_reason": stop,
                "usage": {"input_tokens": 0, "output_tokens": 0},
            }
        )
