"""Requests in the store: listing them, answering them, and the grants that answers make."""

from __future__ import annotations

import builtins
import contextlib
import getpass
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, TypedDict

from gateway.approval.request import Answer, BudgetUse, Grant, Request
from gateway.base.errors import ApprovalError
from gateway.base.jsonvalue import BadJson, canonical, checked_copy
from gateway.base.masking import Masker
from gateway.base.text import shorten, suggest
from gateway.store import Store
from gateway.store.log import new_id, timestamp
from gateway.store.requests import StoredRequest

_SHORTEST_ID = 6


class Details(TypedDict):
    """All that is kept of a waiting call. An approval covers this, and nothing wider."""

    tool: str
    args: dict[str, Any]  # frozen: what the person sees
    sent: dict[str, Any]  # what they were made from
    edited: bool
    asks: dict[str, str]
    confinement: str
    principal: str | None
    session: str
    root: str
    effect: str
    description: str
    created: float
    budgets: list[tuple[str, str, str, str, str]]
    bound: list[str]
    grantable: bool
    diff: str | None
    origins: dict[str, str]
    secret_names: list[str]


def as_request(stored: StoredRequest) -> Request:
    details: Details = stored.details
    return Request(
        id=stored.id,
        tool=details["tool"],
        args=details["args"],
        reason=" ".join(details["asks"].values()),
        rule=next(iter(details["asks"])),
        policy=stored.policy,
        principal=details["principal"],
        session=details["session"],
        effect=details["effect"],
        created=details["created"],
        expires=stored.expires,
        description=details["description"],
        budgets=tuple(
            BudgetUse(name, Decimal(amount), Decimal(left), Decimal(limit), per)
            for name, amount, left, limit, per in details["budgets"]
        ),
        bound=tuple(details["bound"]),
        grantable=details["grantable"],
        diff=details["diff"],
        origins=details["origins"],
    )


def grant_covers(grant: Mapping[str, Any], call: Mapping[str, Any]) -> bool:
    """`call` has the keys of Details that are read here."""
    fixed = {name: value for name, value in call["args"].items() if name not in grant["free"]}
    return (
        all(grant[key] == call[key] for key in ("tool", "principal", "confinement"))
        and grant["session"] in (None, call["root"])
        and call["asks"].keys() <= set(grant["rules"])
        and canonical(fixed) == canonical(grant["pinned"])
    )


class Approvals:
    """Lists and answers requests: those of one policy, or of all."""

    def __init__(self, store: Store, policy: str | None = None) -> None:
        self._store, self._policy = store, policy
        self._watchers: list[tuple[str, threading.Event]] = []

    def list(self) -> builtins.list[Request]:
        """The requests that wait for an answer, oldest first."""
        return [as_request(stored) for stored in self._store.requests.waiting(self._policy)]

    def get(self, id: str) -> Request:
        """One open request, by its id or the last digits of it."""
        return as_request(self._open(id))

    def is_open(self, id: str) -> bool:
        return self._store.requests.is_open(id)

    def approve(
        self,
        id: str,
        *,
        args: Mapping[str, Any] | None = None,
        grant: Literal["session"] | float | None = None,
        free: Sequence[str] = (),
        by: str | None = None,
    ) -> None:
        self.answer(id, Answer(True, args=args, grant=grant, free=free, by=by))

    def reject(self, id: str, reason: str | None = None, *, by: str | None = None) -> None:
        self.answer(id, Answer(False, reason=reason, by=by))

    def answer(self, id: str, answer: Answer, *, shown: Request | None = None) -> None:
        """The first answer wins; a later one raises ApprovalError.

        A request is opened again if its call changes. Pass the Request that the person saw as
        `shown`, and the answer counts only for that one.
        """
        by = _storable(answer.by or _user_name())
        _ = self._store.requests, self._store.grants  # loading the key may need a transaction
        with self._store.transaction("answers"):
            stored = self._open(id)
            if shown is not None and shown.created != stored.details["created"]:
                raise ApprovalError(f"Request {stored.id} has changed. Look at it again.")
            edit = _edit(stored.details, answer)
            grant = self._grant(stored, answer, by, edit)
            answered = [stored]
            self._record(
                stored, answer.approved, by, answer.reason, edit, grant["id"] if grant else None
            )
            for other in self._store.requests.waiting(stored.policy) if grant else ():
                if grant and other.details["grantable"] and grant_covers(grant, other.details):
                    self._record(other, True, by, None, None, grant["id"], by_grant=True)
                    answered.append(other)
        ids = {request.id for request in answered}
        for watched, event in self._watchers[:]:
            if watched in ids:
                event.set()

    def grants(self) -> builtins.list[Grant]:
        return [
            Grant(
                **{key: grant[key] for key in grant.keys() - {"confinement", "free", "rules"}},
                free=tuple(grant["free"]),
                rules=tuple(grant["rules"]),
            )
            for grant in self._store.grants.standing(self._policy)
        ]

    def revoke(self, id: str, *, by: str | None = None) -> None:
        found = [grant for grant in self.grants() if _is_named(grant.id, id)]
        if len(found) != 1:
            raise ApprovalError(f"There is no grant {id!r}. See `gateway approvals grants`.")
        with self._store.transaction():
            self._store.grants.remove(found[0].id)
            fields = {"policy": found[0].policy, "grant": found[0].id}
            self._store.log.append("revoke", None, fields | {"by": _storable(by or _user_name())})
        self._store.database.sync()

    @contextlib.contextmanager
    def watching(self, id: str, event: threading.Event) -> Iterator[None]:
        """Set `event` when this object answers that request, to spare the wait for a poll."""
        self._watchers.append((id, event))
        try:
            yield
        finally:
            self._watchers.remove((id, event))

    def _open(self, id: str) -> StoredRequest:
        requests = self._store.requests
        stored = requests.find(id)
        if (
            stored is None
            and len(id) >= _SHORTEST_ID
            and len(like := requests.ending_with(id)) == 1
        ):
            stored = like[0]
        if stored is None or self._policy not in (None, stored.policy):
            raise ApprovalError(f"There is no request {id!r}. See `gateway approvals list`.")
        if stored.answered_by:
            raise ApprovalError(f"Request {id} was already {stored.state} by {stored.answered_by}.")
        if stored.state != "open" or stored.expires <= self._store.now():
            raise ApprovalError(f"Request {id} has expired.")
        return stored

    def _grant(
        self, stored: StoredRequest, answer: Answer, by: str, edit: dict[str, Any] | None
    ) -> dict[str, Any] | None:
        if answer.grant is None or not answer.approved:
            return None
        details: Details = stored.details
        if edit is not None or not details["grantable"]:
            raise ApprovalError("This call can be approved only once. Answer without a grant.")
        for name in answer.free:
            if name not in details["args"] or name in details["bound"]:
                choices = details["args"].keys() - set(details["bound"])
                raise ApprovalError(f"`{name}` can't be left free. {suggest(name, choices)}")
        for_session = answer.grant == "session"
        grant: dict[str, Any] = {
            "id": new_id(),
            "policy": stored.policy,
            "principal": details["principal"],
            "session": details["root"] if for_session else None,
            "tool": details["tool"],
            "pinned": {k: v for k, v in details["args"].items() if k not in answer.free},
            "free": sorted(set(answer.free)),
            "rules": sorted(details["asks"]),
            "confinement": details["confinement"],
            "expires": None if for_session else self._store.now() + float(answer.grant),
            "by": by,
        }
        self._store.grants.add(grant)
        fields = {key: grant[key] for key in ("policy", "session", "tool", "free", "rules", "by")}
        expires = grant["expires"] and timestamp(grant["expires"])
        self._store.log.append(
            "grant", stored.id, fields | {"grant": grant["id"], "expires": expires}
        )
        return grant

    def _record(
        self,
        stored: StoredRequest,
        approved: bool,
        by: str,
        reason: str | None,
        edit: dict[str, Any] | None,
        grant: str | None,
        *,
        by_grant: bool = False,
    ) -> None:
        reason = reason and shorten(_storable(reason), 4000)
        state = "approved" if approved else "rejected"
        answer = {"reason": reason, "edit": edit, "by_grant": by_grant}
        self._store.requests.answer(stored.id, state, by, answer)
        masker = Masker(names=stored.details["secret_names"]).knowing(stored.details["args"])
        fields = {"approved": approved, "by": by, "reason": reason and masker.text(reason)}
        # The edited values go into the next decision, masked by the policy that judges them.
        self._store.log.append(
            "answer", stored.id, fields | {"edited": edit is not None, "grant": grant}
        )


def _edit(details: Details, answer: Answer) -> dict[str, Any] | None:
    if answer.args is None or not answer.approved:
        return None
    try:
        edit: dict[str, Any] = checked_copy(dict(answer.args))
    except (BadJson, TypeError, ValueError) as error:
        raise ApprovalError(f"The edited arguments must be a JSON object: {error}.") from None
    for name in details["bound"]:
        if edit.setdefault(name, details["args"][name]) != details["args"][name]:
            raise ApprovalError(f"`{name}` is set by the host, and can't be edited.")
    if canonical(edit) == canonical(details["args"]):
        return None
    return {name: value for name, value in edit.items() if name not in details["bound"]}


def _is_named(id: str, given: str) -> bool:
    return len(given) >= _SHORTEST_ID and id.endswith(given)


def _storable(text: str) -> str:
    return str(text).encode(errors="backslashreplace").decode()


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"
