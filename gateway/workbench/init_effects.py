"""A first guess at a tool's effect. Where the signs are unclear or disagree: irreversible."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import NamedTuple

from gateway.base.text import word_set
from gateway.tooling.shape import Shape
from gateway.tooling.tool import Tool

_READS = word_set(
    "browse calculate compare compute count describe estimate find get list look lookup read "
    "retrieve search show summarize track view"
)
_ADDS = word_set("add append create")
# Adding one of these does no harm, and is easy to undo.
_SMALL = word_set("bookmark draft item label memo note reminder tag task todo")
_FILLER = word_set("a an my new the to")
_JOINS = word_set("and or then")
_IRREVERSIBLE = word_set(
    "approve buy cancel charge clear close delete deploy destroy drop erase exec execute kill "
    "merge pay publish purge refund reject remove reset revoke send submit terminate transfer wipe"
)
_CHANGES = _ADDS | word_set(
    "ack and apply archive claim consume edit insert lock mark modify move or pop post put rename "
    "replace reserve rotate run save set start stop sync then update upload upsert write"
)
# With one of these, what the tool does is up to the model.
_OPEN_ENDED = word_set("action cmd code command method operation script sql statement")
_CHANGING_TEXT = re.compile(
    r"\b(?:deletes|removes|sends|charges|cancels|creates|updates|modifies|overwrites|marks)\b"
    r"|\b(?:and|then|also|will) (?:delete|remove|send|charge|cancel|create|update|mark)\b",
    re.IGNORECASE,
)


class Guess(NamedTuple):
    effect: str
    why: str


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def guess(tool: Tool, *, code_changes: bool = False) -> Guess:
    """Guess from the definition. `code_changes` says that the source shows a side effect."""
    verb, *rest = words_of(tool.name) or [""]
    if verb in _IRREVERSIBLE:
        return Guess("irreversible", f"named `{verb}`")
    unsure = Guess("irreversible", "not sure")
    if not _IRREVERSIBLE.isdisjoint(rest) or not _OPEN_ENDED.isdisjoint(
        Shape.of(tool.schema).fields
    ):
        return unsure
    if verb in _ADDS and rest and {word.removesuffix("s") for word in rest} <= _SMALL | _FILLER:
        return Guess("write", f"named `{verb}`")
    opening = (words_of(tool.description[:40]) or [""])[0]
    described = not {opening, opening.removesuffix("s")}.isdisjoint(_IRREVERSIBLE | _CHANGES)
    changes = code_changes or described or _CHANGING_TEXT.search(tool.description)
    if verb in _READS and _CHANGES.isdisjoint(rest) and not changes:
        return Guess("read", f"named `{verb}`")
    return unsure


def hinted(tool: Tool) -> str | None:
    """Return the effect that an MCP definition's annotations claim, if any."""
    hints = tool.extras.get("annotations")
    if not isinstance(hints, dict):
        return None
    reads, destroys = hints.get("readOnlyHint"), hints.get("destructiveHint")
    if reads is True and destroys is not True:
        return "read"
    if destroys is False:
        return "write"
    return None if reads is None and destroys is None else "irreversible"


def contradicts(tool: Tool, effect: str) -> bool:
    """Whether the tool's name says that it does more than `effect`."""
    verb, *rest = words_of(tool.name) or [""]
    if effect == "read":
        verbs = {verb, *(word for before, word in pairwise(rest) if before in _JOINS)}
        changes = not verbs.isdisjoint(_IRREVERSIBLE | _CHANGES)
        return changes or (verb not in _READS and not _IRREVERSIBLE.isdisjoint(rest))
    return not _IRREVERSIBLE.isdisjoint((verb, *rest))
