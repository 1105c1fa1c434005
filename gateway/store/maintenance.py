"""Background work after records are appended: signing, indexing, and dropping old results."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.store import background, blocks, retention
from gateway.store.checkpoints import Checkpoint, Checkpoints, Heads, heads_between
from gateway.store.database import LOCK_WAIT, Database
from gateway.store.keys import Keys
from gateway.store.schema import FORMAT_VERSION

DELAY = 1.0  # seconds from a record to the checkpoint that covers it

_CLOSE_POLL = 0.05
_BLOCKS_AT_ONCE = 256
_LAST_POSSIBLE = 2**62
_all: weakref.WeakSet[Maintenance] = weakref.WeakSet()
_this_thread = threading.local()


class Maintenance:
    def __init__(
        self, database: Database, checkpoints: Checkpoints, keys: Callable[[], Keys]
    ) -> None:
        self._database, self._checkpoints, self.keys = database, checkpoints, keys
        self.due = False  # a thread is waiting to run, so a writer need not call `schedule`
        self._unsigned = False  # records may need a checkpoint
        self._closed = False
        self._last_warning: object = None
        self._lock = threading.Lock()
        _all.add(self)

    def schedule(self) -> None:
        """Arrange a run after DELAY. The caller holds the database's mutex.

        If the system refuses a thread, `due` stays false, so the next record tries again. Closing
        the store and the exit of the process sign the log without a thread.
        """
        self.due = self._unsigned = True
        background.start_postponed()
        # Not a daemon: Python waits for it, even in a child of multiprocessing, which skips atexit.
        if not background.try_start("gateway-maintenance", self._wait_and_run, daemon=False):
            self.due = False
            if threading.main_thread().is_alive():
                self._warn(
                    "signing_postponed",
                    "The system refused a new thread. The newest records have no checkpoint until "
                    "a thread can start or the gateway closes.",
                )

    def close(self) -> None:
        self.run()
        self._closed = True

    def run(self) -> None:
        """Do the work that is due. A failure is only a warning, because the records are safe."""
        with self._running():
            if self._closed or not (self.due or self._unsigned):
                return
            self.due = self._unsigned = False
            try:
                keys = self._wait_for_writer()
                with self._database.aside() as database:
                    self._checkpoint(database, keys)
                    blocks.catch_up(database, _BLOCKS_AT_ONCE)
                    if database.format_version() == FORMAT_VERSION:
                        cutoff = database.true_time() - retention.RESULTS_ARE_KEPT
                        retention.delete_some(retention.expire_results(database, cutoff))
            except StoreError as error:
                self._unsigned = True
                with contextlib.suppress(StoreError):
                    self._database.check_present(at_once=True)  # a deleted store needs no warning
                    self._warn(
                        "checkpoint_failed",
                        "{error} New records may have no checkpoint until that is fixed.",
                        error=str(error),
                    )

    def checkpoint(self) -> Checkpoint:
        """Return a checkpoint that covers every committed record."""
        keys = self.keys()
        with self._running(), self._database.aside() as database:
            return self._checkpoint(database, keys)

    def drop_checkpoints_before(self, position: int) -> None:
        with self._running(), self._checkpoints.writing():
            self._checkpoints.drop_before(position)

    @staticmethod
    def is_running_on_this_thread() -> bool:
        """Return whether this thread may hold the maintenance locks of any store."""
        return getattr(_this_thread, "running", False)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        _this_thread.running = True
        try:
            with self._lock:
                yield
        finally:
            _this_thread.running = False

    def _wait_and_run(self) -> None:
        main, until = threading.main_thread(), time.monotonic() + DELAY
        if not main.is_alive():
            time.sleep(DELAY / 10)
        while main.is_alive() and not self._closed and (left := until - time.monotonic()) > 0:
            main.join(min(left, _CLOSE_POLL))  # returns as soon as the program ends
        self.run()

    def _wait_for_writer(self) -> Keys:
        """Wait for the transaction that scheduled this run to end, and return the store's keys."""
        if not self._database.mutex.acquire(timeout=2 * LOCK_WAIT):
            raise StoreError(f"The store {self._database.name} is busy.")
        try:
            return self.keys()
        finally:
            self._database.mutex.release()

    def _checkpoint(self, database: Database, keys: Keys) -> Checkpoint:
        with self._checkpoints.writing():
            last = self._checkpoints.newest()
            heads = self._heads(database, last)
            if last is not None and last.heads == heads and last.key == keys.public_key:
                return last
            database.sync()  # or a power cut could leave a checkpoint ahead of the log
            checkpoint = Checkpoint.sign(keys, "checkpoint", heads)
            self._checkpoints.add(checkpoint)
            return checkpoint

    def _heads(self, database: Database, last: Checkpoint | None) -> Heads:
        heads, after = (dict(last.heads), last.records) if last else ({}, 0)
        sql = "SELECT chain, seq, hash FROM records WHERE position = ?"
        found = [heads.get(row[0]) == row[1:] for row in database.rows(sql, (after,))]
        if after and found != [True]:
            heads, after = {}, 0
            self._warn(
                "log_differs_from_checkpoints",
                "The log no longer matches {checkpoints}, so `gateway audit verify` will "
                "fail. If the log was replaced on purpose, move its old checkpoints away.",
                checkpoints=self._checkpoints.name,
            )
        heads |= heads_between(database, after, _LAST_POSSIBLE)
        if last is None and heads:
            self._warn(
                "checkpoints_missing",
                "{checkpoints} was missing, so older records are signed only now.",
                checkpoints=self._checkpoints.name,
            )
        return heads

    def _warn(self, event: str, message: str, **fields: str) -> None:
        """Report a warning, unless it repeats the previous warning."""
        if (event, fields) != self._last_warning:
            self._last_warning = (event, fields)
            diagnostics.warning(event, message, **fields)


@atexit.register
def _finish() -> None:
    for maintenance in list(_all):
        maintenance.run()


def before_fork() -> None:
    """Wait for every run to end, because its connection and file lock must not cross a fork."""
    _this_thread.running, _this_thread.held = True, sorted(_all, key=id)
    for maintenance in _this_thread.held:
        maintenance._lock.acquire()


def after_fork(*, in_child: bool = False) -> None:
    while _this_thread.held:
        maintenance = _this_thread.held.pop()
        if in_child:
            maintenance.due = maintenance._unsigned = False  # the parent signs its own records
        maintenance._lock.release()
    _this_thread.running = False
