"""A call that needs a person: asked through the client if it can, and never left to time out."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from gateway.approval.request import Answer
from gateway.approval.request import Request as Approval
from gateway.base import threads
from gateway.base.errors import ApprovalError, StoreError
from gateway.core.types import Result
from gateway.mcp.protocol import Message, member
from gateway.mcp.proxy.peer import POLL, Request
from gateway.mcp.waiting import Abandoned
from gateway.runtime.life import CallLife
from gateway.runtime.runtime import Runtime

KEY = "tool-gateway/approval"
_LONGEST_REST = 10.0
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


class Approving:
    def __init__(self, engine: Runtime, patience: float, store_option: str) -> None:
        self._desk, self._store = engine.approvals, engine.store
        self._patience, self._store_option = patience, store_option
        self._dialogs: dict[tuple[str, float], threading.Event] = {}

    def see_through(
        self,
        request: Request,
        life: CallLife,
        result: Result,
        park: Callable[[Approval, Message], object],
    ) -> Result | None:
        """None if the request has been answered with a question."""
        while not (request.dismissed or result.rule == "store"):
            with contextlib.suppress(ApprovalError):  # it has just been answered
                approval = self._desk.get(result.id)
                # Nobody can tell who is at the client, so its dialog can't speak for a name.
                may_ask = _has_forms(request) and not approval.quorum.needs_names
                question = _question(approval) if may_ask else None
                if question and request.stateless and not request.caller.cancelled:
                    park(approval, question)
                    return None
                if not self._wait(request, approval, self._dialog(request, approval, question)):
                    break
            cancelled = request.caller.cancelled
            result = life.live(request.caller, False)
            if result.status != "pending" or cancelled:
                return result
        return self._still_waiting(result)

    def take_answer(self, approval: Approval, reply: Message) -> bool:
        """Whether it was a yes or a no. Closing the dialog is neither."""
        from gateway.approval.prompt.user import os_user

        action, form = reply.get("action"), member(reply, "content")
        if action not in ("accept", "decline"):
            return False
        approved = action == "accept" and form.get("approve") is True
        reason = form["reason"] if type(form.get("reason")) is str and not approved else None
        answer = Answer(approved, reason=reason or None, by=f"{os_user()} (MCP client)")
        with contextlib.suppress(ApprovalError):  # another answer came first
            self._desk.answer(approval.id, answer, shown=approval)
        return True

    def _still_waiting(self, result: Result) -> Result:
        command = f"gateway approvals approve {result.id}{self._store_option}"
        step = (
            f"Ask the user to answer it; they can run `{command}`, which you must not run yourself."
        )
        with contextlib.suppress(ApprovalError, StoreError):
            if (quorum := self._desk.get(result.id).quorum).needs_names:
                step = f"Tell the user that the request {result.id} needs the approval of {quorum}."
        return result._replace(
            content=f"{result.content} {step} Then send the identical call again: it joins this "
            "request, and runs at most once."
        )

    def _wait(self, request: Request, approval: Approval, dismissed: threading.Event) -> bool:
        """Whether the pipeline has something to act on."""
        woken, watch = threading.Event(), self._store.watch
        news = watch.subscribe(lambda ids: woken.set() if approval.id in ids else None)
        with news, request.caller.on_cancel(woken.set):
            while self._desk.is_open(approval.id) and not request.caller.cancelled:
                # Expiry is not announced.
                left = min(approval.expires - self._store.now(), _LONGEST_REST)
                look_again = time.monotonic() + left
                while True:
                    out_of_time = time.monotonic() > request.arrived + self._patience
                    if out_of_time or dismissed.is_set() or request.peer.gone:
                        return not self._desk.is_open(approval.id)
                    if woken.wait(POLL) or time.monotonic() > look_again:
                        break
                woken.clear()
        return True

    def _dialog(
        self, request: Request, approval: Approval, question: Message | None
    ) -> threading.Event:
        """It outlives the request, so a slow answer counts and a repeat opens no second one."""
        key, dismissed = (approval.id, approval.created), threading.Event()
        if question is None:
            return dismissed
        if (shown := self._dialogs.setdefault(key, dismissed)) is not dismissed:
            return shown

        def converse() -> None:
            with contextlib.suppress(Abandoned):
                reply = request.peer.ask(
                    request.channel, question, lambda: self._desk.is_open(key[0])
                )
                if "result" in reply and not self.take_answer(approval, member(reply, "result")):
                    dismissed.set()

        threads.start(converse, lambda *_: self._dialogs.pop(key))
        return dismissed


def _has_forms(request: Request) -> bool:
    modes = request.capabilities.get("elicitation")
    return type(modes) is dict and ("form" in modes or "url" not in modes)


def _question(approval: Approval) -> Message | None:
    from gateway.approval.prompt import card

    text = "The gateway asks whether this call may run."
    for row in card.call(approval, 100):
        text += f"\n{row.text}"
        if len(text) > _LONGEST_CARD:
            return None
    return {"method": "elicitation/create", "params": {"message": text, "requestedSchema": _FORM}}
