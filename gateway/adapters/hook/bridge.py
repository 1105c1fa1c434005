"""Hook events, translated for the runtime. The command hook and the Agent SDK share this."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from gateway.adapters.hook import catalog, reports
from gateway.adapters.hook.client_call import CLIENT, ClientCall, ClientRunner, decision
from gateway.adapters.wire import Json, text_of
from gateway.base import diagnostics
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError
from gateway.core.refusals import Code, Refusal
from gateway.policy.evaluate import printable
from gateway.runtime.messages import WAIT, CallOptions, ReplayKey
from gateway.runtime.session import RuntimeSession

_RECORD_SECONDS = 20
# Claude Code also submits prompts of its own, such as a sub-agent's <task-notification>.
_ENVELOPE = re.compile(r"<[a-z]+-[a-z-]+[ >]")
# What the model schedules with these comes back as a prompt, which may look like any other.
_SCHEDULERS = {"CronCreate", "ScheduleWakeup"}


class BadEvent(GatewayError):
    """The hook's input is not what Claude Code sends."""


def check_call(event: Json) -> None:
    for key in ("session_id", "tool_name", "cwd"):
        if not text_of(event.get(key)):
            raise BadEvent(f"The hook's input has no `{key}`.")
    if not os.path.isabs(event["cwd"]):
        raise BadEvent("The `cwd` in the hook's input is not an absolute path.")
    if not isinstance(event.get("tool_input"), dict):
        raise BadEvent("The `tool_input` in the hook's input is not an object.")


async def _submit(session: RuntimeSession, call: ClientCall, options: CallOptions) -> Json:
    """Return the hook's answer for a call that Claude Code was not told to run."""
    policy = await session.runtime.store.offload(call.caller, session.runtime.current_policy)
    tool = policy.by_any_name.get(call.tool)
    if tool and not options.refusal and not isinstance(tool.tool.runner, ClientRunner):
        # The policy's entry is for one of the gateway's own tools, and Claude Code means another.
        refusal = Refusal(Code.OTHER_TOOL, "allowlist", {"tool": tool.name})
        options = dataclasses.replace(options, refusal=refusal)
    # Claude Code runs whatever is let through, so a stored result can't stand in for a call.
    key = ReplayKey(None, printable(call.id)) if call.id else None
    arguments = catalog.as_it_is_read(call.tool, call.arguments)
    result = (await session.submit(call.tool, arguments, call.caller, key, options)).result
    if result.status == "pending":
        return decision("defer")
    if result.status in ("ok", "error", "unknown"):
        return decision("deny", f"This very call has run already. {result.content}")
    return decision("deny", result.content)


def note_prompt(session: RuntimeSession, event: Json) -> None:
    """Handle UserPromptSubmit. A prompt that the agent made renews no limit and is not trusted."""
    prompt, source = text_of(event.get("prompt")), event.get("source")
    if source not in (None, "user", "sdk") or _ENVELOPE.search(prompt):
        session.taint(CLIENT, prompt)
        return
    session.new_turn()
    if source or _SCHEDULERS.isdisjoint(session.runtime.policy.tools):
        session.trust(prompt)


class Bridge:
    """The calls between their PreToolUse event and their end."""

    def __init__(self) -> None:
        self._calls: dict[ClientCall, list[object]] = {}  # each list keeps the call's task alive

    def calls(self) -> list[ClientCall]:
        return list(self._calls)

    def begin(
        self,
        session: RuntimeSession,
        event: Json,
        context: Mapping[str, Any],
        caller: Caller,
        options: CallOptions = WAIT,
    ) -> ClientCall:
        """Start on a PreToolUse event: as a task for an async caller, and else on a thread."""
        call, who = ClientCall(event, caller), session.identity
        who = dataclasses.replace(who, context={**context, **who.context}, folder=event["cwd"])
        options = dataclasses.replace(options, client_runner=call)

        def submit() -> Any:
            submission = _submit(RuntimeSession(session.runtime, who), call, options)
            return submission if caller.is_async else run_blocking(submission)

        def ended(answer: Json, error: BaseException | None) -> None:
            del self._calls[call]
            if error is not None:
                message = "A hooked call failed in the gateway: {error}"
                diagnostics.error("hook_call_failed", message, error=repr(error))
                answer = decision("deny", f"Nothing ran. The gateway failed: {error!r}")
            if not call.answer.done():
                call.answer.set_result(answer)
            call.recorded.set()

        task = self._calls[call] = []
        try:
            task.append(caller.start(submit, ended, None, caller.is_async))
        except RuntimeError as error:
            ended({}, error)
        return call

    async def observe(self, event: Json, caller: Caller) -> None:
        """Settle the calls that any other event tells of. Returns once they are recorded."""
        session = event.get("session_id")
        running = [call for call in self.calls() if call.session == session and call.answer.done()]
        for call in await caller.offload(lambda: reports.deliver(event, running)):
            await caller.wait(call.recorded, _RECORD_SECONDS)

    def abandon(self) -> None:
        """Withdraw the calls that wait for a person, and record the running ones as unknown."""
        calls = self.calls()
        for call in calls:
            call.caller.cancel()
        for call in calls:
            run_blocking(Caller().wait(call.recorded, _RECORD_SECONDS))
