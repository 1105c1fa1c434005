"""Requests in the store: listing them, answering them, and the grants that answers make."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import getpass
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from gateway.approval.request import Answer, FailedAnswer, Grant, Request
from gateway.approval.stored import answers_to, as_request
from gateway.base import diagnostics
from gateway.base.errors import ApprovalError, NotCounted
from gateway.base.jsonvalue import BadJson, canonical, checked_copy
from gateway.base.masking import Masker
from gateway.base.text import shorten, suggest
from gateway.core.approval import Answers, Details, grant_covers, new_grant
from gateway.core.identity import user_fields
from gateway.core.quorum import person
from gateway.core.states import RequestState
from gateway.core.types import StoredRequest
from gateway.store import Store
from gateway.store.log import new_id, timestamp

if TYPE_CHECKING:
    from gateway.policy.compiled import Policy

_SHORTEST_ID = 6
_LONGEST_REASON = 4000
_NOT_AS_STORED = {"confinement", "verified", "free", "rules", "subject", "shown", "pinned"}


class Approvals:
    """Lists and answers requests: those of one policy, or of all."""

    def __init__(
        self, store: Store, policy: str | None = None, in_force: Callable[[], Policy] | None = None
    ) -> None:
        """Without `in_force`, each request keeps the approvers that it was opened with."""
        self._store, self._policy, self._in_force = store, policy, in_force

    def list(
        self, *, user: str | None = None, tenant: str | None = None, session: str | None = None
    ) -> builtins.list[Request]:
        """Return the requests that wait for an answer, oldest first. Each filter narrows them."""
        view, only = self._viewer(), {"user": user, "tenant": tenant, "session": session}
        return [view(stored) for stored in self._store.requests.waiting(self._policy, **only)]

    def get(self, id: str) -> Request:
        """Return an open request by its id, or by the last digits of its id."""
        return self._viewer()(self._open(id))

    def find(self, id: str) -> Request | None:
        """Return a request by its whole id, or None if it is not open."""
        with contextlib.suppress(ApprovalError):
            if (request := self.get(id)).id == id:
                return request
        return None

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
        verified: bool = False,
    ) -> int:
        answer = Answer(True, args=args, grant=grant, free=free, by=by, verified=verified)
        return self.answer(id, answer)

    def reject(
        self, id: str, reason: str | None = None, *, by: str | None = None, verified: bool = False
    ) -> None:
        self.answer(id, Answer(False, reason=reason, by=by, verified=verified))

    def answer(self, id: str, answer: Answer, *, shown: Request | None = None) -> int:
        """Return how many more approvals are needed. Raises ApprovalError if it is not open.

        A request is asked anew if its call changes. Pass the Request that the person saw as
        `shown`, and the answer counts only for that one.
        """
        answer = dataclasses.replace(answer, by=_storable(answer.by or _user_name()))
        if isinstance(answer, FailedAnswer):
            self._fail(id, answer, shown)
            return 0
        return self._answer(id, answer, shown)

    def _fail(self, id: str, answer: FailedAnswer, shown: Request | None) -> None:
        """End a request whose answer can't be used, and tell the operator why."""
        stored = self._open(id)
        # An exception's message may hold the policy's secrets, or the call's.
        problem = diagnostics.masker().text(_storable(answer.reason or ""))
        problem = shorten(_masker(stored, answers_to(stored)).text(problem), _LONGEST_REASON)
        self._answer(id, dataclasses.replace(answer, reason=problem), shown)
        message, tool = "`{tool}` did not run. {problem}", stored.details["tool"]
        diagnostics.error("approver_failed", message, tool=tool, problem=problem, request=stored.id)

    def _answer(self, id: str, answer: Answer, shown: Request | None) -> int:
        view = self._viewer()
        _ = self._store.requests, self._store.grants  # loading the key may need a transaction
        with self._store.transaction("answers"):
            stored = self._open(id)
            request = view(stored)
            if shown is not None and shown.created != request.created:
                raise ApprovalError(f"Request {stored.id} has changed. Look at it again.")
            _check_may_answer(request, answer)
            if not answer.approved:
                return self._record(stored, request, answer, {}, None)
            if request.edited_by and shown is None and answer.args is None:
                raise NotCounted(
                    f"{request.edited_by} has edited request {stored.id}. Look at it again, and "
                    "give its arguments with your approval."
                )
            edit = _edit(request, answer)
            answers = self._with_approval(stored, request, answer, edit)
            grant = self._grant(stored, request, answer, edit)
            needed = self._record(stored, request, answer, answers, grant["id"] if grant else None)
            names = {"user": request.user, "tenant": request.tenant}
            for other in self._store.requests.waiting(stored.policy, **names) if grant else ():
                waiting = view(other)
                if (
                    grant
                    and waiting.grantable
                    and grant_covers(grant, other.details, waiting.quorum)
                ):
                    granted = Answer(True, by=answer.by, verified=answer.verified)
                    answers = {"approvals": answers["approvals"][-1:], "by_grant": True}
                    self._record(other, waiting, granted, answers, grant["id"])
        return needed

    def grants(self, *, user: str | None = None, tenant: str | None = None) -> builtins.list[Grant]:
        """Return the grants in force. Each filter narrows them."""
        return [
            Grant(
                **{key: grant[key] for key in grant.keys() - _NOT_AS_STORED},
                pinned=grant.get("shown", grant["pinned"]),
                free=tuple(grant["free"]),
                rules=tuple(grant["rules"]),
            )
            for grant in self._store.grants.standing(self._policy)
            if user in (None, grant["user"]) and tenant in (None, grant["tenant"])
        ]

    def revoke(self, id: str, *, by: str | None = None) -> None:
        found = [grant for grant in self.grants() if _is_named(grant.id, id)]
        if len(found) != 1:
            raise ApprovalError(f"There is no grant {id!r}. See `gateway approvals grants`.")
        with self._store.transaction():
            self._store.grants.remove(found[0].id)
            fields = {"policy": found[0].policy, "grant": found[0].id}
            fields |= user_fields(found[0].user, found[0].tenant)
            self._store.log.append("revoke", None, fields | {"by": _storable(by or _user_name())})
        self._store.database.sync()

    def withdraw(
        self,
        name: str,
        *,
        by: str,
        covers: Callable[[str | None, str | None], bool] = lambda user, tenant: True,
    ) -> int:
        """Void this person's verified grants and unused approvals. Returns how many there were.

        `covers` selects the users and tenants, since another tenant may have the same name.
        """
        assert self._policy is not None
        requests, count = self._store.requests, 0

        def is_theirs(given_by: str, verified: bool) -> bool:
            return verified and person(given_by) == person(name)

        for grant in self._store.grants.standing(self._policy):
            if is_theirs(grant["by"], grant["verified"]) and covers(grant["user"], grant["tenant"]):
                with contextlib.suppress(ApprovalError):  # it has just ended
                    self.revoke(grant["id"], by=by)
                    count += 1
        for id in requests.live_ids(self._policy):
            with self._store.transaction("answers"):
                stored = requests.find(id)
                if not (stored and stored.details):  # it has just closed
                    continue
                if not covers(stored.details["user"], stored.details["tenant"]):
                    continue
                answers = answers_to(stored)
                given = answers.get("approvals", [])
                if (kept := [one for one in given if not is_theirs(*one)]) != given:
                    requests.save_answers(id, answers | {"approvals": kept})
                    count += 1
        self._store.database.sync()
        return count

    def _viewer(self) -> Callable[[StoredRequest], Request]:
        """Call this outside any transaction, since the policy may have to be read again."""
        tools = self._in_force().tools if self._in_force else {}

        def view(stored: StoredRequest) -> Request:
            tool = tools.get(stored.details["tool"])
            return as_request(stored, tool.quorum if tool else None)

        return view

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
            raise ApprovalError(
                f"Request {id} was already {stored.verdict} by {stored.answered_by}."
            )
        if stored.state is not RequestState.OPEN or stored.expires <= self._store.now():
            raise ApprovalError(f"Request {id} has expired.")
        return stored

    def _with_approval(
        self, stored: StoredRequest, request: Request, answer: Answer, edit: dict[str, Any] | None
    ) -> Answers:
        answers = answers_to(stored)
        own = (str(answer.by), answer.verified)
        if edit is None:
            if request.is_approved_by(own[0]):
                raise NotCounted(
                    f"{answer.by} has approved request {stored.id} already. "
                    "It needs somebody else too."
                )
            return {**answers, "approvals": [*answers.get("approvals", ()), own]}
        # Nobody else has seen these arguments, so earlier approvals are void.
        changed = max(self._store.now(), math.nextafter(request.created, math.inf))
        return {"approvals": [own], "edit": edit, "edited_by": own[0], "changed": changed}

    def _grant(
        self, stored: StoredRequest, request: Request, answer: Answer, edit: dict[str, Any] | None
    ) -> dict[str, Any] | None:
        if answer.grant is None:
            return None
        details: Details = stored.details
        if edit is not None or not request.grantable:
            raise ApprovalError("This call can be approved only once. Answer without a grant.")
        for name in answer.free:
            if name not in details["args"] or name in details["bound"]:
                choices = details["args"].keys() - set(details["bound"])
                raise ApprovalError(f"`{name}` can't be left free. {suggest(name, choices)}")
        ends = None if answer.grant == "session" else self._store.now() + float(answer.grant)
        grant = new_grant(details, answer.free, ends, str(answer.by), answer.verified)
        grant |= {"id": new_id(), "policy": stored.policy}
        grant["shown"] = {name: request.args[name] for name in grant["pinned"]}
        self._store.grants.add(grant)
        fields = {key: grant[key] for key in ("policy", "session", "tool", "free", "rules", "by")}
        fields |= user_fields(request.user, request.tenant)
        fields |= {"verified": True} if answer.verified else {}
        expires = grant["expires"] and timestamp(grant["expires"])
        self._store.log.append(
            "grant", stored.id, fields | {"grant": grant["id"], "expires": expires}
        )
        return grant

    def _record(
        self,
        stored: StoredRequest,
        request: Request,
        answer: Answer,
        answers: Answers,
        grant: str | None,
    ) -> int:
        """Store and log an answer, which `answers` includes. Return the approvals still needed."""
        reason = answer.reason and shorten(_storable(answer.reason), _LONGEST_REASON)
        people = request.quorum.counted(answers.get("approvals", ()))
        needed = max(request.quorum.required - len(people), 0) if answer.approved else 0
        kept = answers | {"reason": reason}
        if has_failed := isinstance(answer, FailedAnswer):
            kept["approver_failed"] = True
        if needed:
            self._store.requests.save_answers(stored.id, kept)
        elif answer.approved:
            self._store.requests.answer(stored, RequestState.APPROVED, ", ".join(people), kept)
        else:
            self._store.requests.answer(stored, RequestState.REJECTED, str(answer.by), kept)
        fields = {
            "approved": answer.approved,
            "by": answer.by,
            "reason": reason and _masker(stored, answers).text(reason),
            # The edited values go into the next decision, masked by the policy that judges them.
            "edited": answers.get("changed", request.created) != request.created,
            "grant": grant,
            **user_fields(request.user, request.tenant),
        }
        fields |= {"verified": True} if answer.verified else {}
        fields |= {"approver_failed": True} if has_failed else {}
        self._store.log.append("answer", stored.id, fields | ({"needed": needed} if needed else {}))
        return needed


def _masker(stored: StoredRequest, answers: Answers) -> Masker:
    """Return a masker that knows the secrets in a request's arguments, and in any edit of them."""
    details = stored.details
    versions = [details["args"], answers_to(stored).get("edit"), answers.get("edit")]
    masker = Masker(details.get("credentials", ()), details["secret_names"])
    return masker.knowing({"each": versions})


def _check_may_answer(request: Request, answer: Answer) -> None:
    """An unverified name may reject a call, since the call's sender could withdraw it too."""
    quorum = request.quorum
    if answer.verified and not quorum.includes(str(answer.by)):
        raise NotCounted(f"{answer.by} may not answer for `{request.tool}`. It is for {quorum}.")
    if answer.approved and quorum.needs_names and not answer.verified:
        raise NotCounted(
            f"`{request.tool}` needs the approval of {quorum}, and the name {answer.by!r} is not "
            "verified. Answer with an approver's token or, from code, with verified=True."
        )


def _edit(request: Request, answer: Answer) -> dict[str, Any] | None:
    if answer.args is None:
        return None
    try:
        edit: dict[str, Any] = checked_copy(dict(answer.args))
    except (BadJson, TypeError, ValueError) as error:
        raise ApprovalError(f"The edited arguments must be a JSON object: {error}.") from None
    for name in request.bound:
        if edit.setdefault(name, request.args[name]) != request.args[name]:
            raise ApprovalError(f"`{name}` is set by the host, and can't be edited.")
    if canonical(edit) == canonical(request.args):
        return None
    return {name: value for name, value in edit.items() if name not in request.bound}


def _is_named(id: str, given: str) -> bool:
    return len(given) >= _SHORTEST_ID and id.endswith(given)


def _storable(text: str) -> str:
    return str(text).encode(errors="backslashreplace").decode()


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"
