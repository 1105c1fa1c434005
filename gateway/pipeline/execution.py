"""Steps 7 and 8: run an admitted call under one deadline, then settle and record it."""

from __future__ import annotations

import time

from gateway.base.caller import Caller, run_blocking
from gateway.base.diagnostics import log
from gateway.base.errors import StoreError
from gateway.base.running import CallInfo, Outcome, running_call
from gateway.pipeline import budgets, learning, records, retry, wording
from gateway.pipeline.admission import Admitted
from gateway.pipeline.ending import Ending, amounts, conclude, warn
from gateway.pipeline.engine import Engine
from gateway.pipeline.messages import Result
from gateway.policy.values import Values
from gateway.store.database import InDoubt
from gateway.tooling.jsonform import json_form


class Execution:
    __slots__ = ("_attempts", "_call", "_caller", "_deadline", "_engine", "_store")

    def __init__(self, call: Admitted, engine: Engine, caller: Caller) -> None:
        self._call, self._engine, self._store, self._caller = call, engine, engine.store, caller
        self._attempts: list[Outcome] = []
        self._deadline = 0.0

    def finish(self) -> Result:
        self._engine.executing.add(self._call.id)
        try:
            return self._finish()
        finally:
            self._engine.executing.discard(self._call.id)

    def give_up(self, doubt: InDoubt) -> None:
        """Its admission may have been committed. If so, the record must show that it never ran."""
        self._attempts.append(Outcome("not_started", detail=str(doubt), stopped_by="store"))
        self._settle(time.monotonic(), resumable=True, doubt=doubt)

    def _finish(self) -> Result:
        started = time.monotonic()
        self._deadline = started + self._call.tool.entry.timeout
        self._engine.breakers.starting(self._call.tool)
        try:
            outcome = self._attempt()
            if self._worth_repeating(outcome):
                self._repeat()
        except BaseException:
            in_host = self._call.tool.grants is None
            self._attempts.append(Outcome("cancelled", still_running=in_host))
            self._settle(started)
            raise
        last = self._attempts[-1]
        if last.error and last.failure and retry.is_control_flow(last.error, last.failure):
            self._settle(started, resumable=True)
            raise last.error
        return self._settle(started)

    def _attempt(self) -> Outcome:
        call = self._call
        session, attempt = call.identity.session, len(self._attempts) + 1
        within = (outer.id, *outer.within) if (outer := running_call.get(None)) else ()
        info = CallInfo(
            call.id, session, call.origin, attempt, call.approver, call.question, within
        )
        try:
            if call.tool.effect != "read" and not self._attempts:
                self._store.database.sync()
        except StoreError as error:
            log("error", f"{error} The call did not run.")
            outcome = Outcome("not_started", detail=str(error), stopped_by="store")
        else:
            if self._caller.cancelled:
                outcome = Outcome("not_started", detail="the call was cancelled")
            else:
                outcome = run_blocking(
                    call.runner.run(call.frozen.typed, info, self._deadline, self._caller)
                )
                if outcome.kind == "returned" and call.tool.tool.reply:
                    outcome.reply = call.tool.tool.reply(outcome.value)
        self._attempts.append(outcome)
        return outcome

    def _worth_repeating(self, outcome: Outcome) -> bool:
        tool, failure = self._call.tool, outcome.failure
        if failure is None or outcome.blocked or not retry.is_transient(failure, tool.entry.errors):
            return False
        if not (tool.repeatable or retry.changed_nothing(failure, tool.entry.errors)):
            return False
        return tool.grants is not None or self._arguments_are_intact()

    def _arguments_are_intact(self) -> bool:
        """In the host, a tool can change its arguments, and those would not be the checked ones."""
        frozen = self._call.frozen
        try:
            return list(json_form(frozen.typed).values()) == list(frozen.json.values())
        except ValueError:
            return False

    def _repeat(self) -> None:
        # tenacity costs as much as the rest of a call, so it is entered only after a failure.
        import tenacity

        def pause(state: tenacity.RetryCallState) -> float:
            failure = self._attempts[-1].failure
            assert failure is not None
            return retry.pause(state.attempt_number, failure)

        first = [self._attempts[0]]
        tenacity.Retrying(
            retry=tenacity.retry_if_result(self._worth_repeating),
            stop=tenacity.stop_after_attempt(self._call.tool.entry.attempts)
            | tenacity.stop_before_delay(self._deadline - time.monotonic()),
            wait=pause,
            sleep=lambda seconds: run_blocking(self._caller.sleep(seconds)),
            retry_error_callback=lambda _: None,
        )(lambda: first.pop() if first else self._attempt())

    def _settle(
        self, started: float, *, resumable: bool = False, doubt: InDoubt | None = None
    ) -> Result:
        call, store, last = self._call, self._store, self._attempts[-1]
        duration, tool = time.monotonic() - started, call.tool
        reads, args = tool.reads_afterwards, call.frozen.json
        values = Values(
            call.policy, call.identity, call.memory, reads, args, last.result, tool.arguments.shape
        )
        ending = conclude(call, self._attempts, values, self._caller.cancelled)
        result = self._result(ending)
        fields = records.outcome(self._attempts, ending, duration, call.masker, store.keys)
        if charged := amounts(call, ending, values):
            fields["spend"] = budgets.spend_field(call.holds, charged)
        if ending.withheld:
            fields["withheld"] = True
        lessons = learning.lessons(self._engine, call, ending, values, last.result, result.content)
        withdrawn = resumable or ending.rule == "cancelled"
        if last.kind != "cancelled" and not withdrawn:
            self._engine.breakers.ended(tool, failed=not (ending.succeeded or self._is_answer()))

        def write() -> None:
            if call.tracked and store.effects.stop(call.id):
                budgets.settle(store, call.holds, charged)
            if ending.status == "unknown":
                store.effects.mark("", call.digest, "unknown", call.origin)
            elif ending.succeeded:
                if tool.effect == "irreversible":
                    store.effects.mark(call.identity.root, call.digest, "succeeded")
                if call.origin != call.id:
                    store.effects.clear_unknown(call.digest)
            for lesson in lessons:
                lesson()
            if call.replay_key and withdrawn:
                store.effects.forget(call.replay_key)
            if call.expected:
                store.effects.remember(call.id, result)
            store.log.append("outcome", call.id, fields)

        log_only = not (call.tracked or lessons) and call.origin == call.id
        concerns = (call.digest, call.identity.family) if tool.in_order or lessons else ()
        root, tainted = call.identity.root, self._engine.tainted
        if doubt:
            store.retry_queue.write_if(doubt, write, *concerns)
        elif store.write_eventually(write, *concerns, log_only=log_only):
            if ending.taints:
                tainted.add(root)
        elif ending.taints and call.policy.follows_data and root not in tainted:
            return learning.held_back(result, is_read=tool.effect == "read")
        return result

    def _result(self, ending: Ending) -> Result:
        call, last = self._call, self._attempts[-1]
        content, value = (
            (ending.withheld, None) if ending.withheld else (ending.content, ending.value)
        )
        if last.kind != "returned":
            content = call.policy.masker.for_model(content)
        content = wording.bounded(content, call.policy.file.limits.result_length)
        if call.preface or last.notes or last.blocked:
            content = "\n".join(filter(None, (call.preface, content, *self._remarks(ending))))
        rule = ending.rule or call.rule
        return Result(call.id, call.tool.name, ending.status, content, value, rule, call.approver)

    def _is_answer(self) -> bool:
        """A tool that says no is working, and must not trip its breaker."""
        failure, errors = self._attempts[-1].failure, self._call.tool.entry.errors
        if failure is None:
            return self._attempts[-1].kind == "returned"
        return retry.changed_nothing(failure, errors) and not retry.is_transient(failure, errors)

    def _remarks(self, ending: Ending) -> list[str]:
        call, last = self._call, self._attempts[-1]
        for blocked in last.blocked:
            whom = (
                "its server's source (or `defaults`)" if call.tool.tool.confinement else "the tool"
            )
            fix = f" To allow it, give {whom} `{blocked.grant}`." if blocked.grant else ""
            event = f"The sandbox stopped `{call.tool.name}`: {blocked.tried}.{fix}"
            log("warning", call.masker.text(event), call=call.id)
        for note in last.notes:
            warn(call, note)
        remarks = list(last.notes)
        # What was tried may have been read out of the result.
        if last.blocked and ending.status != "ok" and not ending.withheld:
            tried = "; ".join(blocked.tried for blocked in last.blocked[:5])
            remarks.append(f"The sandbox does not allow this: {tried}. Trying again will not help.")
        return [call.policy.masker.for_model(remark) for remark in remarks]
