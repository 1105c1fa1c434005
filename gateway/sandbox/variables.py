"""Finds the variables that a handler's code uses, and detects changes to them.

Only the user's own code is followed, so a library's private state is not seen.
"""

from __future__ import annotations

import copyreg
import dis
import enum
import functools
import importlib.util
import io
import itertools
import json
import os
import pickle
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

MISSING = object()
_SCALARS = (str, bytes, int, float, bool, type(None))
_CODE = (types.FunctionType, types.ModuleType, type)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_MAX_PARTS = 500

snapshot_classes: list[type] = []  # filled in when a worker loads the snapshot


def snapshot_class(index: int) -> type:
    """Return a class of the snapshot. Pickled arguments use this, so that isinstance works."""
    return snapshot_classes[index]


@dataclass(eq=False, slots=True)
class Binding:
    """A global, a closure's variable, a class attribute or the object that a method is bound to."""

    label: str
    owner: Any  # a namespace, or a closure's cell
    name: str
    module: str | None = None  # for a global
    parts: set[int] = field(default_factory=set)  # ids of the variable and its mutable objects

    @property
    def shown(self) -> str:
        label = self.label.rstrip("'")  # trailing primes only make the labels unique
        return f"`{label}`" if self.name else label

    def value(self) -> Any:
        if type(self.owner) is not types.CellType:
            return self.owner.get(self.name, MISSING)
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING


def is_code(value: Any) -> bool:
    return isinstance(value, _CODE)


def is_library_file(file: str, library_roots: tuple[str, ...]) -> bool:
    return file.startswith(library_roots) or file.startswith("<frozen")


def reachable(handler: Any, library_roots: tuple[str, ...]) -> list[Binding]:
    return VariableFinder(library_roots).run(handler)


def modules_named(module: str, members: Iterable[str], level: int, package: Any) -> list[str]:
    """Return the full names of the modules that one import statement may load."""
    try:
        module = importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return []
    return [module, *(f"{module}.{member}" for member in members)]


class VariableFinder:
    def __init__(self, library_roots: tuple[str, ...], attributes: Iterable[str] = ()) -> None:
        self.imports: set[str] = set()  # modules that are imported inside functions
        self._library_roots = library_roots
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._seen: dict[int, Any] = {}
        self._queue: deque[Any] = deque()
        self._attributes = set(attributes)  # every name that the code so far mentions
        self._holders: list[Any] = []  # the user's modules and classes
        self._labels: set[str] = set()

    def run(self, handler: Any) -> list[Binding]:
        self._queue.append(handler)
        while self._queue:
            while self._queue:
                item = self._queue.popleft()
                if id(item) not in self._seen:
                    self._seen[id(item)] = item
                    self._visit(item)
            for holder in self._holders:
                self._bind_attributes(holder)
        return list(self._bindings.values())

    def _is_users(self, module: Any) -> bool:
        namespace = getattr(module, "__dict__", {})
        if file := namespace.get("__file__"):
            return not is_library_file(str(file), self._library_roots)
        origin = getattr(namespace.get("__spec__"), "origin", None)
        return origin not in ("built-in", "frozen")

    def _is_users_class(self, kind: type) -> bool:
        return self._is_users(sys.modules.get(kind.__module__))

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if kind is types.FunctionType:
            self._visit_function(item)
        elif kind is types.MethodType:
            self._queue.extend((item.__func__, item.__self__))
        elif issubclass(kind, types.ModuleType):
            if self._is_users(item):
                self._holders.append(item)
        elif issubclass(kind, type):
            for base in filter(self._is_users_class, item.__mro__):
                if base not in self._holders:
                    self._holders.append(base)
                    self._queue.extend(filter(None, map(_function_in, vars(base).values())))
        elif kind is functools.partial:
            self._queue.append(item.func)
            self._bind_object(f"the arguments bound to {_name_of(item.func)}", item.args)
            self._bind_object(f"the keywords bound to {_name_of(item.func)}", item.keywords)
        elif self._is_users_class(kind):
            self._bind_object(f"the {kind.__name__} object", item)
        elif kind is types.BuiltinMethodType and isinstance(item.__self__, _CONTAINERS):
            self._bind_object(f"the {type(item.__self__).__name__} behind the tool", item.__self__)
        else:
            # A library's wrapper around the user's code.
            self._queue.extend(part for part in _members(item) if callable(part))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if is_library_file(code.co_filename, self._library_roots):
            held = (Binding(name, cell, name).value() for name, cell in cells)
            self._queue.extend(filter(callable, held))
            return
        module = function.__globals__.get("__name__")
        for name, cell in cells:
            self._bind(Binding(name, cell, name))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for default in defaults:
            if type(default) in (list, dict, set):
                self._bind_object(f"a default of {function.__name__}", default)
        if vars(function).keys() - {"__wrapped__", "__signature__"}:
            self._bind_object(f"the attributes of {function.__name__}", vars(function))
        for body in _code_objects(code):
            self._attributes.update(body.co_names)
            instructions = [i for i in dis.get_instructions(body) if i.opname != "EXTENDED_ARG"]
            for at, instruction in enumerate(instructions):
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
                    if name in function.__globals__ or instruction.opname == "STORE_GLOBAL":
                        self._bind(_global(function.__globals__, module, name))
                elif instruction.opname == "IMPORT_NAME":
                    level, members = (pushed.argval for pushed in instructions[at - 2 : at])
                    package = function.__globals__.get("__package__")
                    self._visit_imports(modules_named(name, members or (), level, package))

    def _visit_imports(self, names: list[str]) -> None:
        self.imports.update(names)
        self._queue.extend(sys.modules[name] for name in names if name in sys.modules)

    def _bind_attributes(self, holder: Any) -> None:
        namespace = vars(holder)
        for name in sorted(self._attributes & namespace.keys()):
            if isinstance(holder, types.ModuleType):
                self._bind(_global(namespace, holder.__name__, name))
            elif not hasattr(type(namespace[name]), "__get__"):
                label = f"{holder.__name__}.{name}"
                self._bind(Binding(label, namespace, name), id(holder))

    def _bind_object(self, label: str, value: Any) -> None:
        self._bind(Binding(label, {"": value}, ""), id(value))

    def _bind(self, binding: Binding, owner: int | None = None) -> None:
        key = (owner or id(binding.owner), binding.name)
        if key in self._bindings or (binding.name.startswith("__") and binding.name.endswith("__")):
            return
        while binding.label in self._labels:
            binding.label += "'"
        self._labels.add(binding.label)
        self._bindings[key] = binding
        binding.parts.add(hash(key))
        parts = [binding.value()]
        for part in parts:
            kind = type(part)
            if kind in _SCALARS or part is MISSING or id(part) in binding.parts:
                continue
            if issubclass(kind, _CONTAINERS) or (
                not issubclass(kind, _CODE) and self._is_users_class(kind)
            ):
                if not issubclass(kind, tuple | frozenset | enum.Enum):
                    binding.parts.add(id(part))
                self._queue.append(kind)
                parts += itertools.islice(_members(part), max(0, _MAX_PARTS - len(parts)))
            elif callable(part) or issubclass(kind, types.ModuleType):
                self._queue.append(part)


def _global(namespace: Mapping[str, Any], module: str | None, name: str) -> Binding:
    label = name if module in (None, "__main__") else f"{str(module).rpartition('.')[2]}.{name}"
    return Binding(label, namespace, name, module)


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "the tool"))


def _function_in(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member if type(member) is types.FunctionType else None


def _members(item: Any) -> Iterable[Any]:
    if isinstance(item, _CONTAINERS):
        members = item.values() if isinstance(item, dict) else item
    else:
        try:
            members = object.__getattribute__(item, "__dict__").values()
        except AttributeError:
            return ()
    return list(itertools.islice(members, _MAX_PARTS))


def _code_objects(code: types.CodeType) -> list[types.CodeType]:
    found = [code]
    for body in found:
        found += (item for item in body.co_consts if isinstance(item, types.CodeType))
    return found


class _Fingerprinter(pickle.Pickler):
    """Pickles any value. Code is replaced by its id, and an unpicklable object by its type's id."""

    opaque = False

    def reducer_override(self, item: Any) -> Any:
        if item is int:
            return NotImplemented
        if isinstance(item, _CODE) or item is MISSING or item is os.environ:
            return int, (id(item),)
        try:
            reducer = copyreg.dispatch_table.get(type(item))
            reduced = reducer(item) if reducer else item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            self.opaque = True
            return int, (id(type(item)), _changes_in_memory_database(item))
        return (int, (reduced,)) if isinstance(reduced, str) else reduced


def _changes_in_memory_database(item: Any) -> int:
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is None or not isinstance(item, sqlite3.Connection):
        return 0
    try:
        cursor = item.cursor()
        cursor.row_factory = None
        file = cursor.execute("PRAGMA database_list").fetchone()[2]
        return 0 if file else int(item.total_changes)
    except sqlite3.Error:
        return 0


def fingerprint(value: Any) -> tuple[Any, bool]:
    """Return a token that changes when the value does, and whether it covers the whole value.

    Tokens can be compared only within a process and its forks.
    """
    if type(value) in _SCALARS:
        return (type(value), value), True  # inside a tuple, NaN equals itself
    if issubclass(type(value), _CODE):  # isinstance would run a lazy object's code
        return value, True
    buffer = io.BytesIO()
    pickler = _Fingerprinter(buffer, pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump(value)
    except Exception:
        return id(value), False
    return hash(buffer.getvalue()), not pickler.opaque


class ChangeTracker:
    """Keeps the fingerprints of some variables, to tell later which of them have changed."""

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self.tokens: dict[Binding, Any] = {}
        self.watch(bindings)

    def watch(self, bindings: Iterable[Binding]) -> None:
        self.tokens.update((binding, fingerprint(binding.value())[0]) for binding in bindings)

    def changed(self) -> list[Binding]:
        return [
            binding
            for binding, token in list(self.tokens.items())  # another thread may add tokens
            if fingerprint(binding.value())[0] != token
        ]


def plain_digest(value: Any) -> int | None:
    """Return a checksum that is the same in any process, or None if the value is not plain data."""

    def plain(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(item, key=repr)
        return os.fspath(item)

    try:
        return zlib.crc32(json.dumps(value, default=plain, sort_keys=True).encode())
    except (TypeError, ValueError, RecursionError):
        return None
