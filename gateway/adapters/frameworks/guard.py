"""A session as frameworks use it: tools to offer, replies to count, and calls to make."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from gateway.adapters import billing
from gateway.adapters.frameworks.handler import HostCall, host_calls
from gateway.adapters.frameworks.tools import ToolSpec, adopt
from gateway.adapters.meter import Metering
from gateway.adapters.wire import Json, Usage
from gateway.approval.request import Answer, FailedAnswer, Request
from gateway.approval.stored import as_request
from gateway.base import diagnostics
from gateway.base.caller import Caller, Event, async_caller, run_blocking
from gateway.base.errors import ApprovalError, NotCounted, StoreError
from gateway.base.jsonvalue import dump_text
from gateway.core.refusals import Code, Refusal
from gateway.policy import evaluate, schemas
from gateway.policy.arguments import Frozen
from gateway.policy.compiled import ToolPolicy
from gateway.runtime import host, turns
from gateway.runtime.messages import NO_WAIT, WAIT, CallOptions, Receipt, ReplayKey, ToolCall, Turn
from gateway.runtime.session import RuntimeSession
from gateway.store.log import new_id

T = TypeVar("T")

# How long a call waits for an earlier call to arrive. The framework may never make that call.
_LONGEST_GAP = 1.0
_STEPS_KEPT = 64
_UNFINISHED: dict[str, Any] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "incomplete"), "cut_short"),
    **dict.fromkeys(("model_context_window_exceeded", "server_timeout"), "cut_short"),
    **dict.fromkeys(("refusal", "content_filter", "safety", "error", "failed"), "refused"),
    **dict.fromkeys(("schema_enforcement_failed", "guardrail_intervened"), "refused"),
    **dict.fromkeys(("pause_turn", "compaction"), "paused"),
}


@dataclass(frozen=True)
class Call(ToolCall):
    response: str | None = None  # an id of the reply that made it, the same in every process
    stop: str | None = None  # how that reply ended, for a process that did not see the reply


class Guard:
    """Its plain methods may block on the store, so async code calls them through `offload`."""

    def __init__(self, session: RuntimeSession) -> None:
        self.session, self._runtime = session, session.runtime
        self.unadopted: list[ToolSpec] = []  # from `wrap`, until one of them is called
        self.wrapped: set[str] = set()  # the names of all tools from `wrap`
        self._steps: deque[_Step] = deque(maxlen=_STEPS_KEPT)

    async def offload(self, work: Callable[..., T], *arguments: Any) -> T:
        return await on_loop(self.run_store_work, partial(work, *arguments))

    async def run_store_work(self, work: Callable[[], T], caller: Caller) -> T:
        return await self._runtime.store.offload(caller, work)

    def adopt(self, tools: Sequence[ToolSpec]) -> dict[str, ToolPolicy]:
        """Adopt an agent's tools. Returns, by name, the ones that the session may call."""
        adopt(self.session, tools)
        policy, names = self._runtime.policy, {tool.name for tool in tools}
        self._runtime.loader.warn_once(
            f"The policy does not list the tool `{name}`, so calls to it are denied."
            for name in sorted(names - policy.file.tools.keys())
        )
        callable_tools = evaluate.callable_tools(policy, self.session.identity)
        return {tool.name: tool for tool in callable_tools if tool.name in names}

    def begin_run(self) -> None:
        """Start a new user turn, unless this run is a sub-agent's."""
        if not billing.is_sub_agent(self.session):
            self._count_steps()
            self.session.new_turn()

    def before_request(self) -> None:
        """Raise LimitReached if the model may not be asked again."""
        self._count_steps()
        turns.check_limits(self.session)
        self.session.models.check()

    def charge(
        self, model: str, id: str | None, counts: Mapping[str, int], metering: Metering | None
    ) -> None:
        """Charge a response, unless the meter has. `counts` are named as in `Usage`."""
        if not (billing.was_metered(self.session, id, counts) or (metering and metering.replies)):
            parts = [Usage(counts)] if any(counts.values()) else []
            billing.charge_response(self.session, {"model": model}, None, parts)

    def record_reply(
        self, calls: Sequence[Call], stop: str | None, text: str, metering: Metering | None = None
    ) -> None:
        """`stop` is the provider's or the framework's word for how the reply ended."""
        state: Any = _UNFINISHED.get(str(stop).lower()) or ("calls" if calls else "final")
        seen = metering.replies[-1] if metering and metering.replies else None
        if seen and seen.state not in ("calls", "final"):
            state, stop = seen.state, seen.stop
        step = _Step(self.session, Turn(None, state, stop or state, tuple(calls), text))
        if calls:
            self._steps.append(step)

    def read(self, name: str, args: Any) -> tuple[ToolPolicy, dict[str, Any], Frozen]:
        """Return the tool, and its arguments as sent and as converted. Raises PolicyRefusal."""
        policy, who = self._runtime.policy, self.session.identity
        sent, tool = evaluate.parse_arguments(policy, args), evaluate.find_tool(policy, who, name)
        bound = evaluate.bind(policy, who, self.session.memory(), tool)
        return tool, sent, evaluate.freeze(tool, sent, bound)

    async def call(self, call: Call, own: HostCall | None, wait: bool, caller: Caller) -> Receipt:
        """`own` is what runs if the policy leaves the tool in the host."""
        step = await self._step_of(call, caller)
        token, receipt = host_calls.set({call.name: own} if own else {}), None
        try:
            key, options = self._key_and_options(call, step, WAIT if wait else NO_WAIT)
            if step:
                await step.enter(call.id, caller)
            receipt = await self.session.submit(call.name, call.args, caller, key, options)
            return receipt
        finally:
            host_calls.reset(token)
            if step:
                step.leave(call.id, receipt)

    async def refuse(self, call: Call, caller: Caller) -> Receipt:
        """Record a call that the agent can't make, even if another agent of the session could."""
        try:
            tool = (await host.on_thread(caller, partial(self.read, call.name, call.args)))[0]
            refusal = Refusal(Code.TOOL_NOT_OFFERED, "allowlist", {"tool": tool.name})
        except evaluate.PolicyRefusal as error:
            refusal = error.refusal
        key, options = (
            ReplayKey(None, evaluate.printable(call.id)),
            replace(NO_WAIT, refusal=refusal),
        )
        receipt = await self.session.submit(call.name, call.args, caller, key, options)
        if step := await self._step_of(call, caller):
            step.leave(call.id, receipt)
        return receipt

    async def find_request(self, call: Call, caller: Caller, *, opens: bool = False) -> str | None:
        """Return the id of the call's request. With `opens`, one is opened if the call needs it."""
        step, session = await self._step_of(call, caller), self.session
        key, options = self._key_and_options(call, step, NO_WAIT)
        try:
            id = await (
                session.request_approval(call.name, call.args, caller, key, options)
                if opens
                else session.find_request(call.name, call.args, caller, key)
            )
        except StoreError:
            return None  # the call itself will meet the same error, and answer with it
        if step and id:
            step.leave(call.id, None)
        return id

    async def request(self, id: str | None, caller: Caller) -> tuple[Request | None, bool]:
        """Return a request, unless its call has ended, and whether the request is open."""
        store = self._runtime.store

        def read() -> tuple[Request | None, bool]:
            stored = store.requests.find(id) if id else None
            if stored is None or not stored.details:
                return None, False
            return as_request(stored), store.requests.is_open(stored.id)

        return await store.read(caller, read)

    async def answer(self, id: str, answer: Answer, caller: Caller) -> None:
        """Store an answer that a person gave in the framework. An earlier answer wins."""
        approvals = self._runtime.approvals
        try:
            await self.run_store_work(partial(approvals.answer, id, answer), caller)
        except NotCounted as error:
            message = "{error} The request {request} still waits."
            diagnostics.warning("answer_not_counted", message, error=error, request=id)
        except ApprovalError as error:
            if (await self.request(id, caller))[1]:
                problem = f"The answer can't be used: {error}"
                refusal = FailedAnswer(False, reason=problem, by=answer.by)
                await self.answer(id, refusal, caller)

    async def decline(self, call: Call, id: str, answer: Answer, caller: Caller) -> None:
        """Store a rejection and end the call, since the framework will never make that call."""
        await self.answer(id, answer, caller)
        store = self._runtime.store
        stored = await store.read(caller, partial(store.requests.find, id))
        if stored and stored.details and stored.state != "approved":
            await self.call(call, None, False, caller)

    def _key_and_options(
        self, call: Call, step: _Step | None, options: CallOptions
    ) -> tuple[ReplayKey, CallOptions]:
        key = self.session.key_for(call.id or new_id(), call.response)
        if step is None:
            return key, options
        # Local models reuse ids, so a call in a reply that has just arrived is never a replay.
        return key._replace(is_new=call.id in step.unused_ids), step.turn.options_for(call, options)

    async def _step_of(self, call: Call, caller: Caller) -> _Step | None:
        step = next((step for step in reversed(list(self._steps)) if call.id in step.ids), None)
        if step is None and str(call.stop).lower() in _UNFINISHED:
            await self.run_store_work(partial(self.record_reply, [call], call.stop, ""), caller)
            return await self._step_of(call, caller)
        return step

    def _count_steps(self) -> None:
        for step in list(self._steps):
            step.count()


class _Step:
    """One reply of a model, whose calls a framework makes one by one and from any thread."""

    def __init__(self, session: RuntimeSession, turn: Turn) -> None:
        self.turn = run_blocking(turns.Step.begin(session, turn, Caller()))
        self.unused_ids = {call.id for call in turn.calls}
        self.ids = frozenset(self.unused_ids)
        tools = session.runtime.policy.by_any_name
        self._is_read = {
            c.id: tools[c.name].effect == "read" for c in turn.calls if c.name in tools
        }
        self._expected = set(self._is_read)
        self._running: list[str] = []
        self._receipts: list[Receipt] = []
        self._is_counted, self._lock, self._left = False, threading.Lock(), Event()

    async def enter(self, id: str, caller: Caller) -> None:
        """Wait for the calls before this one, unless both are reads. `leave` must follow."""
        ids = list(self._is_read)
        earlier = ids[: ids.index(id)] if id in ids else []
        ahead = {other for other in earlier if not (self._is_read[id] and self._is_read[other])}
        with self._lock:
            self.unused_ids.discard(id)
            self._running.append(id)
        has_timed_out = False
        while not caller.cancelled:
            with self._lock:
                left, is_behind = self._left, not ahead.isdisjoint(self._running)
                if not is_behind and (has_timed_out or not ahead & self._expected):
                    self._expected -= ahead
                    return
            has_timed_out = not await caller.wait(left, _LONGEST_GAP)

    def leave(self, id: str, receipt: Receipt | None) -> None:
        with self._lock:
            if id in self._running:
                self._running.remove(id)
            self._expected.discard(id)
            self.unused_ids.discard(id)
            if receipt and not self._is_counted:
                self._receipts.append(receipt)
            left, self._left = self._left, Event()
        left.set()

    def count(self) -> None:
        """Count the step once. A sub-agent's requests come while a call runs, and don't end it."""
        with self._lock:
            if self._is_counted or self._running:
                return
            self._is_counted, receipts, self._receipts = True, self._receipts, []
        run_blocking(self.turn.count(receipts, Caller()))


async def on_loop(function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Run a coroutine function, whose last parameter is a caller, for the current task."""
    with async_caller() as caller:
        return await function(*arguments, caller)


def narrowed(tool: ToolPolicy, schema: Mapping[str, Any]) -> Json | None:
    """Apply the policy's `schema` and `bind` to a framework's schema. None if it has neither."""
    if not (tool.bind or tool.entry.schema_):
        return None
    offered: Json = schemas.offered(dict(schema), tool.entry.schema_ or {}, tool.bind)
    return offered


def data_or_text(receipt: Receipt) -> Any:
    """Return the value, unless the model must read more or less than the value."""
    result = receipt.result
    is_plain = receipt.is_plain or result.content == dump_text(result.value)
    return result.value if result.ok and is_plain else result.content
