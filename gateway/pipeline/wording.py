"""What the model is told: what happened, and what it may do next."""

from __future__ import annotations

from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.base.text import shorten

_REFUSALS = {
    "invalid": "Invalid call; nothing ran. {} Correct it and call again.",
    "denied": "Denied; nothing ran. {} Repeating the same call will not help.",
    "over_budget": "Over budget; nothing ran. {} Stay within that, or tell the user.",
    "rejected": "A person rejected this call; nothing ran. {} Do not send it again unasked.",
    "expired": "Nobody approved this call; nothing ran. {} Tell the user that it needs approval.",
}
# These pass with time, or with a shorter reply.
_PASSING = {"store", "sandbox", "breaker", "cancelled", "turn", "pinned"}
_CHECK_FIRST = (
    "It may or may not have taken effect. Check before you repeat it; the identical call will "
    "need a person's approval."
)

PENDING = "This call is waiting for a person's approval, and has not run yet."
NO_OUTPUT = "Done. The tool returned nothing."
NO_ANSWER = "No answer came in time."
LAPSED = "The call was approved, but too long ago."


def refusal(status: str, rule: str, reason: str, *, passing: bool = False) -> str:
    if passing:
        return f"Denied; nothing ran. {_sentence(reason)}"
    if reason == LAPSED:
        return f"Nothing ran. {reason} If it is still wanted, send it again for a new approval."
    if rule in _PASSING:
        return f"Nothing ran. {reason}"
    return _REFUSALS[status].replace("{} ", f"{_sentence(reason)} " if reason else "")


def unrun(state: str, answer: Any) -> tuple[str, str]:
    """The status and the reason of a call whose request was rejected, or has run out."""
    if state == "rejected":
        return "rejected", f"Their reason: {answer['reason']}" if answer["reason"] else ""
    return "expired", LAPSED if state == "approved" else NO_ANSWER


def failure(status: str, what: str) -> str:
    if status == "unknown":
        return f"Outcome unknown: {_sentence(what)} {_CHECK_FIRST}"
    if status == "timeout":
        return f"Timed out: {_sentence(what)} Ask for less, or go on without it."
    return f"The tool failed: {_sentence(what)}"


def withheld(status: str, reason: str) -> str:
    if status == "unknown":
        return failure(status, f"the result is withheld. {reason}")
    openings = {"denied": "Denied: the", "ok": "The call succeeded, but its"}
    return f"{openings.get(status, 'The call failed, and its')} result is withheld. {reason}"


def edited(args: dict[str, Any]) -> str:
    return f"A person changed the arguments to {shorten(dump_text(args), 4000)}."


def bounded(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"\n[Cut short: the whole result has {len(text):,} characters. Ask for less.]"
    return text[: limit - len(note)] + note


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?", "。")) else f"{text}."
