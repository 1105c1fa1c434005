"""The parts of a command line: each program, what it runs in turn, and what it sets or writes."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.policy.library import git, shell
from gateway.policy.library.options import Options
from gateway.policy.library.shell_words import SimpleCommand, TooLarge, Unknowable, Word

WRITE = ">"
HARMLESS_DEVICES = ("/dev/null", "/dev/stdout", "/dev/stderr")
_MAX_WRAPPERS = 8

# Programs that run their operands as a command: their options, and how many operands come first.
_WRAPPERS = {
    "builtin": (Options(""), 0),
    "busybox": (Options(""), 0),
    "command": (Options("-p -v -V"), 0),
    "doas": (Options("-n -u="), 0),
    "env": (Options("-i -0 -u= -C= --ignore-environment --null --unset= --chdir="), 0),
    "exec": (Options("-c"), 0),
    "ionice": (Options("-c= -n= -t"), 0),
    "nice": (Options("-# -n= --adjustment="), 0),
    "nohup": (Options(""), 0),
    "setsid": (Options("-f -w --fork --wait"), 0),
    "stdbuf": (Options("-i= -o= -e="), 0),
    "sudo": (Options("-n -E -H -u= -g= --user= --group="), 0),
    "time": (Options("-p -v"), 0),
    "timeout": (Options("-v -k= -s= --kill-after= --signal= --foreground --preserve-status"), 1),
    "xargs": (Options("-0 -r -t -d= -I= -L= -n= -P= --null --no-run-if-empty --max-args="), 0),
}
_SHELL_OPTIONS = Options("-c -e -u -x -l -o= --norc --noprofile --login")
_SAFE_SET = re.compile(r"([-+][eux]*(o (pipefail|errexit|nounset|xtrace))? )*")
# Reserved words out of place, and builtins that evaluate their arguments or redefine commands.
_UNKNOWABLE = """
    ! { } [[ ]] case coproc do done elif else esac fi for function if in select then until while
    alias bind compgen complete declare enable fc getopts hash history let local mapfile popd pushd
    readarray readonly shopt trap typeset unset
"""
# Programs that run commands from a file, or in a way that this module does not analyse.
_OPEN_ENDED = """
    . source ash csh fish ksh mksh pwsh tcsh zsh bwrap chroot chrt entr expect fakeroot firejail
    flock gdb ltrace nsenter parallel pkexec prlimit runuser screen script setarch setpriv sg ssh
    strace su systemd-run taskset tmux unshare valgrind watch
"""
_INTERPRETER = re.compile(r"(python|pypy|perl|ruby|node|nodejs|php|lua|deno|bun)[0-9.]*")
_PLAIN_SED = re.compile(r"([0-9,$]*[pdq]|[0-9,$]*s([/|#])((?!\2)[^\\\n\[]|\\.)*\2[^\\/|#\n]*\2g?)")
_SED_OPTIONS = Options("-n -E -r -i -e=")
_RUNS_A_PROGRAM = {
    "rg": "--pre --hostname-bin",
    "rsync": "-e --rsh --rsync-path",
    "sort": "--compress-program",
    "split": "--filter",
    "tar": "-I -F --use-compress-program --to-command --checkpoint-action --info-script "
    "--new-volume-script --rsh-command",
    "jobs": "-x",
    "wait": "-p",
    "zip": "-T --unzip-command",
}
_HARMLESS_VARIABLE = re.compile(r"(LANG|LC_[A-Z]+|TZ|NO_COLOR|COLUMNS)=[\w.+-]*")
# Variables that choose what a program loads or runs, or hold arithmetic that bash evaluates.
_DANGEROUS_VARIABLE = re.compile(
    r"(PATH|CDPATH|HOME|PWD|OLDPWD|ENV|SHELL|SHELLOPTS|GLOBIGNORE|EXECIGNORE|PS[0-4]|VISUAL"
    r"|PROMPT_COMMAND|POSIXLY_CORRECT|S?RANDOM|OPTIND|HISTCMD|SECONDS|LINENO|MAILCHECK"
    r"|(BASH|LD_|DYLD_|GIT_|XDG_|SSH_|LESS|GCONV)\w*|\w*(PAGER|EDITOR|_OPTIONS|_CONFIG_PATH))"
)


@dataclass(frozen=True, slots=True)
class Part:
    kind: Literal["program", "variable", "write", "read"]
    name: str  # the program as it was written, or "NAME=value"
    arguments: tuple[Word, ...] = ()  # for a read or write, its file
    open_ended: bool = False  # it runs other commands, which can't be listed

    @property
    def program(self) -> str:
        """The name without its folder, if that folder is the system's."""
        return re.sub(r"\A(/usr)?/bin/(?=[^/]+\Z)", "", self.name)


@dataclass(frozen=True, slots=True)
class CommandLine:
    parts: tuple[Part, ...]
    loops: bool
    starts_with_cd: bool


@functools.lru_cache(maxsize=64)
def command_line(text: str) -> CommandLine | None:
    """Parse a command line. Return None if it can't be analysed, or raise TooLarge at a limit."""
    try:
        script = shell.parse(text)
        return CommandLine(tuple(_script_parts(script, 0)), script.loops, script.starts_with_cd)
    except TooLarge:
        raise
    except Unknowable:
        return None


def may_have(arguments: Sequence[Word], wanted: str) -> bool:
    """Return whether any argument could be `wanted`, including a bundled or abbreviated option."""
    for word in arguments:
        text = word.text
        if text is None:
            found = word.may_be_option or not wanted.startswith("-")
        elif wanted.startswith("--"):
            name = text.partition("=")[0]
            found = len(name) > 2 and wanted.startswith(name)
        elif wanted.startswith("-") and len(wanted) == 2:
            found = text.startswith("-") and not text.startswith("--") and wanted[1] in text
        else:
            found = text == wanted
        if found:
            return True
    return False


def _script_parts(script: shell.Script, depth: int) -> Iterator[Part]:
    for command in script.commands:
        yield from _program_parts(command.words, depth)
        yield from _redirection_parts(command)
        for assignment in command.assignments:
            yield from _variable_parts(assignment, exported=bool(command.words))


def _redirection_parts(command: SimpleCommand) -> Iterator[Part]:
    for operator, target in command.redirections:
        # To bash, /dev/tcp/HOST/PORT is a connection.
        if target.text is None or target.text.startswith(("/dev/tcp/", "/dev/udp/")):
            raise Unknowable("a redirection may lead anywhere")
        if target.text not in HARMLESS_DEVICES:
            yield Part("read" if operator == "<" else "write", operator, (target,))


def _variable_parts(assignment: Word, exported: bool) -> Iterator[Part]:
    text = assignment.text or ""
    name = text.partition("=")[0]
    if not name.isidentifier() or _DANGEROUS_VARIABLE.fullmatch(name):
        raise Unknowable("a variable may change what runs")
    private = not exported and name.islower() and not re.search("_proxy|^npm_", name)
    if not private and not _HARMLESS_VARIABLE.fullmatch(text + ("?" if text[-1] == "=" else "")):
        yield Part("variable", text)


def _program_parts(words: Sequence[Word], depth: int) -> Iterator[Part]:
    if not words:
        return
    written, arguments = words[0].text, tuple(words[1:])
    if depth > _MAX_WRAPPERS:
        raise TooLarge(_MAX_WRAPPERS, "programs that run one another")
    if not written or "=" in written or written in _UNKNOWABLE.split():
        raise Unknowable("a program is not known")
    name = written.rpartition("/")[2].casefold()
    _refuse_options(arguments, _RUNS_A_PROGRAM.get(name, ""))
    if name == "git":
        yield from _git_parts(written, arguments)
    elif name in ("sh", "bash", "dash"):
        yield from _shell_parts(Part("program", written, arguments), name == "bash", depth + 1)
    else:
        yield Part("program", written, arguments, _is_open_ended(name, arguments))
        yield from _inner_parts(name, arguments, depth + 1)


def _refuse_options(arguments: Sequence[Word], options: str) -> None:
    if any(may_have(arguments, option) for option in options.split()):
        raise Unknowable("an option may run another program")


def _inner_parts(name: str, arguments: Sequence[Word], depth: int) -> Iterator[Part]:
    if name in _WRAPPERS:
        yield from _wrapped_parts(name, arguments, depth)
    elif name == "find":
        yield from _find_parts(_literal(arguments), depth)
    elif name == "eval":
        text = " ".join(_literal(arguments)).removeprefix("-- ")
        yield from _script_parts(shell.parse(text, bash=False), depth)
    elif name in ("export", "read"):
        for word in Options("-r").read(arguments).operands:
            yield from _variable_parts(word, exported=name == "export")
    elif name in ("test", "["):
        _check_test(arguments)
    elif name == "printf":
        _check_printf(arguments)
    elif name == "set" and not _SAFE_SET.fullmatch("".join(f"{w} " for w in _literal(arguments))):
        raise Unknowable("it changes how the shell reads commands")
    elif _writes_output(name, arguments):
        yield Part("write", WRITE, (Word(),))


def _check_test(arguments: Sequence[Word]) -> None:
    """Refuse a `test` that could run a command, as `test -v 'a[$(...)]'` does."""
    _literal([word for word in arguments if not word.whole])
    for word, following in itertools.pairwise(arguments):
        if word.text in (None, "-v") and (following.text is None or "[" in following.text):
            raise Unknowable("test may evaluate an argument")


def _check_printf(arguments: Sequence[Word]) -> None:
    """Refuse a `printf` with -v or %n. Both set a variable, which may be PATH."""
    start = _literal(arguments[: 2 if arguments[:1] == (Word("--"),) else 1])
    if any(text.startswith("-v") or re.search(r"%[^a-zA-Z%]*+[hjlLtz]*n", text) for text in start):
        raise Unknowable("printf may set a variable")


def _writes_output(name: str, arguments: Sequence[Word]) -> bool:
    """Return whether `sort` or `uniq`, which are often allowed as harmless, writes a file."""
    if name == "uniq":
        operands = [word for word in arguments if not re.fullmatch("-[cdiu]+", word.text or "")]
        return len(operands) > 1 or any(word.text is None for word in operands)
    return name == "sort" and (may_have(arguments, "-o") or may_have(arguments, "--output"))


def _literal(words: Sequence[Word]) -> list[str]:
    known = [word.text for word in words if word.text is not None]
    if len(known) < len(words):
        raise Unknowable("an argument may change what runs")
    return known


def _wrapped_parts(name: str, arguments: Sequence[Word], depth: int) -> Iterator[Part]:
    options, skipped = _WRAPPERS[name]
    found = options.read(arguments, mixed=False)
    _literal(found.operands[:skipped])
    inner = found.operands[skipped:]
    if name == "command" and found.values("-v", "-V"):
        return
    while name in ("env", "sudo") and inner and "=" in (inner[0].text or ""):
        yield from _variable_parts(inner.pop(0), exported=True)
    if inner and (inner[0].text or "").startswith("-"):
        raise Unknowable("an option is out of place")
    if name == "xargs":
        inner = [*(inner or [Word("echo")]), Word()]
        for marker in found.values("-I"):
            inner = [Word() if word.text is None or marker in word.text else word for word in inner]
    yield from _program_parts(inner, depth)


def _find_parts(arguments: list[str], depth: int) -> Iterator[Part]:
    for at, text in enumerate(arguments):
        if text == "-delete":
            yield Part("program", "rm", (Word(),))
        elif text.startswith(("-fprint", "-fls")):
            yield Part("write", WRITE, (Word(),))
        elif text in ("-exec", "-execdir", "-ok", "-okdir"):
            inner: list[Word] = []
            for index in range(at + 1, len(arguments)):
                if arguments[index] == ";" or arguments[index - 1 : index + 1] == ["{}", "+"]:
                    break
                inner.append(Word() if "{}" in arguments[index] else Word(arguments[index]))
            if sum(word.text in ("-exec", "-execdir", "-ok", "-okdir") for word in inner):
                raise Unknowable("one -exec holds another")
            yield from _program_parts(inner, depth)


def _shell_parts(part: Part, bash: bool, depth: int) -> Iterator[Part]:
    found = _SHELL_OPTIONS.read(part.arguments, mixed=False)
    first = "".join(_literal(found.operands[:1]))
    if first[:1] in "-+" or set(found.values("-o")) - {"pipefail"}:
        raise Unknowable("a shell reads commands from its input, or has unusual options")
    if found.values("-c"):
        yield part
        yield from _script_parts(shell.parse(first, bash), depth)
    elif first.startswith(("/dev/", "/proc/")):
        raise Unknowable("a shell reads commands from its input")
    else:
        yield Part("program", part.name, part.arguments, open_ended=True)


def _git_parts(written: str, arguments: tuple[Word, ...]) -> Iterator[Part]:
    operands = git.split(arguments).operands
    subcommand = "".join(_literal(operands[:1])) or "version"
    _refuse_options(operands[1:], git.RUNS_A_PROGRAM.get(subcommand, ""))
    yield Part("program", written, arguments, open_ended=subcommand not in git.SUBCOMMANDS)
    if subcommand in git.TAKES_OUTPUT and may_have(operands[1:], "--output"):
        yield Part("write", WRITE, (Word(),))


def _is_open_ended(name: str, arguments: Sequence[Word]) -> bool:
    """Whether the command line itself hands code to a program that can run anything."""
    first = arguments[0].text if arguments else None
    if _INTERPRETER.fullmatch(name):
        if first in ("-m", "-V", "--version"):
            return False
        return first is None or first == "eval" or first.startswith(("-", "/dev/", "/proc/"))
    if name in ("awk", "gawk", "mawk"):
        code = (word.text for word in arguments)
        return any(text is None or re.search(r"system|[|@]|^-[^Fv]", text) for text in code)
    if name == "sed":
        try:
            found = _SED_OPTIONS.read(arguments)
            scripts = found.values("-e") or _literal(found.operands[:1])
        except Unknowable:
            return True
        unsure = any(word.may_be_option for word in found.operands)
        return unsure or not all(map(_PLAIN_SED.fullmatch, scripts))
    if name == "tar" and first and not first.startswith("-"):
        return "I" in first or "F" in first
    return name in _OPEN_ENDED.split() or name.startswith(("git-", "ld-", "ld.so"))
