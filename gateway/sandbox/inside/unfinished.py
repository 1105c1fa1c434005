"""Finds the files, threads and tasks that a call leaves unfinished.

Workers are killed, so Python's own clean-up at exit never runs.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import sys
import time
import traceback
import weakref
from typing import IO, Any

from gateway.sandbox.variables import is_library_file

# Unlike a WeakSet, this can be listed while another thread adds to it.
_written: weakref.WeakValueDictionary[int, IO[Any]] = weakref.WeakValueDictionary()


class _Open:
    """Wraps `open` to record files that are opened for writing.

    It is a class because, like the built-in, it must not become a method when a class holds it.
    """

    def __init__(self) -> None:
        self._open = open
        functools.update_wrapper(self, open)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        file = self._open(*arguments, **options)
        if file.writable() and file.seekable():  # flushing a pipe could block
            _written[id(file)] = file
        return file

    def __reduce__(self) -> str:
        return "open"


def watch_files() -> None:
    opener = _Open()
    for module in (builtins, io, sys.modules["_io"]):
        vars(module)["open"] = opener


def flush_files() -> None:
    """Flush the files that tools have open. Raises OSError if their data can't be saved."""
    for reference in _written.valuerefs():
        if (file := reference()) is None:
            continue
        with contextlib.suppress(ValueError):  # closed, or detached
            try:
                file.flush()
            except OSError:
                del _written[id(file)]  # otherwise every later call would fail too
                raise


def running_threads() -> set[Any]:
    threading = sys.modules.get("threading")
    return set(threading.enumerate()) - {threading.current_thread()} if threading else set()


def is_users_work(thread: Any, library_roots: tuple[str, ...]) -> bool:
    """Return whether a thread runs the user's code, or is about to. Idle pool threads do not."""
    frame = sys._current_frames().get(thread.ident)
    codes = [step.f_code for step, _ in traceback.walk_stack(frame)] if frame else []
    functions = (getattr(thread, name, None) for name in ("run", "_target", "function"))
    codes += filter(None, (getattr(function, "__code__", None) for function in functions))
    return any(not is_library_file(code.co_filename, library_roots) for code in codes)


def await_threads(earlier: set[Any], library_roots: tuple[str, ...]) -> None:
    """Wait for the call's threads, as Python does at exit. The call's deadline still applies."""
    while any(
        not thread.daemon and is_users_work(thread, library_roots)
        for thread in running_threads() - earlier
    ):
        time.sleep(0.005)


def has_users_task(loop: Any, library_roots: tuple[str, ...]) -> bool:
    tasks = sys.modules["asyncio"].all_tasks(loop)
    codes = (getattr(task.get_coro(), "cr_code", None) for task in tasks)
    return any(code and not is_library_file(code.co_filename, library_roots) for code in codes)
