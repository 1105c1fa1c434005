"""Bounds on the parts of a rule whose work is one input's size times another's."""

from __future__ import annotations

import threading
import time
from typing import Any

from gateway.policy.cel import tree
from gateway.policy.cel.tree import Message

IN_TIME, AFFORDABLE = "_in_time", "_affordable"

_LOOP_SECONDS = 2.0
# The most that a text's length times an argument's may come to. A search is quicker than a copy.
_PRODUCTS = {
    **dict.fromkeys(("contains", "indexOf", "lastIndexOf", "split"), 10**10),
    **dict.fromkeys(("matches", "replace", "join"), 10**8),
}

_clock = threading.local()


def start_clock() -> None:
    """It counts this thread's processor time, so that a busy machine denies nothing."""
    _clock.until = time.thread_time() + _LOOP_SECONDS


def in_time(goes_on: Any) -> Any:
    if time.thread_time() > _clock.until:
        raise ValueError(f"its loops ran past the limit of {_LOOP_SECONDS:g} s. Send fewer items")
    return goes_on


def affordable(argument: Any, length: int, name: str) -> Any:
    if isinstance(argument, str) and len(argument) * length > _PRODUCTS[name]:
        raise ValueError(
            f"the lengths given to {name}() multiply to over the limit of {_PRODUCTS[name]:,}. "
            "Send shorter text"
        )
    return argument


def bound_loop(loop: Message) -> None:
    tree.wrap(loop.child(5), IN_TIME)


def bound_call(node: Message, name: str) -> None:
    """Where neither side is written in the rule, have their lengths checked first."""
    if name not in _PRODUCTS:
        return
    call = node.child(tree.CALL)
    text, *others = call.children(1) + call.children(3)
    unknown = [other for other in others if not tree.constant_of(other)]
    if tree.constant_of(text) or not unknown:
        return
    value, held = Message.of(text.fields), Message.of({tree.NAME: [Message.of({1: [b"@text"]})]})
    text.fields = held.fields
    label = Message.of({tree.CONSTANT: [Message.of({6: [name.encode()]})]})
    for other in unknown:
        tree.wrap(other, AFFORDABLE, tree.call("size", held), label)
    # A loop over nothing is how CEL names a value, so that it is worked out only once.
    nothing, inner = Message.of({tree.LIST: [Message()]}), Message.of(node.fields)
    parts = (b"#unused", nothing, b"@text", value, tree.literal(False), held, inner)
    node.fields = {tree.LOOP: [Message.of({n: [part] for n, part in enumerate(parts, 1)})]}
