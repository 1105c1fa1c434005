"""A session, as the pipeline sees it. Every way in goes through one of these."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from gateway.base.caller import Caller
from gateway.base.errors import ApprovalError, SessionError, StoreError
from gateway.base.jsonvalue import checked_copy
from gateway.base.text import suggest
from gateway.pipeline.assessment import Assessment, Decision
from gateway.pipeline.engine import Engine
from gateway.pipeline.host import deciding_for
from gateway.pipeline.life import CallLife, Origin
from gateway.pipeline.memory import SessionMemory
from gateway.pipeline.messages import Observer, Offer, Result, Turn, TurnOutcome
from gateway.pipeline.models import ModelSpend
from gateway.pipeline.turn import TurnLife, end_user_turn
from gateway.policy import decide
from gateway.policy.decide import Identity
from gateway.store.log import new_id
from gateway.store.sessions import StoredSession
from gateway.tooling.jsonform import json_form

_LONGEST_TRUSTED = 1_000_000


class Conversation:
    def __init__(self, engine: Engine, identity: Identity, *, created: bool = False) -> None:
        self.engine, self.identity, self._created = engine, identity, created
        self.under_way = False  # tool results in a model's history may be its own by now
        self.models = ModelSpend(engine, identity)

    def offers(self) -> list[Offer]:
        self.engine.warn_of_absent_tools()
        return [
            Offer(
                tool.alias,
                tool.tool.description,
                copy.deepcopy(tool.offered_schema),
                copy.deepcopy(tool.tool.extras),
                tool.tool.format,
            )
            for tool in decide.callable_tools(self.engine.current().policy, self.identity)
        ]

    def check(self, name: Any, args: Any, caller: Caller | None = None) -> Decision:
        if caller is not None:
            deciding_for.set(caller)
        call = Assessment(self.engine, self.identity, name, args)
        try:
            call.judge(self.engine.recent())
            return call.decision()
        except StoreError as error:
            return Decision("deny", "store", str(error))

    def call(self, name: Any, args: Any, call_id: str | None, wait: bool) -> Result:
        return self._life(name, args, call_id, None).live(Caller(), wait)

    def begin(
        self, name: Any, args: Any, call_id: str | None, response_id: str | None = None
    ) -> CallLife:
        """Takes the call's place in the session's line, so `live` must follow."""
        return self._life(name, args, call_id, response_id).take_place()

    def _life(self, name: Any, args: Any, call_id: str | None, response_id: str | None) -> CallLife:
        origin = None
        if call_id is not None:
            scope = f"response {response_id}" if response_id else f"session {self.identity.session}"
            origin = Origin(decide.printable(scope, 300), decide.printable(call_id))
        return CallLife(self.engine, self.identity, name, args, origin)

    def resume(self, id: str, caller: Caller, wait: bool) -> Result:
        """Finish a parked call, in the session that made it."""
        store, engine = self.engine.store, self.engine
        request = store.requests.find(id)
        if request is None or request.policy != engine.name:
            raise ApprovalError(f"No call {id!r} has waited for approval under this policy.")
        maker = store.sessions.find(engine.name, request.session)
        if not maker or maker.principal != self.identity.principal:
            raise SessionError(f"The call {id} is another principal's.")
        if not maker.scopes <= self.identity.scopes:
            raise SessionError(f"The call {id} was made with scopes that this session lacks.")
        details = request.details or {"tool": "", "sent": {}}
        identity = Identity(request.session, *maker)
        life = CallLife(engine, identity, details["tool"], details["sent"])
        return life.resuming(id, self.identity).live(caller, wait)

    def take_turn(
        self,
        turn: Turn,
        caller: Caller,
        *,
        wait: bool = True,
        fresh: bool = False,
        observer: Observer | None = None,
    ) -> TurnOutcome:
        self.under_way = True
        life = TurnLife(self.engine, self.identity, caller, observer)
        return life.live(turn, wait=wait, fresh=fresh)

    def is_new(self) -> bool:
        """Whether it saw no reply before it was opened, so that any history is another's."""
        sessions, name = self.engine.store.sessions, self.engine.name
        return self._created or not any(sessions.progress(name, self.identity.session))

    def trust(self, text: str) -> None:
        """These are the user's own words."""
        if not isinstance(text, str):
            raise TypeError("trust() takes the text that the user wrote.")
        if self.engine.current().policy.follows_data:
            words = decide.printable(text, _LONGEST_TRUSTED)
            self.engine.store.write_eventually(
                lambda: self._memory().trust(words), self.identity.family
            )

    def taint(self, source: str, text: str = "") -> None:
        """The model has been shown untrusted text that did not come through a call."""

        def write() -> None:
            if not self._memory().tainted():
                self._memory().taint()
                _note(self.engine, self.identity.session, "taint")
            if text and self.engine.latest.follows_data:
                self._memory().trace(source, decide.printable(text, _LONGEST_TRUSTED))

        self.engine.store.write_eventually(write, self.identity.family)

    def _memory(self) -> SessionMemory:
        return SessionMemory(self.engine.store, self.engine.name, self.identity.root)

    def new_turn(self) -> None:
        engine, session = self.engine, self.identity.session
        end_user_turn(engine, self.identity)
        engine.store.write_eventually(lambda: _note(engine, session, "new_turn"), log_only=True)


def _note(engine: Engine, session: str, event: str) -> None:
    """Record what is no call, but changes later verdicts."""
    fields = {"policy": engine.name, "session": session, "event": event}
    engine.store.log.append("session", None, fields)


def open_conversation(
    engine: Engine,
    principal: str | None,
    id: str | None,
    scopes: Iterable[str] | None,
    context: Mapping[str, Any] | None,
    parent: Identity | None = None,
) -> Conversation:
    policy, store = engine.current().policy, engine.store
    if principal is not None and principal not in policy.principals:
        hint = suggest(str(principal), policy.principals)
        raise SessionError(f"The policy has no principal {principal!r}. {hint}")
    if id is not None and not (isinstance(id, str) and 0 < len(id) <= 200 and id.isprintable()):
        raise SessionError("A session's id must be printable text of 1 to 200 characters.")
    held = parent.scopes if parent else policy.principals.get(principal or "", frozenset())
    wanted = None if scopes is None else frozenset([scopes] if isinstance(scopes, str) else scopes)
    if wanted is not None:
        known = frozenset[str]().union(*policy.principals.values())
        if unknown := wanted - known:
            hint = suggest(min(unknown), known)
            raise SessionError(f"The policy has no scope {min(unknown)!r}. {hint}")
        wanted &= held
    given = None if context is None else _plain_context(context)
    id = id or new_id()
    with store.transaction(("session", id)):
        session = store.sessions.find(policy.name, id)
        created = session is None
        if session is None:
            root, inherited = (parent.root, dict(parent.context)) if parent else (id, {})
            session = StoredSession(root, principal, held if wanted is None else wanted, inherited)
        else:
            _check_same(id, session, principal, wanted, parent)
            if given is not None and given != session.context:
                _note(engine, id, "context")
        if session.context is None and given is None:
            raise SessionError(f"The context of the session {id!r} was pruned. Pass it again.")
        if given is not None:
            session = session._replace(context=given)
        store.sessions.save(policy.name, id, session)
    return Conversation(engine, Identity(id, *session), created=created)


def _check_same(
    id: str,
    session: StoredSession,
    principal: str | None,
    scopes: frozenset[str] | None,
    parent: Identity | None,
) -> None:
    if session.principal != principal:
        raise SessionError(
            f"The session {id!r} was opened for the principal {session.principal!r}, "
            f"not {principal!r}. Pass the same one, or use a new id."
        )
    if scopes is not None and scopes != session.scopes:
        raise SessionError(
            f"The session {id!r} was opened with the scopes {sorted(session.scopes)}. "
            "Leave `scopes` out, or use session.child(scopes=…)."
        )
    if parent and (session.root != parent.root or not session.scopes <= parent.scopes):
        raise SessionError(f"The session {id!r} is not a child of this one. Use a new id.")


def _plain_context(context: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = checked_copy(json_form(dict(context)))
    except (ValueError, TypeError, RecursionError) as error:
        raise SessionError(f"`context` must be a mapping of plain data: {error}.") from None
    return plain
