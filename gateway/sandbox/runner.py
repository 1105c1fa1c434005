"""Runs one attempt of one tool in a worker."""

from __future__ import annotations

import errno
import json
import math
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from gateway.base import diagnostics
from gateway.base.caller import Caller, run_blocking
from gateway.base.failure import Failure
from gateway.base.running import NO_PATHS, Blocked, CallInfo, Outcome, encode_result
from gateway.base.text import shorten
from gateway.sandbox import staleness, wire
from gateway.sandbox.denials import DENIED
from gateway.sandbox.permissions import MIB
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.snapshot import Snapshot
from gateway.sandbox.startup import GAVE_UP, NotReady
from gateway.sandbox.variables import Binding
from gateway.sandbox.worker_client import (
    CANCELLED,
    DIED,
    NOT_A_RESULT,
    TIMED_OUT,
    WorkerClient,
    strings,
)

_WHY_ENDED = {
    "timeout": "a call ran past its deadline",
    "cancelled": "a call was cancelled",
    "crashed": "a call crashed",
}


@dataclass
class SharedVariables:
    """Variables that tools in different pools use. Each of those pools has its own copy."""

    parts: set[int] = field(default_factory=set)
    writers: dict[int, tuple[WorkerPool, str]] = field(default_factory=dict)


@dataclass(eq=False)
class SandboxRunner:
    name: str
    index: int  # the tool's position in the snapshot
    isolation: str
    pool: WorkerPool
    snapshot: Snapshot
    host_variables: staleness.HostVariables
    imported_differently: list[Binding]
    sharing: SharedVariables
    owner: object  # keeps the Sandbox alive, because a dropped Sandbox closes itself
    _warned_session: str | None = None
    _warned_variables: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        permissions = self.pool.config.permissions
        self._warm = permissions.mode == "warm"
        bindings = self.host_variables.bindings
        self._shared = [binding for binding in bindings if binding.parts & self.sharing.parts]
        self._compare = not self._warm or permissions.workers > 1 or bool(self._shared)

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        try:
            packed, rich = self.snapshot.pack_arguments(arguments)
        except Exception as error:
            detail = f"its arguments can't be sent to its sandbox ({error})"
            return Outcome("not_started", detail=detail)
        identity = (call.id, call.session, call.idempotency_key, call.attempt)
        header = pickle.dumps((self.index, identity, rich, self._compare))
        request = wire.frame(wire.CALL, header + packed)
        try:
            worker, start_up = await self.pool.acquire(deadline, caller, call.paths)
        except NotReady as error:
            return Outcome("not_started", detail=str(error))
        if worker.calls and worker.session != call.session:
            worker.reset()  # what the last call's threads have printed or tried since is not ours
        worker.session = call.session
        reusable, why = False, "a call was interrupted"
        try:
            outcome = await self._attempt(worker, request, rich, deadline + start_up, caller)
            why = _WHY_ENDED.get(outcome.kind, "it had stopped")
            reusable = self._warm and not worker.ended
            self._add_output_and_denials(outcome, worker)
            outcome.notes = tuple(self._notes(outcome, worker, call))
            return outcome
        except BaseException:
            # An interrupted or dropped coroutine can't suspend again, so this wait blocks.
            run_blocking(worker.end(Caller()))
            raise
        finally:
            self.pool.release(worker, reusable=reusable, why=why)

    async def _attempt(
        self, worker: WorkerClient, request: bytes, rich: bool, deadline: float, caller: Caller
    ) -> Outcome:
        if caller.cancelled:
            return Outcome("not_started", detail=GAVE_UP)
        if not worker.send(request):
            await worker.end(caller)
            return Outcome("not_started", detail=worker.cause_of_death())
        worker.calls += 1
        with caller.on_cancel(worker.kill):
            kind, body = await worker.receive(deadline, caller)
        outcome = None
        if kind not in (DIED, TIMED_OUT, CANCELLED):
            # Only arguments of custom types can fail to load. Then the worker reports when it has
            # loaded them, and can't later claim that the tool never started.
            outcome = _read_reply(kind, body, could_be_unstarted=rich and not worker.started)
        leaves_something = (
            worker.forked or worker.scratch_used or worker.unfinished or not self.pool.brokered
        )
        must_end = outcome is None or caller.cancelled or worker.orphaned
        if must_end or (leaves_something and not self._warm):
            await worker.end(caller)
        if outcome is not None:
            return outcome
        if kind == TIMED_OUT:
            outcome = Outcome("timeout", detail="it ran past its deadline")
        elif kind == CANCELLED:
            outcome = Outcome("cancelled", detail="the caller gave up")
        else:
            cause = worker.cause_of_death() if kind == DIED else NOT_A_RESULT
            outcome = Outcome("crashed", detail=cause)
        outcome.still_running = worker.survivors
        return outcome

    def _add_output_and_denials(self, outcome: Outcome, worker: WorkerClient) -> None:
        outcome.output = worker.output()
        permissions = self.pool.config.permissions
        texts = [outcome.output]
        if failure := outcome.failure:
            texts.append(failure.message)
            if "builtins.MemoryError" in failure.types:
                worker.add_blocked(_over("use", permissions.memory, "of memory", "memory"))
            elif f"[Errno {errno.EFBIG}] {os.strerror(errno.EFBIG)}" in failure.message:
                worker.add_blocked(
                    _over("write", permissions.file_size, "to one file", "file_size")
                )
        elif worker.forked and outcome.kind == "returned":
            texts.append(encode_result(outcome.value).decode().replace("\\n", "\n"))
        seen = tuple(worker.blocked)
        for text in texts:
            if permissions.confine and DENIED in text:
                for blocked in worker.explainer.mentioned_in(text, seen):
                    worker.add_blocked(blocked)
        outcome.blocked = tuple(worker.blocked)
        for name in worker.missed_variables:
            self._warn_of_variable(name)

    def _warn_of_variable(self, name: str) -> None:
        """Warn the operator only. The model must not learn which variables the host has."""
        withheld = name in os.environ and name not in self.pool.config.env
        if withheld and name not in self._warned_variables and not name.startswith("GATEWAY_"):
            self._warned_variables.add(name)
            diagnostics.warning(
                "variable_not_granted",
                "`{tool}` looked for the variable {variable}, which its sandbox does not get. "
                "If the tool needs it, give it `env: [{variable}]`.",
                tool=self.name,
                variable=name,
            )

    def _notes(self, outcome: Outcome, worker: WorkerClient, call: CallInfo) -> list[str]:
        pool = self.pool
        notes: list[str] = []
        if outcome.kind == "not_started":
            return notes
        if why := pool.lost_memory.pop(call.paths, "") or pool.lost_memory.pop(NO_PATHS, ""):
            notes.append(staleness.restarted(why))
        if self._warm and worker.ended and worker.calls > 1:
            notes.append(staleness.LOST_NOW)
        if stale := self.host_variables.changed():
            notes.append(staleness.changed_in_host(stale))
        if self.imported_differently and call.session != self._warned_session:
            self._warned_session = call.session
            notes.append(staleness.imported_differently(self.imported_differently))
        if worker.unfinished and not self._warm:
            notes.append(staleness.CUT_SHORT)
        if worker.changed:
            notes += self._notes_on_changes(worker.changed)
        for binding in self._shared:
            writers = filter(None, map(self.sharing.writers.get, binding.parts))
            if writer := next((name for where, name in writers if where is not pool), None):
                notes.append(staleness.changed_elsewhere(binding, writer))
        return notes

    def _notes_on_changes(self, labels: list[str]) -> list[str]:
        # The model trusts the gateway's notes, so they never repeat text from a worker.
        changed = [binding for binding in self.host_variables.bindings if binding.label in labels]
        shown = changed or [Binding("a variable", {}, "")]
        if not self._warm:
            return [staleness.discarded(shown)]
        for binding in changed:
            for part in binding.parts & self.sharing.parts:
                self.sharing.writers[part] = (self.pool, self.name)
        return (
            [staleness.split_between_workers(shown)]
            if self.pool.config.permissions.workers > 1
            else []
        )


def _over(verb: str, limit: int, what: str, key: str) -> Blocked:
    return Blocked(
        f"{verb} more than {limit / MIB:g} MiB {what}", f"{key}: {math.ceil(2 * limit / MIB)}MiB"
    )


def _read_reply(kind: bytes, body: bytes, could_be_unstarted: bool) -> Outcome | None:
    """Parse a worker's reply. Returns None if the frame is not a valid reply."""
    try:
        if kind == wire.RETURNED:
            return _returned(body)
        if kind == wire.UNRETURNABLE:
            return Outcome("unreturnable", detail=shorten(body.decode(errors="replace"), 2000))
        if kind == wire.RAISED:
            return Outcome("raised", failure=_read_failure(body))
        if kind == wire.BAD_ARGUMENTS and could_be_unstarted:
            failure = _read_failure(body)
            cause = shorten(f"{failure.name}: {failure.message}", 300)
            return Outcome("not_started", detail=f"its arguments did not load ({cause})")
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return None


def _returned(body: bytes) -> Outcome:
    try:
        # Encode it again, because the parser reads 1e999 as infinity, which JSON does not have.
        return Outcome("returned", from_json(encode_result(from_json(body))))
    except ValueError as error:
        return Outcome("unreturnable", detail=f"its result can't be read as JSON ({error})")


def _read_failure(body: bytes) -> Failure:
    fields = json.loads(body)

    def text(value: str, limit: int) -> str:
        return shorten(value, limit).encode(errors="backslashreplace").decode()

    def names(key: str) -> tuple[str, ...]:
        return tuple(text(name, 200) for name in strings(fields[key])[:50])

    status, wait = fields["http_status"], fields["retry_after"]
    return Failure(
        types=names("types"),
        message=text(strings([fields["message"]])[0], 100_000),
        http_status=status if type(status) is int and 100 <= status <= 599 else None,
        retry_after=float(wait) if type(wait) in (int, float) and not math.isnan(wait) else None,
        nothing_changed=fields["nothing_changed"] is True,
        reason_types=names("reason_types"),
    )
