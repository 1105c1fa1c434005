"""A conversation that began in another session, whose tools' results the model goes on reading."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gateway.adapters.wire import objects, plain, text_of
from gateway.policy.evaluate import printable

if TYPE_CHECKING:
    from gateway.runtime.session import RuntimeSession


def note(
    conversation: RuntimeSession, messages: Any, *, unseen: bool = False, aside: bool = False
) -> None:
    """Before a request. Results in a session's first one did not come through it, so they taint.

    `unseen`: the provider holds earlier messages. `aside`: it may be for a title or the like,
    with the conversation's own first request still to come.
    """
    if conversation.under_way:
        return
    messages = objects(plain(messages))
    carries_results = unseen or any(map(_holds_results, messages))
    if carries_results and conversation.is_new():
        conversation.taint("the earlier messages", printable(messages, 100_000))
    if carries_results or not aside:
        conversation.under_way = True


def _holds_results(message: Any) -> bool:
    """Whether it brings the model a tool's output, in any provider's format or LangChain's."""
    return any(
        "tool" in (part.get("role"), part.get("type"))
        or text_of(part.get("type")).endswith(("_result", "_output"))
        for part in [message, *objects(message.get("content"))]
    )
