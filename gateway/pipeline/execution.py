"""Steps 7 and 8: run an admitted call under one deadline, then settle and record it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from gateway.base.diagnostics import log
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump_text
from gateway.base.masking import Masker
from gateway.base.running import Caller, CallInfo, Outcome, Runner
from gateway.pipeline import budgets, records, retry, wording
from gateway.pipeline.breaker import Breakers
from gateway.pipeline.messages import Result, Status
from gateway.pipeline.records import Ending
from gateway.policy import decide
from gateway.policy.arguments import Frozen
from gateway.policy.cel.compiler import RuleError
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.store import Store
from gateway.tooling.jsonform import json_form


@dataclass(slots=True)
class Admitted:
    """A call whose decision is committed and whose spend is reserved."""

    id: str
    policy: Policy
    tool: ToolPolicy
    identity: decide.Identity
    runner: Runner
    frozen: Frozen
    digest: str
    masker: Masker
    holds: Sequence[budgets.Hold]
    rule: str | None
    approver: str | None
    origin: str  # its idempotency key
    tracked: bool  # it has a row in `running`
    expected: bool  # somebody may come back for its result
    replay_key: str | None
    preface: str
    question: str


class Execution:
    __slots__ = ("_attempts", "_breakers", "_call", "_caller", "_deadline", "_store")

    def __init__(self, call: Admitted, store: Store, breakers: Breakers, caller: Caller) -> None:
        self._call, self._store, self._breakers, self._caller = call, store, breakers, caller
        self._attempts: list[Outcome] = []
        self._deadline = 0.0

    def finish(self) -> Result:
        started = time.monotonic()
        self._deadline = started + self._call.tool.entry.timeout
        self._breakers.starting(self._call.tool)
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
        info = CallInfo(call.id, session, call.origin, attempt, call.approver, call.question)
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
                outcome = call.runner.run(call.frozen.typed, info, self._deadline, self._caller)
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
            sleep=self._caller.sleep,
            retry_error_callback=lambda _: None,
        )(lambda: first.pop() if first else self._attempt())

    def _is_harmless(self, outcome: Outcome) -> bool:
        """Whether this attempt certainly changed nothing."""
        if outcome.failure is not None:
            return retry.changed_nothing(outcome.failure, self._call.tool.entry.errors)
        return outcome.kind == "not_started"

    def _ending(self) -> tuple[Ending, bool]:
        """How the call ended, and whether its spend is to be released."""
        tool, last = self._call.tool, self._attempts[-1]
        earlier_harmless = all(map(self._is_harmless, self._attempts[:-1]))
        unsure: Status = "error" if tool.repeatable else "unknown"
        if last.kind == "returned":
            ending = self._returned(last, unsure)
            return ending, earlier_harmless and ending.rule == "failed"
        harmless = earlier_harmless and self._is_harmless(last)
        status: Status = "error" if harmless else unsure
        if last.failure is not None:
            if retry.is_tool_error(last.failure):
                return Ending("error", last.failure.message or "The tool failed."), harmless
            what = ": ".join(filter(None, (last.failure.name, last.failure.message)))
        elif last.kind == "not_started" and len(self._attempts) == 1:
            rule = "cancelled" if self._caller.cancelled else last.stopped_by or "sandbox"
            reason = f"The tool could not be started: {last.detail.rstrip('.')}."
            return Ending("denied", wording.refusal("denied", rule, reason), None, rule), True
        elif last.kind in ("timeout", "cancelled"):
            timed_out = last.kind == "timeout"
            status = "unknown" if tool.effect != "read" else "timeout" if timed_out else "error"
            what = f"it took over {tool.entry.timeout:g} s" if timed_out else "it was cancelled"
            what += ", and may still be running" if last.still_running else ", and was stopped"
        else:
            what = last.detail or "its worker crashed"
        if len(self._attempts) > 1:
            what += f" (after {len(self._attempts)} attempts)"
        return Ending(status, wording.failure(status, what)), harmless

    def _returned(self, outcome: Outcome, unsure: Status) -> Ending:
        call = self._call
        shown = call.policy.masker.for_model(outcome.value)
        if outcome.reply:
            content = call.policy.masker.for_model(outcome.reply.text) or wording.NO_OUTPUT
            if outcome.reply.is_error:
                return Ending("error", content, shown)
        elif type(shown) is str:
            content = shown or wording.NO_OUTPUT
        else:
            content = wording.NO_OUTPUT if shown is None else dump_text(shown)
        try:
            if decide.reports_failure(
                call.policy, call.identity, call.tool, call.frozen.json, outcome.result
            ):
                return Ending("error", content, shown, "failed")
        except RuleError as error:
            what = f"the policy's `failed` can't tell whether it worked, as {error}"
            log("warning", f"`{call.tool.name}`: {call.masker.text(what)}.", call=call.id)
            return Ending(unsure, f"{wording.failure(unsure, what)}\nIt returned: {content}", shown)
        return Ending("ok", content, shown)

    def _amounts(self, ending: Ending, released: bool) -> list[Decimal]:
        call, amounts = self._call, []
        for hold in call.holds:
            amount = Decimal(0) if released else hold.charge.amount
            if ending.status == "ok" and (actual := hold.charge.meter.actual):
                try:
                    amount = decide.actual_amount(
                        call.policy,
                        call.identity,
                        actual,
                        call.frozen.json,
                        self._attempts[-1].result,
                    )
                except RuleError as error:
                    why = call.masker.text(str(error))
                    log(
                        "warning",
                        f"`{call.tool.name}` is charged its reserve: {why}.",
                        call=call.id,
                    )
            amounts.append(amount)
        return amounts

    def _settle(self, started: float, *, resumable: bool = False) -> Result:
        call, store, last = self._call, self._store, self._attempts[-1]
        duration = time.monotonic() - started
        ending, released = self._ending()
        status = ending.status
        amounts = self._amounts(ending, released)
        fields = records.outcome(self._attempts, ending, duration, call.masker, store.keys)
        if call.holds:
            fields["spend"] = budgets.spend_field(call.holds, amounts)
        content = ending.content
        if last.kind != "returned":
            content = call.policy.masker.for_model(content)
        content = wording.bounded(content, call.policy.file.limits.result_length)
        if call.preface or last.notes or last.blocked:
            content = "\n".join(filter(None, (call.preface, content, *self._remarks(status))))
        rule = ending.rule or call.rule
        result = Result(call.id, call.tool.name, status, content, ending.value, rule, call.approver)
        if last.kind != "cancelled" and not resumable and ending.rule != "cancelled":
            self._breakers.ended(call.tool, failed=status != "ok" and not self._is_answer())

        def write() -> None:
            if call.tracked and store.effects.stop(call.id):
                budgets.settle(store, call.holds, amounts)
            if status == "unknown":
                store.effects.mark("", call.digest, "unknown", call.origin)
            elif status == "ok":
                if call.tool.effect == "irreversible":
                    store.effects.mark(call.identity.root, call.digest, "succeeded")
                if call.origin != call.id:
                    store.effects.clear_unknown(call.digest)
            if call.replay_key and (resumable or ending.rule == "cancelled"):
                store.effects.forget(call.replay_key)
            if call.expected:
                store.effects.remember(call.id, result)
            store.log.append("outcome", call.id, fields)

        store.write_eventually(write, log_only=not call.tracked and call.origin == call.id)
        return result

    def _is_answer(self) -> bool:
        """A tool that says no is working, and must not trip its breaker."""
        failure, errors = self._attempts[-1].failure, self._call.tool.entry.errors
        if failure is None:
            return self._attempts[-1].kind == "returned"
        return retry.changed_nothing(failure, errors) and not retry.is_transient(failure, errors)

    def _remarks(self, status: Status) -> list[str]:
        call, last = self._call, self._attempts[-1]
        for blocked in last.blocked:
            fix = f" To allow it, give the tool `{blocked.grant}`." if blocked.grant else ""
            event = f"The sandbox stopped `{call.tool.name}`: {blocked.tried}.{fix}"
            log("warning", call.masker.text(event), call=call.id)
        for note in last.notes:
            log("warning", call.masker.text(f"`{call.tool.name}`: {note}"), call=call.id)
        remarks = list(last.notes)
        if last.blocked and status != "ok":
            tried = "; ".join(blocked.tried for blocked in last.blocked[:5])
            remarks.append(f"The sandbox does not allow this: {tried}. Trying again will not help.")
        return [call.policy.masker.for_model(remark) for remark in remarks]
