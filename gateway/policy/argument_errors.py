"""Tells a model what is wrong with its arguments, and what would be valid."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jsonschema_rs

from gateway.base.jsonvalue import dotted, dump_text
from gateway.base.text import nearest, shorten, suggest
from gateway.policy.repair import Path
from gateway.policy.schema_keywords import TOO_SLOW
from gateway.policy.schemas import PLACEHOLDER
from gateway.tooling.shape import Shape, type_of

_MAX_QUOTED_LENGTH = 60


class Fault(NamedTuple):
    path: Path
    text: str


class BadArguments(Exception):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(" ".join(fault.text for fault in faults))
        self.faults = faults


def unknown_field(path: Path, known: Collection[str]) -> Fault:
    hint = suggest(str(path[-1]), known) if known else "The tool takes no arguments."
    what = "an argument" if len(path) == 1 else "a field"
    return Fault((), f"`{dotted(path)}` is not {what} of this tool. {hint}")


def undeclared_inside(value: Any, shape: Shape, path: Path) -> Iterator[Fault]:
    if not shape.nests:
        return
    if isinstance(value, list) and shape.items.nests:
        for index, item in enumerate(value):
            yield from undeclared_inside(item, shape.items, (*path, index))
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in shape.fields and shape.closed:
                yield unknown_field((*path, name), shape.fields)
            elif type(item) is dict or type(item) is list:
                yield from undeclared_inside(item, shape.field(name), (*path, name))


def explain(
    error: jsonschema_rs.ValidationError, shape: Shape, is_secret: Callable[[str], bool]
) -> Fault:
    kinds = jsonschema_rs.ValidationErrorKind
    path, kind = tuple(error.instance_path), error.kind
    if isinstance(kind, kinds.AnyOf | kinds.OneOfNotValid):
        # For `X | None`, report why the value is not a valid X.
        likely = [
            branch[0]
            for branch in kind.context
            if branch
            and not (isinstance(branch[0].kind, kinds.Type) and branch[0].instance_path == [*path])
        ]
        if len(likely) == 1:
            return explain(likely[0], shape, is_secret)
    for step in path:
        shape = shape.items if isinstance(step, int) else shape.field(step)
    where = f"`{dotted(path)}`" if path else "The arguments"
    given = _quoted(error.instance, any(is_secret(str(step)) for step in path))
    if isinstance(kind, kinds.Required):
        missing = shape.field(kind.property).describe()
        return Fault((), f"`{dotted((*path, kind.property))}` is required ({missing}).")
    if isinstance(kind, kinds.Enum):
        near = nearest(given.strip('"'), [one for one in kind.options if isinstance(one, str)])
        options = shorten(", ".join(map(dump_text, kind.options)), 600)
        hint = f' Did you mean "{near}"?' if near else ""
        return Fault(path, f"{where} must be one of {options}, not {given}.{hint}")
    if isinstance(kind, kinds.Type):
        return Fault(path, f"{where} must be of type {' or '.join(kind.types)}, not {given}.")
    if isinstance(kind, kinds.AnyOf | kinds.OneOfNotValid):
        return Fault(path, f"{where} fits none of its forms ({shape.describe()}): {given}.")
    if isinstance(kind, kinds.BacktrackLimitExceeded):
        return Fault(path, f"{where} {TOO_SLOW}.")
    return Fault(path, f"{where}: {shorten(error.message, 240).replace(PLACEHOLDER, given)}.")


def _quoted(value: Any, secret: bool) -> str:
    """Quote the whole value or only name its type. The log could not mask a part of a secret."""
    text = "" if secret or isinstance(value, dict | list) else dump_text(value)
    return text if 0 < len(text) <= _MAX_QUOTED_LENGTH else f"the {type_of(value)} given"
