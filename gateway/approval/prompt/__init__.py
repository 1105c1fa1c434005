"""The built-in prompt: one dialogue, shown in a terminal, a notebook or the inbox."""

from __future__ import annotations

from concurrent.futures import Future, wait

from gateway.approval.prompt import device, notebook
from gateway.approval.prompt.screen import POLL_SECONDS
from gateway.approval.request import Answer, Approver, Request


def default_approver() -> Approver | None:
    """Return the prompt as an approver, if a person can be reached from this process."""
    return _ask if notebook.listening_kernel() or device.available() else None


def _ask(request: Request) -> Answer | None:
    from gateway.approval.prompt.queue import prompts

    ended: Future[Answer | None] = Future()
    withdraw = prompts.add(
        request,
        lambda answer, error: ended.set_exception(error) if error else ended.set_result(answer),
    )
    while not wait([ended], POLL_SECONDS).done:
        if request.closed.is_set():
            withdraw()
    return ended.result()
