"""Runs an admitted call: all of its attempts, under one deadline."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gateway.base import diagnostics
from gateway.base.caller import Caller
from gateway.base.errors import StoreError
from gateway.base.running import CallInfo, Outcome
from gateway.core import failures
from gateway.core.decide import Admit
from gateway.runtime import backoff
from gateway.runtime.evaluation import Evaluation
from gateway.tooling.jsonform import json_form

if TYPE_CHECKING:
    from gateway.runtime.submission import Submission

# sqlite3 and Django both use these words.
_WRONG_THREAD = "objects created in a thread can only be used in that same thread"


@dataclass(slots=True)
class Run:
    attempts: list[Outcome]
    seconds: float = 0.0
    interruption: BaseException | None = None  # to raise again once the call is settled
    paused: bool = False  # the interruption is the tool's own signal to its framework


async def run(submission: Submission, admit: Admit, caller: Caller) -> Run:
    """Never raises, so that the call can be settled whatever happens."""
    call, options, started = submission.evaluation, submission.options, time.monotonic()
    tool, traits, frozen, who = call.tool, call.result.tool, call.frozen, call.identity
    assert tool is not None and traits is not None and frozen is not None
    runner = submission.runner()
    if call.credentials and tool.tool.confinement:  # an MCP server may repeat them in its own log
        diagnostics.hide_secrets_of(call.masker, linger=True)
    nested = submission.nested
    within, sessions = (nested.outer_ids, nested.outer_sessions) if nested else ((), ())
    question = " ".join(admit.client_must_ask.values())
    deadline, result = started + tool.entry.timeout, Run([])
    attempts, is_read = result.attempts, tool.effect == "read"
    tools_caller = caller.detached() if options.outlives_caller and not is_read else caller

    async def attempt() -> Outcome:
        if (tools_caller if attempts else caller).cancelled:
            outcome = Outcome("not_started", detail="the call was cancelled")
        else:
            names = (admit.id, who.session, admit.idempotency_key, len(attempts) + 1)
            info = CallInfo(*names, admit.approver, question, within, call.paths, sessions)
            outcome = await runner.run(frozen.typed, info, deadline, tools_caller)
            if outcome.kind == "returned" and tool.tool.reply:
                outcome.reply = tool.tool.reply(outcome.value)
        if outcome.kind == "not_started" and caller.cancelled:
            outcome.stopped_by = "cancelled"
        attempts.append(outcome)
        return outcome

    def may_retry(outcome: Outcome) -> bool:
        return failures.may_retry(traits, outcome) and _arguments_are_intact(call)

    submission.runtime.breakers.call_started(tool, who)
    try:
        # The decision must survive a power cut before the tool can change anything.
        if not is_read and (failed := await _sync(submission, caller)):
            attempts.append(failed)
        elif (first := await attempt()).failure and may_retry(first):
            await _retry(first, attempt, may_retry, tool.entry.attempts, deadline, tools_caller)
    except BaseException as error:
        is_on_helper_thread = tool.grants is None and deadline != math.inf
        attempts.append(Outcome("cancelled", still_running=is_on_helper_thread))
        result.interruption = error
    else:
        last = attempts[-1]
        if last.error and last.failure and failures.is_control_flow(last.error, last.failure):
            result.interruption, result.paused = last.error, True
        elif last.error and last.failure and _WRONG_THREAD in last.failure.message:
            message = (
                "`{tool}` used an object that works only on the thread that made it. Give the tool "
                "`timeout: none`, and call it from that thread: with `acall` if a loop runs there."
            )
            diagnostics.warning("wrong_thread", message, tool=tool.name, call=admit.id)
    attempts[-1].error = None  # its traceback would keep this frame, and so the gateway, alive
    result.seconds = time.monotonic() - started
    return result


async def _sync(submission: Submission, caller: Caller) -> Outcome | None:
    try:
        await submission.store.sync(caller)
    except StoreError as error:
        diagnostics.error("call_not_recorded", "{error} The call did not run.", error=error)
        return Outcome("not_started", detail=str(error), stopped_by="store")
    return None


async def _retry(
    first: Outcome,
    attempt: Callable[[], Awaitable[Outcome]],
    may_retry: Callable[[Outcome], bool],
    most_attempts: int,
    deadline: float,
    caller: Caller,
) -> None:
    # tenacity costs as much as the rest of a call, so it is entered only after a failure.
    import tenacity

    made = [first]

    async def next_attempt() -> Outcome:
        return made.pop() if made else await attempt()

    def retry_after(state: Any) -> float | None:
        seconds: float | None = state.outcome.result().failure.retry_after
        return seconds

    await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(may_retry),
        stop=tenacity.stop_after_attempt(most_attempts)
        | tenacity.stop_before_delay(deadline - time.monotonic()),
        wait=backoff.wait(retry_after),
        sleep=caller.sleep,
        retry_error_callback=lambda _: None,
    )(next_attempt)


def _arguments_are_intact(call: Evaluation) -> bool:
    """In the host, a tool can change its arguments. Those would not be the checked ones."""
    assert call.tool is not None and call.frozen is not None
    if call.tool.grants is not None:
        return True
    try:
        return list(json_form(call.frozen.typed).values()) == list(call.frozen.json.values())
    except ValueError:
        return False
