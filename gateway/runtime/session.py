"""The one entrance. Every way in makes its calls through `submit`, `resume` and `check`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from gateway.base.caller import Caller
from gateway.base.errors import ApprovalError, SessionError, StoreError
from gateway.base.jsonvalue import checked_copy
from gateway.base.running import running_call
from gateway.base.text import suggest
from gateway.core import ownership
from gateway.core.identity import Identity
from gateway.core.types import Decision, Earlier
from gateway.policy import evaluate
from gateway.runtime import host, records, snapshot, turns
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.memory import SessionMemory
from gateway.runtime.messages import WAIT, CallOptions, Offer, Receipt, ReplayKey
from gateway.runtime.model_spend import ModelSpend
from gateway.runtime.orchestrator import Orchestrator
from gateway.runtime.runtime import Runtime
from gateway.runtime.submission import Submission
from gateway.store.log import new_id
from gateway.store.sessions import StoredSession
from gateway.tooling.jsonform import json_form

_LONGEST_TRUSTED = 1_000_000
_NOT_YOURS = {
    "principal": "The call {id} is another principal's.",
    "owner": "The call {id} is another user's. Resume it in the session that made it, or in one "
    "with the same `user` and `tenant` or, if it had no `user`, the same `context`.",
    "scopes": "The call {id} was made with scopes that this session lacks.",
}


class RuntimeSession:
    """A session as the ways in see it. Its state is in the store, so it is cheap to make.

    A method that takes a `Caller` is a coroutine for either driver. The other methods may block.
    """

    def __init__(self, runtime: Runtime, identity: Identity, *, is_created: bool = False) -> None:
        self.runtime, self.identity, self._is_created = runtime, identity, is_created
        self.has_taken_turn = False  # if so, tool results in a model's history may be its own

    async def submit(
        self,
        name: Any,
        args: Any,
        caller: Caller,
        key: ReplayKey | None = None,
        options: CallOptions = WAIT,
    ) -> Receipt:
        """Check, approve, run and record one call. Nothing that a model sends makes it raise.

        The call joins its session's queue before the first suspension, so calls keep their order.
        """
        submission = Submission(self.runtime, self.identity, name, args, key, options)
        receipt = await Orchestrator(submission, caller, self._queue_for(name)).run()
        return receipt._replace(digest=submission.own.digest()) if key else receipt

    async def resume(self, id: str, caller: Caller, options: CallOptions = WAIT) -> Receipt:
        """Finish a call that was pending, or get its result. It runs as the session that made it.

        Raises ApprovalError for an unknown id, and SessionError if the call is not this owner's.
        """
        earlier = await self.runtime.store.read(caller, partial(self._resumable, id))
        call = earlier.call
        submission = Submission(self.runtime, self.identity, call.tool, {}, None, options, earlier)
        queue = self._queue_for(call.tool, call.session) if earlier.request else None
        return await Orchestrator(submission, caller, queue).run()

    def check(self, name: Any, args: Any) -> Decision:
        """Return the decision alone, with no effect and no record."""
        runtime = self.runtime
        call = Evaluation(runtime.store, self.identity, name, args)
        try:
            loader = runtime.loader
            call.evaluate_policy(loader.current() if loader.may_be_stale() else loader.loaded)
            return snapshot.as_decision(snapshot.try_call(runtime.store, runtime.breakers, call)[0])
        except StoreError as error:
            return Decision("deny", "store", str(error))

    async def acheck(self, name: Any, args: Any, caller: Caller) -> Decision:
        """`check`, for a caller whose thread must not block."""
        runtime, check = self.runtime, partial(self.check, name, args)
        if runtime.loader.may_be_stale():
            return await host.on_thread(caller, check)
        tool = runtime.policy.by_any_name.get(name) if type(name) is str else None
        return await host.evaluate(caller, runtime.store, tool, check)

    async def request_approval(
        self, name: Any, args: Any, caller: Caller, key: ReplayKey, options: CallOptions = WAIT
    ) -> str | None:
        """Open a request if the call needs a person, and run nothing. Raises StoreError.

        Returns the id of the request that the call has or had. `submit` with the same key goes on.
        """
        submission = Submission(self.runtime, self.identity, name, args, key, options)
        return await self._if_asked(
            await Orchestrator(submission, caller, None).request_approval(), caller
        )

    async def find_request(
        self, name: Any, args: Any, caller: Caller, key: ReplayKey
    ) -> str | None:
        """Like `request_approval`, but it opens no request."""
        submission = Submission(self.runtime, self.identity, name, args, key, WAIT)
        return await self._if_asked(await Orchestrator(submission, caller, None).find(), caller)

    def key_for(self, call_id: str, response_id: str | None = None) -> ReplayKey:
        """Return the replay key of a call in a provider's response, or else in this session."""
        scope = f"response {response_id}" if response_id else f"session {self.identity.session}"
        return ReplayKey(evaluate.printable(scope, 300), evaluate.printable(call_id))

    def is_read(self, name: Any) -> bool:
        """Whether a call to this tool runs beside others, and need not wait for its turn."""
        tool = self.runtime.policy.by_any_name.get(name) if type(name) is str else None
        return tool is None or not tool.in_order

    def offers(self) -> list[Offer]:
        policy = self.runtime.current_policy()
        # This is not done at the start, because an adapter may bring its tools later.
        self.runtime.loader.warn_once(policy.absent.values())
        return [
            Offer(
                tool.alias,
                tool.tool.description,
                copy.deepcopy(tool.offered_schema),
                copy.deepcopy(tool.tool.extras),
                tool.tool.format,
            )
            for tool in evaluate.callable_tools(policy, self.identity)
        ]

    @cached_property
    def models(self) -> ModelSpend:
        return ModelSpend(self.runtime, self.identity)

    def memory(self) -> SessionMemory:
        return SessionMemory(self.runtime.store, self.runtime.name, self.identity.root)

    def is_new(self) -> bool:
        """Whether it saw no reply before it was opened, so that any history is another's."""
        sessions, name = self.runtime.store.sessions, self.runtime.name
        return self._is_created or not any(sessions.progress(name, self.identity.session))

    def trust(self, text: str) -> None:
        """Take this text as the user's own words."""
        if not isinstance(text, str):
            raise TypeError("trust() takes the text that the user wrote.")
        if self.runtime.current_policy().follows_data:
            write = partial(self.memory().trust, evaluate.printable(text, _LONGEST_TRUSTED))
            self.runtime.store.write_eventually(write, self.identity.lock_key)

    def taint(self, source: str, text: str = "") -> None:
        """Note that the model has been shown untrusted text that did not come through a call."""

        def write() -> None:
            memory = self.memory()
            if not memory.tainted():
                memory.taint()
                self._record("taint")
            if text and self.runtime.policy.follows_data:
                memory.add_untrusted_text(source, evaluate.printable(text, _LONGEST_TRUSTED))

        self.runtime.store.write_eventually(write, self.identity.lock_key)

    def new_turn(self) -> None:
        """Start the limits of a user turn afresh."""

        def write() -> None:
            turns.end_user_turn(self.runtime, self.identity)
            self._record("new_turn")

        self.runtime.store.write_eventually(write, self.identity.lock_key)

    def _record(self, event: str) -> None:
        fields = records.session_event(self.runtime.name, self.identity, event)
        self.runtime.store.log.append("session", None, fields)

    def _queue_for(self, name: Any, session: str | None = None) -> str | None:
        session = session or self.identity.session
        tool = self.runtime.policy.by_any_name.get(name) if type(name) is str else None
        if tool is None or not (tool.in_order and tool.tool.ordered):
            return None
        # A tool that calls back into its own session would wait in the queue for itself.
        outer = running_call.get(None)
        return None if outer and session in (outer.session, *outer.outer_sessions) else session

    def _resumable(self, id: str) -> Earlier:
        """This takes no lock. The owner of a call never changes, and its state is read again."""
        store, name = self.runtime.store, self.runtime.name
        earlier = snapshot.find_by_id(store, id)
        request = earlier and store.requests.find(id)
        if earlier is None or request is None or request.policy != name:
            raise ApprovalError(f"No call {id!r} has waited for approval under this policy.")
        stored = store.sessions.find(name, request.session)
        maker = stored and store.sessions.identity(request.session, stored)
        why = ownership.why_not_resume(self.identity, maker, earlier.call) if maker else "principal"
        if why:
            raise SessionError(_NOT_YOURS[why].format(id=id))
        has_just_closed = earlier.request and not earlier.request.details
        return Earlier(earlier.call) if has_just_closed else earlier

    async def _if_asked(self, id: str | None, caller: Caller) -> str | None:
        store = self.runtime.store
        request = await store.read(caller, partial(store.requests.find, id)) if id else None
        return request.id if request else None


def open_session(
    runtime: Runtime,
    principal: str | None = None,
    *,
    id: str | None = None,
    scopes: Iterable[str] | None = None,
    context: Mapping[str, Any] | None = None,
    user: str | None = None,
    tenant: str | None = None,
    parent: Identity | None = None,
) -> RuntimeSession:
    """Open a new session or, by its id, a stored one. A child takes its owner from `parent`."""
    policy, store = runtime.current_policy(), runtime.store
    if parent:
        principal, user, tenant = parent.principal, parent.user, parent.tenant
    if principal is not None and principal not in policy.principals:
        hint = suggest(str(principal), policy.principals)
        raise SessionError(f"The policy has no principal {principal!r}. {hint}")
    for what, name in (("id", id), ("user", user), ("tenant", tenant)):
        if name is not None and not (
            isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()
        ):
            raise SessionError(f"A session's {what} must be printable text of 1 to 200 characters.")
    held = parent.scopes if parent else policy.principals.get(principal or "", frozenset())
    wanted = None if scopes is None else _known_scopes(policy.principals, scopes) & held
    given = None if context is None else _plain_context(context)
    id = id or new_id()
    root, inherited = (parent.root, dict(parent.context)) if parent else (id, {})
    new = StoredSession(
        root, principal, held if wanted is None else wanted, inherited, user, tenant
    )
    sessions = store.sessions
    with store.transaction(("session", id)):
        stored = sessions.find(policy.name, id)
        if (stored or parent) and not sessions.use(policy.name, (stored or new).root):
            raise SessionError(
                f"The session {id if stored else root!r} has ended: it was idle for longer than "
                "the policy's `retention.sessions`, or its user was erased. Use a new id."
            )
        if stored:
            _check_same(id, stored, new, wanted, parent)
            if stored.context is None and given is None:
                raise SessionError(f"The context of the session {id!r} was pruned. Pass it again.")
        opened = stored or new
        opened = opened if given is None else opened._replace(context=given)
        session = RuntimeSession(runtime, sessions.identity(id, opened), is_created=not stored)
        if opened != stored:
            sessions.save(policy.name, id, opened)
            if stored:
                session._record("context")
    return session


def _known_scopes(
    principals: Mapping[str, frozenset[str]], scopes: Iterable[str]
) -> frozenset[str]:
    wanted = frozenset([scopes] if isinstance(scopes, str) else scopes)
    known = frozenset[str]().union(*principals.values())
    if unknown := wanted - known:
        raise SessionError(
            f"The policy has no scope {min(unknown)!r}. {suggest(min(unknown), known)}"
        )
    return wanted


def _check_same(
    id: str,
    stored: StoredSession,
    new: StoredSession,
    scopes: frozenset[str] | None,
    parent: Identity | None,
) -> None:
    if stored.principal != new.principal:
        raise SessionError(
            f"The session {id!r} was opened for the principal {stored.principal!r}, "
            f"not {new.principal!r}. Pass the same one, or use a new id."
        )
    if (stored.user, stored.tenant) != (new.user, new.tenant):
        raise SessionError(
            f"The session {id!r} was opened for another `user` or `tenant`. Pass the same ones, "
            "or use a new id."
        )
    if scopes is not None and scopes != stored.scopes:
        raise SessionError(
            f"The session {id!r} was opened with the scopes {sorted(stored.scopes)}. "
            "Leave `scopes` out, or use session.child(scopes=…)."
        )
    if parent and (stored.root != parent.root or not stored.scopes <= parent.scopes):
        raise SessionError(f"The session {id!r} is not a child of this one. Use a new id.")


def _plain_context(context: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = checked_copy(json_form(dict(context)))
    except (ValueError, TypeError, RecursionError) as error:
        raise SessionError(f"`context` must be a mapping of plain data: {error}.") from None
    return plain
