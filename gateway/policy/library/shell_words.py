"""Splits one simple command into words and redirections, by bash's quoting rules."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.policy.library.inputs import quoted

WORD_ENDS = " \t\n|&;()<>"

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_REDIRECTION = re.compile(r"[0-9]?(<<<|<<-|<<|<>|<&|>&|>>|>\||[<>](?!\())|(&>>?)")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(\+?=|\[)")
_PLAIN = re.compile(r"[^ \t\n|&;()<>\\'\"$`]+")
_PLAIN_IN_QUOTES = re.compile(r'[^\\"$`]+')
# Other forms, such as ${!name}, ${name@P} and ${name:offset}, can run a variable's value.
VARIABLE = re.compile(
    r"\$(?:[A-Za-z_]\w*|[0-9?#$!*@-]|\{#?\w+(?:(?::?[-+]|%%?|##?)[\w ./*:,-]*)?\})", re.ASCII
)
_QUOTED_VARIABLES = re.compile(r'"[^"@]*"')
_ANSI_QUOTES = re.compile(r"\$'((?:[^'\\]|\\[ntr\\])*)'")
_BACKTICKS = re.compile(r"`([^`\\]*)`")


class Unknowable(Exception):
    """The command's effect can't be determined without running the command."""


class TooLarge(Unknowable):
    def __init__(self, limit: int, unit: str) -> None:
        super().__init__(
            f"The command is over the limit of {limit:,} {unit}, so it is not checked."
        )


@dataclass(frozen=True, slots=True)
class Word:
    text: str | None = None  # None if it is only known once the command runs
    pattern: str | None = None  # set if only the files that `*` and `?` match are unknown
    whole: bool = field(default=False, compare=False)  # unknown, but quoted as one argument

    @property
    def may_be_option(self) -> bool:
        known = self.pattern if self.text is None else self.text
        return known is None or known.startswith("-" if self.pattern is None else ("-", "*", "?"))


@dataclass
class SimpleCommand:
    assignments: list[Word] = field(default_factory=list)  # "NAME=value", or "NAME=" and unknown
    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, Word]] = field(default_factory=list)


@dataclass
class WordReader:
    """Reads `text[at:end]`, and refuses anything in it that is not part of a simple command."""

    text: str
    at: int
    end: int
    bash: bool  # other shells read $'...' and &> differently
    on_substitution: Callable[[int], int]  # given where `$(` or `<(` starts, says where it ends
    on_backticks: Callable[[str], None]
    on_here_document: Callable[[str, bool, int], None]  # delimiter as written, `<<-`, position

    def command(self) -> SimpleCommand:
        """Read up to the end, or past the next line end."""
        command = SimpleCommand()
        while self._skip_blanks():
            start = self.at
            if self.text[start] == "\n":
                self.at += 1
                break
            if redirection := self._take(_REDIRECTION):
                self._redirection(redirection[1] or redirection[2], command)
                continue
            word = self._word()
            written = self.text[start : self.at].replace("\\\n", "")
            if self._next() in ("<", ">") and (written.isdigit() or written.startswith("{")):
                raise self._refusal(start)
            assignment = None if command.words else _ASSIGNMENT.match(written)
            if not assignment:
                command.words.append(word)
            elif assignment[1] == "=":
                command.assignments.append(Word(word.text or assignment[0]))
            else:
                raise self._refusal(start)
        return command

    def _redirection(self, operator: str, command: SimpleCommand) -> None:
        if (operator.startswith("&") and not self.bash) or not self._skip_blanks():
            raise self._refusal(self.at)
        start = self.at
        target = self._word()
        written = self.text[start : self.at]
        if operator in ("<<", "<<-"):
            self.on_here_document(written, operator == "<<-", self.at)
        elif operator in (">&", "<&"):
            # With anything but a descriptor, bash expands the word a second time.
            if not re.fullmatch(r"[0-9-]", written):
                raise self._refusal(start)
        elif operator != "<<<":
            command.redirections.append((operator, target))

    def _word(self) -> Word:
        start = self.at
        if self._next() == "#":
            raise self._refusal(start)
        pieces: list[tuple[str | None, bool]] = []  # text, and whether it is quoted
        while char := self._next():
            if plain := self._take(_PLAIN):
                pieces.append((plain[0], False))
            elif char == "\\":
                escaped = self._escaped()
                if escaped != "\n":
                    pieces.append((escaped, True))
            elif char == "'":
                close = self.text.find("'", self.at + 1, self.end)
                if close < 0:
                    raise self._refusal(start)
                pieces.append((self.text[self.at + 1 : close], True))
                self.at = close + 1
            elif char == '"':
                pieces += ((piece, True) for piece in self._double_quoted())
            elif self.bash and (ansi := self._take(_ANSI_QUOTES)):
                pieces.append((re.sub(r"\\.", _unescape, ansi[1]), True))
            elif char in "$`":
                pieces.append((self._expansion(in_quotes=False), True))
            elif self.text.startswith(("<(", ">("), self.at, self.end):
                self.at = self.on_substitution(self.at)
                pieces.append((None, True))
            else:
                break
        if not pieces or self.at > self.end:
            raise self._refusal(start)
        word = _joined(pieces)
        if word.text is None and _QUOTED_VARIABLES.fullmatch(self.text, start, self.at):
            return Word(whole=True)
        return word

    def _double_quoted(self) -> list[str | None]:
        start = self.at
        self.at += 1
        pieces: list[str | None] = [""]
        while (char := self._next()) != '"':
            if not char:
                raise self._refusal(start)
            if plain := self._take(_PLAIN_IN_QUOTES):
                pieces.append(plain[0])
            elif char != "\\":
                pieces.append(self._expansion(in_quotes=True))
            elif (escaped := self._escaped()) != "\n":
                pieces.append(escaped if escaped in '$`"\\' else char + escaped)
        self.at += 1
        return pieces

    def _expansion(self, in_quotes: bool) -> str | None:
        if backticks := self._take(_BACKTICKS):
            self.on_backticks(backticks[1])
        elif self.text.startswith("$(", self.at):
            self.at = self.on_substitution(self.at)
        elif not self._take(VARIABLE):
            ahead = self.text[self.at + 1 : self.at + 3]
            opens = ("{", "[", "\\\n") if in_quotes else ("{", "[", "\\\n", "'", '"')
            if self._next() == "`" or ahead.startswith(opens):
                raise self._refusal(self.at)
            self.at += 1
            return "$"
        return None

    def _escaped(self) -> str:
        if self.at + 2 > self.end:
            raise self._refusal(self.at)
        self.at += 2
        return self.text[self.at - 1]

    def _next(self) -> str:
        return self.text[self.at] if self.at < self.end else ""

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at, self.end):
            self.at = found.end()
        return found

    def _skip_blanks(self) -> bool:
        self._take(_BLANKS)
        return self.at < self.end

    def _refusal(self, start: int) -> Unknowable:
        return Unknowable(f"can't read {quoted(self.text[start : self.end])}")


def _unescape(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")


def _joined(pieces: list[tuple[str | None, bool]]) -> Word:
    known = [(text, is_quoted) for text, is_quoted in pieces if text is not None]
    bare = "".join("_" if is_quoted else text for text, is_quoted in known)
    braces = bare.partition("{")[2].rpartition("}")[0]
    if (
        len(known) < len(pieces)
        or "," in braces
        or ".." in braces
        or "]" in bare.partition("[")[2]
        or bare.startswith("~")
        or ("=" in bare and ("=~" in bare or ":~" in bare))
    ):
        return Word()
    if "*" in bare or "?" in bare:
        steps = (glob.escape(t) if is_quoted else t.replace("[", "[[]") for t, is_quoted in known)
        return Word(pattern="".join(steps))
    return Word("".join(text for text, _ in known))
