"""Compares what the parser predicts with what bash does, where no program can be found."""

import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

from gateway.policy.library.programs import command_line

BASH = shutil.which("bash")
_RECORDER = r"""
PATH=/nonexistent
command_not_found_handle() { printf '%s\0' "$#" "$@" >> "$LOG/$BASHPID"; }
"""
# Harmless text that is hard to read. No piece can name a real program, a loop or another folder.
PIECES = [
    *("aa", "bb", "cc", "aa ", "bb ", " cc", " -x", " 1", "2", "0", "-", "é", "\u2003", "x=", "=="),
    *(" ", " ", "\t", "\n", "\n", ";", "; ", " && ", " || ", " | ", "|", "|&", "&", " & ", "! "),
    *("'", '"', "\\", "\\\n", " \\\n", "\\ ", "#", " #", "`", "`bb`", "$", "$x", "${x}", "${x:-"),
    *("$(", "$(cc)", "<(", "(", ")", "{ ", "; }", "{", "}", ",", "[", "]", "[ ", " ]", "*", "?"),
    *("$'", '$"', "'a b'", '"a|b"', "''", '""', ">", " > f", "2>", ">&", " 2>&1", "&>", "<", "<<<"),
    *(" <<E\n", " <<'E'\n", " <<-E", " <<E", "\nE\n", "\nE", "E", "$((", "))", "=", ":", "!"),
    *("if aa; then ", "; else ", "; fi", "for x in 1 2; do ", "; done", "time ", "eval "),
    "command ",
]


def observe(command):
    """The argument lists that bash tried to run, and the files that it made."""
    with tempfile.TemporaryDirectory() as log, tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [BASH, "--norc", "-c", _RECORDER + command],
            cwd=folder,
            env={"LOG": log, "HOME": folder, "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
        calls = []
        for record in Path(log).iterdir():
            fields = iter(record.read_bytes().decode().split("\0")[:-1])
            calls += [list(itertools.islice(fields, int(count))) for count in fields]
        return calls, {path.name for path in Path(folder).iterdir()}


def surprises(command):
    """What bash did that was not predicted. None if the parser gave up."""
    line = command_line(command)
    if line is None:
        return None
    calls, made = observe(command)
    written = {part.arguments[0].text for part in line.parts if part.kind == "write"}
    unexpected = [call for call in calls if not any(_fits(part, call) for part in line.parts)]
    return unexpected + sorted(made - written)


def _fits(part, call):
    words = [part.name, *(word.text for word in part.arguments)]
    known = words.index(None) if None in words else None
    return part.kind == "program" and words[:known] == call[:known]
