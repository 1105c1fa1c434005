"""Rule functions for shell commands.

An `only_…` function is true only when its claim is certain. A `may_…` function is true whenever its
claim is possible. So a command that can't be analysed passes neither an allow-list nor a deny-list.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.policy.library import git
from gateway.policy.library.file_access import files_reached
from gateway.policy.library.inputs import Texts, evaluating, quoted, texts
from gateway.policy.library.paths import Location, PathRules
from gateway.policy.library.programs import WRITE, CommandLine, Part, command_line, may_have
from gateway.policy.library.shell_words import TooLarge, Unknowable, Word


def only_runs(command: str, allowed: Texts) -> bool:
    entries = [_entry(text) for text in texts(allowed)]
    line = _read(command)
    return line is not None and all(
        part.kind == "read" or any(_matches(part, entry) for entry in entries)
        for part in line.parts
    )


def may_run(command: str, unwanted: Texts) -> bool:
    entries = [_entry(text) for text in texts(unwanted)]
    line = _read(command)
    return line is None or any(
        part.open_ended or _may_match(part, entry) for part in line.parts for entry in entries
    )


@dataclass(frozen=True)
class CommandRules:
    paths: PathRules

    def only_touches(self, command: str, folders: Texts) -> bool:
        roots = self.paths.folders(folders)
        return self._every_file(command, lambda file: file.inside(roots))

    def may_touch(self, command: str, paths: Texts) -> bool:
        roots = self.paths.folders(paths)
        return not self._every_file(command, lambda file: not file.inside(roots))

    def may_touch_secret(self, command: str) -> bool:
        return not self._every_file(command, lambda file: not file.secret)

    def _every_file(self, command: str, test: Callable[[Location], bool]) -> bool:
        line = _read(command)
        try:
            return line is not None and all(
                map(test, files_reached(line, self.paths.working_folder))
            )
        except Unknowable as error:
            _note_limit(error)
            return False


def _read(command: str) -> CommandLine | None:
    try:
        return command_line(command)
    except TooLarge as error:
        _note_limit(error)
        return None


def _note_limit(error: Unknowable) -> None:
    """Tell the model that a smaller command may pass, which the rule's own reason does not say."""
    if isinstance(error, TooLarge) and (values := getattr(evaluating, "values", None)):
        values.note = f" {error} Split it into smaller ones."


@functools.lru_cache(maxsize=1024)
def _entry(text: str) -> tuple[str, ...]:
    words = tuple(shlex.split(text))
    if not words or (words != (WRITE,) and re.search(r"[*|;&<>]", text)):
        raise ValueError(
            f"{quoted(text)} must be a program and its first words, as in 'git status'. "
            "Any further arguments match without a `*`."
        )
    return words


def _matches(part: Part, entry: tuple[str, ...]) -> bool:
    if part.kind != "program":
        return _matches_variable_or_write(part, entry)
    if entry[0] not in (part.name, part.program):
        return False
    wanted = [Word(text) for text in entry[1:]]
    return wanted in (list(part.arguments[: len(wanted)]), _from_subcommand(part)[: len(wanted)])


def _matches_variable_or_write(part: Part, entry: tuple[str, ...]) -> bool:
    if part.kind == "variable":
        return entry in ((part.name,), (part.name.partition("=")[0] + "=",))
    return part.kind == "write" and entry == (WRITE,)


def _from_subcommand(part: Part) -> list[Word]:
    is_git = _short_name(part.name) == "git"
    return git.split(part.arguments).operands if is_git else list(part.arguments)


def _short_name(program: str) -> str:
    return program.rpartition("/")[2].casefold()


def _may_match(part: Part, entry: tuple[str, ...]) -> bool:
    if part.kind == "variable":
        return part.name.partition("=")[:2] == entry[0].partition("=")[:2]
    if part.kind != "program":
        return _matches_variable_or_write(part, entry)
    name = _short_name(part.name)
    if name != _short_name(entry[0]):
        return False
    names_subcommand = name == "git" and len(entry) > 1 and not entry[1].startswith("-")
    if names_subcommand and _from_subcommand(part)[:1] != [Word(entry[1])]:
        return False
    return all(_may_hold(part.arguments, wanted) for wanted in entry[1:])


def _may_hold(arguments: Sequence[Word], wanted: str) -> bool:
    bundle = re.fullmatch(r"-([A-Za-z]{2,})", wanted)
    options = [f"-{letter}" for letter in bundle[1]] if bundle else [wanted]
    return all(may_have(arguments, option) for option in options)
