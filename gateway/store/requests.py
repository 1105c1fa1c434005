"""Approval requests and standing grants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gateway.core.approval import Details
from gateway.core.identity import Identity, scope_name
from gateway.core.states import RequestState, check_move
from gateway.core.types import StoredRequest
from gateway.store.database import Database
from gateway.store.keys import Keys
from gateway.store.truncation import share, unshare

# Each index on `requests` holds only the live ones, and a query must repeat this to use it.
LIVE = "state != 'closed'"
WAITING = f"{LIVE} AND state = 'open' AND expires > ?"
_TO_COLLECT = 3600  # an answer waits at least this many seconds for its caller


class Requests:
    """In a transaction, reading a request locks its row, so its state can't change meanwhile."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def open(
        self, id: str, policy: str, digest: str, expires: float, details: Details, old: RequestState
    ) -> None:
        """Open a request. A call that is asked about again keeps its id, and loses its answer."""
        check_move(old, RequestState.OPEN)
        sent, same = share(details["sent"], details["args"])
        sealed = self._keys.seal({**details, "sent": sent, "same": same}, f"request {id}")
        names = (details["session"], details["user"], details["tenant"])
        self._database.change(
            "INSERT INTO requests (id, policy, session, user_id, tenant, digest, state, expires, "
            "sealed) VALUES (?, ?, ?, ?, ?, ?, 'open', ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET state = 'open', expires = excluded.expires, "
            "sealed = excluded.sealed, verdict = NULL, answered_by = NULL, answer = NULL",
            (id, policy, *names, digest, expires, sealed),
        )
        self._database.notify()

    def answer(self, request: StoredRequest, state: RequestState, by: str, answer: Any) -> None:
        check_move(request.state, state)
        sealed = self._keys.seal(answer, f"answer {request.id}")
        expires = max(request.expires, self._database.now() + _TO_COLLECT)
        self._database.change(
            "UPDATE requests SET state = ?1, verdict = ?1, answered_by = ?2, answer = ?3, "
            "expires = ?4 WHERE id = ?5",
            (state.value, by, sealed, expires, request.id),
        )
        self._database.notify()

    def save_answers(self, id: str, answers: Any) -> None:
        """Replace the answers without changing the state, as when more approvals are needed."""
        sealed = self._keys.seal(answers, f"answer {id}")
        self._database.change("UPDATE requests SET answer = ? WHERE id = ?", (sealed, id))
        self._database.notify()

    def close(self, request: StoredRequest) -> None:
        check_move(request.state, RequestState.CLOSED)
        sql = "UPDATE requests SET state = 'closed', sealed = NULL, answer = NULL WHERE id = ?"
        self._database.change(sql, (request.id,))
        self._database.notify()

    def find(self, id: str) -> StoredRequest | None:
        return next(iter(self._select("id = ?", (id,))), None)

    def ending_with(self, digits: str) -> list[StoredRequest]:
        where = f"{LIVE} AND substr(id, length(id) + 1 - ?) = ?"
        return self._select(where, (len(digits), digits))

    def identical(self, digest: str) -> list[StoredRequest]:
        return self._select(
            f"{LIVE} AND digest = ? AND expires > ?", (digest, self._database.now())
        )

    def waiting(self, policy: str | None, **only: str | None) -> list[StoredRequest]:
        """Return the open requests, oldest first. `only` may name a user, tenant or session."""
        return self._select(*self._waiting(policy, only))

    def waiting_tools(self, policy: str, **only: str | None) -> list[tuple[str, str, Any, Any]]:
        """Return the id, tool, user and tenant of each open request, oldest first."""
        where, parameters = self._waiting(policy, only)
        tool = "SELECT tool FROM calls WHERE calls.id = requests.id"
        sql = f"SELECT id, ({tool}), user_id, tenant FROM requests WHERE {where}"
        return sorted(self._database.rows(sql, parameters))

    def overdue_ids(self, now: float) -> list[str]:
        """Return the ids of the live requests whose time has run out, whether answered or not."""
        sql = f"SELECT id FROM requests WHERE {LIVE} AND expires <= ?"
        return [id for (id,) in self._database.rows(sql, (now,))]

    def live_ids(self, policy: str) -> list[str]:
        """Return the ids of the requests that are not closed, whether answered or not."""
        sql = f"SELECT id FROM requests WHERE {LIVE} AND policy = ?"
        return [id for (id,) in self._database.rows(sql, (policy,))]

    def is_open(self, id: str) -> bool:
        sql = f"SELECT 1 FROM requests WHERE id = ? AND {WAITING}"
        return bool(self._database.rows(sql, (id, self._database.now())))

    def _waiting(
        self, policy: str | None, only: Mapping[str, str | None]
    ) -> tuple[str, tuple[Any, ...]]:
        columns = {"policy": "policy", "user": "user_id", "tenant": "tenant", "session": "session"}
        named = {**only, "policy": policy}
        wanted = {columns[name]: value for name, value in named.items() if value is not None}
        where = WAITING + "".join(f" AND {column} = ?" for column in wanted)
        return where, (self._database.now(), *wanted.values())

    def _select(self, where: str, parameters: tuple[Any, ...]) -> list[StoredRequest]:
        rows = self._database.select_for_update(
            "SELECT id, policy, session, state, expires, verdict, answered_by, sealed, answer "
            f"FROM requests WHERE {where}",
            parameters,
        )
        return [self._unsealed(row) for row in sorted(rows)]

    def _unsealed(self, row: Any) -> StoredRequest:
        id, policy, session, state, expires, verdict, by, details, answer = row
        details = details and self._keys.unseal(details, f"request {id}")
        if details:
            details["sent"] = unshare(details["sent"], details["args"], details.pop("same", ()))
        answer = answer and self._keys.unseal(answer, f"answer {id}")
        state = RequestState(state)
        return StoredRequest(id, policy, session, state, expires, verdict, by, details, answer)


class ApprovalGrants:
    """The column `session` says whom a grant is for: a root session, or else one owner."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self._database, self._keys = database, keys

    def add(self, grant: dict[str, Any]) -> None:
        scope = grant["session"] or scope_name((grant["tenant"], grant["subject"]))
        sealed = self._keys.seal(grant, f"grant {grant['id']}")
        row = (grant["id"], grant["policy"], grant["tool"], scope, grant["expires"], sealed)
        self._database.change("INSERT INTO grants VALUES (?, ?, ?, ?, ?, ?)", row)

    def for_call(self, policy: str, tool: str, maker: Identity) -> list[dict[str, Any]]:
        scopes = (maker.root, scope_name((maker.tenant, maker.subject)))
        return self._select(
            "policy = ? AND tool = ? AND session IN (?, ?)", (policy, tool, *scopes)
        )

    def standing(self, policy: str | None) -> list[dict[str, Any]]:
        return self._select("policy = coalesce(?, policy)", (policy,))

    def remove(self, id: str) -> None:
        self._database.change("DELETE FROM grants WHERE id = ?", (id,))

    def _select(self, where: str, parameters: tuple[Any, ...]) -> list[dict[str, Any]]:
        rows = self._database.rows(
            f"SELECT id, sealed FROM grants WHERE {where} AND (expires IS NULL OR expires > ?) "
            "ORDER BY id",
            (*parameters, self._database.now()),
        )
        return [self._keys.unseal(sealed, f"grant {id}") for id, sealed in rows]
