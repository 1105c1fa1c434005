"""Writing down what has happened already, even if the store fails at that moment."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.base.forks import on_fork
from gateway.store.database import LOCK_WAIT, Database, InDoubt

_RETRY_EVERY = 0.25


@dataclass
class _Owed:
    write: Callable[[], object]
    names: tuple[object, ...]
    is_needed: Callable[[], bool] = lambda: True

    def failed(self, error: StoreError) -> None:
        if isinstance(error, InDoubt):
            self.is_needed = lambda: not error.happened()


class WriteRetryQueue:
    def __init__(self, database: Database) -> None:
        self._database, self._closed = database, False
        self._reset()
        on_fork(self, WriteRetryQueue._reset)  # it is the parent's to write

    def _reset(self) -> None:
        self._owed: deque[_Owed] = deque()
        self._retrying = False
        self._catching_up, self._retry_lock = threading.Lock(), threading.Lock()

    def write(self, write: Callable[[], object], *names: object, log_only: bool = False) -> bool:
        """In a transaction with these names, in order and only once. False if it must be later."""
        database = self._database
        try:
            if self._owed and not database.in_transaction:
                self.catch_up()
            with database.one_record() if log_only else database.transaction(*names):
                write()
        except StoreError as error:
            diagnostics.log("error", f"{error} An outcome is kept in memory until then.")
            owed = _Owed(write, names)
            owed.failed(error)
            self._add(owed)
            return False
        return True

    def write_if(self, doubt: InDoubt, write: Callable[[], object], *names: object) -> None:
        """Later, if that commit turns out to have happened."""
        self._add(_Owed(write, names, doubt.happened))

    def catch_up(self) -> None:
        """Raises StoreError while the store still fails, so that nothing new starts."""
        if not self._owed:
            return
        # Or else each caller would wait for the failures of all before it.
        if not self._catching_up.acquire(timeout=LOCK_WAIT):
            raise StoreError(f"The store {self._database.name} does not answer.")
        try:
            while self._owed:
                owed = self._owed[0]
                try:
                    if owed.is_needed():
                        with self._database.transaction(*owed.names):
                            owed.write()
                except StoreError as error:
                    owed.failed(error)
                    raise StoreError(str(error)) from None  # any doubt is not the caller's
                self._owed.popleft()
        finally:
            self._catching_up.release()

    def close(self) -> None:
        self._closed = True
        try:
            self.catch_up()
        except StoreError as error:
            diagnostics.log("error", f"{error} {len(self._owed)} outcomes will show as unknown.")

    def _add(self, owed: _Owed) -> None:
        self._owed.append(owed)
        with self._retry_lock:
            if not self._retrying:
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    threading.Thread(target=self._retry, name="gateway", daemon=True).start()
                    self._retrying = True

    def _retry(self) -> None:
        """Other processes may be waiting for these outcomes, while this one is idle."""
        while True:
            time.sleep(_RETRY_EVERY)
            with contextlib.suppress(StoreError):
                self.catch_up()
            with self._retry_lock:
                if self._closed or not self._owed:
                    self._retrying = False
                    return
