"""How the demo looks: headings, notes and labelled lines, wrapped and paced for reading."""

from __future__ import annotations

import time

from rich.console import Console
from rich.text import Text

from gateway.base.text import visible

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
