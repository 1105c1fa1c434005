"""Checks a tool's definition against its entry in the policy."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Iterable
from typing import Any

from gateway.base.jsonvalue import dump
from gateway.base.running import WithDict
from gateway.base.text import nearest, suggest
from gateway.policy import schemas
from gateway.policy.arguments import ArgumentChecker
from gateway.policy.draft import Draft
from gateway.tooling.shape import Shape
from gateway.tooling.tool import Tool

_SECRET_FORMAT = b'"format":"password"'


def checker_for(draft: Draft, tool: Tool, shape: Shape) -> ArgumentChecker | None:
    entry, place = draft.entries[tool.name], ("tools", tool.name)
    overlay_place = draft.place(tool.name, "schema_")
    depth = draft.file.limits.argument_depth
    try:
        checker = ArgumentChecker(
            tool, shape, entry.schema_, entry.bind, secret_names(draft, tool), depth
        )
    except schemas.BadSchema as error:
        own = not entry.schema_ or not is_valid_schema(tool.schema)
        inside, why, fix = error.explain()
        where = f" (at {'/'.join(map(str, inside))})" if inside else ""
        message = f"The {'' if own else 'added '}schema of `{tool.name}` is faulty: {why}{where}."
        draft.problem(place if own else (*overlay_place, *inside), message, fix)
        return None
    if shape.types is not None and "object" not in shape.types:
        draft.problem(place, f"The schema of `{tool.name}` is not for an object.", None)
    for fault in schemas.overlay_faults(entry.schema_, shape, overlay_place):
        draft.problem(*fault)
    for argument in entry.bind.keys() - shape.fields.keys():
        draft.problem(
            (*draft.place(tool.name, "bind"), argument),
            f"`{tool.name}` has no argument `{argument}`.",
            suggest(argument, shape.fields),
        )
    for argument in set(draft.file.tools[tool.name].reveal) - entry.bind.keys():
        fix = suggest(argument, entry.bind) if entry.bind else "Remove it."
        draft.problem((*place, "reveal"), f"`{argument}` is not a bound argument.", fix)
    # A name that is not an argument's may be a field of the result, unless it is a near miss.
    for field in set(draft.file.tools[tool.name].redact) - shape.fields.keys():
        near = nearest(field, shape.fields.keys() - set(entry.redact))
        if near and abs(len(near) - len(field)) <= 1:
            fix = f"Did you mean `{near}`? If not, list it under the top-level `redact`."
            draft.problem((*place, "redact"), f"There is no argument `{field}`.", fix)
    if fault_text := _handler_fault(tool, shape):
        fix = "A handler takes the arguments as keywords, as in handler(**args)."
        draft.problem(place, f"The handler of `{tool.name}` {fault_text}.", fix)
    return checker


def secret_names(draft: Draft, tool: Tool) -> frozenset[str]:
    declared = _secret_fields(tool.schema) if _SECRET_FORMAT in dump(tool.schema) else ()
    return frozenset(declared).union(draft.entries[tool.name].redact, draft.file.redact)


def aliases(names: Iterable[str]) -> dict[str, str]:
    """Return, for each tool, a distinct name that every model provider accepts."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", name) for name in names}
    uses: dict[str, int] = {}
    for alias in plain.values():
        uses[alias] = uses.get(alias, 0) + 1
    return {
        name: alias
        if len(alias) <= 64 and (alias == name or (uses[alias] == 1 and alias.strip("_")))
        else f"{alias[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, alias in plain.items()
    }


def is_valid_schema(schema: Any) -> bool:
    try:
        schemas.validator_for(schema)
    except schemas.BadSchema:
        return False
    return True


def _handler_fault(tool: Tool, shape: Shape) -> str | None:
    """Say why the handler can't take the schema's arguments.

    This is checked at load, because a TypeError during a call would make its status `unknown`.
    """
    if tool.signature or tool.runner or isinstance(tool.handler, WithDict):
        return None
    try:
        inspect.signature(tool.handler).bind(**dict.fromkeys(shape.fields))
    except TypeError as error:
        return f"does not fit its schema ({error})"
    except ValueError:
        pass  # a built-in with no signature to read
    return None


def _secret_fields(schema: Any) -> frozenset[str]:
    """Return the names of the fields that are or contain a SecretStr, at any depth."""
    if isinstance(schema, list):
        return frozenset[str]().union(*map(_secret_fields, schema))
    if not isinstance(schema, dict):
        return frozenset()
    fields = schema.get("properties")
    named = {
        name
        for name, field in (fields.items() if isinstance(fields, dict) else ())
        if _SECRET_FORMAT in dump(field)
    }
    return frozenset(named) | _secret_fields(list(schema.values()))
