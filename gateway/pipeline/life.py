"""The life of a call, written once. Async callers run it on a helper thread.

Each pass judges the call by the policy in force, then takes one transaction in which it ends, is
admitted, or learns what to wait for. After any wait comes a new pass, because time has passed.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, cast

from gateway.base import interrupts
from gateway.base.caller import Caller, run_blocking
from gateway.base.diagnostics import log
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import canonical
from gateway.base.running import running_call
from gateway.pipeline import asking, learning, nesting, overlaps, records, spans, wording
from gateway.pipeline.admission import Admitted, admit
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.engine import Engine, Loaded
from gateway.pipeline.execution import Execution
from gateway.pipeline.host import deciding_for
from gateway.pipeline.messages import Result, Status
from gateway.pipeline.order import Ticket
from gateway.policy.decide import Refusal
from gateway.policy.library.paths import callers_folder
from gateway.policy.values import Identity
from gateway.store.database import InDoubt
from gateway.store.log import new_id
from gateway.store.requests import StoredRequest

_BUSY_PAUSE = 0.02
_FAULT_PAUSE = 0.5
_RAN = ("ok", "error", "unknown")


class Origin(NamedTuple):
    """How the sender names a call. With it, a call sent again gets its stored result."""

    scope: str | None  # the provider's response, or the session; None: never replay
    call_id: str
    fresh: bool = False  # known to be new, even if its names were used before
    key: str | None = None  # a digest that names the call by itself, whatever is bound to it


class _Next(Enum):
    AGAIN = auto()  # its arguments, or what its rules read, changed: judge it again
    BUSY = auto()  # another call must end first


class CallLife:
    def __init__(
        self,
        engine: Engine,
        identity: Identity,
        name: Any,
        args: Any,
        origin: Origin | None = None,
        refusal: Refusal | None = None,
        asker: str | None = None,
    ) -> None:
        """`asker` names a client that runs the tool, and will itself ask its user if told to."""
        self._engine, self._store, self._identity = engine, engine.store, identity
        self._origin, self._forced, self._asker = origin, refusal, asker
        self._call = Assessment(engine, identity, name, args)
        self._id = new_id()
        self._key: str | None = None
        self._asked: asking.Asked | None = None  # set once it has a request, under its id
        self._ticket: Ticket | None = None
        self.replayed = False
        self.signature = ""  # equal for the same call, whether or not it is valid
        tool = engine.latest.by_any_name.get(name) if isinstance(name, str) else None
        self.is_read = tool is None or not tool.in_order
        self._receiver = identity  # the session whose model reads the result
        self._nested: nesting.Nested | None = None
        # A tool that calls back into its own session would wait in line for itself.
        outer = running_call.get(None)
        self._unordered = (outer is not None and outer.session == identity.session) or (
            tool is not None and not tool.tool.ordered
        )

    def take_place(self) -> CallLife:
        """Join the session's line. `live` must follow."""
        if not (self.is_read or self._unordered or self._ticket):
            self._ticket = self._engine.lines.join(self._identity.session)
        return self

    def resuming(self, id: str, by: Identity | None = None) -> CallLife:
        self._id, self._asked = id, asking.Asked()
        if by and by.root != self._identity.root:
            self._receiver = by
        return self

    def live(self, caller: Caller, wait: bool) -> Result:
        if self._nested is None and (outer := running_call.get(None)):
            try:
                with nesting.inside(outer, caller) as self._nested:
                    return self.live(caller, wait)
            finally:
                self._nested = None
        interrupts.hold(caller.cancel)
        try:
            if caller.loop is not None:
                deciding_for.set(caller)
            if ticket := self.take_place()._ticket:
                self._engine.lines.wait(ticket, caller)
            if (tracer := self._engine.tracer) is None:
                return self._see_through(caller, wait)
            call_id = self._origin.call_id if self._origin else None
            work = partial(self._see_through, caller, wait)
            return spans.traced(tracer, self._identity, call_id, work)
        finally:
            if self._ticket:
                self._engine.lines.leave(self._identity.session, self._ticket)
                self._ticket = None  # a life that came back `pending` may be lived again
            interrupts.release()

    def park(self, *, ask: bool = True) -> str | None:
        """The id of this call's request, opened now if it needs a person. Nothing runs.

        For a framework that pauses before it calls. A later life of the same origin goes on.
        """
        store, call = self._store, self._call
        call.judge(self._engine.current().policy)
        self._name_call()
        assert self._origin
        with store.transaction(*self._concerns()):
            if self._key and not self._origin.fresh and (replay := store.effects.recall(self._key)):
                return replay.call if store.requests.find(replay.call) else None
            try:
                standing = call.consult(self._hold_identical)
            except Refusal:
                return None
            if not ask or self._forced or not standing.asks or standing.grant:
                return None
            self._ask(standing)
        if self._asked and self._asked.opened:
            asking.announce(self._asked.opened, call)
        return self._id

    def _see_through(self, caller: Caller, wait: bool) -> Result:
        waiting: StoredRequest | None = None
        while True:
            try:
                self._store.catch_up()
                step = self._pass(caller)
                if isinstance(step, StoredRequest):
                    waiting = step
                    assert self._asked is not None
                    if step is self._asked.opened:
                        asking.announce(step, self._call)
                    if not wait or (caller.cancelled and not self._asked.owns):
                        return self._pending(step)
                    request = asking.for_approver(self._engine, step, self._call)
                    self._engine.waiting.until_answered(request, caller)
            except StoreError as error:
                # Its request may yet be answered, so no final result can be given.
                if waiting and not caller.cancelled and self._store.now() < waiting.expires:
                    run_blocking(caller.sleep(_FAULT_PAUSE))
                    continue
                return self._not_recorded(error)
            if isinstance(step, Admitted):
                return self._received(Execution(step, self._engine, caller).finish())
            if isinstance(step, Result):
                return self._received(step)
            if step is _Next.BUSY:
                run_blocking(caller.sleep(_BUSY_PAUSE))

    def _pending(self, request: StoredRequest) -> Result:
        tool, rule = request.details["tool"], next(iter(request.details["asks"]))
        return Result(self._id, tool, "pending", wording.PENDING, None, rule)

    def _not_recorded(self, error: StoreError) -> Result:
        log("error", f"{error} The call did not run.")
        name = self._call.tool_name
        if self._asked and not self._asked.opened:  # a parked call can be resumed again
            return Result(self._id, name, "pending", f"{wording.PENDING} {error}", None, "store")
        content = wording.refusal("denied", "store", f"It could not be recorded. {error}")
        return Result(self._id, name, "denied", content, None, "store")

    def _received(self, result: Result) -> Result:
        """A session that gets the result of another's call has had that call too."""
        who, store = self._receiver, self._store
        if (self.replayed or self._call.identity is not who) and result.status in _RAN:
            receive = partial(learning.receive, self._engine, who.root, self._call, result)
            if not store.write_eventually(receive, who.family) and self._call.policy.follows_data:
                return learning.held_back(result, is_read=self.is_read)
        return result

    def _pass(self, caller: Caller) -> Admitted | Result | StoredRequest | _Next:
        loaded, call, store = self._engine.current(), self._call, self._store
        call.judge(loaded.policy)
        if not self.signature:
            self._name_call()
        store.database.check_present()
        step = None
        try:
            if call.is_plain_read and not (self._key or self._asked):
                with store.database.one_record():
                    step = self._step(loaded, caller, None)
            else:
                with store.transaction(*self._concerns()):
                    step = self._step(loaded, caller, self._recall())
        except InDoubt as doubt:
            if isinstance(step, Admitted):
                Execution(step, self._engine, caller).give_up(doubt)
            raise
        return step

    def _concerns(self) -> tuple[object, ...]:
        """What its transaction must have to itself."""
        call = self._call
        if call.is_plain_read and not self._asked:
            return (self._key,)
        return self._key, call.digest, call.identity.family

    def _step(
        self, loaded: Loaded, caller: Caller, earlier: Result | _Next | None
    ) -> Admitted | Result | StoredRequest | _Next:
        if isinstance(earlier, Result):
            return earlier
        request = self._store.requests.find(self._id) if self._asked else None
        if caller.cancelled:
            return self._withdraw(request)
        if earlier or (request and request.details is None):
            return earlier or self._wait_for_own_run()
        if request and self._asked:
            other = self._asked.follow(self._engine, request, self._call)
            if other:
                self._call = other
                return _Next.AGAIN
        try:
            return self._decide(loaded, request)
        except Refusal as refusal:
            return self._refuse(refusal, request)

    def _name_call(self) -> None:
        call, origin = self._call, self._origin
        self.signature = call.digest
        barred = call.refusal is not None and call.refusal.rule == "scopes"
        if origin and origin.key and not barred:
            self._key = origin.key
        elif origin and origin.scope is not None and not barred:
            # By what was sent and bound, since what that freezes to may change with the policy.
            names = [self._engine.name, self._identity.principal, origin.scope, origin.call_id]
            whole = canonical([*names, call.tool_name, call.as_sent, call.bound])
            self._key = self._store.keys.digest(whole)

    def _recall(self) -> Result | _Next | None:
        """The result of this very call, if it has been sent before."""
        if self._asked:
            replay = self._store.effects.recall(self._id)
        elif self._key and self._origin and not self._origin.fresh:
            replay = self._store.effects.recall(self._key)
        else:
            return None
        if replay is None:
            return None
        if replay.result is not None:
            self.replayed = True
            records.repeat(self._store, replay.call, self._call, "replayed")
            return Result(*replay.result)
        self._id = replay.call
        if not self._asked and self._store.requests.find(replay.call):
            self._asked = asking.Asked()
        return None if self._asked else self._wait_for_own_run()

    def _wait_for_own_run(self) -> _Next:
        """Another thread or process was running this very call."""
        return _Next.BUSY if overlaps.still_runs(self._store, self._id) else _Next.AGAIN

    def _decide(
        self, loaded: Loaded, request: StoredRequest | None
    ) -> Admitted | StoredRequest | _Next:
        call = self._call
        if request is not None:
            self._raise_if_refused(request)
        if self._forced:
            raise self._forced
        recalls = call.tool is not None and call.tool.recalls
        alongside = call.alongside
        may_run = call.refusal is None or recalls
        if may_run and overlaps.must_wait(self._store, call, self._nested):
            return _Next.BUSY
        if recalls and not (call.alongside == alongside and call.memory.still_stands()):
            return _Next.AGAIN
        standing = call.consult(self._hold_identical)
        if not standing.asks:
            return self._admit(loaded, standing, call.judgement.allowed_by, request)
        rule = next(iter(standing.asks))
        if request and asking.covers(request, call, standing):
            return self._admit(loaded, standing, rule, request)
        if standing.grant:
            return self._admit(loaded, standing, f"grant {standing.grant['id']}", request)
        if request is not None and request.state == "open":
            return request
        # A client's own prompt can't tell who answered it.
        if self._asker and request is None and not (call.tool and call.tool.quorum.needs_names):
            return self._admit(loaded, standing, rule, None, " ".join(standing.asks.values()))
        return self._ask(standing)

    def _raise_if_refused(self, request: StoredRequest) -> None:
        rule = next(iter(request.details["asks"]))
        status, reason = wording.unrun(request.state, request.answer)
        if status == "rejected":
            for root in {self._identity.root, self._call.identity.root}:
                self._store.effects.mark(root, self.signature, "rejected", [rule, reason])
        if status == "rejected" or request.expires <= self._store.now():
            raise Refusal(status, rule, reason)

    def _hold_identical(self) -> None:
        """`_ask` may join one, and whoever holds that may be waiting for this call's budget."""
        if self._asked is None:
            asking.request_to_join(self._engine, self._call)

    def _ask(self, standing: Standing) -> StoredRequest | _Next:
        store, call, continues = self._store, self._call, self._asked is not None
        asked = self._asked or asking.Asked()
        if not continues:
            identical = asking.request_to_join(self._engine, call)
            self._id = identical.id if identical else self._id
            for key in filter(None, (self._key, None if identical else self._id)):
                store.effects.expect(key, self._id)
            if identical:
                records.repeat(store, self._id, call, "joined")
                self._asked = asked
                return _Next.AGAIN
        opened = asked.open(self._engine, self._id, call, standing, owns=not continues)
        self._asked = asked
        self._record(records.asked(call, self._origin, standing, opened.expires), continues)
        return opened

    def _admit(
        self,
        loaded: Loaded,
        standing: Standing,
        rule: str | None,
        request: StoredRequest | None,
        question: str = "",
    ) -> Admitted:
        store, call, asked = self._store, self._call, self._asked is not None
        runner = loaded.runners[call.tool_name]
        admitted, added = admit(store, self._id, call, standing, runner, asked or bool(self._key))
        admitted.rule, admitted.replay_key, admitted.question = rule, self._key, question
        if request is not None:
            store.requests.close(self._id)
            admitted.preface = self._preface()
        elif self._key:
            store.effects.expect(self._key, self._id)
        if approver := (request and request.answered_by) or (
            standing.grant and standing.grant["by"]
        ):
            admitted.approver = added["approver"] = approver
        if question:
            added |= {"asked_by": self._asker, "reason": question}
        self._record(
            records.decision(call, self._origin, admitted.masker, "allow", rule) | added, asked
        )
        return admitted

    def _refuse(self, refusal: Refusal, request: StoredRequest | None) -> Result:
        store, call = self._store, self._call
        told = wording.refusal(
            refusal.status, refusal.rule, refusal.reason, passing=refusal.passing
        )
        content = call.policy.masker.for_model("\n".join(filter(None, (self._preface(), told))))
        approver = request.answered_by if request else None
        status, name = cast(Status, refusal.status), call.tool_name
        result = Result(self._id, name, status, content, None, refusal.rule, approver)
        fields = records.refused(call, self._origin, refusal, approver)
        self._record(fields, self._asked is not None)
        if request is not None:
            store.requests.close(self._id)
        elif self._key and self._forced is None and refusal.rule != "cancelled":
            store.effects.expect(self._key, self._id)
        if self._asked or self._key:
            store.effects.remember(self._id, result)
        if refusal.broken:
            log("warning", f"`{name}` was denied. {fields['reason']}", call=self._id)
        return result

    def _withdraw(self, request: StoredRequest | None) -> Result | StoredRequest:
        """The caller left before the call ran, so handing its turn in again starts it afresh."""
        if request is None or request.details is None:
            self._id, self._asked, request = new_id(), None, None
        elif not (self._asked and self._asked.owns):
            return request  # somebody else's to withdraw
        elif self._key:
            self._store.effects.forget(self._key)
        status = "expired" if request else "denied"
        return self._refuse(Refusal(status, "cancelled", "The call was cancelled."), request)

    def _record(self, decision: dict[str, Any], continues: bool) -> None:
        if continues:
            decision["continues"] = True
        if folder := callers_folder.get():  # a replay needs them to judge a hooked call's paths
            places = {"folder": folder, "project": self._identity.context.get("project")}
            decision |= self._call.policy.masker.for_record(places)
        self._store.log.append("decision", self._id, decision)

    def _preface(self) -> str:
        if not (self._asked and self._asked.edited) or self._call.sent is None:
            return ""
        return str(self._call.policy.masker.for_model(wording.edited(self._call.sent)))
