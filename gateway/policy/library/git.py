"""What git does with its arguments."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from gateway.policy.library.options import Arguments, Options
from gateway.policy.library.shell_words import Unknowable, Word

# Without -c, --git-dir and --exec-path, each of which can make git run any program.
_BEFORE_SUBCOMMAND = Options("-C= -P --no-pager --no-optional-locks --version --help")
_SUBCOMMANDS = """
    add am apply archive bisect blame branch bundle cat-file check-ignore checkout cherry
    cherry-pick clean clone commit commit-tree config count-objects describe diff diff-files
    diff-index diff-tree fetch for-each-ref format-patch fsck gc grep hash-object init log
    ls-files ls-remote ls-tree merge merge-base mv name-rev notes prune pull push range-diff
    read-tree rebase reflog remote reset restore rev-list rev-parse revert rm shortlog show
    show-ref sparse-checkout stash status submodule switch symbolic-ref tag update-index
    update-ref version worktree write-tree
"""
SUBCOMMANDS = frozenset(_SUBCOMMANDS.split())  # any other name may be an alias
RUNS_A_PROGRAM = {
    "archive": "--exec",
    "bisect": "run",
    "clone": "-u -c --upload-pack --config --template",
    "fetch": "--upload-pack",
    "grep": "-O --open-files-in-pager",
    "ls-remote": "--upload-pack --exec",
    "pull": "--upload-pack",
    "push": "--receive-pack --exec",
    "rebase": "-x --exec",
    "submodule": "foreach",
}
TAKES_OUTPUT = {"diff", "diff-files", "diff-index", "diff-tree", "log", "rev-list", "show"}
TAKES_OUTPUT |= {"archive", "blame", "range-diff", "reflog", "shortlog", "stash"}

_SUMMARIES = "--stat? --shortstat --numstat --name-only --name-status"
# With the listed options, `diff` is the only one of these subcommands that prints a file's text.
READ_ONLY = {
    "status": Options("-s -b -u -z --short --branch --porcelain? --ignored? --untracked-files?"),
    "log": Options(
        f"-# -n= --max-count= --oneline --graph --all --decorate? --reverse --no-merges --merges "
        f"--first-parent --follow --author= --since= --until= --grep= --date= --format? --pretty? "
        f"--abbrev-commit --no-color {_SUMMARIES}"
    ),
    "diff": Options(
        # The count after -U is optional, so a separate word is a commit.
        f"-U -0 -1 -2 -3 -5 -w -b --unified? --cached --staged --no-color --word-diff? {_SUMMARIES}"
    ),
    "branch": Options("-a -r -v --all --remotes --list --show-current"),
    "ls-files": Options("-c -m -o -d --cached --modified --others --deleted --exclude-standard"),
    "rev-parse": Options("--abbrev-ref --short? --show-toplevel --is-inside-work-tree --verify"),
}
_MAX_INDEX_BYTES = 32 * 1024 * 1024


def split(arguments: Sequence[Word]) -> Arguments:
    """Read the options before the subcommand. The operands start with the subcommand."""
    return _BEFORE_SUBCOMMAND.read(arguments, mixed=False)


def prints_text(subcommand: str, arguments: Arguments) -> bool:
    summary = arguments.values(*_SUMMARIES.replace("?", "").split())
    patch = arguments.values("-U", "--unified", "--word-diff")
    return subcommand == "diff" and (bool(patch) or not summary)


def work_tree(folder: str) -> str:
    """Return the top folder of the repository that git would use in a resolved folder."""
    above = [Path(folder), *Path(folder).parents]
    tops = [path for path in above if os.path.lexists(path / ".git")]
    # A HEAD beside a few other plain files is a repository too, and its settings can run programs.
    if not tops or any(os.path.lexists(path / "HEAD") for path in above):
        raise Unknowable("git is not in an ordinary repository")
    return str(tops[0])


def tracked_files(top: str) -> list[str]:
    """Read the tracked files from the index. Running git could run programs from its config."""
    index = f"{top}/.git/index"
    if not os.path.isfile(index) or os.path.getsize(index) > _MAX_INDEX_BYTES:
        raise Unknowable("git's index can't be read")
    with open(index, "rb") as file:
        data = file.read(_MAX_INDEX_BYTES)
    checksum = hashlib.sha1(data[:-20], usedforsecurity=False).digest()
    if data[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") or data[-20:] != checksum:
        raise Unknowable("git's index has an unusual format")
    paths = []
    entry = 12
    for _ in range(int.from_bytes(data[8:12])):
        extended = data[entry + 60] & 0x40
        start = entry + (64 if extended else 62)
        end = data.index(b"\0", start)
        paths.append(f"{top}/{os.fsdecode(data[start:end])}")
        entry += (end - entry + 8) // 8 * 8
    if data[entry : entry + 4] == b"link":
        raise Unknowable("git's index is split")
    return paths
