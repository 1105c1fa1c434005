"""Finds the files that a command line can open. Only common programs and options are understood."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from gateway.base.text import word_set
from gateway.policy.library import git
from gateway.policy.library.options import Arguments, Options
from gateway.policy.library.paths import Location, locate
from gateway.policy.library.programs import HARMLESS_DEVICES, CommandLine, Part
from gateway.policy.library.shell_words import TooLarge, Unknowable, Word

_MAX_ENTRIES = 20_000
_MAX_FOLDERS = 16


def _letters(letters: str, others: str = "") -> Options:
    return Options(" ".join(f"-{letter}" for letter in letters) + f" {others}")


_OPENS_NOTHING = word_set(
    "echo printf pwd true false : sleep seq tr basename dirname uname whoami which set exit "
    "timeout nice time"
)
_HEAD_AND_TAIL = _letters("qv", "-# -n= -c= --lines= --bytes=")
# These programs open only their operands. Options that name further files are not listed.
_OPENS_OPERANDS = {
    "cat": _letters("AbeEnsTv"),
    "cmp": _letters("ls"),
    "comm": _letters("123"),
    "cp": _letters("afnprRv"),
    "cut": _letters("s", "-b= -c= -d= -f= --delimiter= --fields="),
    "diff": _letters("bBiNqruwy", "-U= --brief --recursive --unified? --color?"),
    "du": _letters("achkms", "-d= --max-depth="),
    "file": _letters("bi", "--mime-type"),
    "grep": _letters(
        "abcEFGhHiIlLnoPqrRsvwxZ",
        "-# -e= -m= -A= -B= -C= --include= --exclude-dir= --color? --recursive --ignore-case "
        "--line-number --count --files-with-matches",
    ),
    "head": _HEAD_AND_TAIL,
    "ls": _letters("1aAdFhilnpRrsSt", "--all --color? --group-directories-first"),
    "md5sum": _letters(""),
    "mkdir": _letters("pv", "--parents"),
    "mv": _letters("fnv"),
    "nl": _letters("", "-b= -w="),
    "realpath": _letters("em"),
    "rm": _letters("dfrRv"),
    "rmdir": _letters("v"),
    "sha256sum": _letters(""),
    "sort": _letters("bfghnrsuV", "-k= -t="),
    "stat": _letters("", "-c= --format="),
    "tac": _letters(""),
    "tail": _HEAD_AND_TAIL,
    "tee": _letters("a"),
    "touch": _letters("c"),
    "uniq": _letters("cdiu"),
    "wc": _letters("clLmw"),
}
_READS_WHOLE_FOLDERS = {"cp", "diff", "mv", "rm"}
_CREATES_FILES = {"cp", "mkdir", "mv", "tee", "touch"}
_FIND_FLAGS = {"!", "(", ")", "-a", "-o", "-and", "-or", "-not", "-print", "-print0"}
_FIND_FLAGS |= {"-prune", "-empty", "-depth", "-executable"}
_FIND_TESTS = {"-name", "-iname", "-path", "-ipath", "-regex", "-type", "-maxdepth", "-mindepth"}
_FIND_TESTS |= {"-size", "-mtime", "-mmin", "-perm", "-printf"}


def files_reached(line: CommandLine, working_folder: str) -> Iterator[Location]:
    """Yield each file that the command can open. May raise Unknowable after yielding some files."""
    try:
        yield from _FileFinder(line).files(working_folder)
    except (OSError, ValueError) as error:
        raise Unknowable(str(error)) from None


class _FileFinder:
    def __init__(self, line: CommandLine) -> None:
        self.line = line
        self.entries_left = _MAX_ENTRIES
        programs = [part.program for part in line.parts]
        self.creates_files = not _CREATES_FILES.isdisjoint(programs) or any(
            part.kind == "write" for part in line.parts
        )
        # Files are inspected before the command runs, so the effects of earlier parts are unseen.
        others = [name for name in programs if name not in ("cd", "mkdir", "echo")]
        if {"cp", "mv"} & set(others) and (len(others) > 1 or line.loops):
            raise Unknowable("it moves files and then uses them")

    def files(self, working_folder: str) -> Iterator[Location]:
        folders = {locate(working_folder, "/").path}
        own_programs = _path_entries_in(*folders)
        for index, part in enumerate(self.line.parts):
            if part.program != "cd":
                for folder in folders:
                    places = (os.path.join(folder, entry, part.name) for entry in own_programs)
                    if "/" not in part.name and any(map(os.path.lexists, places)):
                        raise Unknowable(f"{part.name} may be a program of the project's own")
                    yield from self._of_part(part, folder)
                continue
            entered = self._entered(part.arguments, folders)
            # Any other cd may fail, be skipped, or last only as long as a subshell.
            certain = index == 0 and self.line.starts_with_cd and all(map(_enterable, entered))
            folders = entered if certain else folders | entered

    def _entered(self, arguments: Sequence[Word], folders: set[str]) -> set[str]:
        target = arguments[0].text if len(arguments) == 1 else None
        if not target or target[0] == "-" or self.line.loops or len(folders) > _MAX_FOLDERS:
            raise Unknowable("the folder is not known")
        # bash resolves `..` as text, and follows links only if that fails. Keep both results.
        written = {os.path.join(folder, target) for folder in folders}
        return {os.path.normpath(path) for path in written} | {
            locate(path, "/").path for path in written
        }

    def _of_part(self, part: Part, folder: str) -> Iterator[Location]:
        program = part.program
        if part.kind in ("read", "write"):
            yield from self._located(part.arguments, folder)
        elif program == "git":
            yield from self._of_git(part.arguments, folder)
        elif program == "find":
            yield from self._located(_find_roots(part.arguments), folder)
        elif program in _OPENS_OPERANDS:
            yield from self._of_operands(program, part.arguments, folder)
        elif program not in _OPENS_NOTHING or any(word == Word() for word in part.arguments):
            raise Unknowable(f"{program} may open any file")

    def _of_operands(self, program: str, words: Sequence[Word], folder: str) -> Iterator[Location]:
        found = _OPENS_OPERANDS[program].read(
            [self._literal_option(word, folder) for word in words]
        )
        operands = found.operands
        deep = program in _READS_WHOLE_FOLDERS
        if program == "grep":
            deep = bool(found.values("-r", "-R", "--recursive"))
            if not found.values("-e") and (not operands or operands.pop(0).text is None):
                raise Unknowable("grep's pattern is not known")
        if not operands and (deep or program in ("ls", "du")):
            operands = [Word(".")]
        if program in ("cp", "mv"):
            operands = _with_targets(operands, folder)
        for location in self._located(operands, folder):
            yield location
            if deep and os.path.isdir(location.path):
                follows_links = program != "grep" or bool(found.values("-R"))
                yield from self._below(location.path, found, follows_links)

    def _literal_option(self, word: Word, folder: str) -> Word:
        """Expand an option such as --include=*.py. It stays literal only if no file matches it."""
        if word.pattern and word.pattern.startswith("-"):
            (text,) = self._expanded(word.pattern, folder)
            return Word(text)
        return word

    def _located(self, words: Sequence[Word], folder: str) -> Iterator[Location]:
        for word in words:
            if word.pattern and not word.pattern.startswith("-"):
                paths = self._expanded(word.pattern, folder)
            elif word.text is not None:
                paths = [word.text]
            else:
                raise Unknowable("a file is not known")
            for path in paths:
                self._count()
                if path not in HARMLESS_DEVICES:
                    yield locate(path, folder)

    def _expanded(self, pattern: str, folder: str) -> list[str]:
        """Return every path that bash could put in place of a pattern, and perhaps more."""
        if self.creates_files:
            raise Unknowable("a pattern may match files that the command makes")
        paths = [""]
        for step in pattern.split("/"):
            if not re.search(r"[*?]", step):
                paths = [f"{path}{_unescaped(step)}/" for path in paths]
                continue
            # Whether `?` takes a byte or a character depends on the locale.
            loose = step.replace("[?]", "\0").replace("?", "*").replace("\0", "[?]")
            paths = [
                f"{path}{name}/"
                for path in paths
                for name in self._names(os.path.join(folder, path))
                if fnmatchcase(name, loose) and (name[0] != "." or step[0] == ".")
            ]
        if any(path.startswith("-") for path in paths):
            raise Unknowable("a file's name would be read as an option")
        if "?" in pattern or not paths:
            paths.append(f"{_unescaped(pattern)}/")
        return [path[:-1] for path in paths]

    def _names(self, folder: str) -> list[str]:
        if not os.path.isdir(folder):
            return []
        return [".", "..", *(entry.name for entry in self._entries(folder))]

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(folder) as entries:
            for entry in entries:
                self._count()
                yield entry

    def _count(self) -> None:
        self.entries_left -= 1
        if self.entries_left < 0:
            raise TooLarge(_MAX_ENTRIES, "files reached")

    def _below(self, top: str, found: Arguments, follows_links: bool) -> Iterator[Location]:
        included, skipped = found.values("--include"), found.values("--exclude-dir")
        if re.search(r"[\[\\?/]", "".join(included + skipped)):
            included = skipped = []
        seen, ahead = {top}, [top]
        while ahead:
            for entry in self._entries(ahead.pop()):
                is_link = entry.is_symlink()
                if is_link and not follows_links:
                    continue
                location = locate(entry.path, "/") if is_link else Location(entry.path)
                if not entry.is_dir():
                    if not included or any(fnmatchcase(entry.name, name) for name in included):
                        yield location
                elif not any(fnmatchcase(entry.name, name) for name in skipped):
                    yield location
                    if location.path not in seen:
                        seen.add(location.path)
                        ahead.append(location.path)

    def _of_git(self, arguments: Sequence[Word], folder: str) -> Iterator[Location]:
        before = git.split(arguments)
        subcommand = (before.operands[0].text if before.operands else None) or ""
        if subcommand not in git.READ_ONLY or before.values("--help") or self.creates_files:
            raise Unknowable("git may open any file")
        for step in before.values("-C"):
            folder = locate(step, folder).path
        top = git.work_tree(locate(folder, "/").path)
        yield Location(top)
        found = git.READ_ONLY[subcommand].read(before.operands[1:])
        if subcommand == "branch" and found.operands:
            raise Unknowable("git may change a branch")
        named = list(self._located(found.operands, folder))
        yield from named
        if git.prints_text(subcommand, found):
            yield from _diffed(top, before.operands[1:], named)


def _with_targets(operands: list[Word], folder: str) -> list[Word]:
    """Copying into a folder reaches only the names that it makes there."""
    *sources, last = operands
    names = [os.path.basename(word.text or "") for word in sources if not word.pattern]
    plain = len(names) == len(sources) > 0 and not {"", ".", ".."} & set(names)
    if not (plain and last.text and not last.pattern):
        return operands
    if not os.path.isdir(locate(last.text, folder).path):
        return operands
    return [*sources, *(Word(os.path.join(last.text, name)) for name in names)]


def _diffed(top: str, arguments: Sequence[Word], named: list[Location]) -> Iterator[Location]:
    """Yield the files that `git diff` may print. An old commit may hold a deleted secret file."""
    options = git.READ_ONLY["diff"]
    found = options.read(arguments)
    dashes = arguments.index(Word("--")) if Word("--") in arguments else 0
    if options.read(arguments[:dashes]).operands or not (
        all(re.fullmatch(r"[\w./ -]+", word.text or "") for word in found.operands)
        and all(os.path.exists(p.path) and p.inside([top]) and not p.aliases for p in named)
    ):
        raise Unknowable("git may print any file from its history")
    tracked = git.tracked_files(top)
    paths = {location.path for location in named}
    if found.values("--cached", "--staged") and not (paths and paths.issubset(tracked)):
        raise Unknowable("git may print any file from its history")
    yield from (file for file in map(Location, tracked) if file.inside(paths or [top]))


def _path_entries_in(folder: str) -> list[str]:
    """Return the PATH entries where a tool could have put its own `ls`, like node_modules/.bin."""
    return [
        entry
        for entry in os.get_exec_path()
        if not os.path.isabs(entry)
        or (folder != "/" and Location(os.path.realpath(entry)).inside([folder]))
    ]


def _find_roots(arguments: Sequence[Word]) -> list[Word]:
    ahead = [word.text or "" for word in reversed(arguments)]
    roots = []
    while ahead and not ahead[-1].startswith(("-", "!", "(")):
        roots.append(Word(ahead.pop()))
    while ahead:
        test = ahead.pop()
        if test in _FIND_TESTS and ahead:
            ahead.pop()
        elif test not in _FIND_FLAGS:
            raise Unknowable(f"find's {test} is not known")
    return roots or [Word(".")]


def _enterable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.X_OK)


def _unescaped(pattern: str) -> str:
    return re.sub(r"\[([*?\[])\]", r"\1", pattern)
