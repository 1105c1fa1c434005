"""Command lines, as `run_command` and the hook's Bash are judged. None of them is ever run."""

import contextlib
import shlex

from gateway.policy.library import shell
from gateway.policy.library.commands import CommandRules, may_run, only_runs
from gateway.policy.library.paths import PathRules
from gateway.policy.library.programs import command_line
from gateway.policy.library.shell_words import TooLarge, Unknowable
from tests.builtin.in_a_rule import in_a_rule
from tests.fuzz.scratch import folder

QUOTING = [*"ab-=.,/%é \t'\"\\", "''", '""', "' '", "\\\\", '\\"']
PROGRAMS = """ls cat echo git env xargs find sed awk timeout sudo eval export read printf test cd
grep sort head cp tar set bash sh command""".split()  # noqa: SIM905
SYNTAX = [
    *" \t\n;&|()<>{}[]'\"`$\\#*?~=!-",
    *(f"{word} " for word in (*PROGRAMS, "if", "then", "fi", "for a in", "do", "done", "a", "b/c")),
    *("-c ", "-r ", "-I ", "-n", "-exec ", "-e ", "-- ", "-C ", "diff ", "log ", "{} ", "\\; "),
    *("&& ", "|| ", "$(", "${a}", "$'", "2>&1 ", "<<E\n", "<<'E'\n", "\nE\n", "<<<", "\\\n", "é"),
]


def _line(text):
    with contextlib.suppress(TooLarge):
        return command_line(text)
    return None


def words(draw):
    """Quoting is read as shlex reads it, and any text can be quoted as one argument."""
    text = "ls " + draw.text(QUOTING, 12)
    if not set(text) & set("$`\n#;&|<>()*?[{~"):
        try:
            (command,) = shell.parse(text).commands
        except Unknowable:
            pass
        else:
            assert [word.text for word in command.words] == shlex.split(text)
    arguments = draw.some(lambda: draw.text(SYNTAX), 3)
    if line := _line(shlex.join(["ls", *arguments])):
        (part,) = line.parts
        assert [word.text for word in part.arguments] == arguments


def scripts(draw):
    """No text hides a command beside it, and wrapping one hides none of its parts."""
    text = f"{draw.pick(PROGRAMS)} {draw.text(SYNTAX, 14)}"
    for joined in (f"marker\n{text}", f"{text}\n\nmarker", f"( {text}\n\n) && marker"):
        assert may_run(joined, "marker")
        assert not only_runs(joined, PROGRAMS)
    line, wrapped = _line(text), _line(f"bash -c -- {shlex.quote(text)}")
    if line is None:
        assert wrapped is None and may_run(text, "marker") and not only_runs(text, PROGRAMS)
    elif wrapped:
        assert wrapped.parts[1:] == line.parts
    if not set(text) & set("/~") and ".." not in text and "cd" not in text:
        # Finding its files reads the disk, so it is kept to a folder of the test's own.
        (place := folder() / "commands").mkdir(exist_ok=True)
        rules = CommandRules(PathRules(str(place), str(place)))
        with in_a_rule():
            assert not (rules.only_touches(text, ".") and rules.may_touch(text, "../other"))
