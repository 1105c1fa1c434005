"""One connection. Statements go in batches, and every wait has a deadline.

psycopg's cursors have neither, so this drives its libpq layer.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import select
import time
import weakref
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGresult

from gateway.base.errors import StoreError
from gateway.store.database import LOCK_WAIT, Parameters
from gateway.store.location import Address

Statement = tuple[str, Parameters]

SILENCE = 30.0  # seconds without an answer, after which the server is taken to be away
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
    # A gateway that has frozen lets go of its locks before those who wait for them give up.
    "idle_in_transaction_session_timeout": f"{LOCK_WAIT:.0f}s",
    "lock_timeout": f"{LOCK_WAIT * 1.5:.0f}s",
    # And the server notices a machine that has vanished.
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    # A plan that was made while a table was empty must still do when it is not.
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
_MOST_PREPARED = 200

_links: weakref.WeakSet[Link] = weakref.WeakSet()


class Refused(StoreError):
    """The server answered, and what it refused did not happen."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Target:
    """An address, understood."""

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

    def number_for(self, name: object, size: int = 8) -> int:
        """An advisory lock's key. Other stores may share the database."""
        digest = hashlib.blake2b(ascii((self.schema, name)).encode(), digest_size=size).digest()
        return int.from_bytes(digest, signed=True)


class Link:
    """After any failure it is closed."""

    def __init__(self, target: Target, *, set_up: bool = True) -> None:
        self._name = target.name
        self.id = os.urandom(8).hex()
        self.commits = 0
        self.head: tuple[str, int, str] | None = None  # of the chain that it has leased
        try:
            self._connection = psycopg.connect(autocommit=True, **target.options)
        except psycopg.Error as error:
            raise StoreError(
                f"The store {self._name} can't be reached: {_first_line(error)}. Check the URL, "
                "and that the server is running."
            ) from None
        self._wire, self._loader = self._connection.pgconn, Transformer(self._connection)
        self._prepared: dict[str, bytes] = {}
        self._socket, self._poll = self._wire.socket, select.poll()
        self._poll.register(self._socket, select.POLLIN)
        _links.add(self)
        weakref.finalize(self, self._connection.close).atexit = False
        self._check_server()
        self._wire.enter_pipeline_mode()
        if set_up:
            self._set_up(target)

    def _set_up(self, target: Target) -> None:
        settings = _SETTINGS | {"search_path": f'"{target.schema}"', "gateway.writer": self.id}
        calls = ", ".join(["set_config(?, ?, false)"] * len(settings))
        values = [*itertools.chain(*settings.items())]
        self.send([(f"SELECT {calls}", values), (_DURABLE, ())], prepare=False)

    def send(
        self, statements: Sequence[Statement], *, prepare: bool = True, patience: float = 1
    ) -> PGresult:
        """One round trip. Returns the last statement's result."""
        try:
            for sql, parameters in statements:
                self._queue(sql, parameters, prepare)
            self._wire.pipeline_sync()
            return self._results(time.monotonic() + SILENCE * patience)
        except psycopg.Error as error:
            self.close()
            raise self._lost(_first_line(error)) from None
        except BaseException:
            self.close()
            raise

    def rows(self, *statements: Statement, **options: Any) -> list[Any]:
        return self.rows_of(self.send(statements, **options))

    def rows_of(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def is_sound(self) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        return not (self.closed or self._poll.poll(0))

    @property
    def promised_process(self) -> int:
        """The server's process, as stated on connecting. A pooler makes one up."""
        return self._wire.backend_pid

    def was_notified(self, wait: float) -> bool:
        try:
            notified = bool([*iter(self._wire.notifies, None)])
            if not notified and self._poll.poll(wait * 1000):
                self._wire.consume_input()
                notified = bool([*iter(self._wire.notifies, None)])
        except psycopg.Error as error:
            self.close()
            raise self._lost(_first_line(error)) from None
        return notified

    def close(self) -> None:
        self._connection.close()

    def _check_server(self) -> None:
        if self._wire.server_version < OLDEST_SERVER * 10_000:
            needed = f"PostgreSQL {OLDEST_SERVER} or later"
        elif self._wire.parameter_status(b"server_encoding") != b"UTF8":
            needed = "a database that was created with ENCODING 'UTF8'"
        else:
            return
        self.close()
        raise StoreError(f"The store {self._name} needs {needed}.")

    def _queue(self, sql: str, parameters: Parameters, prepare: bool) -> None:
        values: list[bytes | None] = []
        formats = []
        for value in parameters:
            formats.append(pq.Format.BINARY if type(value) is bytes else pq.Format.TEXT)
            if value is not None and type(value) is not bytes:
                # Its text has no place for NUL, at which libpq would cut the value short.
                value = str(value).replace("\0", "\ufffd").encode()
            values.append(value)
        name = self._prepared.get(sql)
        if name is None and prepare and len(self._prepared) < _MOST_PREPARED:
            name = self._prepared[sql] = b"%s_%d" % (self.id.encode(), len(self._prepared))
            self._wire.send_prepare(name, _numbered(sql))
        if name is None:
            self._wire.send_query_params(_numbered(sql), values, None, formats, pq.Format.BINARY)
        else:
            self._wire.send_query_prepared(name, values, formats, pq.Format.BINARY)

    def _results(self, deadline: float) -> PGresult:
        wire = self._wire
        while wire.flush():
            self._poll.modify(self._socket, select.POLLIN | select.POLLOUT)
            self._wait(deadline)
            self._poll.modify(self._socket, select.POLLIN)
        last = None
        while True:
            while wire.is_busy():
                self._wait(deadline)
            result = wire.get_result()
            if result is None:
                if wire.status == pq.ConnStatus.BAD:
                    raise self._lost("the connection was closed")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                assert last is not None
                return last
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._failure(result)
            else:
                last = result

    def _wait(self, deadline: float) -> None:
        if not self._poll.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise self._lost("it does not answer")
        self._wire.consume_input()

    def _failure(self, result: PGresult) -> StoreError:
        field = pq.DiagnosticField
        severity, code, message = (
            (result.error_field(name) or b"").decode(errors="replace")
            for name in (field.SEVERITY_NONLOCALIZED, field.SQLSTATE, field.MESSAGE_PRIMARY)
        )
        if severity != "ERROR" or not code:
            return self._lost(_first_line(message or "the connection was closed"))
        said = f"The store {self._name} can't be used: {message}. {_FIXES.get(code, '')}"
        return Refused(said.strip(), code)

    def _lost(self, why: str) -> StoreError:
        return StoreError(f"The store {self._name} is away: {why}. Check its server.")


def refuse_shared_sessions(target: Target) -> None:
    """Before any setting or lock is left in another client's session. `writers` is the backstop."""

    def process(link: Link) -> Any:
        return link.rows(("SELECT pg_backend_pid()", ()), prepare=False)[0][0]

    with contextlib.closing(Link(target, set_up=False)) as first:
        if (own := process(first)) == first.promised_process:
            return
        with contextlib.closing(Link(target, set_up=False)) as second:
            if process(second) == own or process(first) != own:
                raise StoreError(
                    f"The store {target.name} is behind a pooler that mixes sessions. {_POOLER}"
                )


@functools.lru_cache(maxsize=512)
def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", sql).encode()


def _first_line(error: object) -> str:
    return " ".join(str(error).strip().partition("\n")[0].split()).rstrip(".")


def _let_go_after_fork() -> None:
    """The child must neither say goodbye on the parent's connections nor keep them open."""
    for link in list(_links):
        if not link.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), link._socket, inheritable=False)
            link.close()


os.register_at_fork(after_in_child=_let_go_after_fork)
