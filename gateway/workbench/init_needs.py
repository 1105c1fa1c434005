"""What a Python tool's source plainly names: files, hosts, variables and shared objects."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import ModuleType
from urllib.parse import urlsplit

from gateway.base.running import WithDict
from gateway.sandbox.hosts import check_host_grant
from gateway.tooling.scripts import DEFINITIONS, is_for_scripts
from gateway.tooling.tool import Tool

_OPENS = re.compile(r"open|Path|connect|join|listdir|scandir|walk|remove|unlink|(read|to)_\w+")
_WRITES = re.compile(
    r"write_(text|bytes)|unlink|rmtree|rmdir|mkdir|makedirs|touch|commit|to_csv|copyfile"
    r"|os\.(remove|rename|replace)|shutil\.(move|copy2?)"
)
_ACTS = re.compile(r"post|put|patch|delete|sendmail|send_message|os\.system|subprocess\.\w+")
_MUTATES = re.compile(r"append|extend|insert|pop|remove|clear|update|add|discard")
_CHANGING_SQL = re.compile(r"\s*(insert\s+(into|or)|update\s+\w+\s+set|delete\s+from)\b", re.I)
_CHANGING_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_REQUESTS = re.compile(r"urlopen|Request")
_IMMUTABLE = (
    str,
    bytes,
    int,
    float,
    tuple,
    frozenset,
    PurePath,
    re.Pattern,
    type(None),
    ModuleType,
)


@dataclass
class Needs:
    paths: set[Path] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    objects: set[str] = field(default_factory=set)  # the module's, which a call could change
    writes_files: bool = False
    changes: bool = False  # anything at all


class Source:
    def __init__(self, module: ModuleType, path: Path) -> None:
        self._members, self._folder = vars(module), path.resolve().parent
        self._named: dict[str, list[ast.AST]] = {}
        self._on_import: list[ast.AST] = []
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, DEFINITIONS):
                self._named[statement.name] = [statement]
            elif not is_for_scripts(statement):
                self._on_import.append(statement)
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        self._named.setdefault(node.id, []).append(statement)

    def needs_of(self, tool: Tool) -> Needs:
        handler = tool.handler.method if isinstance(tool.handler, WithDict) else tool.handler
        handler = inspect.unwrap(getattr(handler, "func", handler))
        owner = getattr(handler, "__self__", None)
        name = type(owner).__name__ if owner is not None else getattr(handler, "__name__", "")
        # A handler that can't be found may use whatever the module's statements do.
        needs = self._gather(self._named.get(name, self._on_import))
        if owner is not None:
            needs.objects.add(f"an instance of {name}")
        return needs

    def needs_on_import(self) -> Needs:
        """Return what the module opens or reads on import, which every worker does again."""
        calls = (n for one in self._on_import for n in ast.walk(one) if isinstance(n, ast.Call))
        opening = re.compile(r"open|connect|read_\w+|load\w*")
        needs = self._gather(call for call in calls if _is(opening, call))
        needs.variables = {
            name
            for node in (n for one in self._on_import for n in ast.walk(one))
            if isinstance(node, ast.Subscript) and (name := _variable(node))
        }
        return needs

    def _gather(self, roots: Iterable[ast.AST]) -> Needs:
        needs = Needs()
        for node in self._reach(roots):
            if isinstance(node, ast.Name) and node.id in self._named:
                value = self._members.get(node.id)
                if not (callable(value) or isinstance(value, _IMMUTABLE)):
                    needs.objects.add(node.id)
            elif isinstance(node, ast.Global):
                needs.objects.update(node.names)
            if text := _text(node):
                needs.hosts.update(_hosts(text))
                needs.writes_files |= bool(_CHANGING_SQL.match(text))
            needs.variables.update(filter(None, [_variable(node)]))
            needs.paths.update(self._paths(node))
            needs.writes_files |= _writes_a_file(node)
            needs.changes |= needs.writes_files or self._acts(node) or _sends(node)
        return needs

    def _reach(self, roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
        """Yield the roots' nodes and the nodes of every name that they use, but no docstring."""
        waiting, seen = list(roots), set[str]()
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Expr) and _text(node.value):
                continue
            yield node
            if isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                # A constant path counts as it is used, and not by the folders it was built from.
                if not isinstance(self._members.get(node.id), PurePath):
                    waiting += self._named.get(node.id, ())
            if self._path(node) is None or not isinstance(node, ast.BinOp):
                waiting += ast.iter_child_nodes(node)

    def _paths(self, node: ast.AST) -> Iterator[Path]:
        if isinstance(node, ast.Call) and _is(_OPENS, node) and node.args:
            first = node.args[0]
            text = self._members.get(first.id) if isinstance(first, ast.Name) else _text(first)
            is_mode = isinstance(text, str) and re.fullmatch(r"[rwaxbt+]{1,3}", text)
            if isinstance(text, str) and not is_mode and re.fullmatch(r"[^\0\n:]{1,255}", text):
                yield self._folder / text
        elif path := self._path(node):
            yield path

    def _path(self, node: ast.AST) -> Path | None:
        """Evaluate `DATA`, `DATA / "a.json"` or `Path(__file__).parent / "a.json"`."""
        if isinstance(node, ast.Name) and isinstance(value := self._members.get(node.id), PurePath):
            return self._folder / value
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and _text(node.right):
            here = re.fullmatch(r"Path\(__file__\)(\.resolve\(\))?\.parent", ast.unparse(node.left))
            base = self._folder if here else self._path(node.left)
            return base and base / _text(node.right)
        return None

    def _acts(self, node: ast.AST) -> bool:
        target: ast.AST | None = None
        if isinstance(node, ast.Call) and _is(_MUTATES, node):
            target = node.func
        elif isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target = node
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        shared = isinstance(target, ast.Name) and target.id in (*self._named, "self")
        return shared or isinstance(node, ast.Global) or _is(_ACTS, node)


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is(names: re.Pattern[str], node: ast.AST) -> bool:
    """Whether the node is a call whose last name, or last two names, match the pattern."""
    if not isinstance(node, ast.Call):
        return False
    function = node.func
    if not isinstance(function, ast.Attribute):
        return isinstance(function, ast.Name) and bool(names.fullmatch(function.id))
    dotted = f"{getattr(function.value, 'id', '')}.{function.attr}"
    return bool(names.fullmatch(function.attr) or names.fullmatch(dotted))


def _writes_a_file(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and _is(re.compile("open"), node):
        modes = [*node.args[:2], *(word.value for word in node.keywords if word.arg == "mode")]
        return any(re.fullmatch(r"[rbt]*[wax+][bt+]*", _text(mode)) for mode in modes)
    return _is(_WRITES, node)


def _sends(node: ast.AST) -> bool:
    """Whether the node names an HTTP method that changes things, or gives urllib a body to POST."""
    if isinstance(node, ast.Call) and _is(_REQUESTS, node):
        return len(node.args) > 1 or any(word.arg == "data" for word in node.keywords)
    return _text(node).upper() in _CHANGING_METHODS


def _variable(node: ast.AST) -> str:
    name = ""
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) in ("os.environ", "environ"):
        name = _text(node.slice)
    elif isinstance(node, ast.Call) and node.args:
        reads = ast.unparse(node.func).removeprefix("os.") in ("getenv", "environ.get")
        name = _text(node.args[0]) if reads else ""
    return name if name.isascii() and name.isidentifier() else ""


def _hosts(text: str) -> list[str]:
    try:
        url = urlsplit(text)
        if url.scheme not in ("http", "https") or not url.hostname or "*" in url.hostname:
            return []
        local = url.hostname == "localhost"
        names = [url.hostname, "127.0.0.1"] if local else [url.hostname]
        port = url.port or (443 if url.scheme == "https" else 80)
        by_address = local or url.hostname.replace(".", "").isdigit()
        grants = [f"{name}:{port}" if url.port or by_address else name for name in names]
        for grant in grants:
            check_host_grant(grant)
    except ValueError:
        return []
    return grants
