"""One submission of a call: what it knows between passes, and what each pass reads and writes.

orchestrator.py calls these steps in order. They hold no decision of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gateway.base import diagnostics
from gateway.base.running import Runner
from gateway.base.text import shorten
from gateway.core import wording
from gateway.core.decide import Admit, Ask, Deny, Replay, Verdict, Wait
from gateway.core.identity import Identity
from gateway.core.refusals import SESSION_ENDED, Code, Refusal
from gateway.core.states import CallState
from gateway.core.types import Call, Earlier, Result, Running, Snapshot, StoredCall, StoredRequest
from gateway.core.writes import OpenRequest
from gateway.runtime import budgets, edits, memory_updates, records, requests, snapshot, writer
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.messages import CallOptions, Receipt, ReplayKey
from gateway.runtime.nesting import NestedCall
from gateway.store.log import new_id

if TYPE_CHECKING:
    from gateway.runtime.loading import LoadedPolicy
    from gateway.runtime.runtime import Runtime

# How long past a running call's timeout another call waits for it, before it is refused.
_GRACE_SECONDS = 300.0
_LONGEST_REFUSAL = 16_000  # characters; a reason may quote an argument


class Submission:
    # What the last transaction read. The next evaluation is based on these.
    earlier: Earlier | None = None
    _beside: tuple[StoredCall, ...] = ()  # the running calls that share its memory
    _has_ended = False  # the sender's session
    # What the last evaluation was based on.
    _based_on: object = None
    _keys: tuple[str, ...] = ()  # the digests of its replay key

    known_id: str | None = None  # set once it has found, opened, joined or resumed a stored call
    opened_request = False
    nested: NestedCall | None = None
    row: StoredCall | None = None  # as this submission last stored it

    def __init__(
        self,
        runtime: Runtime,
        sender: Identity,
        name: Any,
        args: Any,
        replay_key: ReplayKey | None,
        options: CallOptions,
        resumes: Earlier | None = None,
    ) -> None:
        self.runtime, self.store, self.sender = runtime, runtime.store, sender
        self.replay_key, self.options, self.id = replay_key, options, new_id()
        # `own` is the call as it was sent. `evaluation` differs from it only for a request.
        self.own = self.evaluation = Evaluation(self.store, sender, name, args)
        self.is_resumed = resumes is not None
        if resumes:
            self.earlier, self.known_id = resumes, resumes.call.id

    def evaluate(self, loaded: LoadedPolicy) -> None:
        """Apply the policy in force to the call, as the last transaction found that call."""
        earlier = self.earlier
        if earlier is None:
            self.evaluation = self.own
            self.own.evaluate_policy(loaded, self._beside)
            if self.replay_key:
                self._keys = self.own.digests_of_key(self.replay_key)
        elif earlier.request is None:
            self.evaluation = self.own
            self.own.evaluate_replay(loaded, earlier, is_resumed=self.is_resumed)
        else:
            request, maker = earlier.request, self._maker_of(earlier.request)
            self.evaluation = self.evaluation.for_request(loaded, request, maker, self._beside)
        self._based_on = earlier and earlier.version

    def lock_keys(self) -> tuple[object, ...]:
        """Return the locks for the transaction that decides."""
        call, result = self.evaluation, self.evaluation.result
        shares_nothing = result.tool and not (result.tool.exclusive or result.asks or call.charges)
        if shares_nothing and not (result.refusal or result.call_limit or self.known_id):
            return self._keys
        return *self._keys, call.digest(), call.identity.lock_key

    def read(self, *, alone: bool = False) -> Snapshot:
        """In the transaction: read all that bears on the call, or all but other running calls."""
        store, call, earlier, may_be_repeat = self.store, self.evaluation, None, False
        exact = bool(self._keys or call.result.asks or (call.tool and call.tool.recalls))
        self._has_ended = not store.sessions.use(self.runtime.name, self.sender.root, exact=exact)
        if self.known_id:
            earlier = snapshot.find_by_id(store, self.known_id)
        elif self.replay_key and not self.replay_key.is_new:
            earlier, may_be_repeat = snapshot.find_by_key(store, self._keys, self.sender)
        self.earlier = earlier
        if earlier:
            self.known_id = earlier.call.id
            if earlier.call.state is CallState.RUNNING:
                itself = Running(earlier.call, snapshot.process_of(store, earlier.call))
                return Snapshot(0.0, earlier, False, self._as_seen_from_here([itself]))
            if earlier.result or earlier.version != self._based_on:
                return Snapshot(0.0, earlier)
        tool, changed = None if alone else call.result.tool, False
        running: Sequence[Running] = ()
        # A call that the policy refuses whatever the session remembers has nothing to wait for.
        if tool and tool.exclusive and (tool.reads_memory or not call.result.refusal):
            outer_ids = self.nested.outer_ids if self.nested else ()
            near = snapshot.running_near(store, call)
            running = self._as_seen_from_here([one for one in near if one.call.id not in outer_ids])
            if any(other.process != "alive" for other in running):
                return Snapshot(store.now(), earlier, may_be_repeat, running)
        if tool and tool.reads_memory:
            before, self._beside = self._beside, tuple(sorted(other.call for other in running))
            changed = self._beside != before or not call.memory.is_unchanged()
        breakers = self.runtime.breakers
        return snapshot.load_snapshot(
            store, breakers, call, earlier, may_be_repeat, running, changed
        )

    def call(self, cancelled: bool) -> Call:
        options = self.options
        return Call(
            self.id,
            self.sender,
            self.evaluation.identity,
            bool(self._keys),
            self._based_on,
            SESSION_ENDED if self._has_ended else options.refusal,
            cancelled,
            self.opened_request and not options.outlives_caller,
            options.asking_client is not None,
            self.nested is not None,
        )

    def write(self, verdict: Verdict) -> Receipt | None:
        """In the transaction: make the verdict's writes and its record.

        Returns the receipt if the verdict is final.
        """
        if type(verdict) is Admit:
            self._write_admission(verdict)
        elif type(verdict) is Deny:
            return self._write_denial(verdict)
        elif type(verdict) is Replay:
            return self._write_replay(verdict)
        elif type(verdict) is Ask:
            self._write_request(verdict)
        elif type(verdict) is Wait:
            self._apply(verdict.writes, self._row(self.id))
            if verdict.joins:
                self.store.log.append(
                    "repeat", verdict.joins, records.repeat(self.sender, "joined")
                )
            if self.nested:
                self.nested.waits_for = [other.call.id for other in verdict.blockers]
        return None

    def committed(self, verdict: Ask | Wait) -> None:
        """Take note of a verdict that has been committed."""
        if isinstance(verdict, Wait):
            self.known_id = verdict.joins or self.known_id
        elif verdict.writes:
            assert self.earlier is not None and self.earlier.request is not None
            self.opened_request |= self.known_id is None
            self.known_id, self._based_on = verdict.id, self.earlier.version
            requests.announce(self.earlier.request, self.evaluation)

    def pending(self, refusal: Refusal | None = None) -> Receipt:
        """Return the receipt for a call that has a request, and no final result yet."""
        id, request = str(self.known_id), self.earlier and self.earlier.request
        if request and not refusal:
            rule = next(iter(request.details["asks"]))
            return Receipt(
                Result(id, request.details["tool"], "pending", wording.PENDING, None, rule)
            )
        assert refusal is not None
        content = f"{wording.PENDING} {refusal.fields['detail']}"
        return Receipt(Result(id, self.own.tool_name, "pending", content, None, "store"), refusal)

    def not_recorded(self, error: Exception) -> Receipt:
        """Return the receipt for a call that could not be decided because the store failed."""
        diagnostics.error("call_not_recorded", "{error} The call did not run.", error=error)
        refusal = Refusal(Code.STORE_FAILED, "store", {"detail": str(error)})
        has_request = self.is_resumed or (self.known_id and self.earlier and self.earlier.request)
        if has_request and not (self.opened_request and self.options.patience == math.inf):
            return self.pending(refusal)  # its request is still there, so it can be resumed
        content = wording.refused(refusal)
        return Receipt(
            Result(self.id, self.own.tool_name, "denied", content, None, "store"), refusal
        )

    def runner(self) -> Runner:
        runner = self.evaluation.loaded.runners[self.evaluation.tool_name]
        return self.options.client_runner or runner

    def _maker_of(self, request: StoredRequest) -> Identity:
        if request.session == self.sender.session:
            return self.sender  # a way in may have added to the session's stored context
        return edits.maker_of(self.store, request.policy, request.session, request.id)

    def _as_seen_from_here(self, running: list[Running]) -> tuple[Running, ...]:
        """Add what only this process knows: which calls wait for this one, and for how long."""
        seen, nested = [], self.nested
        for other in running:
            id, timeout = other.call.id, other.call.timeout
            waited = self.runtime.seconds_seen_running(id)
            is_overdue = timeout is not None and waited > timeout + _GRACE_SECONDS
            waits_for_us = nested is not None and nested.is_awaited_by(id)
            seen.append(other._replace(waits_for_us=waits_for_us, is_overdue=is_overdue))
        return tuple(seen)

    def _write_admission(self, admit: Admit) -> None:
        store, call = self.store, self.evaluation
        process = store.liveness.own_name()
        if admit.writes:
            self.row = self._running_row(admit, process)
            self._apply(admit.writes, self.row)
        isolation, client = self.runner().isolation, self.options.asking_client
        fields = records.admitted(call, self.replay_key, admit, process, isolation, client)
        store.log.append("decision", admit.id, fields)

    def _write_denial(self, deny: Deny) -> Receipt:
        call, refusal, request = self.evaluation, deny.refusal, deny.request
        told = "\n".join(
            filter(None, (requests.edit_notice(call, request), wording.refused(refusal)))
        )
        approver, content = request and request.answered_by, call.masker.for_model(told)
        content = shorten(content, _LONGEST_REFUSAL)
        result = Result(
            deny.id, call.tool_name, refusal.status, content, None, refusal.rule, approver
        )
        if deny.writes:
            # A rejection is of the call as the model sent it, whatever an approver has edited.
            row = self.earlier.call if request and self.earlier else self._row(deny.id)
            self._apply(deny.writes, row, result)
        fields = records.refused(call, self.replay_key, deny)
        self.store.log.append("decision", deny.id, fields)
        if refusal.is_policy_fault:
            about = {"tool": fields["tool"], "call": deny.id, "reason": fields["reason"]}
            diagnostics.warning("policy_fault", "`{tool}` was denied. {reason}", **about)
        return Receipt(result, refusal)

    def _write_replay(self, replay: Replay) -> Receipt:
        assert self.earlier is not None
        result, refusal = replay.result, replay.withheld_by
        self._apply(replay.writes, self.earlier.call, result, self.own.args_of(self.earlier))
        self.store.log.append("repeat", result.id, records.repeat(self.sender, "replayed", refusal))
        if refusal:
            content = wording.withheld(result.status, wording.reason(refusal))
            content = self.own.masker.for_model(content)
            result = result._replace(content=content, value=None, rule=refusal.rule)
        return Receipt(result, None, True)

    def _write_request(self, ask: Ask) -> None:
        if not any(isinstance(write, OpenRequest) for write in ask.writes):
            return
        before = self.earlier.request if self.earlier else None
        row = self.earlier.call if self.earlier else self._row(ask.id)
        self._apply(ask.writes, row._replace(subject=self.evaluation.identity.subject))
        self.earlier = snapshot.find_by_id(self.store, ask.id)
        assert self.earlier is not None and self.earlier.request is not None
        expires = self.earlier.request.expires
        fields = records.asked(self.evaluation, self.replay_key, ask, expires, before)
        self.store.log.append("decision", ask.id, fields)

    def _apply(
        self,
        writes: Sequence[Any],
        row: StoredCall,
        result: Result | None = None,
        args: dict[str, Any] | None = None,
    ) -> None:
        keys = [(key, self.sender.subject) for key in self._keys]
        writer.apply(self.store, writes, writer.Target(row, result, self.evaluation, keys, args))

    def _row(self, id: str, *running: Any) -> StoredCall:
        call, who = self.evaluation, self.evaluation.identity
        tool = call.tool.name if call.tool else call.masker.text(call.tool_name)
        names = (call.policy.name, who.session, who.root, who.subject, tool)
        effect = call.tool.effect if call.tool else ""
        return StoredCall(id, CallState.NEW, *names, effect, call.digest(), "", *running)

    def _running_row(self, admit: Admit, process: str) -> StoredCall:
        call = self.evaluation
        assert call.tool is not None
        timeout = call.tool.entry.timeout
        return self._row(
            admit.id,
            process,
            None if math.isinf(timeout) else timeout,
            admit.idempotency_key,
            call.identity.unknown_scope(call.tool.effect),
            budgets.reserved_text(admit.budgets),
            memory_updates.at_stake(self.store, admit.id, call),
        )
