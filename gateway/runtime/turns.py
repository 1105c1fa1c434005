"""One reply of a model: its calls in order, and the limits that stop a runaway loop."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from gateway.base import interrupts
from gateway.base.caller import Caller
from gateway.base.errors import LimitReached, Pending, StoreError
from gateway.base.jsonvalue import canonical
from gateway.base.running import running_call
from gateway.core.identity import Identity
from gateway.core.refusals import Code, Refusal
from gateway.policy.evaluate import printable
from gateway.policy.model import Limits
from gateway.runtime import budgets, records
from gateway.runtime.messages import (
    WAIT,
    CallOptions,
    Receipt,
    ReplayKey,
    ToolCall,
    Turn,
    TurnOutcome,
)
from gateway.store.sessions import Progress

if TYPE_CHECKING:
    from gateway.runtime.runtime import Runtime
    from gateway.runtime.session import RuntimeSession

# Submits one call of a reply. A way in wraps `RuntimeSession.submit` to report what happens.
Submit = Callable[[ToolCall, ReplayKey, CallOptions], Awaitable[Receipt]]

_PARALLEL_READS = 16
_HANDLED_BEFORE = (
    "A response was handled in an earlier run, so its calls got their stored results and did not "
    "run. If the model is a script, give each of its responses a new id."
)
_UNFINISHED = {
    "cut_short": "Your reply was cut off, so its calls may be incomplete. Send shorter ones.",
    "refused": "Your reply ended in a refusal, so its calls were dropped.",
    "paused": "Your reply was paused before its end. Send the call again.",
    "final": "Your reply did not end in a request for tools. Send the call again.",
}


async def take_turn(
    session: RuntimeSession,
    turn: Turn,
    caller: Caller,
    options: CallOptions = WAIT,
    *,
    is_new: bool = False,
    submit: Submit | None = None,
) -> TurnOutcome:
    """Record a reply, answer each of its calls, and count the step. Raises Pending.

    `is_new` says that the reply has just come from the model, so none of its calls is a repeat.
    """
    session.has_taken_turn = True
    if not caller.is_async:
        interrupts.hold(caller.cancel)
    try:
        step = await Step.begin(session, turn, caller)
        receipts = await step.answer_all(caller, options, is_new, submit)
        if turn.state in ("calls", "paused"):
            return await step.count(receipts, caller)
        write = partial(end_user_turn, session.runtime, session.identity)
        await session.runtime.store.transact_eventually(caller, write, [session.identity.lock_key])
        return TurnOutcome([receipt.result for receipt in receipts])
    finally:
        if not caller.is_async:
            interrupts.release()


def end_user_turn(runtime: Runtime, identity: Identity) -> None:
    """In a transaction. A child's turns end inside its parent's, whose limits go on."""
    store, name, session = runtime.store, runtime.name, identity.session
    store.sessions.advance(name, session, Progress(store.sessions.progress(name, session).turn + 1))
    store.counters.remove(budgets.calls_counter(name, session))
    store.calls.clear_rejections(session)


def check_limits(session: RuntimeSession) -> None:
    """Raise LimitReached if this user turn may take no further step."""
    runtime = session.runtime
    progress = runtime.store.sessions.progress(runtime.name, session.identity.session)
    if reached := _limit_reached(progress, runtime.current_policy().file.limits):
        raise LimitReached(reached[1], reached[0])


class Step:
    """One reply. A framework, which submits each call itself, uses `options_for` and `count`."""

    def __init__(self, session: RuntimeSession, turn: Turn, progress: Progress) -> None:
        self._session, self._turn, self._progress = session, turn, progress
        self._runtime, self._limits = session.runtime, session.runtime.policy.file.limits
        self._refusal = None
        if turn.state != "calls":
            self._refusal = Refusal(
                Code.UNFINISHED_REPLY, "turn", {"detail": _UNFINISHED[turn.state]}
            )
        elif reached := _limit_reached(progress, self._limits):
            self._refusal = Refusal(Code.RUN_LIMIT, f"limits.{reached[0]}", {"detail": reached[1]})

    @classmethod
    async def begin(cls, session: RuntimeSession, turn: Turn, caller: Caller) -> Step:
        """Record what the model said, and read how far the user turn has got."""
        runtime, who, store = session.runtime, session.identity, session.runtime.store
        try:
            if runtime.loader.has_changed():
                await caller.offload(runtime.loader.current)
            read = partial(store.sessions.progress, runtime.name, who.session)
            progress = await store.read(caller, read)
        except StoreError:  # each call will meet the same error, and answer with it
            progress = Progress(0)
        if turn.text or not turn.calls:
            fields = records.turn(runtime.policy, who, turn)
            await store.transact_eventually(caller, partial(store.log.append, "turn", None, fields))
        return cls(session, turn, progress)

    def options_for(self, call: ToolCall, options: CallOptions) -> CallOptions:
        """Add a refusal to the options if the call must not run because of its reply."""
        refusal = self._refusal
        if refusal is None and isinstance(call.name, str) and call.name in self._turn.lacks:
            refusal = Refusal(Code.TOOL_NOT_OFFERED, "allowlist", {"tool": call.name})
        return dataclasses.replace(options, refusal=refusal) if refusal else options

    async def answer_all(
        self, caller: Caller, options: CallOptions, is_new: bool, submit: Submit | None
    ) -> list[Receipt]:
        """Neighbouring reads run together. Any other call waits for all that come before it."""
        calls, scope, receipts = self._turn.calls, self._scope(), {}

        async def answer(numbers: Iterator[int]) -> None:
            for number in numbers:
                call = calls[number]
                key = ReplayKey(scope, printable(call.id), is_new)
                own = self.options_for(call, options)
                receipts[number] = await (
                    submit(call, key, own)
                    if submit
                    else self._session.submit(call.name, call.args, caller, key, own)
                )

        for together, group in itertools.groupby(
            range(len(calls)), lambda n: self._overlaps(calls[n], caller)
        ):
            for batch in [list(group)] if together else [[number] for number in group]:
                job = partial(answer, iter(batch))  # the jobs share one iterator
                jobs = [job] * min(len(batch), _PARALLEL_READS)
                await (caller.gather(jobs) if len(jobs) > 1 else job())
                results = [receipts[number].result for number in batch]
                if waiting := [result.id for result in results if result.status == "pending"]:
                    raise Pending(list(dict.fromkeys(waiting)))
        return [receipts[number] for number in range(len(calls))]

    async def count(self, receipts: Sequence[Receipt], caller: Caller) -> TurnOutcome:
        """Count the step towards the limits of the user turn."""
        runtime, results = self._runtime, [receipt.result for receipt in receipts]
        if any(one.replayed and one.result.id < runtime.first_id for one in receipts):
            runtime.loader.warn_once([_HANDLED_BEFORE])
        if any(result.rule == "store" for result in results):
            return TurnOutcome(results, "store", "The run stopped: the store can't be written.")
        store, who = runtime.store, self._session.identity
        seen = {
            (one.digest, one.result.status, one.result.content)
            for one in receipts
            if not one.replayed
        }
        signature = store.keys.digest(canonical(sorted(map(list, seen)))) if seen else ""
        after = [self._progress._replace(steps=self._progress.steps + 1)]

        def write() -> None:
            progress = store.sessions.progress(runtime.name, who.session)
            progress = progress._replace(steps=progress.steps + 1)
            if seen:
                repeats = 1 + (progress.repeats if signature == progress.repeated else 0)
                progress = progress._replace(repeated=signature, repeats=repeats)
            store.sessions.advance(runtime.name, who.session, progress)
            after[0] = progress

        await store.transact_eventually(caller, write, [who.lock_key])
        reached = _limit_reached(after[0], self._limits)
        return TurnOutcome(results, *reached) if reached else TurnOutcome(results)

    def _overlaps(self, call: ToolCall, caller: Caller) -> bool:
        """A tool with `timeout: none` needs the caller's own thread, so it can't get another."""
        tool = self._runtime.policy.by_any_name.get(call.name) if type(call.name) is str else None
        needs_thread = tool is not None and tool.entry.timeout == math.inf and not caller.is_async
        return self._session.is_read(call.name) and not needs_thread

    def _scope(self) -> str:
        """A response with no id is known by its content, and only within this user turn."""
        turn = self._turn
        if turn.id:
            return f"response {printable(turn.id)}"
        content = [turn.text, *(printable([c.id, c.name, c.args], 12_000) for c in turn.calls)]
        digest = self._runtime.store.keys.digest(printable(content, 10**7).encode())
        return f"session {self._session.identity.session} {self._progress.turn} {digest}"


def _limit_reached(progress: Progress, limits: Limits) -> tuple[str, str] | None:
    """Return the name of the limit that stops the run, and a sentence about it."""
    if (outer := running_call.get(None)) and outer.abandoned:
        return "abandoned", "The tool that this run is inside has timed out or was cancelled."
    if progress.repeats >= limits.repeats:
        return "repeats", (
            f"The model made the same call {limits.repeats} times in a row, with the same result."
        )
    if progress.steps >= limits.steps:
        return "steps", f"The limit of {limits.steps} steps for one user turn is reached."
    return None
