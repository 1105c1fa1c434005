"""A session as frameworks meet it: tools to offer, replies to count, calls to make or to park."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gateway.adapters import billing
from gateway.adapters.frameworks.handler import Live, live
from gateway.adapters.frameworks.metering import Metering
from gateway.adapters.frameworks.step import Step
from gateway.adapters.frameworks.tools import Brought, adopt
from gateway.adapters.prices import PriceList, UnknownPrice
from gateway.adapters.wire import Json, Usage
from gateway.approval.request import Answer, Request
from gateway.approval.stored import as_request
from gateway.base.caller import Caller
from gateway.base.diagnostics import log
from gateway.base.errors import ApprovalError, NotCounted, StoreError
from gateway.base.jsonvalue import dump_text
from gateway.core import wording
from gateway.core.types import Result
from gateway.policy import evaluate, schemas
from gateway.policy.compiled import ToolPolicy
from gateway.runtime.evaluation import Assessment
from gateway.runtime.life import CallLife
from gateway.runtime.messages import ReplayKey, ToolCall, Turn
from gateway.runtime.session import RuntimeSession
from gateway.runtime.threads import in_thread
from gateway.runtime.turns import check_limits
from gateway.store.log import new_id

T = TypeVar("T")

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
    stop: str | None = None  # how that reply ended, for a process that did not hear it


class Guard:
    def __init__(self, session: RuntimeSession) -> None:
        self.session, self._runtime = session, session.runtime
        self.unadopted: list[Brought] = []  # from `wrap`, until one of them is called
        self.wrapped: set[str] = set()  # the names of all from `wrap`
        self._steps: deque[Step] = deque(maxlen=_STEPS_KEPT)
        self._warned: set[str] = set()

    def take_on(self, tools: Sequence[Brought]) -> dict[str, ToolPolicy]:
        """Those of these tools that the session may call, by name."""
        adopt(self._runtime, tools)
        policy, names = self._runtime.policy, {tool.name for tool in tools}
        for name in sorted(names - policy.file.tools.keys()):
            self._warn(f"The policy does not list the tool `{name}`, so calls to it are denied.")
        callable_tools = evaluate.callable_tools(policy, self.session.identity)
        return {tool.name: tool for tool in callable_tools if tool.name in names}

    def begin_run(self) -> None:
        """The user has spoken, unless this is a sub-agent."""
        if not billing.is_sub_agent(self.session):
            self._count_steps()
            self.session.new_turn()

    def before_request(self) -> None:
        """Raises LimitReached if the model may not be asked again."""
        self._count_steps()
        check_limits(self._runtime, self.session.identity)
        self.session.models.check()

    def charge(
        self,
        model: str,
        response_id: str | None,
        counts: Mapping[str, int],
        metering: Metering | None,
    ) -> None:
        """`counts` are named as in `Usage`."""
        models = self.session.models
        known = billing.was_metered(self.session, response_id, counts)
        if known or (metering and metering.replies):
            return
        if not any(counts.values()):
            if models.capped:
                PriceList(models.prices).require_usage(model)
                self._warn(f"`{model}` reports no usage, so it can't count towards the budget.")
            return
        use = PriceList(models.prices).use({"model": model}, [Usage(counts)], new_id())
        if use.cost is None and models.capped:
            raise UnknownPrice(use.model)
        models.charge(use)

    def hear(
        self, calls: Sequence[Call], stop: str | None, text: str, metering: Metering | None = None
    ) -> None:
        """A new reply. `stop` is the provider's or the framework's word for how it ended."""
        state: Any = _UNFINISHED.get(str(stop).lower()) or ("calls" if calls else "final")
        seen = metering.replies[-1] if metering and metering.replies else None
        if seen and seen.state not in ("calls", "final"):
            state, stop = seen.state, seen.stop
        step = Step(self.session, Turn(None, state, stop or state, tuple(calls), text))
        if calls:
            self._steps.append(step)

    def call(self, call: Call, own: Live | None, caller: Caller, wait: bool) -> Result:
        """`own` is what runs if the policy leaves the tool in the host."""
        step, token = self._step_of(call), live.set({call.name: own} if own else {})
        try:
            if step is None:
                return self._life(call, None).live(caller, wait)
            step.enter(call.id, caller)
            life = self._life(call, step)
            step.unused_ids.discard(call.id)
            result = life.live(caller, wait)
            step.ended(life, result)
            return result
        finally:
            live.reset(token)
            if step:
                step.leave(call.id)

    async def acall(self, call: Call, own: Live | None, wait: bool) -> Result:
        return await in_thread(lambda caller: self.call(call, own, caller, wait))

    def refuse(self, call: Call) -> Result:
        """Record a call that the agent can't make, even if another agent of the session could."""
        who, step = self.session.identity, self._step_of(call)
        trial = Assessment(self._runtime, who, call.name, call.args)
        trial.judge(self._runtime.current_policy())
        missing = f"This agent has no tool `{trial.tool_name}`."
        refusal = trial.refusal or evaluate.Refusal("denied", "allowlist", missing)
        origin = ReplayKey(None, evaluate.printable(call.id))
        life = CallLife(self._runtime, who, call.name, call.args, origin, refusal)
        result = life.live(Caller(), wait=False)
        if step:
            step.ended(life, result)
            step.leave(call.id)
        return result

    def park(self, call: Call, *, ask: bool = True) -> str | None:
        """The id of the request that this call has or had. With `ask`, one is opened if needed."""
        step = self._step_of(call)
        try:
            id = self._life(call, step).park(ask=ask)
        except StoreError:
            return None  # the call itself will meet the same error, and answer with it
        if step and id:
            step.unused_ids.discard(call.id)
            step.leave(call.id)
        return id

    def is_open(self, id: str | None) -> bool:
        return id is not None and self._runtime.approvals.is_open(id)

    def request(self, id: str) -> Request | None:
        stored = self._runtime.store.requests.find(id)
        return as_request(stored) if stored and stored.details else None

    def answer(self, id: str, answer: Answer) -> bool:
        """False if it had expired, another answer came first, or this one does not count."""
        try:
            self._runtime.approvals.answer(id, answer)
        except NotCounted as error:
            log("warning", f"{error} The request {id} still waits.")
            return False
        except ApprovalError as error:
            if not self.is_open(id):
                return False
            log("error", f"The answer to {id} can't be used: {error}")
            refusal = Answer(False, reason="The answer could not be used.", by=answer.by)
            return self.answer(id, refusal)
        return True

    def decline(self, call: Call, reason: str | None, by: str) -> None:
        """A person said no in the framework, which therefore never makes the call."""
        id = self.park(call, ask=False)
        request = self.request(id) if id else None
        if id is None or request is None:
            return
        self.answer(id, Answer(False, reason=reason, by=by))
        stored = self._runtime.store.requests.find(id)
        if stored and stored.state != "approved":
            self.call(call, None, Caller(), wait=False)

    def _life(self, call: Call, step: Step | None) -> CallLife:
        who = self.session.identity
        scope = f"response {call.response}" if call.response else f"session {who.session}"
        # Local models reuse ids, so a call in a reply that was just heard is never a replay.
        fresh = step is not None and call.id in step.unused_ids
        origin = ReplayKey(evaluate.printable(scope, 300), evaluate.printable(call.id), fresh)
        if not call.id:
            origin = origin._replace(call_id=new_id())
        if step:
            return step.life.life(call, origin)
        return CallLife(self._runtime, who, call.name, call.args, origin)

    def _step_of(self, call: Call) -> Step | None:
        step = next((step for step in reversed(list(self._steps)) if call.id in step.ids), None)
        if step is None and str(call.stop).lower() in _UNFINISHED:
            self.hear([call], call.stop, "")
            return self._step_of(call)
        return step

    def _count_steps(self) -> None:
        for step in list(self._steps):
            step.count()

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log("warning", warning)


async def aside(work: Callable[[], T]) -> T:
    """Keeps the store's waits off the event loop."""
    return await in_thread(lambda _: work())


def is_narrowed(tool: ToolPolicy) -> bool:
    return bool(tool.bind or tool.entry.schema_)


def narrowed(tool: ToolPolicy, schema: Mapping[str, Any]) -> Json | None:
    """A framework's schema with the policy's `schema` and `bind` applied; None if it has none."""
    if not is_narrowed(tool):
        return None
    offered: Json = schemas.offered(dict(schema), tool.entry.schema_ or {}, tool.bind)
    return offered


def data_or_text(result: Result) -> Any:
    """The value, unless the model must read more or less than that."""
    whole = (wording.NO_OUTPUT, dump_text(result.value))
    return result.value if result.ok and result.content in whole else result.content
