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

LOCK_WAIT = 10.0  # seconds
BURST = 0.001
CLOSED = "The gateway was closed. Create another to go on."

Parameters = Sequence[Any]

_last_write = [object()]  # replaced whenever any connection in this process has written


class InDoubt(StoreError):
    """The database went away during a commit. Once it is back, `happened` says how that ended."""

    def __init__(self, message: str, happened: Callable[[], bool]) -> None:
        super().__init__(message)
        self.happened = happened


class Snapshot(ABC):
    """A context manager: the store as it was at one moment. Writers carry on meanwhile."""

    dialect: Dialect
    first: int  # the positions of the oldest and the newest record
    last: int

    def __enter__(self) -> Self:
        self._begin()
        try:
            ((self.first, self.last),) = self.rows(
                "SELECT (SELECT coalesce(min(position), 1) FROM records), "
                "(SELECT coalesce(max(position), 0) FROM records)"
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def __exit__(self, *details: object) -> None: ...

    @abstractmethod
    def another(self) -> Snapshot:
        """A later one, for another thread."""

    @abstractmethod
    def stream(self, sql: str, parameters: Parameters = ()) -> Iterator[Any]: ...

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Any]:
        return list(self.stream(sql, parameters))

    @abstractmethod
    def altered(self) -> str | None:
        """A part of the store that is not as the gateway made it, and could change answers."""


class ProcessLiveness(Protocol):
    """Which processes are alive, so that a dead one's calls can be settled."""

    def own_name(self) -> str: ...

    def is_alive(self, name: str) -> bool: ...

    def is_dead(self, name: str) -> bool:
        """For a moment after a process has lost its connection, it is neither."""

    def forget_the_dead(self) -> None: ...

    def close(self) -> None: ...


class Database(ABC):
    """Threads share it. Every failure is a StoreError, and the next use tries afresh."""

    name: str
    dialect: Dialect
    news_every: float  # seconds between looks for news that nothing has told of

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self._recent: tuple[object, float, dict[object, list[Any]]] = (None, 0.0, {})

    @abstractmethod
    def transaction(self, *names: object) -> AbstractContextManager[object]:
        """A write transaction, or part of the one in hand, that starts with `lock(*names)`."""

    @abstractmethod
    def one_record(self) -> AbstractContextManager[object]:
        """In place of a transaction, for work that only appends a record."""

    @abstractmethod
    def lock(self, *names: object) -> None:
        """Wait for the transactions that have named any of these, and keep later ones waiting.

        To rule out deadlock they are taken in this order: sessions, digests and keys, all at
        once; a call's id; the rows of requests; counters, all at once. None names nothing.
        """

    def lock_contended(self, *names: object) -> None:
        """For what many want: the next in line need not wait for this one's disk."""
        self.lock(*names)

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
        """Raises if writes would succeed, and yet go where nobody could read them."""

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


def refuse_if_newer(name: str, version: int, known: int) -> None:
    if version > known:
        raise StoreError(
            f"The store {name} has format version {version}, which is newer than this release "
            "reads. Upgrade tool-gateway."
        )
