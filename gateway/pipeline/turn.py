"""One reply of a model: its calls in order, and the limits that stop a runaway loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any

from gateway.base import interrupts, threads
from gateway.base.caller import Caller
from gateway.base.errors import LimitReached, Pending, StoreError
from gateway.base.jsonvalue import canonical
from gateway.base.running import running_call
from gateway.pipeline import budgets, records
from gateway.pipeline.engine import Engine
from gateway.pipeline.life import CallLife, Origin
from gateway.pipeline.messages import Observer, Result, ToolCall, Turn, TurnOutcome
from gateway.policy.decide import Identity, Refusal, printable
from gateway.policy.model import Limits
from gateway.store.sessions import Progress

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


def end_user_turn(engine: Engine, identity: Identity) -> None:
    store, name, session = engine.store, engine.name, identity.session

    def write() -> None:
        store.sessions.advance(
            name, session, Progress(store.sessions.progress(name, session).turn + 1)
        )
        # A child's turns end inside its parent's, whose count of calls and refusals go on.
        store.counters.remove(budgets.calls_counter(name, session))
        store.effects.clear_rejections(session)

    store.write_eventually(write, identity.family)


def check_limits(engine: Engine, identity: Identity) -> None:
    """Raises LimitReached if this user turn may take no further step."""
    progress = engine.store.sessions.progress(engine.name, identity.session)
    if reached := _limit_reached(progress, engine.current().policy.file.limits):
        raise LimitReached(reached[1], reached[0])


class TurnLife:
    def __init__(
        self, engine: Engine, identity: Identity, caller: Caller, observer: Observer | None
    ) -> None:
        self._engine, self._identity, self._store = engine, identity, engine.store
        self._caller, self._observer = caller, observer

    def live(self, turn: Turn, *, wait: bool, fresh: bool) -> TurnOutcome:
        interrupts.hold(self._caller.cancel)
        try:
            return self._live(turn, wait, fresh)
        finally:
            interrupts.release()

    def _live(self, turn: Turn, wait: bool, fresh: bool) -> TurnOutcome:
        self.open(turn)
        scope = f"response {printable(turn.id)}" if turn.id else self._nameless(turn)
        lives = [self.life(call, Origin(scope, printable(call.id), fresh)) for call in turn.calls]
        results = self._answer(list(zip(turn.calls, lives, strict=True)), wait)
        if turn.state not in ("calls", "paused"):
            end_user_turn(self._engine, self._identity)
            return TurnOutcome(results)
        return self.close(lives, results)

    def open(self, turn: Turn) -> None:
        """Record the reply. A framework, which makes each call itself, then uses `life`."""
        try:
            self._limits = self._engine.current().policy.file.limits
            self._progress = self._store.sessions.progress(
                self._engine.name, self._identity.session
            )
        except StoreError:  # each call will meet the same error, and answer with it
            self._limits, self._progress = self._engine.latest.file.limits, Progress(0)
        self._refusal, self._lacks = None, turn.lacks
        if turn.state != "calls":
            self._refusal = Refusal("denied", "turn", _UNFINISHED[turn.state])
        elif reached := _limit_reached(self._progress, self._limits):
            self._refusal = Refusal("denied", f"limits.{reached[0]}", reached[1])
        self._store.write_eventually(
            lambda: records.turn(self._store, self._engine.latest, self._identity, turn),
            log_only=True,
        )

    def life(self, call: ToolCall, origin: Origin) -> CallLife:
        refusal = self._refusal
        if refusal is None and isinstance(call.name, str) and call.name in self._lacks:
            refusal = Refusal("denied", "allowlist", f"This agent has no tool `{call.name}`.")
        return CallLife(self._engine, self._identity, call.name, call.args, origin, refusal)

    def close(self, lives: Sequence[CallLife], results: list[Result]) -> TurnOutcome:
        """Count the step."""
        for life, result in zip(lives, results, strict=True):
            if life.replayed and result.id < self._engine.started:
                self._engine.warn([_HANDLED_BEFORE])
        if any(result.rule == "store" for result in results):
            return TurnOutcome(results, "store", "The run stopped: the store can't be written.")
        reached = _limit_reached(self._advance(self._progress, lives, results), self._limits)
        return TurnOutcome(results, *reached) if reached else TurnOutcome(results)

    def _nameless(self, turn: Turn) -> str:
        """With no id, a response is known by its content, and only within this user turn."""
        content = [turn.text, *(printable([c.id, c.name, c.args], 12_000) for c in turn.calls)]
        digest = self._store.keys.digest(printable(content, 10**7).encode())
        return f"session {self._identity.session} {self._progress.turn} {digest}"

    def _answer(self, calls: Sequence[tuple[ToolCall, CallLife]], wait: bool) -> list[Result]:
        """Neighbouring reads run together. Any other call waits for all that come before it."""
        results: list[Result] = []
        for are_reads, neighbours in itertools.groupby(calls, lambda pair: pair[1].is_read):
            group = list(neighbours)
            for batch in [group] if are_reads else [[pair] for pair in group]:
                answered = self._together(batch, wait)
                if waiting := [result.id for result in answered if result.status == "pending"]:
                    raise Pending(list(dict.fromkeys(waiting)))
                results += answered
        return results

    def _together(self, calls: Sequence[tuple[ToolCall, CallLife]], wait: bool) -> list[Result]:
        if len(calls) == 1:
            return [self._one(*calls[0], wait)]
        results: dict[int, Result] = {}
        queue = iter(list(enumerate(calls)))
        ended: SimpleQueue[BaseException | None] = SimpleQueue()

        def work() -> None:
            for index, (call, life) in queue:
                results[index] = self._one(call, life, wait)

        running = min(len(calls), _PARALLEL_READS)
        for _ in range(running):
            threads.start(work, lambda _, error: ended.put(error))
        errors = [ended.get() for _ in range(running)]
        if error := next(filter(None, errors), None):
            raise error
        return [results[index] for index in range(len(calls))]

    def _one(self, call: ToolCall, life: CallLife, wait: bool) -> Result:
        if self._observer:
            self._observer.started(call)
        result = life.live(self._caller, wait)
        if self._observer:
            self._observer.ended(call, result)
        return result

    def _advance(
        self, before: Progress, lives: Sequence[CallLife], results: Sequence[Result]
    ) -> Progress:
        store, name, session = self._store, self._engine.name, self._identity.session
        seen: list[Any] = [
            (life.signature, result.status, result.content)
            for life, result in zip(lives, results, strict=True)
            if not life.replayed
        ]
        distinct = sorted(map(list, set(seen)))
        signature = store.keys.digest(canonical(distinct)) if seen else ""
        after = [before._replace(steps=before.steps + 1)]

        def write() -> None:
            now = store.sessions.progress(name, session)
            now = now._replace(steps=now.steps + 1)
            if seen:
                repeats = 1 + (now.repeats if signature == now.repeated else 0)
                now = now._replace(repeated=signature, repeats=repeats)
            store.sessions.advance(name, session, now)
            after[0] = now

        store.write_eventually(write, self._identity.family)
        return after[0]


def _limit_reached(progress: Progress, limits: Limits) -> tuple[str, str] | None:
    if (outer := running_call.get(None)) and outer.abandoned:
        return "abandoned", "The tool that this run is inside has timed out or was cancelled."
    if progress.repeats >= limits.repeats:
        return "repeats", (
            f"The model made the same call {limits.repeats} times in a row, with the same result."
        )
    if progress.steps >= limits.steps:
        return "steps", f"The limit of {limits.steps} steps for one user turn is reached."
    return None
