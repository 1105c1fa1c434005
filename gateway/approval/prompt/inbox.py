"""The live inbox: a prompt for each request in the store, as it arrives."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gateway.approval.prompt import card
from gateway.approval.prompt.dialogue import Dialogue, Quit, Skip
from gateway.approval.prompt.screen import Closed
from gateway.approval.prompt.terminal import open_terminal
from gateway.approval.prompt.user import signed
from gateway.approval.request import Answer, Request
from gateway.base.errors import ApprovalError, NotCounted, StoreError

if TYPE_CHECKING:
    from gateway.approval.manager import Approvals
    from gateway.store.tokens import Token

_LOOK_EVERY_SECONDS = 0.25


class Inbox:
    def __init__(
        self,
        approvals: Approvals,
        report: Callable[[str], object],
        token: Token | None = None,
        **only: str | None,
    ) -> None:
        """`only` has the filters for `approvals.list`."""
        self._only = only
        self._approvals = approvals
        self._report = report
        self._token = token
        self._skipped: set[str] = set()
        self._mentioned: set[str] = set()

    def run(self) -> None:
        """Prompt until the person quits. Raises Unreachable if the terminal is lost."""
        with contextlib.suppress(Quit, KeyboardInterrupt):
            while True:
                served = 0
                while waiting := self._waiting():
                    self._prompt(waiting[0], f"{served + 1} of {served + len(waiting)}")
                    served += 1
                self._report("Waiting for requests. Ctrl-C quits.")
                while not self._waiting():
                    time.sleep(_LOOK_EVERY_SECONDS)

    def _waiting(self) -> list[Request]:
        unskipped = (
            one for one in self._approvals.list(**self._only) if one.id not in self._skipped
        )
        return list(filter(self._can_approve, unskipped))

    def _can_approve(self, request: Request) -> bool:
        if self._token and not self._token.covers(request.user, request.tenant):
            return False
        hint = ""
        with contextlib.suppress(NotCounted):
            me = signed(Answer(True), request, self._token)
            if request.quorum.counted([(str(me.by), me.verified)]):
                return not request.is_approved_by(str(me.by))
            hint = " Put an approver's token in GATEWAY_APPROVER_TOKEN."
        if request.id not in self._mentioned:
            self._mentioned.add(request.id)
            whom = request.approvers_text()
            self._report(f"{request.id} ({request.tool}) waits for {whom}.{hint}")
        return False

    def _prompt(self, request: Request, counter: str) -> None:
        request = dataclasses.replace(request, closed=threading.Event())
        try:
            with self._watching(request), open_terminal(request.closed) as screen:
                answer = Dialogue(request, screen, lambda: counter, inbox=True).run()
        except Closed:
            return
        except Skip:
            self._skipped.add(request.id)
            self._report(f"Skipped {request.id}. It still waits, and a new inbox shows it again.")
            return
        if answer is None:
            return
        try:
            answer = signed(answer, request, self._token)
            needed = self._approvals.answer(request.id, answer, shown=request)
        except ApprovalError as error:
            self._report(f"Your answer was not used. {error}")
        else:
            self._report(card.answered(request, answer, needed))

    @contextlib.contextmanager
    def _watching(self, request: Request) -> Iterator[None]:
        """Close the request as soon as it is answered, changed or expired."""

        def watch() -> None:
            while not request.closed.wait(_LOOK_EVERY_SECONDS):
                # A busy store is no reason to drop what is being typed; answering reports it.
                with contextlib.suppress(StoreError):
                    # A call that has changed is asked about again, under the same id.
                    current = self._approvals.find(request.id)
                    if current is None or current.created != request.created:
                        request.closed.set()

        watcher = threading.Thread(target=watch, name="gateway-inbox", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            request.closed.set()
            watcher.join()
