"""Validates a document against the policy format, and explains each mistake to its author."""

from __future__ import annotations

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.base.errors import PolicyError, Problem
from gateway.base.jsonvalue import dotted
from gateway.base.text import shorten, suggest
from gateway.policy.document import Document, Place
from gateway.policy.model import PolicyFile

_EXAMPLES = {
    "version": "Add `version: 1`.",
    "name": "Add a line such as `name: shop`.",
    "effect": "Add `effect:` with read, write or irreversible.",
    "per": "Add `per:` with session, minute, hour, day or month.",
}
_EXPECTED = {
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "list_type": "a list",
    "string_type": "text (put it in quotes)",
    "int_type": "a whole number, written like 1000",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def read_policy(document: Document) -> PolicyFile:
    if not isinstance(document.data, dict) or not document.data:
        what = "is not a mapping of keys to values" if document.data else "is empty"
        fix = "Start with `version: 1`, `name:` and `tools:`."
        raise PolicyError(document.problem((), f"The policy {what}.", fix))
    # An empty `deny:` or `sandbox:` must not read as "not set".
    if empty := list(_empty_values(document.data, ())):
        raise document.error(
            document.problem(place, f"`{dotted(place)}` has no value.", "Fill it in, or remove it.")
            for place in empty
        )
    try:
        return PolicyFile.model_validate(document.data)
    except ValidationError as error:
        # A misspelt key is reported as both unknown and missing. "Unknown" is the more useful.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise document.error(_explain(document, detail) for detail in details) from None


def _empty_values(value: Any, place: Place) -> Iterator[Place]:
    if place == ("tests",) and value is not None:
        return  # arguments and results may be null
    if value is None:
        yield place
    elif len(place) > 1 and place[-1] in ("schema", "env") and place[-2] != "tools":
        return
    elif isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _empty_values(member, (*place, step))


def _explain(document: Document, detail: ErrorDetails) -> Problem:
    place = detail["loc"]
    if place[-1] == "[key]" and detail["type"] != "extra_forbidden":  # pydantic's mark for a key
        place = place[:-1]
    where, key, kind = dotted(place), str(place[-1]), detail["type"]
    given = shorten(repr(detail["input"]), 60)
    if kind == "extra_forbidden":
        return _unknown_key(document, place)
    if kind == "missing":
        return document.problem(place, f"`{where}` is missing.", _EXAMPLES.get(key, "Add it."))
    if kind == "value_error":
        message, _, fix = str(detail["ctx"]["error"]).partition(". ")
        return document.problem(place, f"`{where}`: {message.rstrip('.')}.", fix or None)
    if isinstance(detail["input"], str) and re.search("[\u00a0\u3000]", detail["input"]):
        return document.problem(place, f"`{where}` holds a no-break space.", "Retype the line.")
    if place == ("version",) and detail["input"] == "1":
        return document.problem(place, "`version` is text.", "Write `version: 1`, with no quotes.")
    if place == ("version",):
        fix = "Write `version: 1`, or upgrade tool-gateway."
        return document.problem(place, f"This release does not read version {given}.", fix)
    if kind == "literal_error":
        choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        fix = suggest(str(detail["input"]), choices)
        return document.problem(place, f"`{where}` can't be {given}.", fix)
    if kind in _EXPECTED:
        return document.problem(place, f"`{where}` is {given}.", f"It must be {_EXPECTED[kind]}.")
    return document.problem(place, f"`{where}` is {given}.", f"{detail['msg']}.")


def _unknown_key(document: Document, place: Place) -> Problem:
    key = str(place[-1])
    if place[0] == "defaults" and key in ("effect", "idempotent", "returns"):
        return document.problem(place, f"`{key}` can't have a default.", "Set it on each tool.")
    inside = f" in `{dotted(place[:-1])}`" if place[:-1] else ""
    fix = suggest(key, _keys_at(place[:-1]))
    if not key.isprintable():
        fix = "It holds a no-break space or another invisible character: retype the line."
    return document.problem(place, f"Unknown key `{key}`{inside}.", fix)


def _keys_at(place: Place) -> list[str]:
    model: type[BaseModel] = PolicyFile
    steps = iter(place)
    for step in steps:
        annotation = model.model_fields[str(step)].annotation
        if typing.get_origin(annotation) in (dict, list):
            next(steps, None)
        model = next(_models_in(annotation))
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
