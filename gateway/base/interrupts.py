"""Holds Ctrl-C back until records are settled.

Python raises a signal handler's exception between any two steps of the main thread, which would
leave a transaction open or a call unsettled. So the handler runs at once, but what it raises
cancels the caller and is raised only at the end.
"""

from __future__ import annotations

# `signal` wraps these same functions in enum conversions that cost a tenth of a call.
import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM)

_main = threading.main_thread().ident
_handlers: dict[int, Callable[[int, Any], object]] = {}
_holders: list[Callable[[], object] | None] = []
_raised: list[BaseException] = []
_let_through = 0  # so many of the first holders are waiting for a tool that runs on this thread


def hold(cancel: Callable[[], object] | None = None) -> None:
    """`release` must follow, in a `finally`. Does nothing off the main thread."""
    if _thread.get_ident() != _main:
        return
    if _holders:
        _holders.append(cancel)
        if _raised and cancel:
            cancel()
        return
    for number in _SIGNALS:
        handler = _signal.getsignal(number)
        if callable(handler) and handler is not _on_signal:
            _handlers[number] = handler
            _signal.signal(number, _on_signal)
    _holders.append(cancel)


def release() -> None:
    if _thread.get_ident() != _main or not _holders:
        return
    _holders.pop()
    if len(_holders) > _let_through:
        return
    try:
        for number, handler in () if _holders else _handlers.items():
            if _signal.getsignal(number) is _on_signal:
                _signal.signal(number, handler)
    finally:
        if _raised:
            error = _raised[0]
            _raised.clear()
            raise error


def let_through() -> int:
    """Let signals raise as usual while a tool runs on this thread. `hold_again` must follow."""
    global _let_through
    before = _let_through
    if _thread.get_ident() == _main:
        _let_through = len(_holders)
    return before


def hold_again(before: int) -> None:
    global _let_through
    if _thread.get_ident() == _main:
        _let_through = before


def _on_signal(number: int, frame: Any) -> None:
    try:
        _handlers[number](number, frame)
    except BaseException as error:
        if len(_holders) <= _let_through:
            raise
        _raised.append(error)
        for cancel in filter(None, _holders[_let_through:]):
            # Not on this thread: the interrupted code may hold a lock that cancelling needs.
            with contextlib.suppress(RuntimeError):  # with no thread, the call runs to its end
                _thread.start_new_thread(cancel, ())


def _after_fork() -> None:
    global _main, _let_through
    _main, _let_through = _thread.get_ident(), 0
    _holders.clear()
    _raised.clear()


os.register_at_fork(after_in_child=_after_fork)
