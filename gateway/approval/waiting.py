"""Waiting for the first answer to a request, from the approver or from the store."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from gateway.approval.desk import Approvals
from gateway.approval.request import Answer, Approver, Request
from gateway.base import clock, threads
from gateway.base.caller import Caller
from gateway.base.diagnostics import log
from gateway.base.errors import ApprovalError, NotCounted, StoreError
from gateway.base.forks import on_fork
from gateway.store import Store

_LONGEST_REST = 10.0
_TEST_CLOCK_POLL = 0.1
_FAULT_PAUSE = 1.0
_PROMPT_CLEAN_UP = 1.0


class Waiting:
    def __init__(
        self, store: Store, desk: Approvals, approver: Approver | None, answer_hint: str
    ) -> None:
        self._store, self._desk, self._approver, self._hint = store, desk, approver, answer_hint
        self._asking: dict[tuple[str, float], object] = {}
        on_fork(self, lambda waiting: waiting._asking.clear())

    def until_answered(self, request: Request, caller: Caller) -> None:
        """Returns once the request is no longer open, or the caller has left."""
        woken = threading.Event()
        # Callers that joined one request share one prompt.
        key, token = (request.id, request.created), object()
        stop_asking: Callable[[], object] = _nothing
        news = self._store.watch.subscribe(lambda ids: woken.set() if request.id in ids else None)
        try:
            with news, caller.on_cancel(woken.set):
                while not caller.cancelled and (rest := self._rest(request)):
                    if key not in self._asking and self._asking.setdefault(key, token) is token:
                        stop_asking = self._ask(request, caller)
                    woken.wait(rest)
                    woken.clear()
        finally:
            request.closed.set()
            stop_asking()
            if self._asking.get(key) is token:
                del self._asking[key]
                self._store.watch.tell({request.id})  # one who joined takes over the prompt

    def _rest(self, request: Request) -> float:
        """How long to wait for news. Nothing, once the request is no longer open."""
        longest = _TEST_CLOCK_POLL if clock.override.get() else _LONGEST_REST
        try:
            if not self._desk.is_open(request.id):
                return 0.0
        except StoreError:
            return min(max(request.expires - self._store.now(), 0.0), _FAULT_PAUSE)
        return min(max(request.expires - self._store.now(), 0.001), longest)

    def _ask(self, request: Request, caller: Caller) -> Callable[[], object]:
        if self._approver is not None:
            return self._ask_hosts_approver(self._approver, request, caller)
        from gateway.approval.prompt import default_approver

        prompt = default_approver()
        if prompt is None:
            self._say_it_waits(request)
            return _nothing
        ended = threading.Event()

        def done(answer: Any, error: BaseException | None) -> None:
            ended.set()
            if isinstance(answer, Answer):
                self._deliver(request, answer)
            elif not request.closed.is_set():
                if error is not None:
                    log("error", f"The approval prompt failed: {error!r}.")
                self._say_it_waits(request)

        threads.start(lambda: prompt(request), done)
        # The prompt must hand the terminal back before the caller prints or exits.
        return lambda: ended.wait(_PROMPT_CLEAN_UP)

    def _ask_hosts_approver(
        self, approver: Approver, request: Request, caller: Caller
    ) -> Callable[[], object]:
        name = getattr(approver, "__name__", type(approver).__name__)
        by = f"approver {name}" if name.isidentifier() else "approver"

        def done(answer: Any, error: BaseException | None) -> None:
            if request.closed.is_set():
                return
            if isinstance(answer, bool):
                answer = Answer(answer)
            if not isinstance(answer, Answer):
                what = f"raised {type(error).__name__}" if error else f"returned {answer!r:.40}"
                log("error", f"The approver {what}. It must return True, False or an Answer.")
                answer = Answer(False, reason="The approver gave no usable answer.")
            self._deliver(request, dataclasses.replace(answer, by=answer.by or by))

        def deliver_elsewhere(answer: Any, error: BaseException | None) -> None:
            # An async approver ends on an event loop, which must not wait for the store.
            threads.start(lambda: done(answer, error), lambda *_: None)

        return threads.HostTask(lambda: approver(request), deliver_elsewhere, caller.loop).abandon

    def _deliver(self, request: Request, answer: Answer) -> None:
        """A person's answer is not lost to a store that is locked for a while."""
        while self._store.now() < request.expires:
            try:
                return self._answer(request, answer)
            except StoreError as error:
                log("error", f"{error} The answer to {request.id} is kept until then.")
                if request.closed.wait(_FAULT_PAUSE):
                    break
        return None

    def _answer(self, request: Request, answer: Answer) -> None:
        try:
            if self._desk.answer(request.id, answer, shown=request):
                self._say_it_waits(request)
        except NotCounted as error:
            log("warning", str(error))
            self._say_it_waits(request)
            self._store.watch.tell({request.id})
        except ApprovalError as error:
            if self._desk.is_open(request.id):  # or else another answer came first
                log("error", f"The approver's answer can't be used: {error}")
                refusal = Answer(False, reason="The answer could not be used.", by=answer.by)
                with contextlib.suppress(ApprovalError):
                    self._desk.answer(request.id, refusal, shown=request)

    def _say_it_waits(self, request: Request) -> None:
        seconds = round(request.expires - self._store.now())
        whose = f"the approval of {request.quorum}" if request.quorum.needs_names else "approval"
        log(
            "warning",
            f"`{request.tool}` waits up to {seconds} s for {whose}. Answer it with "
            f"`gateway approvals{self._hint}`.",
            request=request.id,
        )


def _nothing() -> None:
    pass
