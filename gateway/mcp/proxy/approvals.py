"""Asks for approval through the client's own dialog, which MCP calls elicitation."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Coroutine
from functools import partial
from typing import Any

from gateway.approval.request import Answer
from gateway.approval.request import Request as Approval
from gateway.base.caller import Caller, Event, subscribe, unsubscribe
from gateway.base.errors import ApprovalError, StoreError
from gateway.core.types import Result
from gateway.mcp.protocol import Message, member
from gateway.mcp.proxy.calls import SEND_AGAIN, Calls, Submit
from gateway.mcp.proxy.peer import Request
from gateway.mcp.waiting import Abandoned, start_job
from gateway.runtime.messages import NO_WAIT, CallOptions, Receipt
from gateway.runtime.session import RuntimeSession

KEY = "tool-gateway/approval"
# A dialog may cut a longer text short, and nobody should approve what they can't see.
_LONGEST_CARD = 20_000
_FORM = {
    "type": "object",
    "properties": {
        "approve": {"type": "boolean", "title": "Run this call", "default": False},
        "reason": {"type": "string", "title": "If not, what to tell the model"},
    },
    "required": ["approve"],
}


class InteractiveCalls(Calls):
    """Calls from a client that has a person in front of it.

    After `patience` seconds with no answer, the model is told how the request can be answered.
    """

    def __init__(self, session: RuntimeSession, patience: float) -> None:
        super().__init__(session)
        self._patience, self._approvals = patience, session.runtime.approvals
        self._dialogs: dict[tuple[str, float], Event] = {}  # set if closed with no answer

    async def _run(self, request: Request, submit: Submit) -> Result | None:
        subscriptions: list[tuple[list[Event], Any]] = []

        def ask(approval: Approval, stop_waiting: Event) -> None:
            reasons_to_stop = [request.peer.gone]
            if question := _question(request, approval):
                if request.stateless:
                    stop_waiting.set()
                else:
                    reasons_to_stop.append(self._open_dialog(request, approval, question))
            subscriptions.append((reasons_to_stop, stop_waiting.set))
            if subscribe(*subscriptions[-1]):
                stop_waiting.set()

        try:
            receipt = await submit(request.caller, options=CallOptions(self._patience, ask))
        finally:
            for subscription in subscriptions:
                unsubscribe(*subscription)
        if (result := receipt.result).status != "pending" or request.caller.cancelled:
            return result
        approval = None
        with contextlib.suppress(ApprovalError, StoreError):  # it may just have been answered
            approval = await request.caller.offload(partial(self._approvals.get, result.id))
        if approval and (question := _question(request, approval)):
            if request.stateless:
                self._suspended.suspend(request, {KEY: question}, partial(self._resume, approval))
                return None
            if not subscriptions:  # the call's patience ran out before it reached the person
                self._open_dialog(request, approval, question)
        return result._replace(content=f"{result.content} {self._advice(result.id, approval)}")

    def _resume(self, approval: Approval, repeat: Request) -> Coroutine[Any, Any, None]:
        """Take the answer that a stateless client sends with its repeat of the call."""
        # This answer is for the gateway, and must not reach the server.
        answer = _answer_in(member(repeat.params.pop("inputResponses", None), KEY))
        repeat.dismissed = answer is None

        async def submit(caller: Caller, *, options: CallOptions) -> Receipt:
            if answer:
                await self._record(approval, answer, caller)
            return await self.session.resume(approval.id, caller, options if answer else NO_WAIT)

        return self._answer(repeat, submit)

    def _open_dialog(self, request: Request, approval: Approval, question: Message) -> Event:
        """Show the question once. Return an event that is set if the dialog is dismissed.

        The dialog outlives the request. So a slow answer counts, and a repeat opens no second one.
        """
        key = (approval.id, approval.created)
        if key in self._dialogs:
            return self._dialogs[key]
        dismissed = self._dialogs[key] = Event()

        async def ask(caller: Caller) -> None:
            with contextlib.suppress(Abandoned, StoreError):
                body = await request.peer.ask(request.channel, {KEY: question}, math.inf, caller)
                if answer := _answer_in(member(body[KEY], "result")):
                    await self._record(approval, answer, caller)
                elif "result" in body[KEY]:
                    dismissed.set()
            del self._dialogs[key]
            caller.cancel()

        async def close_if_answered_elsewhere(caller: Caller) -> None:
            waiter = self.session.runtime.approval_waiter
            await waiter.wait(approval, caller, math.inf, lambda *_: None)
            caller.cancel()

        async def converse(caller: Caller) -> None:
            await caller.gather(
                [partial(ask, caller), partial(close_if_answered_elsewhere, caller)]
            )

        start_job(converse, loop=request.caller.loop)
        return dismissed

    async def _record(self, approval: Approval, answer: Answer, caller: Caller) -> None:
        with contextlib.suppress(ApprovalError):  # another answer came first
            await caller.offload(
                lambda: self._approvals.answer(approval.id, answer, shown=approval)
            )

    def _advice(self, id: str, approval: Approval | None) -> str:
        if approval and approval.quorum.needs_names:
            step = f"Tell the user that the request {id} needs the approval of {approval.quorum}."
        else:
            assert self.session.runtime.upstreams is not None
            command = f"gateway approvals approve {id}{self.session.runtime.upstreams.store_option}"
            step = (
                f"Ask the user to answer it; they can run `{command}`, which you must not run "
                "yourself."
            )
        return f"{step} {SEND_AGAIN}"


def _question(request: Request, approval: Approval) -> Message | None:
    """Return the dialog for this approval, or None if the client must not be asked."""
    from gateway.approval.prompt import card

    modes = request.capabilities.get("elicitation")
    has_forms = type(modes) is dict and ("form" in modes or "url" not in modes)
    # Nobody can tell who is at the client, so its dialog can't stand for a named approver.
    if request.dismissed or not has_forms or approval.quorum.needs_names:
        return None
    text = "The gateway asks whether this call may run."
    for row in card.call(approval, 100):
        text += f"\n{row.text}"
        if len(text) > _LONGEST_CARD:
            return None
    return {"method": "elicitation/create", "params": {"message": text, "requestedSchema": _FORM}}


def _answer_in(reply: Message) -> Answer | None:
    """Read the result of a dialog. Closing the dialog is neither a yes nor a no."""
    from gateway.approval.prompt.user import os_user

    action, form = reply.get("action"), member(reply, "content")
    if action not in ("accept", "decline"):
        return None
    approved = action == "accept" and form.get("approve") is True
    reason = form["reason"] if type(form.get("reason")) is str and not approved else None
    return Answer(approved, reason=reason or None, by=f"{os_user()} (MCP client)")
