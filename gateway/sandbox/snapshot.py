"""Pickles handlers and arguments for a worker. The host never loads a pickle from a worker."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from gateway.base.errors import SandboxError
from gateway.sandbox import variables
from gateway.sandbox.layout import library_roots
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions

_SECRET_NAME = re.compile(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?)$|PGPASSWORD", re.IGNORECASE
)
_URL_WITH_PASSWORD = re.compile(r"\w+://[^/@\s:]*:[^/@\s]+@")
_KEY_NAME = re.compile(r"(api_?key|token)$", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"(sk-|sk_live_|ghp_|github_pat_|xox[bp]-|AKIA|AIza)[\w-]{16,}")
_MIN_SECRET_LENGTH = 8
_by_value_lock = threading.Lock()


@dataclass(frozen=True)
class Snapshot:
    data: bytes
    classes: Sequence[type]  # the classes that are pickled by value
    imports: frozenset[str]  # the modules that unpickling imports
    bindings: Sequence[Sequence[variables.Binding]]  # for each tool
    late_imports: frozenset[str]  # modules that its functions import when they run

    @functools.cached_property
    def _class_numbers(self) -> dict[int, int]:
        return {id(kind): number for number, kind in enumerate(self.classes)}

    def pack_arguments(self, arguments: Mapping[str, Any]) -> tuple[bytes, bool]:
        """Return the pickled arguments, and whether they hold values of custom types."""
        buffer = io.BytesIO()
        try:
            _PlainPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(dict(arguments))
        except _NotPlain:
            return _ArgumentPickler(self._class_numbers).pack(dict(arguments)), True
        return buffer.getvalue(), False


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        raise _NotPlain


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, pickle.HIGHEST_PROTOCOL)
        self.classes: list[type] = []
        self.imports: set[str] = set()

    def pack(self, value: Any) -> bytes:
        """Pickle a value, and return everything that this pickler has written so far."""
        self.dump(value)
        return self._buffer.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if item is os.environ:
            return getattr, (os, "environ")  # use the worker's own environment
        reduced = super().reducer_override(item)
        if isinstance(item, types.ModuleType):
            self.imports.add(item.__name__)
        elif reduced is NotImplemented:
            if isinstance(item, type | types.FunctionType):
                self.imports.add(item.__module__)
        elif isinstance(item, type) and len(reduced) > 2:
            self.classes.append(item)
            attributes = reduced[2][0]
            # pydantic keeps every local variable of the function that defined a model.
            if "__pydantic_parent_namespace__" in attributes:
                attributes["__pydantic_parent_namespace__"] = None
        return reduced


class _ArgumentPickler(_Pickler):
    def __init__(self, class_numbers: Mapping[int, int]) -> None:
        super().__init__()
        self._class_numbers = class_numbers

    def reducer_override(self, item: Any) -> Any:
        if (number := self._class_numbers.get(id(item))) is not None:
            return variables.snapshot_class, (number,)
        return super().reducer_override(item)


def unimportable(modules: Mapping[str, types.ModuleType]) -> list[types.ModuleType]:
    """Return the modules that, like scripts, must not run again. They are pickled by value."""

    def is_script(name: str, module: types.ModuleType) -> bool:
        namespace = object.__getattribute__(module, "__dict__")
        still_running = getattr(namespace.get("__spec__"), "_initializing", False)
        return module.__name__ == name and bool(still_running or "@pytest_ar" in namespace)

    made_in_memory = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType
        and module.__name__ == name
        and name.partition(".")[0] not in ("__main__", *sys.stdlib_module_names)
        and "." not in name
        and not any(map(vars(module).get, ("__file__", "__spec__", "__path__")))
    ]
    scripts = [module for name, module in modules.items() if is_script(name, module)]
    # Leave packages out, because all their modules would be pickled by value too.
    return [module for module in scripts if not hasattr(module, "__path__")] + made_in_memory


@contextlib.contextmanager
def _by_value(modules: Sequence[types.ModuleType]) -> Iterator[None]:
    with _by_value_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def take_snapshot(
    tools: Sequence[ConfinedTool],
    permissions: SandboxPermissions,
    scripts: Sequence[types.ModuleType],
) -> Snapshot:
    finders = [variables.VariableFinder(library_roots()) for _ in tools]
    bindings = [finder.run(tool.handler) for finder, tool in zip(finders, tools, strict=True)]
    contents = (
        [tool.handler for tool in tools],
        _setup_function(permissions.setup),
        [tool.argument_types for tool in tools],
    )
    with _by_value(scripts):
        pickler = _Pickler()
        try:
            pickler.pack(contents)
            data = pickler.pack(list(pickler.classes))
        except Exception as error:
            raise _pickling_error(tools, bindings, error) from None
        _refuse_credentials(tools, bindings, permissions, data)
    late_imports = frozenset(name for finder in finders for name in finder.imports)
    return Snapshot(data, pickler.classes, frozenset(pickler.imports), bindings, late_imports)


def _setup_function(setup: str | None) -> Callable[[], Any] | str | None:
    """Return the setup function, or its name if the host has not loaded its module.

    A function that is pickled with the handlers shares their globals.
    """
    if setup is None:
        return None
    module, _, name = setup.partition(":")
    if module not in sys.modules:
        return setup
    function = None
    with contextlib.suppress(AttributeError):
        function = functools.reduce(getattr, name.split("."), sys.modules[module])
    if not callable(function):
        raise SandboxError(f"`setup: {setup}`: the module {module} has no function `{name}`.")
    return function


def _packed(value: Any) -> bytes | None:
    try:
        return _Pickler().pack(value)
    except Exception:
        return None


def _find_cause(
    tools: Sequence[ConfinedTool],
    bindings: Sequence[Sequence[variables.Binding]],
    at_fault: Callable[[bytes | None], bool],
) -> tuple[str, variables.Binding | None]:
    for tool, reached in zip(tools, bindings, strict=True):
        if at_fault(_packed((tool.handler, tool.argument_types))):
            data = (item for item in reached if not variables.is_code(item.value()))
            return tool.name, next((item for item in data if at_fault(_packed(item.value()))), None)
    return tools[0].name, None


def _pickling_error(
    tools: Sequence[ConfinedTool], bindings: Sequence[Sequence[variables.Binding]], error: Exception
) -> SandboxError:
    name, binding = _find_cause(tools, bindings, lambda packed: packed is None)
    what = "something"
    if binding:
        what = f"{binding.shown} (a {type(binding.value()).__name__})"
    return SandboxError(
        f"The tool `{name}` can't be sent to its sandbox: it uses {what}, which can't be copied "
        f"to another process ({error}). Create it inside the function; or move the tool and it to "
        "a module of their own, which the sandbox imports; or build it in a function named by "
        "`sandbox: {mode: warm, setup: MODULE:FUNCTION}`; or run the tool unconfined with "
        "`sandbox: none`, and add `timeout: none` if the object works only on its own thread, as a "
        "sqlite3 or Django connection does."
    )


def _refuse_credentials(
    tools: Sequence[ConfinedTool],
    bindings: Sequence[Sequence[variables.Binding]],
    permissions: SandboxPermissions,
    data: bytes,
) -> None:
    suspects = {
        value: name
        for name, value in os.environ.items()
        if (_SECRET_NAME.search(name) and _looks_random(value)) or _URL_WITH_PASSWORD.match(value)
    }
    for binding in (binding for reached in bindings for binding in reached):
        value = binding.value()
        if isinstance(value, str) and _KEY_NAME.search(binding.name) and _KEY_SHAPE.match(value):
            suspects.setdefault(value, binding.name.upper())
    granted = {value for _, value in permissions.env}
    for value, variable in suspects.items():
        secret = value.encode(errors="surrogatepass")
        if value not in granted and secret in data:
            name, holder = _find_cause(tools, bindings, functools.partial(_holds, secret))
            raise SandboxError(
                f"The tool `{name}` would take a credential into its sandbox: "
                f"{holder.shown if holder else 'its code'} holds the value of {variable}. If the "
                f"tool needs it, put it in the environment and grant it with "
                f"`sandbox: {{env: [{variable}]}}`. If not, keep it out of the tool's reach."
            )


def _looks_random(value: str) -> bool:
    """Return whether a value is unusual enough to search for. `postgres`, for example, is not."""
    is_word = value.isalpha() and value.islower() and len(value) < 16
    return len(value) >= _MIN_SECRET_LENGTH and not is_word and not os.path.exists(value)


def _holds(secret: bytes, packed: bytes | None) -> bool:
    return packed is not None and secret in packed
