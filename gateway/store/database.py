"""What the store asks of a database. Its logic is written once, against this."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from gateway.base import clock
from gateway.base.errors import StoreError
from gateway.store.dialect import Dialect
from gateway.store.schema import FORMAT_VERSION

LOCK_WAIT = 10.0  # seconds
BURST = 0.001
CLOSED = "The gateway was closed. Create another to go on."
BATCH = 512  # rows that a snapshot reads at a time

Parameters = Sequence[Any]

_OLDEST = "SELECT CAST(coalesce(min(position), 1) AS bigint) FROM records"
_NEWEST = "SELECT CAST(coalesce(max(position), 0) AS bigint) FROM records"
_NEXT = "SELECT CAST(min(position) AS bigint) FROM records"

_last_write = [object()]  # replaced whenever any connection in this process has written


class InDoubt(StoreError):
    """The database went away during a commit. Once it is back, `happened` says how that ended."""

    def __init__(self, message: str, happened: Callable[[], bool]) -> None:
        super().__init__(message)
        self.happened = happened


class LogPruned(StoreError):
    """Records that a reader still needed were pruned."""


class Snapshot(ABC):
    """A context manager for reading the log from position `first` to position `last`.

    No transaction stays open between queries. A slow reader would otherwise make SQLite's
    write-ahead log grow, and block PostgreSQL's vacuum. Records never change, so a query that keeps
    within the range needs no transaction. Other tables are read as they are at each query.
    """

    dialect: Dialect
    first: int
    last: int
    needed_from: int  # a reader may raise this, to allow pruning of the records that it has passed

    def __enter__(self) -> Self:
        self._open()
        try:
            ((self.first, self.last),) = self.query(f"SELECT ({_OLDEST}), ({_NEWEST})")
        except BaseException:
            self.__exit__()
            raise
        self.needed_from = self.first
        return self

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def __exit__(self, *details: object) -> None: ...

    @abstractmethod
    def another(self) -> Snapshot:
        """Return a new snapshot with its own connection, for another thread."""

    @abstractmethod
    def query(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Run a query whose answer does not depend on pruning."""

    @abstractmethod
    def altered(self) -> str | None:
        """Name a table, trigger or other part of the schema that was changed from outside."""

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """Run a query. Raise LogPruned if pruning may have changed the answer."""
        rows = self.query(sql, parameters)
        self._check_not_pruned(self.needed_from)
        return rows

    def extend(self) -> None:
        """Move `last` up to the newest record."""
        ((self.last,),) = self.rows(_NEWEST)

    def records(self) -> Iterator[Any]:
        """Yield the dialect's `raw_records` in order. Raise LogPruned if pruning gets ahead."""
        sql = f"SELECT {self.dialect.raw_records} FROM records WHERE position BETWEEN ? AND ?"
        start = self.first
        while start is not None and start <= self.last:
            end = min(start + BATCH - 1, self.last)
            rows = self.query(f"{sql} ORDER BY position", (start, end))
            self._check_not_pruned(start)
            yield from rows
            start = end + 1
            if not rows:  # tampering can leave a gap of any size
                ((start,),) = self.query(f"{_NEXT} WHERE position > ?", (end,))

    def _check_not_pruned(self, position: int) -> None:
        if self.query(_OLDEST)[0][0] > position:
            raise LogPruned("The log was pruned while it was being read. Try again.")


class ProcessLiveness(Protocol):
    """Which processes are alive, so that a dead one's calls can be settled."""

    def own_name(self) -> str: ...

    def is_alive(self, name: str) -> bool: ...

    def is_dead(self, name: str) -> bool:
        """For a moment after a process has lost its connection, it is neither."""

    def is_any_alive(self) -> bool:
        """Return whether a gateway is using a store that has format version 1."""

    def forget_the_dead(self) -> None: ...

    def close(self) -> None: ...


class Database(ABC):
    """Threads share it. Every failure is a StoreError, and the next use tries afresh."""

    name: str
    dialect: Dialect
    is_local: bool  # a read takes microseconds, so an event loop may wait for one
    news_every: float  # seconds between looks for news that nothing has told of

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self._recent: tuple[object, float, dict[object, list[Any]]] = (None, 0.0, {})

    @abstractmethod
    def transaction(self, *names: object) -> AbstractContextManager[object]:
        """Begin a write transaction, or go on in the current one, and `lock` these names."""

    def try_transaction(self) -> AbstractContextManager[object] | None:
        """Begin a transaction if that takes no waiting. The caller must enter it at once."""
        return None

    @abstractmethod
    def lock(self, *names: object) -> None:
        """Wait for the transactions that have locked any of these names, and hold later ones up.

        To rule out deadlock, locks are taken in this order: sessions, digests and replay keys, all
        at once; a call's id; the rows of requests; counters, all at once. None locks nothing.
        """

    def lock_contended(self, *names: object) -> None:
        """Lock contended names, and release them before the commit is synced."""
        self.lock(*names)

    @abstractmethod
    def format_version(self) -> int:
        """Raises StoreError if the store's format is newer than this release."""

    @abstractmethod
    def migration(self) -> AbstractContextManager[object]:
        """A transaction with no time limit, which leaves the store at this release's format."""

    def run_script(self, script: str) -> None:
        """In a migration: run statements that are written for SQLite."""
        for statement in script.split(";\n"):
            self.change(statement)

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]: ...

    def select_for_update(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        """In a transaction, nobody else can change these rows until it ends."""
        return self.rows(sql, parameters)

    def recent_rows(self, sql: str, parameters: tuple[Any, ...]) -> list[Any]:
        """Like `rows`, but outside a transaction a burst of the same query shares one answer.

        It may then miss what another process wrote in the last millisecond, and nothing else.
        """
        if self.in_transaction:
            return self.rows(sql, parameters)
        write, until, answers = self._recent
        if write is not _last_write[0] or time.monotonic() > until:
            answers = {}
            self._recent = (_last_write[0], time.monotonic() + BURST, answers)
        rows = answers.get((sql, parameters))
        if rows is None:
            rows = answers[sql, parameters] = self.rows(sql, parameters)
        return rows

    @staticmethod
    def _note_write() -> None:
        _last_write[0] = object()

    @abstractmethod
    def change(self, sql: str, parameters: Parameters = ()) -> object:
        """In a transaction. It may be sent later, with whatever needs an answer."""

    @abstractmethod
    def changed(self, sql: str, parameters: Parameters = ()) -> int:
        """In a transaction. Returns how many rows it changed."""

    @abstractmethod
    def sync(self) -> None:
        """Make all that is committed survive a power cut too."""

    @abstractmethod
    def check_present(self, *, at_once: bool = False) -> None:
        """Raise StoreError if writes would succeed, but go where nobody could read them."""

    @abstractmethod
    def true_time(self) -> float:
        """Seconds since the epoch, by the clock that all users of the store share."""

    def fresh_time(self) -> float:
        """In a transaction. No earlier than any `true_time` that was had before, on any machine."""
        return self.true_time()

    def now(self) -> float:
        """The time that policies go by."""
        return (clock.override.get() or self.true_time)()

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def aside(self) -> AbstractContextManager[Database]:
        """For a background thread: it sees only what is committed, and holds up no call."""

    @abstractmethod
    def erasing(self) -> AbstractContextManager[object]:
        """What is deleted meanwhile is overwritten, as far as the database can."""

    @abstractmethod
    def notify(self) -> None:
        """In a transaction: a request has changed."""

    @abstractmethod
    def listening(self, wake: threading.Event) -> AbstractContextManager[Callable[[], object]]:
        """Sets `wake` on news that it is told of. The function's value changes with any news."""

    @abstractmethod
    def close(self) -> None: ...


def no_store(name: object) -> StoreError:
    return StoreError(
        f"There is no store at {name}. Nothing has been recorded yet, or your agent uses another: "
        "name it with --store."
    )


def refuse_if_newer(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The store {name} has format version {version}, which is newer than this release "
            "reads. Upgrade tool-gateway."
        )
