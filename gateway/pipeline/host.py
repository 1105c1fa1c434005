"""Code that runs in the host process: tools under `sandbox: none`, and functions in rules."""

from __future__ import annotations

import contextvars
import inspect
import time
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from gateway.base.caller import Caller
from gateway.base.failure import describe
from gateway.base.jsonvalue import load
from gateway.base.running import CallInfo, Outcome, encode_result, running_call
from gateway.base.threads import HostTask
from gateway.pipeline import nesting
from gateway.policy.library import RuleFunction
from gateway.tooling.signature import type_hints

_Ended = tuple[Any, BaseException | None]
_DATA = frozenset({str, int, float, bool, dict, list, type(None)})
_RETURN_TYPES: dict[Any, str] = {bool: "boolean", str: "string", int: "number", float: "number"}


class HostRunner:
    isolation = "none"

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        context = contextvars.copy_context()
        context.run(running_call.set, call)
        ended = _within(
            deadline - time.monotonic(), lambda: self._whole(arguments), caller, context
        )
        if ended is None:
            nesting.abandon(call)
            return Outcome("cancelled" if caller.cancelled else "timeout", still_running=True)
        value, error = ended
        if error is not None:
            return Outcome("raised", failure=describe(error), error=error)
        try:
            return Outcome("returned", load(encode_result(value)))
        except ValueError as problem:
            return Outcome("unreturnable", detail=str(problem))

    def _whole(self, arguments: Mapping[str, Any]) -> Any:
        """An iterator does its work as it is read, which must be under the deadline too."""
        value = self._handler(**arguments)
        is_lazy = type(value) not in _DATA and isinstance(value, Iterator)
        return list(value) if is_lazy and not inspect.isawaitable(value) else value


def _within(
    seconds: float,
    function: Callable[[], Any],
    caller: Caller,
    context: contextvars.Context | None = None,
) -> _Ended | None:
    """On another thread, since only then can a function that hangs be left behind."""
    inbox: SimpleQueue[_Ended | None] = SimpleQueue()
    task = HostTask(function, lambda *ended: inbox.put(ended), caller.loop, context)
    ended = None
    try:
        with caller.on_cancel(lambda: inbox.put(None)):
            ended = inbox.get(timeout=max(seconds, 0))
    except Empty:
        pass
    finally:
        if ended is None:
            task.abandon()
    return ended


def rule_functions(
    functions: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]], timeout: float
) -> Iterator[RuleFunction]:
    named = functions.items() if isinstance(functions, Mapping) else map(_named, functions)
    for name, function in named:
        if not name.isidentifier():
            raise TypeError(f"{function!r} has no name for a rule to use. Pass {{name: function}}.")
        returned = type_hints(function, name).get("return")
        returns = _RETURN_TYPES.get(typing.get_origin(returned) or returned, "any")
        positional = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        least = sum(parameter.default is parameter.empty for parameter in positional)
        for count in range(least, len(positional) + 1):
            yield RuleFunction(name, ("any",) * count, returns, _timed(function, timeout))


def _named(function: Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
    return getattr(function, "__name__", ""), function


def _timed(function: Callable[..., Any], timeout: float) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        ended = _within(timeout, lambda: function(*arguments), deciding_for.get() or Caller())
        if ended is None:
            raise TimeoutError(f"it took longer than {timeout:g} s")
        value, error = ended
        if error is not None:
            # Its message is the host's own, and may hold what the model should not read.
            raise RuntimeError(f"it raised {type(error).__name__}") from error
        return value

    return call


# So that an async function in a rule runs on the loop of the caller whose clients it may use.
deciding_for: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)
