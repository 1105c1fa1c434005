"""Code that runs in the host process: tools under `sandbox: none`, and functions in rules."""

from __future__ import annotations

import contextvars
import inspect
import math
import time
import typing
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.base import interrupts, threads
from gateway.base.caller import Caller, Event, run_blocking
from gateway.base.failure import describe
from gateway.base.jsonvalue import load
from gateway.base.running import CallInfo, Outcome, WithDict, encode_result, running_call
from gateway.policy.compiled import ToolPolicy
from gateway.policy.library import RuleFunction
from gateway.runtime import nesting
from gateway.store import Store
from gateway.tooling.signature import type_hints

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
_Ended = tuple[Any, BaseException | None]  # what a function returned, or else what it raised

_DATA = frozenset({str, int, float, bool, dict, list, type(None)})
_RETURN_TYPES: dict[Any, str] = {bool: "boolean", str: "string", int: "number", float: "number"}

# CEL calls a rule's function with nothing but its arguments. This tells the function's wrapper
# whose cancellation to heed, and on which loop an async function must run.
_rule_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("rule_caller")


class HostRunner:
    isolation = "none"

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self._is_async = is_async(handler)
        # A framework's handler passes each call on to that call's own function.
        self._find_target = getattr(type(handler), "current_target", None)

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        function = partial(self._call, arguments)
        try:
            if deadline == math.inf and caller.lends_thread:
                ended = await _on_callers_thread(function, call, caller)
            else:
                context = contextvars.copy_context()
                context.run(running_call.set, call)
                seconds = deadline - time.monotonic()
                target = self._find_target and self._find_target(self._handler)
                as_task = is_async(target) if target else self._is_async
                ended = await _within(seconds, function, caller, context, as_task)
        except _NoThread as error:
            return Outcome("not_started", detail=str(error), stopped_by="threads")
        if ended is None:
            nesting.abandon(call)
            return Outcome("cancelled" if caller.cancelled else "timeout", still_running=True)
        value, raised = ended
        if raised is not None:
            return Outcome("raised", failure=describe(raised), error=raised)
        try:
            return Outcome("returned", load(encode_result(value)))
        except ValueError as problem:
            return Outcome("unreturnable", detail=str(problem))

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        """An iterator does its work as it is read, so it is read here, under the deadline."""
        value = self._handler(**arguments)
        is_lazy = type(value) not in _DATA and isinstance(value, Iterator)
        return list(value) if is_lazy and not inspect.isawaitable(value) else value


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling the function certainly only makes a coroutine, and so can't block."""
    function = function.method if isinstance(function, WithDict) else function
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class _NoThread(Exception):
    def __str__(self) -> str:
        return "the system refused a new thread"


async def _within(
    seconds: float,
    function: Callable[[], Any],
    caller: Caller,
    context: contextvars.Context | None = None,
    is_async: bool = False,
) -> _Ended | None:
    """Run a function as a task or on a thread, so that it can be left behind if it hangs.

    Returns None if time ran out or the caller gave up.
    """
    ended: list[_Ended] = []
    finished = Event()

    def done(value: Any, error: BaseException | None) -> None:
        ended.append((value, error))
        finished.set()

    try:
        abandon = caller.start(function, done, context, is_async)
    except RuntimeError:
        raise _NoThread from None
    try:
        if is_async:
            await caller.yield_once()  # a task that never waits has ended by now, with no timer
        if not finished.is_set:
            await caller.wait(finished, seconds)
    finally:
        if not (has_ended := finished.is_set):
            abandon()
    return ended.pop() if has_ended else None


async def notify(callback: Callable[[T], object], value: T, caller: Caller) -> None:
    """Call a callback of the host's. Wait for an async callback only until the caller gives up."""
    if inspect.isawaitable(returned := callback(value)):
        ended = await _within(math.inf, lambda: returned, caller, is_async=True)
        if ended and ended[1] is not None:
            raise ended[1]


async def _on_callers_thread(
    function: Callable[[], Any], call: CallInfo, caller: Caller
) -> _Ended | None:
    """Run a function as the caller would without a gateway: in its thread, task and context."""
    token, level = running_call.set(call), interrupts.let_through()
    try:
        value = function()
        if type(value) in _DATA or not inspect.isawaitable(value):
            return value, None
        if caller.is_async:
            interrupts.hold_again(level)
            return await value, None
        if caller.loop is None and (loop := threads.idle_loop()):
            return _run_on_idle_loop(loop, value, caller)
    except (Exception, SystemExit) as error:
        return None, error
    finally:
        interrupts.hold_again(level)
        running_call.reset(token)
    # The caller blocks its thread's own loop, or acts for a loop on another thread.
    context = contextvars.copy_context()
    context.run(running_call.set, call)
    return await _within(math.inf, lambda: value, caller, context)


def _run_on_idle_loop(
    loop: AbstractEventLoop, work: Awaitable[Any], caller: Caller
) -> _Ended | None:
    """Run async work to its end on this thread. Returns None if the caller gave up."""
    import asyncio

    task = asyncio.ensure_future(work, loop=loop)
    try:
        with caller.on_cancel(partial(loop.call_soon_threadsafe, task.cancel)):
            return loop.run_until_complete(task), None
    except asyncio.CancelledError as error:
        return None if caller.cancelled else (None, error)
    finally:
        # After Ctrl-C the task must unwind here, or it would go on during the thread's next call.
        if task.cancel():
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))


async def evaluate(
    caller: Caller, store: Store, tool: ToolPolicy | None, work: Callable[[], T]
) -> T:
    """Do work that evaluates a tool's expressions, on a thread if the work could block a loop."""
    if tool is not None and tool.calls_host:
        return await on_thread(caller, work)
    return await store.read(caller, work) if caller.is_async else work()


async def on_thread(caller: Caller, work: Callable[[], T]) -> T:
    """Do work that may block and may call the host's functions."""
    return await caller.offload_blocking(partial(_for_caller, work))


def _for_caller(work: Callable[[], T], caller: Caller) -> T:
    token = _rule_caller.set(caller)
    try:
        return work()
    finally:
        _rule_caller.reset(token)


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
        caller = _rule_caller.get(None) or Caller()
        ended = run_blocking(_within(timeout, partial(function, *arguments), caller))
        if ended is None:
            raise TimeoutError(f"it took longer than {timeout:g} s")
        value, error = ended
        if error is not None:
            # Its message is the host's own, and may hold what the model should not read.
            raise RuntimeError(f"it raised {type(error).__name__}") from error
        return value

    return call
