"""The one wait for a person: until an answer comes from the approver, or through the store."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gateway.approval.manager import Approvals
from gateway.approval.request import Answer, Approver, FailedAnswer, Request
from gateway.base import clock, diagnostics
from gateway.base.caller import Caller, Event
from gateway.base.errors import ApprovalError, NotCounted, StoreError
from gateway.base.failure import describe
from gateway.base.forks import on_fork
from gateway.runtime.host import is_async
from gateway.store import Store

_LONGEST_REST = 10.0
_TEST_CLOCK_REST = 0.1  # nothing announces that a test has moved its clock
_STORE_RETRY_SECONDS = 1.0
_PROMPT_CLEAN_UP_SECONDS = 1.0


@dataclasses.dataclass
class _Asking:
    """One caller's question to the approver."""

    answers: list[Answer] = dataclasses.field(default_factory=list)  # not yet in the store
    abandon: Callable[[], object] = lambda: None
    prompt_ended: Event | None = None


class ApprovalWaiter:
    def __init__(
        self, store: Store, approvals: Approvals, approver: Approver | None, store_option: str
    ) -> None:
        self._store, self._approvals, self._approver = store, approvals, approver
        self._store_option = store_option
        self._reset()
        on_fork(self, ApprovalWaiter._reset)

    async def wait(
        self,
        request: Request,
        caller: Caller,
        seconds: float,
        ask: Callable[[Request, Event], object] | None,
    ) -> bool:
        """Returns true once the request is not open, and false if the caller stops waiting."""
        give_up, woken, stopped, asking = time.monotonic() + seconds, Event(), Event(), _Asking()
        stopped.wakers.append(woken.set)
        question = (request.id, request.created)
        if ask is not None:
            ask(request, stopped)
        try:
            with self._watching(request.id, woken):
                while not caller.cancelled:
                    woken.clear()
                    if not (rest := await self._look(request, asking, caller)):
                        return True
                    if stopped.is_set or (left := give_up - time.monotonic()) <= 0:
                        break
                    # Callers that have joined one request share one question to the approver.
                    is_unasked = ask is None and question not in self._asking
                    if is_unasked and self._asking.setdefault(question, asking) is asking:
                        self._start_asking(request, asking, caller, woken)
                    await caller.wait(woken, min(rest, left))
            return False
        finally:
            request.closed.set()
            asking.abandon()
            asking.abandon = lambda: None  # or a cycle of references would keep the gateway open
            if asking.prompt_ended:
                # The prompt must hand the terminal back before the caller prints or exits.
                await caller.wait(asking.prompt_ended, _PROMPT_CLEAN_UP_SECONDS, cancellable=False)
            if self._asking.get(question) is asking:
                del self._asking[question]
                self._wake({request.id})  # a caller that has joined takes the question over

    async def _look(self, request: Request, asking: _Asking, caller: Caller) -> float:
        """Store any answer. Return how long to wait for news: zero once the request is not open."""
        store = self._store
        longest = _TEST_CLOCK_REST if clock.override.get() else _LONGEST_REST
        try:
            if asking.answers:
                await store.offload(caller, partial(self._answer, request, asking.answers[0]))
                asking.answers.clear()
            if not await store.read(caller, partial(store.requests.is_open, request.id)):
                return 0.0
        except StoreError as error:
            if asking.answers:
                message = "{error} The answer to {request} is kept until then."
                diagnostics.error("answer_postponed", message, error=error, request=request.id)
            return min(max(request.expires - store.now(), 0.0), _STORE_RETRY_SECONDS)
        return min(max(request.expires - store.now(), 0.001), longest)

    def _start_asking(
        self, request: Request, asking: _Asking, caller: Caller, woken: Event
    ) -> None:
        def done(value: Any, error: BaseException | None) -> None:
            if asking.prompt_ended:
                asking.prompt_ended.set()
            if not request.closed.is_set() and (answer := self._as_answer(request, value, error)):
                asking.answers.append(answer)
                woken.set()

        try:
            if (approver := self._approver) is not None:
                ask = partial(approver, request)
                asking.abandon = caller.start(ask, done, None, is_async(approver))
            elif _can_prompt(request):
                from gateway.approval.prompt.queue import prompts

                asking.prompt_ended = Event()
                asking.abandon = prompts.add(request, done)
            else:
                self._say_it_waits(request)
        except RuntimeError as error:  # no thread could start, but somebody else may still answer
            asking.prompt_ended = None
            self._prompt_failed(request, error)

    def _as_answer(
        self, request: Request, value: Any, error: BaseException | None
    ) -> Answer | None:
        """The built-in prompt may give no answer. From the host's approver, that ends the call."""
        if self._approver is None:
            if not isinstance(value, Answer):
                self._prompt_failed(request, error)
                return None
            return value
        answer = Answer(value) if isinstance(value, bool) else value
        if not isinstance(answer, Answer):
            answer = FailedAnswer(False, reason=_what_went_wrong(value, error))
        name = getattr(self._approver, "__name__", type(self._approver).__name__)
        by = f"approver {name}" if name.isidentifier() else "approver"
        return dataclasses.replace(answer, by=answer.by or by)

    def _answer(self, request: Request, answer: Answer) -> None:
        try:
            if self._approvals.answer(request.id, answer, shown=request):
                self._say_it_waits(request)
        except NotCounted as error:
            diagnostics.warning("answer_not_counted", "{error}", error=error)
            self._say_it_waits(request)
        except ApprovalError as error:
            if self._approvals.is_open(request.id):  # or else another answer came first
                problem = f"The approver's answer can't be used: {error}"
                refusal = FailedAnswer(False, reason=problem, by=answer.by)
                with contextlib.suppress(ApprovalError):
                    self._approvals.answer(request.id, refusal, shown=request)

    def _prompt_failed(self, request: Request, error: BaseException | None) -> None:
        if error is not None:
            diagnostics.error(
                "prompt_failed", "The approval prompt failed: {error}.", error=repr(error)
            )
        self._say_it_waits(request)

    def _say_it_waits(self, request: Request) -> None:
        if request.quorum.user_rule == "only":
            return  # the application asks its user, and the operator can't answer
        diagnostics.warning(
            "approval_needed",
            "`{tool}` waits up to {seconds} s for {whose}. Answer it with `{command}`.",
            tool=request.tool,
            seconds=round(request.expires - self._store.now()),
            whose=f"the approval of {request.quorum}" if request.quorum.needs_names else "approval",
            command=f"gateway approvals{self._store_option}",
            request=request.id,
        )

    @contextlib.contextmanager
    def _watching(self, id: str, woken: Event) -> Iterator[None]:
        """All waiters share one subscription, so a change costs the same however many wait."""
        with self._lock:
            if not self._waiters:
                self._subscription.enter_context(self._store.watch.subscribe(self._wake))
            self._waiters.setdefault(id, []).append(woken)
        try:
            yield
        finally:
            with self._lock:
                self._waiters[id].remove(woken)
                if not self._waiters[id]:
                    del self._waiters[id]
                if not self._waiters:
                    self._subscription.close()

    def _wake(self, ids: set[str]) -> None:
        for id in ids:
            for woken in list(self._waiters.get(id, ())):
                woken.set()

    def _reset(self) -> None:
        self._asking: dict[tuple[str, float], _Asking] = {}
        self._waiters: dict[str, list[Event]] = {}
        self._subscription, self._lock = contextlib.ExitStack(), threading.Lock()


def _what_went_wrong(value: Any, error: BaseException | None) -> str:
    if error is None:
        return f"The approver must return True, False or an Answer, but it returned {value!r}."
    failure = describe(error)
    return f"The approver raised {failure.name}: {failure.message}".removesuffix(": ")


def _can_prompt(request: Request) -> bool:
    """The prompt can't tell who is typing, so it is not used where names matter."""
    from gateway.approval.prompt import default_approver

    return not request.quorum.needs_names and default_approver() is not None
