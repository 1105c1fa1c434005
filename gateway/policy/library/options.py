"""Parses a program's options. An option that is not listed raises Unknowable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.policy.library.shell_words import Unknowable, Word


@dataclass
class Arguments:
    options: list[tuple[str, str]] = field(default_factory=list)  # name, and value or ""
    operands: list[Word] = field(default_factory=list)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]


class Options:
    """A program's known options, from a list such as `-a -n= --lines= --color?`.

    `=` marks an option that takes a value, and `?` one that may have `=value` joined to it.
    `-#` stands for a count, as in `head -5`. Unlike getopt, this accepts no abbreviation: the
    program may have an option of just that name that the list lacks.
    """

    def __init__(self, listed: str) -> None:
        self._endings = {name.rstrip("=?"): name[-1] for name in listed.split()}

    def read(self, words: Sequence[Word], mixed: bool = True) -> Arguments:
        """Parse the words. Unless `mixed`, options end at the first operand."""
        found = Arguments()
        ahead = list(reversed(words))
        while ahead:
            word = ahead.pop()
            text = word.text
            if text == "--":
                break
            if text is None or text == "-" or not text.startswith("-"):
                found.operands.append(word)
                if not mixed:
                    break
            elif text.startswith("--"):
                name, equals, value = text.partition("=")
                self._add(found, name, value if equals else None, ahead)
            elif "-#" not in self._endings or not text[1:].isdigit():
                for at, letter in enumerate(text[1:], 2):
                    takes_value = self._endings.get(f"-{letter}") == "="
                    self._add(
                        found, f"-{letter}", text[at:] or None if takes_value else None, ahead
                    )
                    if takes_value:
                        break
        found.operands += reversed(ahead)
        return found

    def _add(self, found: Arguments, name: str, value: str | None, ahead: list[Word]) -> None:
        ending = self._endings.get(name)
        if ending is None or (value is not None and ending not in "=?"):
            raise Unknowable(f"the option {name} is not known")
        if value is None and ending == "=":
            value = ahead.pop().text if ahead else None
            if value is None:
                raise Unknowable(f"the value of {name} is not known")
        found.options.append((name, value or ""))
