"""Finds every simple command in a command line.

tree-sitter-bash gives the structure. It was made for editors and misreads some text that bash
runs, so every character must be accounted for here, and any doubt raises Unknowable.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.base.text import word_set
from gateway.policy.library.shell_words import (
    VARIABLE,
    WORD_ENDS,
    SimpleCommand,
    TooLarge,
    Unknowable,
    Word,
    WordReader,
)

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_MAX_LENGTH = 32_768
_MAX_COMMANDS = 256
_MAX_NESTING = 16
_MAX_HERE_DOCUMENTS = 8
_MAX_OPERATORS = 1024
_MAX_READS = 8192
_READ_SIZE = 64

_GROUPS = word_set(
    "program list pipeline subshell compound_statement negated_command redirected_statement "
    "heredoc_redirect if_statement elif_clause else_clause for_statement while_statement do_group"
)
_OPERATORS = {";", "&", "&&", "||", "|", "|&", "(", ")", "$(", "<(", ">("}
_KEYWORDS = {"if", "then", "elif", "else", "fi", "while", "until", "do", "done", "{", "}", "!"}
_GAP = re.compile(r"(?:(?:\\\n)*[ \t\n](?:[ \t\n]|\\\n)*)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_DELIMITER = re.compile(r"""(['"]?)(\w{1,40})\1""", re.ASCII)
_ODD_HERE_DOCUMENT = re.compile(r"""(?<!<)<<(?!<)-?+\s*+(?!['"]?\w{1,40}['"]?\s)""")
_LEADING_CD = re.compile(r"\s*cd [^\n;&|()`<>]+(&&|;|\n)")


@dataclass
class Script:
    commands: list[SimpleCommand] = field(default_factory=list)  # substitutions come first
    loops: bool = False
    background: bool = False
    starts_with_cd: bool = False  # and all the rest runs after it, in the same shell


def parse(text: str, bash: bool = True) -> Script:
    script = Script()
    _Reader(text, bash, script, 0).read_all()
    script.starts_with_cd = bool(_LEADING_CD.match(text)) and not script.background
    return script


@functools.cache
def _language() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _syntax_tree(text: str) -> Node:
    from tree_sitter import Parser

    if len(text) > _MAX_LENGTH:
        raise TooLarge(_MAX_LENGTH, "characters")
    # The grammar's scanner is C, with a fixed buffer for here-documents.
    if text.count("<<") > _MAX_HERE_DOCUMENTS:
        raise TooLarge(_MAX_HERE_DOCUMENTS, "uses of `<<`")
    if sum(map(text.count, "|&;")) > _MAX_OPERATORS:
        raise TooLarge(_MAX_OPERATORS, "uses of `|`, `&` and `;`")
    if _CONTROL.search(text) or _ODD_HERE_DOCUMENT.search(text):
        raise Unknowable("it has a control character or an unusual here-document")
    # One byte a character keeps offsets equal. To bash, all that is not ASCII is part of a word.
    source = re.sub(r"[^\0-\x7f]", "_", text).encode()
    reads_left = _MAX_READS

    def read(at: int, _point: object) -> bytes:
        # The parser rescans some text many times. Limiting its reads limits its time.
        nonlocal reads_left
        reads_left -= 1
        return source[at : at + _READ_SIZE] if reads_left > 0 else b""

    root = Parser(_language()).parse(read).root_node
    if root.has_error or reads_left <= 0:
        raise Unknowable("it does not parse")
    return root


def _leaves(nodes: list[Node]) -> Iterator[Node]:
    ahead = nodes[::-1]
    while ahead:
        node = ahead.pop()
        if node.type in _GROUPS:
            ahead += node.children[::-1]
        elif node.type != "heredoc_body":
            yield node


class _Reader:
    def __init__(self, text: str, bash: bool, script: Script, depth: int) -> None:
        self.text = text
        self.bash = bash
        self.script = script
        self.depth = depth
        self.root = _syntax_tree(text)
        self.here_document: tuple[str, bool, int] | None = None

    def read_all(self) -> None:
        self._read([self.root], 0, len(self.text))
        if self.here_document:
            raise Unknowable("a here-document has no end")

    def _read(self, nodes: list[Node], at: int, end: int) -> None:
        """Read nodes. Adjacent words and redirections make one command, whatever the tree says."""
        self.depth += 1
        if self.depth > _MAX_NESTING:
            raise TooLarge(_MAX_NESTING, "levels of substitution")
        opened: int | None = None
        for node in _leaves(nodes):
            kind = node.type
            is_word = not (
                kind in _OPERATORS or kind in _KEYWORDS or kind in ("comment", "heredoc_end")
            )
            if opened is not None and not is_word:
                self._commands(opened, at)
                opened = None
                _require(kind not in _KEYWORDS or self._line_ends_between(at, node.start_byte))
            if kind == "heredoc_end":
                self._skip_here_document(at, node.end_byte)
            elif opened is None:
                _require(_GAP.fullmatch(self.text, at, node.start_byte))
                if is_word:
                    opened = node.start_byte
                else:
                    self._check_token(node)
            at = node.end_byte
        if opened is not None:
            self._commands(opened, at)
        _require(_GAP.fullmatch(self.text, at, end))
        self.depth -= 1

    def _line_ends_between(self, start: int, end: int) -> bool:
        return "\n" in self.text[start:end].replace("\\\n", "")

    def _check_token(self, node: Node) -> None:
        kind, start, end = node.type, node.start_byte, node.end_byte
        before, after = self.text[start - 1 : start], self.text[end : end + 1]
        if kind == "comment":
            _require(before in WORD_ENDS and self.text[start] == "#")
            _require(after in "\n" and "\n" not in self.text[start:end])
            return
        _require(self.text[start:end] == kind)
        if kind in _KEYWORDS:
            _require(before in WORD_ENDS and after in WORD_ENDS and kind + after != "!(")
        _require(kind + after not in ("((", "&>"))
        self.script.loops |= kind == "do"
        self.script.background |= kind == "&"

    def _commands(self, start: int, end: int) -> None:
        _require(self.text[end : end + 1] in WORD_ENDS)
        words = WordReader(
            self.text, start, end, self.bash, self._substitution, self._backticks, self._open
        )
        while words.at < end:
            command = words.command()
            if command.words[:1] == [Word("for")] and len(command.words) > 1:
                _require(command.words[2:3] in ([], [Word("in")]))
                _require((command.words[1].text or "").isidentifier())
                command.assignments.append(Word(f"{command.words[1].text}="))
                command.words = []
            if command.words or command.assignments or command.redirections:
                self.script.commands.append(command)
            if len(self.script.commands) > _MAX_COMMANDS:
                raise TooLarge(_MAX_COMMANDS, "parts")

    def _substitution(self, start: int) -> int:
        opener = self.root.descendant_for_byte_range(start + 1, start + 2)
        node = opener.parent if opener else None
        if not opener or not node or opener.type not in ("$(", "<(", ">("):
            raise Unknowable("it has arithmetic or an unclear substitution")
        _require(opener.end_byte == start + 2 and self.text[start + 2] != "(")
        _require(node.children[-1].type == ")" and not self.here_document)
        self._read(node.children[1:], start + 2, node.end_byte)
        _require(not self.here_document)
        return node.end_byte

    def _backticks(self, text: str) -> None:
        _Reader(text, self.bash, self.script, self.depth).read_all()

    def _open(self, delimiter: str, strip_tabs: bool, at: int) -> None:
        _require(not self.here_document)
        self.here_document = (delimiter, strip_tabs, at)

    def _skip_here_document(self, at: int, end: int) -> None:
        """Check that bash ends the body where the tree does, and that nothing in it runs."""
        if not self.here_document:
            raise Unknowable("a here-document has no start")
        written, strip_tabs, opened = self.here_document
        self.here_document = None
        delimiter = _DELIMITER.fullmatch(written)
        line_end = self.text.find("\n", opened)
        if not delimiter or not at <= line_end < end or self.text[at:line_end].strip(" \t"):
            raise Unknowable("it has an unusual here-document")
        body = self.text[line_end + 1 : end]
        *lines, last = (line.lstrip("\t") if strip_tabs else line for line in body.split("\n"))
        _require(last == delimiter[2] and self.text[end : end + 1] in "\n")
        _require(not any(line.startswith(last) for line in lines))
        _require(delimiter[1] or not re.search(r"`|\\\n|\$[({\[]", VARIABLE.sub("_", body)))
        # In a substitution, some versions of bash join the commands that follow a here-document.
        _require(self.depth == 1 or self.text[end:].lstrip().startswith(")"))


def _require(condition: object) -> None:
    if not condition:
        raise Unknowable("bash may read it differently from the grammar")
