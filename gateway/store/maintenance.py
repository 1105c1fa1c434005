"""What follows appending, on a thread of its own: checkpoints, the index, and old results."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable

from gateway.base import diagnostics
from gateway.base.errors import StoreError
from gateway.store import blocks, retention
from gateway.store.checkpoints import Checkpoint, Checkpoints, Heads, heads_between
from gateway.store.database import LOCK_WAIT, Database
from gateway.store.keys import Keys

DELAY = 1.0  # seconds from a record to the checkpoint that covers it

_BLOCKS_AT_ONCE = 256
_LAST_POSSIBLE = 2**62
_all: weakref.WeakSet[Maintenance] = weakref.WeakSet()


class Maintenance:
    def __init__(self, database: Database, kept: Checkpoints, keys: Callable[[], Keys]) -> None:
        self._database, self._kept, self._keys = database, kept, keys
        self.due = False  # records were added since the last round began
        self._owed = False  # the last round failed
        self._closed = False
        self._warned = ""
        self._round = threading.Lock()
        _all.add(self)

    def schedule(self) -> None:
        """With the database's lock held."""
        self.due = True
        # Not a daemon: Python waits for it, even in a child of multiprocessing, which skips atexit.
        with contextlib.suppress(RuntimeError):  # Python is exiting, and atexit is left to do it
            threading.Thread(
                target=self._wait_and_run, name="gateway-maintenance", daemon=False
            ).start()

    def close(self) -> None:
        self.run()
        self._closed = True

    def run(self) -> None:
        """Never raises: the records are safe, and the next round covers them."""
        with self._round:
            try:
                if (keys := self._take_on()) is not None:
                    with self._database.aside() as database:
                        self._checkpoint(database, keys)
                        self._owed = False
                        blocks.catch_up(database, _BLOCKS_AT_ONCE)
                        due = database.true_time() - retention.RESULTS_ARE_KEPT
                        retention.drop_some_results(database, keys, due)
            except StoreError as error:
                with contextlib.suppress(StoreError):
                    self._database.check_present(at_once=True)  # nobody misses a deleted store
                    self._warn(f"{error} New records may have no checkpoint until that is fixed.")

    def checkpoint(self) -> Checkpoint:
        """One that covers all that is committed."""
        keys = self._keys()
        with self._round, self._database.aside() as database:
            return self._checkpoint(database, keys)

    def _wait_and_run(self) -> None:
        main = threading.main_thread()
        if main.is_alive():
            main.join(DELAY)  # returns as soon as the program ends
        else:
            time.sleep(DELAY / 10)
        self.run()

    def _take_on(self) -> Keys | None:
        # Taking the lock waits for the transaction that added the record.
        wanted = (self.due or self._owed) and not self._closed
        if not (wanted and self._database.mutex.acquire(timeout=2 * LOCK_WAIT)):
            return None
        try:
            self.due, self._owed = False, True
            return self._keys()
        finally:
            self._database.mutex.release()

    def _checkpoint(self, database: Database, keys: Keys) -> Checkpoint:
        with self._kept.writing():
            last = self._kept.newest()
            heads = self._heads(database, last)
            if last is not None and last.heads == heads and last.key == keys.public_key:
                return last
            database.sync()  # or a power cut could leave a checkpoint ahead of the log
            checkpoint = Checkpoint.sign(keys, "checkpoint", heads)
            self._kept.add(checkpoint)
            return checkpoint

    def _heads(self, database: Database, last: Checkpoint | None) -> Heads:
        heads, after = (dict(last.heads), last.records) if last else ({}, 0)
        sql = "SELECT chain, seq, hash FROM records WHERE position = ?"
        found = [heads.get(row[0]) == row[1:] for row in database.rows(sql, (after,))]
        if after and found != [True]:
            heads, after = {}, 0
            self._warn(
                f"The log no longer matches {self._kept.name}, so `gateway audit verify` will "
                "fail. If the log was replaced on purpose, move its old checkpoints away."
            )
        heads |= heads_between(database, after, _LAST_POSSIBLE)
        if last is None and heads:
            self._warn(f"{self._kept.name} was missing, so older records are signed only now.")
        return heads

    def _warn(self, message: str) -> None:
        if message != self._warned:
            self._warned = message
            diagnostics.log("warning", message)


@atexit.register
def _finish() -> None:
    for maintenance in list(_all):
        maintenance.run()


_forking = threading.local()


def _before_fork() -> None:
    """A round holds a connection and a file lock, and neither may cross a fork."""
    _forking.held = sorted(_all, key=id)
    for maintenance in _forking.held:
        maintenance._round.acquire()


def _after_fork(*, in_child: bool = False) -> None:
    while _forking.held:
        maintenance = _forking.held.pop()
        if in_child:
            maintenance.due = maintenance._owed = False  # the parent's to do
        maintenance._round.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork,
    after_in_child=lambda: _after_fork(in_child=True),
)
