"""Detects when a worker's copy of a variable differs from the host's, and words the notes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gateway.sandbox import variables
from gateway.sandbox.variables import Binding

# Comparing a large variable is slow. If a comparison takes longer than the first figure, in
# seconds, the next one is put off by that time multiplied by the second figure.
_ALWAYS_UNDER = 0.001
_REST_FACTOR = 20


def listed(bindings: Iterable[Binding]) -> str:
    return ", ".join(dict.fromkeys(binding.shown for binding in bindings))


class _Watched:
    """One variable of the host, with its fingerprint from the time of the snapshot."""

    __slots__ = ("_differs", "_next_look", "_size", "_token", "_value", "binding")

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self._value = binding.value()
        self._size = _size(self._value)
        self._token = variables.fingerprint(self._value)[0]
        self._differs = False
        self._next_look = 0.0

    def differs(self) -> bool:
        value = self.binding.value()
        began = time.monotonic()
        if began >= self._next_look or value is not self._value or _size(value) != self._size:
            self._value, self._size = value, _size(value)
            effort = time.thread_time()
            self._differs = variables.fingerprint(value)[0] != self._token
            effort = time.thread_time() - effort
            self._next_look = began + effort * _REST_FACTOR if effort > _ALWAYS_UNDER else 0.0
        return self._differs


def _size(value: Any) -> int:
    return len(value) if type(value) in (list, dict, set) else 0


class HostVariables:
    """The host's copy of the variables that one tool uses."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.bindings = bindings
        self._watched = [_Watched(binding) for binding in bindings]

    def changed(self) -> list[Binding]:
        return [watched.binding for watched in self._watched if watched.differs()]

    def differing_from(self, imported: Mapping[str, Any]) -> list[Binding]:
        """Return the globals that got another value when the worker imported their module."""
        return [
            binding
            for binding in self.bindings
            if (theirs := imported.get(f"{binding.module}:{binding.name}")) is not None
            and variables.plain_digest(binding.value()) != theirs
        ]


def changed_in_host(bindings: Iterable[Binding]) -> str:
    return (
        f"The program has changed {listed(bindings)} since the gateway started, and this tool's "
        "sandbox still has the earlier value, so the result may be out of date. Pass the value as "
        "an argument or with `bind`, or use `sandbox: none`."
    )


def imported_differently(bindings: Iterable[Binding]) -> str:
    return (
        f"In the sandbox, which imports the tool's module anew, {listed(bindings)} does not have "
        "the value that it has in the program. If it comes from an environment variable, grant "
        "that with `env`; if the program sets it, pass it with `bind`."
    )


def discarded(bindings: Iterable[Binding]) -> str:
    return (
        f"This call changed {listed(bindings)} in memory, and that change was discarded: each "
        "call starts afresh. To keep it, use `sandbox: {mode: warm}`."
    )


def split_between_workers(bindings: Iterable[Binding]) -> str:
    return (
        f"This call changed {listed(bindings)} in one worker of several, and later calls may not "
        "see that. For state that is kept in memory, use `workers: 1`."
    )


def changed_elsewhere(binding: Binding, writer: str) -> str:
    return (
        f"`{writer}` has changed {binding.shown} in a sandbox of its own, and this tool does not "
        "see that, so the result may be out of date. Give both tools the same `sandbox` settings."
    )


def restarted(why: str) -> str:
    return (
        f"This tool's worker is new, because {why}. Whatever earlier calls kept in its memory is "
        "gone."
    )


CUT_SHORT = (
    "This call left a thread or task running, which was ended with it, so that work was not "
    "finished. Wait for it in the tool, or run it in a thread with `sandbox: {mode: warm}`."
)
LOST_NOW = "The tool's worker was ended, so whatever earlier calls kept in its memory is gone."
