"""Asking a person: one dialogue, shown in a terminal, a notebook or the inbox."""

from __future__ import annotations

from gateway.approval.prompt import device, notebook
from gateway.approval.request import Answer, Approver, Request

__all__ = ["default_approver"]


def default_approver() -> Approver | None:
    """The prompt, if a person can be reached from this process right now."""
    return _ask if notebook.listening_kernel() or device.available() else None


def _ask(request: Request) -> Answer | None:
    if request.quorum.needs_names:
        return None  # a prompt can't tell who is typing
    from gateway.approval.prompt.approver import ask

    return ask(request)
