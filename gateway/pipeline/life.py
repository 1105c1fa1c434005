"""The life of a call, written once. Async callers run it on a helper thread.

Each pass judges the call by the policy in force, then takes one transaction in which it ends, is
admitted, or learns what to wait for. After any wait comes a new pass, because time has passed.
"""

from __future__ import annotations

import contextlib
import time
from decimal import Decimal
from enum import Enum, auto
from typing import Any, NamedTuple, cast

from gateway.base import clock
from gateway.base.diagnostics import log
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import canonical, dump_text
from gateway.base.running import Caller, running_call
from gateway.pipeline import asking, budgets, records, recovery, wording
from gateway.pipeline.assessment import Assessment, Standing
from gateway.pipeline.engine import Engine, Loaded
from gateway.pipeline.execution import Admitted, Execution
from gateway.pipeline.host import deciding_for
from gateway.pipeline.messages import Result, Status
from gateway.pipeline.order import Ticket
from gateway.policy.compiled import ToolPolicy
from gateway.policy.decide import Identity, Refusal
from gateway.store.effects import Running
from gateway.store.log import new_id
from gateway.store.requests import StoredRequest

_BUSY_PAUSE = 0.02
_RAN = ("ok", "error", "unknown")


class Origin(NamedTuple):
    """How the sender names a call. With it, a call sent again gets its stored result."""

    scope: str | None  # the provider's response, or the session; None: never replay
    call_id: str
    fresh: bool = False  # known to be new, even if its names were used before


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
        self._asker, self._question = asker, ""
        self._engine, self._store, self._identity = engine, engine.store, identity
        self._origin, self._forced = origin, refusal
        self._call = Assessment(engine, identity, name, args)
        self._id = new_id()
        self._key: str | None = None
        self._asked = False  # it has a request in the store, under its id
        self._edit: dict[str, Any] | None = None  # the edit that `_call` was made from
        self._edited = False
        self._tried_as_shown = False
        self._opened: StoredRequest | None = None
        self.replayed = False
        tool = engine.latest.by_any_name.get(name) if isinstance(name, str) else None
        # A tool that calls back into its own session would wait for itself.
        outer = running_call.get(None)
        self._unordered = outer is not None and outer.session == identity.session
        self._unordered |= tool is not None and not tool.tool.ordered
        self.is_read = tool is None or tool.effect == "read"
        self._ticket: Ticket | None = None
        self.signature = ""  # equal for the same call, whether or not it is valid

    def take_place(self) -> CallLife:
        """Join the session's line. `live` must follow."""
        if not (self.is_read or self._unordered or self._ticket):
            self._ticket = self._engine.lines.join(self._identity.session)
        return self

    def resuming(self, id: str) -> CallLife:
        self._id, self._asked = id, True
        return self

    def live(self, caller: Caller, wait: bool) -> Result:
        self.take_place()
        if caller.loop is not None:
            deciding_for.set(caller)
        try:
            if self._ticket:
                self._engine.lines.wait(self._ticket, caller)
            return self._see_through(caller, wait)
        except StoreError as error:
            log("error", f"{error} The call did not run.")
            content = wording.refusal("denied", "store", f"It could not be recorded. {error}")
            return Result(self._id, self._call.tool_name, "denied", content, None, "store")
        finally:
            if self._ticket:
                self._engine.lines.leave(self._identity.session, self._ticket)

    def park(self, *, ask: bool = True) -> str | None:
        """The id of this call's request, opened now if it needs a person. Nothing runs.

        For a framework that pauses before it calls. A later life of the same origin goes on.
        """
        store, call = self._store, self._call
        call.judge(self._engine.current().policy)
        self._name_call()
        assert self._key and self._origin
        with store.transaction():
            if not self._origin.fresh and (replay := store.effects.recall(self._key)):
                return replay.call if store.requests.find(replay.call) else None
            try:
                standing = call.consult()
            except Refusal:
                return None
            if not ask or self._forced or not standing.asks or standing.grant:
                return None
            self._ask(standing)
        if self._opened:
            asking.announce(self._opened, call)
        return self._id

    def _see_through(self, caller: Caller, wait: bool) -> Result:
        while True:
            self._store.catch_up()
            step = self._pass(caller)
            if isinstance(step, Admitted):
                return Execution(step, self._engine, caller).finish()
            if isinstance(step, Result):
                return step
            if step is _Next.BUSY:
                caller.sleep(_BUSY_PAUSE)
            elif isinstance(step, StoredRequest):
                if step is self._opened:
                    asking.announce(step, self._call)
                if not wait:
                    rule = next(iter(step.details["asks"]))
                    name = step.details["tool"]
                    return Result(self._id, name, "pending", wording.PENDING, None, rule)
                self._await_answer(step, caller)

    def _await_answer(self, stored: StoredRequest, caller: Caller) -> None:
        try:
            request = asking.for_approver(self._engine, stored, self._call)
            self._engine.waiting.until_answered(request, caller)
        except KeyboardInterrupt:
            caller.cancel()
            with contextlib.suppress(StoreError):
                self._pass(caller)
            raise

    def _pass(self, caller: Caller) -> Admitted | Result | StoredRequest | _Next:
        loaded, call = self._engine.current(), self._call
        call.judge(loaded.policy)
        if not self.signature:
            self._name_call()
        # One record by itself needs no transaction round it.
        log_only = call.is_plain_read and not (self._key or self._asked)
        with self._store.database.lock if log_only else self._store.transaction():
            if caller.cancelled:
                return self._withdraw()
            if (earlier := self._recall()) is not None:
                return earlier
            request = self._store.requests.find(self._id) if self._asked else None
            if request and (request.details is None or self._follow_edit(request)):
                return _Next.AGAIN if request.details else self._wait_for_own_run()
            try:
                return self._decide(loaded, request)
            except Refusal as refusal:
                return self._refuse(refusal, request)

    def _name_call(self) -> None:
        call, origin = self._call, self._origin
        self.signature = call.digest
        if origin and origin.scope is not None:
            # By what was sent, since what it freezes to may change with the policy.
            names = [self._engine.name, self._identity.principal, origin.scope, origin.call_id]
            self._key = self._store.keys.digest(canonical([*names, call.tool_name, call.as_sent]))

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
            result = Result(*replay.result)
            tool = self._call.policy.tools.get(result.tool)
            # It may be going to another session than the one that ran it.
            if result.status in _RAN and not (tool and tool.trusted and result.ok):
                self._call.memory.taint()
            return result
        self._id = replay.call
        self._asked = self._asked or self._store.requests.find(replay.call) is not None
        return None if self._asked else self._wait_for_own_run()

    def _wait_for_own_run(self) -> _Next:
        """Another thread or process is running this very call."""
        for work in self._store.effects.related(self._id, "", "", ""):
            if work.call == self._id:
                if not recovery.is_orphan(self._store, work):
                    return _Next.BUSY
                recovery.settle_orphan(self._store, work)
                return _Next.AGAIN
        raise StoreError(f"The store has lost track of the call {self._id}.")

    def _follow_edit(self, request: StoredRequest) -> bool:
        """Take the arguments that the person approved, if they are not the ones in hand."""
        details, call = request.details, self._call
        self._edited |= details["edited"]
        edit = request.answer and request.answer["edit"]
        if edit is not None:
            if edit == self._edit:
                return False
            self._edit, self._edited, args = edit, True, edit
        elif details["edited"] and call.sent != details["sent"] and not self._tried_as_shown:
            args = details["sent"]
        elif call.frozen and not asking.shows(request, call) and not self._tried_as_shown:
            # A default such as "now" comes out differently in another process.
            self._tried_as_shown = True
            args = {k: v for k, v in details["args"].items() if k not in details["bound"]}
        else:
            return False
        self._call = Assessment(self._engine, self._identity, call.name, args)
        return True

    def _decide(
        self, loaded: Loaded, request: StoredRequest | None
    ) -> Admitted | StoredRequest | _Next:
        call = self._call
        if request is not None:
            self._raise_if_refused(request)
        if self._forced:
            raise self._forced
        recalls = call.tool is not None and call.tool.recalls
        if (call.refusal is None or recalls) and self._must_wait():
            return _Next.BUSY
        if recalls and not call.memory.still_stands():
            return _Next.AGAIN
        standing = call.consult()
        approved = request is not None and request.state == "approved"
        if not standing.asks:
            return self._admit(loaded, standing, call.judgement.allowed_by, request)
        rule = next(iter(standing.asks))
        if request and approved and asking.covers(request, call, standing, request.answer["edit"]):
            return self._admit(loaded, standing, rule, request)
        if standing.grant:
            return self._admit(loaded, standing, f"grant {standing.grant['id']}", request)
        if request is not None and not approved:
            return request
        if self._asker and request is None:
            self._question = " ".join(standing.asks.values())
            return self._admit(loaded, standing, rule, None)
        return self._ask(standing)

    def _raise_if_refused(self, request: StoredRequest) -> None:
        rule = next(iter(request.details["asks"]))
        if request.state == "rejected":
            reason = request.answer["reason"]
            note = [rule, f"Their reason: {reason}" if reason else ""]
            self._store.effects.mark(self._identity.root, self.signature, "rejected", note)
            raise Refusal("rejected", *note)
        if request.state != "approved" and request.expires <= clock.now():
            raise Refusal("expired", rule, wording.NO_ANSWER)

    def _must_wait(self) -> bool:
        """Whether another process is running one of this session's calls."""
        tool, who = self._call.tool, self._identity
        if tool is None or tool.effect == "read":
            return False
        busy = False
        for work in self._store.effects.related("", self._engine.name, who.root, self._call.digest):
            if recovery.is_orphan(self._store, work):
                recovery.settle_orphan(self._store, work)
            elif work.root == who.root and work.effect not in ("read", "model"):
                # A child's calls matter too if they change what these rules read, unless this
                # call is made from inside one of them.
                shares_memory = tool.recalls and running_call.get(None) is None
                busy |= not self._unordered and (work.session == who.session or shares_memory)
        return busy

    def _ask(self, standing: Standing) -> StoredRequest | _Next:
        store, call, continues = self._store, self._call, self._asked
        if not self._asked:
            self._asked = True
            if identical := store.requests.identical(asking.joining_key(self._engine, call)):
                self._id = identical.id
                if self._key:
                    store.effects.expect(self._key, self._id)
                records.repeat(store, self._id, call, "joined")
                return _Next.AGAIN
            for key in filter(None, (self._id, self._key)):
                store.effects.expect(key, self._id)
        self._edit, self._tried_as_shown = None, False
        self._opened = asking.open_request(
            self._engine, self._id, call, standing, edited=self._edited
        )
        fields = records.asked(call, self._origin, standing, self._opened.expires)
        self._record(fields, continues)
        return self._opened

    def _admit(
        self, loaded: Loaded, standing: Standing, rule: str | None, request: StoredRequest | None
    ) -> Admitted:
        """Step 6: reserve the spend and record the decision, in the transaction that decided."""
        store, call, who = self._store, self._call, self._identity
        policy, tool, frozen, holds = loaded.policy, call.tool, call.frozen, standing.holds
        assert tool is not None and frozen is not None
        runner, owner = loaded.runners[tool.name], store.owners.own_name()
        approver = (request and request.answered_by) or (standing.grant and standing.grant["by"])
        origin = standing.origin or self._id
        expected = self._asked or self._key is not None
        tracked = expected or tool.effect != "read" or bool(holds)
        budgets.reserve(store, policy, holds)
        if standing.calls_made is not None:
            limit = Decimal(policy.file.limits.calls or 0)
            counter = budgets.calls_counter(policy.name, who.root)
            store.counters.put(counter, Decimal(int(standing.calls_made) + 1), limit, "", None)
        if request is not None:
            store.requests.close(self._id)
        elif self._key:
            store.effects.expect(self._key, self._id)
        if tracked:
            work = (policy.name, who.session, tool.name, tool.effect, call.digest, origin)
            deadline = time.time() + tool.entry.timeout
            at_stake = (budgets.held_text(holds), who.root, _facts_at_stake(tool))
            store.effects.start(Running(self._id, owner, *work, deadline, *at_stake))
        masker = tool.masker.knowing(frozen.json)
        fields = records.decision(call, self._origin, masker, "allow", rule)
        fields["isolation"], fields["owner"] = runner.isolation, owner
        if approver:
            fields["approver"] = approver
        if self._question:
            fields["asked_by"], fields["reason"] = self._asker, self._question
        if holds:
            fields["spend"] = budgets.spend_field(holds, [hold.charge.amount for hold in holds])
        self._record(fields, self._asked)
        return Admitted(
            self._id,
            policy,
            tool,
            who,
            runner,
            frozen,
            call.memory,
            call.digest,
            masker,
            holds,
            rule,
            approver or None,
            origin,
            tracked,
            expected,
            self._key,
            self._preface(),
            self._question,
        )

    def _refuse(self, refusal: Refusal, request: StoredRequest | None) -> Result:
        store, call = self._store, self._call
        content = wording.refusal(
            refusal.status, refusal.rule, refusal.reason, passing=refusal.passing
        )
        content = call.policy.masker.for_model("\n".join(filter(None, (self._preface(), content))))
        status, approver = cast(Status, refusal.status), request and request.answered_by
        name = call.tool_name
        result = Result(self._id, name, status, content, None, refusal.rule, approver or None)
        fields = records.refused(call, self._origin, refusal, approver or None)
        self._record(fields, self._asked)
        if request is not None:
            store.requests.close(self._id)
        elif self._key and self._forced is None and refusal.rule != "cancelled":
            store.effects.expect(self._key, self._id)
        if self._asked or self._key:
            store.effects.remember(self._id, result)
        if refusal.broken:
            log("warning", f"`{name}` was denied. {fields['reason']}", call=self._id)
        return result

    def _withdraw(self) -> Result:
        """The caller left before the call ran, so handing its turn in again starts it afresh."""
        request = self._store.requests.find(self._id) if self._asked else None
        if request is None or request.details is None:
            self._id, self._asked, request = new_id(), False, None
        elif self._key:
            self._store.effects.forget(self._key)
        status = "expired" if request else "denied"
        return self._refuse(Refusal(status, "cancelled", "The call was cancelled."), request)

    def _record(self, decision: dict[str, Any], continues: bool) -> None:
        if continues:
            decision["continues"] = True
        self._store.log.append("decision", self._id, decision)

    def _preface(self) -> str:
        if not self._edited or self._call.sent is None:
            return ""
        return str(self._call.policy.masker.for_model(wording.edited(self._call.sent)))


def _facts_at_stake(tool: ToolPolicy) -> str:
    if tool.effect == "read" or not tool.remember:
        return "[]"
    return dump_text([memo.fact for memo in tool.remember if not memo.once])
