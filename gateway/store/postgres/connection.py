"""One connection to PostgreSQL. Statements are sent in batches, and every wait has a deadline."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import select
import socket
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from gateway.base.errors import StoreError
from gateway.store.database import LOCK_WAIT, Parameters
from gateway.store.location import Address

Statement = tuple[str, Parameters]

TIMEOUT = 30.0  # seconds without an answer, after which the server counts as unreachable
LONG_TIMEOUT = 3600.0  # for a migration or a search, which may read the whole log
OLDEST_SERVER = 14

_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "fallback_application_name": "tool-gateway",
}
_SETTINGS = {
    "standard_conforming_strings": "on",
    "statement_timeout": "0",
    "idle_session_timeout": "0",
    # A frozen gateway loses its locks before the gateways that wait for them give up.
    "idle_in_transaction_session_timeout": f"{LOCK_WAIT:.0f}s",
    "lock_timeout": f"{LOCK_WAIT * 1.5:.0f}s",
    # The server notices a machine that has vanished.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    # A plan that was made for an empty table must still be fast when the table has grown.
    "enable_seqscan": "off",
    "jit": "off",
}
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
_POOLER = "Connect directly, or through a pooler in session mode."
_FIXES = {
    "23502": _POOLER,  # see `writers` in schema.py
    "26000": _POOLER,
    "42P05": _POOLER,
    "25006": "Name the primary server, and a role that may write.",
    "42501": "Grant the role that right, or name another role.",
    "42P01": "Its tables are gone. Restore them from a backup.",
    "53100": "Free some disk space on the server.",
    "55P03": "Another program has kept it locked: close that program.",
    "22P02": "Run `gateway audit verify`.",
}

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class Unprepared(str):
    """SQL that is always sent in full. Behind a pooler, a prepared name may mean other SQL."""


BEGIN: Statement = (Unprepared("BEGIN ISOLATION LEVEL READ COMMITTED"), ())
COMMIT: Statement = (Unprepared("COMMIT"), ())


class StatementFailed(StoreError):
    """The server answered with an error, so the transaction certainly did not commit."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Target:
    """A store's URL, parsed into the gateway's own options and the options for libpq."""

    def __init__(self, address: Address) -> None:
        self.name = str(address)
        login, at, rest = address.url.rpartition("@")
        base, _, query = rest.partition("?")
        own = {"schema": "gateway", "connections": "8"}
        others = []
        for option in filter(None, query.split("&")):
            name, _, value = option.partition("=")
            if name in own:
                own[name] = unquote(value)
            else:
                others.append(option)
        self.schema = own["schema"]
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", self.schema):
            raise StoreError("In the store's URL, `schema` takes lower-case letters, digits and _.")
        if not re.fullmatch(r"[1-9][0-9]{0,2}", own["connections"]):
            raise StoreError("In the store's URL, `connections` must be from 1 to 999.")
        self.connections = int(own["connections"])
        try:
            given = conninfo_to_dict(f"{login}{at}{base}?{'&'.join(others)}".rstrip("?"))
        except (psycopg.Error, ValueError) as error:
            # Any other message of libpq's may quote the password.
            harmless = "invalid URI query parameter" in str(error) or not address.has_password
            why = _first_line(error) if harmless else "in a password, write % as %25"
            raise StoreError(f"The store's URL {self.name} is not valid: {why}.") from None
        self.options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8"}
        self.pooler_checked = False

    def lock_key(self, name: object, size: int = 8) -> int:
        """Return an advisory lock's key. It covers the schema, as stores may share a database."""
        digest = hashlib.blake2b(ascii((self.schema, name)).encode(), digest_size=size).digest()
        return int.from_bytes(digest, signed=True)


class _Driver(psycopg.Connection[Any]):
    """psycopg's connection with a deadline, since psycopg waits for ever for a frozen server."""

    deadline = float("inf")
    socket: socket.socket  # a duplicate, which stays valid when libpq closes its own
    owner_pid: int

    def wait(self, gen: PQGen[Any], *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def close(self) -> None:
        """Close the sockets. In a forked child, this leaves the parent's session open."""
        if self.owner_pid != os.getpid() and not self.closed:
            with open(os.devnull, "wb") as nowhere:  # libpq sends its goodbye here
                os.dup2(nowhere.fileno(), self.fileno(), inheritable=False)
        super().close()
        self.socket.close()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _until_deadline(self, steps: PQGen[Any]) -> PQGen[Any]:
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted  # psycopg resumes this ten times a second, ready or not
                if not ready and time.monotonic() > self.deadline:
                    self.hang_up()
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


class Connection:
    """A session with the store's settings. Any failure raises StoreError and closes the session."""

    def __init__(self, target: Target, *, configure: bool = True) -> None:
        self._name = target.name
        self.id = os.urandom(8).hex()
        self.commits = 0
        self.head: tuple[str, int, str] | None = None  # of the chain that this session has leased
        try:
            self._driver = driver = _Driver.connect(autocommit=True, **target.options)
            driver.owner_pid = os.getpid()
            driver.socket = socket.socket(fileno=os.dup(driver.fileno()))
        except (psycopg.Error, OSError) as error:
            raise StoreError(
                f"The store {self._name} can't be reached: {_first_line(error)}. Check the URL, "
                "and that the server is running."
            ) from None
        self._cursor = psycopg.RawCursor(driver)
        self._poll = select.poll()
        self._poll.register(driver.socket, select.POLLIN)
        _connections.add(self)
        weakref.finalize(self, driver.close).atexit = False
        if configure:
            with self._exchange():
                self._check_server(target)
                self._configure(target)

    def send(
        self, statements: Sequence[Statement], *, prepare: bool = True, timeout: float | None = None
    ) -> psycopg.RawCursor[Any]:
        """Run the statements in one round trip. Return a cursor with the last result."""
        with self._exchange(timeout):
            if len(statements) == 1:
                self._execute(*statements[0], prepare)
            else:
                self._execute_in_pipeline(statements, prepare)
        return self._cursor

    def rows(self, *statements: Statement, **options: Any) -> list[Any]:
        return rows_of(self.send(statements, **options))

    def wait_for_notification(self, seconds: float) -> bool:
        """Return whether a notification has arrived, waiting this long at most."""
        with self._exchange():
            if list(self._driver.notifies(timeout=0)):
                return True
            self._poll.poll(seconds * 1000)
            return bool(list(self._driver.notifies(timeout=0)))

    @property
    def closed(self) -> bool:
        return self._driver.closed

    @property
    def is_usable(self) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        return not (self.closed or self._poll.poll(0))

    @property
    def announced_pid(self) -> int:
        """The id of the server's process, as stated on connecting. A pooler invents the id."""
        return self._driver.info.backend_pid

    def hang_up(self) -> None:
        """End the session. Unlike `close`, this is safe while another thread uses the session."""
        self._driver.hang_up()

    def close(self) -> None:
        self._driver.close()

    def _check_server(self, target: Target) -> None:
        info = self._driver.info
        if info.server_version < OLDEST_SERVER * 10_000:
            raise StoreError(f"The store {self._name} needs PostgreSQL {OLDEST_SERVER} or later.")
        if info.parameter_status("server_encoding") != "UTF8":
            raise StoreError(
                f"The store {self._name} needs a database that was created with ENCODING 'UTF8'."
            )
        # This comes before any setting or lock could be left in another client's session.
        if not target.pooler_checked and self._shares_its_session(target):
            raise StoreError(
                f"The store {self._name} is behind a pooler that mixes sessions. {_POOLER}"
            )
        target.pooler_checked = True

    def _shares_its_session(self, target: Target) -> bool:
        """Detect a transaction pooler. The table `writers` catches a pooler that this misses."""
        if (pid := self._actual_pid()) == self.announced_pid:
            return False
        with contextlib.closing(Connection(target, configure=False)) as other:
            return other._actual_pid() == pid or self._actual_pid() != pid

    def _actual_pid(self) -> int:
        return int(self.rows(("SELECT pg_backend_pid()", ()), prepare=False)[0][0])

    def _configure(self, target: Target) -> None:
        settings = _SETTINGS | {"search_path": f'"{target.schema}"', "gateway.writer": self.id}
        calls = ", ".join(["set_config(?, ?, false)"] * len(settings))
        values = [*itertools.chain(*settings.items())]
        self.send([(f"SELECT {calls}", values), (_DURABLE, ())], prepare=False)

    def _execute(self, sql: str, parameters: Parameters, prepare: bool) -> None:
        # Values go as text, so the server infers their types. Its text can't hold NUL.
        values = [
            value if value is None or type(value) is bytes else str(value).replace("\0", "\ufffd")
            for value in parameters
        ]
        prepare = prepare and not isinstance(sql, Unprepared)
        self._cursor.execute(_with_dollar_marks(sql), values, prepare=prepare, binary=True)

    def _execute_in_pipeline(self, statements: Sequence[Statement], prepare: bool) -> None:
        # If an error left the pipeline's block, psycopg would log the errors that follow from it.
        first_error = None
        try:
            with self._driver.pipeline():
                try:
                    for sql, parameters in statements:
                        self._execute(sql, parameters, prepare)
                except BaseException as error:
                    first_error = error
                    self.hang_up()
        except psycopg.Error as error:
            aborted = isinstance(error, psycopg.errors.PipelineAborted)
            first_error = first_error or (aborted and error.__context__) or error
        if first_error is not None:
            raise first_error

    @contextlib.contextmanager
    def _exchange(self, timeout: float | None = None) -> Iterator[None]:
        """Set the deadline. After a failure, close the connection and explain the error."""
        self._driver.deadline = time.monotonic() + (timeout or TIMEOUT)
        try:
            yield
        except psycopg.Error as error:
            failure = self._explain(error)
            self.close()
            raise failure from None
        except BaseException:
            self.close()
            raise

    def _explain(self, error: psycopg.Error) -> StoreError:
        message = error.diag.message_primary
        if error.sqlstate and error.diag.severity_nonlocalized == "ERROR":
            fix = _FIXES.get(error.sqlstate, "")
            text = f"The store {self._name} can't be used: {message}. {fix}"
            return StatementFailed(text.strip(), error.sqlstate)
        timed_out = time.monotonic() > self._driver.deadline
        why = "it does not answer" if timed_out else _first_line(message or error)
        return StoreError(f"The store {self._name} is away: {why}. Check its server.")


def rows_of(cursor: psycopg.RawCursor[Any]) -> list[Any]:
    """Return the cursor's rows, or an empty list after a statement that gives none."""
    return [] if cursor.rownumber is None else cursor.fetchall()


@functools.lru_cache(maxsize=512)
def _with_dollar_marks(sql: str) -> bytes:
    """Turn SQLite's placeholders, `?` and `?1`, into PostgreSQL's."""
    numbers = itertools.count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", sql).encode()


def _first_line(error: object) -> str:
    return " ".join(str(error).strip().partition("\n")[0].split()).rstrip(".")


def _drop_inherited_connections() -> None:
    """A forked child must not keep its parent's sessions, and their locks, alive."""
    for connection in list(_connections):
        connection.close()


os.register_at_fork(after_in_child=_drop_inherited_connections)
