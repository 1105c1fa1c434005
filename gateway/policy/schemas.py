"""Builds JSON Schema validators, explains faulty schemas, and checks a policy's overlays."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import jsonschema_rs

from gateway.base.jsonvalue import dump, dump_text
from gateway.base.text import shorten, suggest
from gateway.policy import schema_keywords
from gateway.policy.document import Place
from gateway.tooling.shape import ANY, NUMBERS, Shape

PLACEHOLDER = "\0"  # stands for the value in a validator's messages

# Limits for one value, with each `$ref` followed. A short schema can have billions of branches.
_MAX_BRANCHES = 10_000
_MAX_BRANCH_DEPTH = 100
_MAX_EXPLAINED_BYTES = 64 * 1024  # `jsonschema` is slow, and a schema may come from an MCP server

_KEYWORDS_BY_TYPE = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems contains minContains maxContains minItems maxItems uniqueItems",
    "object": "properties patternProperties additionalProperties propertyNames required "
    "dependentRequired dependentSchemas minProperties maxProperties",
    "": "type enum const allOf anyOf oneOf not if then else $ref $defs $comment "
    "title description examples",
}
_APPLIES_TO = {word: kind for kind, words in _KEYWORDS_BY_TYPE.items() for word in words.split()}


class BadSchema(ValueError):
    """No validator can be built from a schema."""

    def __init__(self, schema: Any, why: str, place: Place) -> None:
        super().__init__(shorten(why.replace(PLACEHOLDER, "the value"), 200))
        self._schema, self._place = schema, place

    def explain(self) -> tuple[Place, str, str]:
        """Return where in the schema the mistake is, what it is, and the fix."""
        error = _metaschema_error(self._schema)
        if error is None:  # it is well formed, but has a bad pattern or reference, or is too large
            fix = "Correct or flatten it. A `$ref` may point only inside the schema."
            return self._place, str(self), fix
        place = tuple(error.absolute_path)
        given = shorten(dump_text(error.instance), 60)
        message = shorten(error.message.replace(repr(error.instance), given, 1), 200)
        fix = "Correct it to follow the JSON Schema standard."
        if error.validator == "enum":
            fix = suggest(str(error.instance), error.validator_value)
        elif place[-1:] == ("required",) and isinstance(error.instance, bool):
            fix = "List the required names beside `properties`, as in `required: [name]`."
        return place, message, fix


def _metaschema_error(schema: Any) -> Any:
    """Return the first way in which a schema breaks its draft of the standard, or None."""
    # The import is slow, so only a faulty schema pays for it.
    from jsonschema import Draft202012Validator, validators

    # An unreadable `$schema` or very deep nesting leaves the validator's own message.
    with contextlib.suppress(AttributeError, RecursionError, TypeError, ValueError):
        if len(dump(schema)) <= _MAX_EXPLAINED_BYTES:
            draft = validators.validator_for(schema, default=Draft202012Validator)
            error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
            while error and error.context:  # of several allowed forms, take one of the right type
                error = min(error.context, key=lambda one: (not one.path, one.validator == "type"))
            return error
    return None


def validator_for(schema: Any, *, formats: bool = False) -> jsonschema_rs.Validator:
    """Build a validator, or raise BadSchema."""
    try:
        text = dump(schema)
        if b'"$ref"' in text:
            _limit_branches(schema)
        return jsonschema_rs.validator_for(
            schema,
            mask=PLACEHOLDER,
            offline=True,  # or a `$ref` could read a file or reach the network
            validate_formats=formats,
            ignore_unknown_formats=not formats,
            pattern_options=jsonschema_rs.FancyRegexOptions(
                backtrack_limit=schema_keywords.BACKTRACK_STEPS
            ),
            keywords=schema_keywords.replacements(text) or None,
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        why = getattr(error, "message", None) or str(error)
        raise BadSchema(schema, why, tuple(getattr(error, "instance_path", ()))) from None


def _limit_branches(root: Any) -> None:
    """Raise ValueError if references expand too far. The schema may still be malformed here."""
    resolve = Shape.of(root).resolve
    known: dict[int, tuple[int, int]] = {}

    def measure(schema: Any, depth: int) -> tuple[int, int]:
        """Return how many schemas apply to one value through this schema, and their depth."""
        if not isinstance(schema, dict):
            return 1, 0
        if id(schema) not in known and depth <= _MAX_BRANCH_DEPTH:
            known[id(schema)] = (1, 0)  # ends a cycle of references
            branches = [schema[key] for key in ("not", "if", "then", "else") if key in schema]
            for key in ("allOf", "anyOf", "oneOf", "dependentSchemas"):
                branches += _members(schema.get(key))
            if isinstance(schema.get("$ref"), str):
                branches.append(resolve(schema["$ref"]))
            sizes = [measure(branch, depth + 1) for branch in branches]
            levels = max((below + 1 for _, below in sizes), default=0)
            known[id(schema)] = (1 + sum(count for count, _ in sizes), levels)
        count, levels = known.get(id(schema), (1, 0))
        if count > _MAX_BRANCHES or depth + levels > _MAX_BRANCH_DEPTH:
            raise ValueError(
                f"with each `$ref` followed, one value has over {_MAX_BRANCHES:,} branches or "
                f"{_MAX_BRANCH_DEPTH} levels of them"
            )
        return count, levels

    for part in parts_of(root):
        measure(part, 0)


def parts_of(schema: Any) -> list[Any]:
    """Return every list and object in the schema."""
    parts = [schema]
    for part in parts:
        parts += (member for member in _members(part) if isinstance(member, dict | list))
    return parts


def _members(value: Any) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def overlay_faults(
    overlay: Any, shape: Shape, place: Place, *, top: bool = True
) -> Iterator[tuple[Place, str, str]]:
    """Yield the mistakes that a validator ignores: unknown keywords or fields, and wrong types."""
    if not isinstance(overlay, dict):
        return
    for keyword, value in overlay.items():
        here = (*place, keyword)
        if keyword not in _APPLIES_TO:
            fix = "Put it under `properties`." if keyword in shape.fields else None
            yield here, f"`{keyword}` is not enforced here.", fix or suggest(keyword, _APPLIES_TO)
            continue
        kind = _APPLIES_TO[keyword]
        if kind and shape.types and not shape.types & (NUMBERS if kind == "number" else {kind}):
            fix = f"It applies only to {kind}s."
            yield here, f"`{keyword}` does nothing for {shape.describe()}.", fix
        elif keyword in ("properties", "required") and isinstance(value, dict | list):
            closed = not shape.invites_others if top else shape.closed
            for name in map(str, value):
                if closed and name not in shape.fields:
                    fix = suggest(name, shape.fields)
                    yield (*here, name), f"The tool has no argument or field `{name}`.", fix
                elif isinstance(value, dict):
                    yield from overlay_faults(
                        value[name], shape.field(name), (*here, name), top=False
                    )
        elif keyword == "pattern" and not str(value).isprintable():
            yield here, "The pattern holds a control character.", "Put it in single quotes."
        elif keyword in ("dependentRequired", "dependentSchemas") and isinstance(value, dict):
            for name, dependent in value.items():
                listed = dependent if isinstance(dependent, list) else []
                yield from overlay_faults({"required": [name, *listed]}, shape, here, top=top)
                yield from overlay_faults(dependent, shape, (*here, name), top=top)
        elif keyword in ("$defs", "patternProperties") and isinstance(value, dict):
            for name, member in value.items():
                yield from overlay_faults(member, ANY, (*here, name), top=False)
        elif keyword in ("additionalProperties", "propertyNames", "prefixItems"):
            for member in value if isinstance(value, list) else [value]:
                yield from overlay_faults(member, ANY, here, top=False)
        elif keyword in ("items", "contains"):
            yield from overlay_faults(value, shape.items, here, top=False)
        elif keyword in ("not", "if", "then", "else"):
            yield from overlay_faults(value, shape, here, top=top)
        elif keyword in ("allOf", "anyOf", "oneOf") and isinstance(value, list):
            for index, branch in enumerate(value):
                yield from overlay_faults(branch, shape, (*here, index), top=top)


def offered(own: dict[str, Any], overlay: dict[str, Any], hidden: Collection[str]) -> Any:
    """Return the schema that a model sees, with the overlay added and bound arguments removed."""
    schema = _merged({"type": "object", "properties": {}} | own, overlay)
    schema["properties"] = {k: v for k, v in schema["properties"].items() if k not in hidden}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if name not in hidden]
    return schema


def _merged(own: Any, overlay: Any, keyword: str = "") -> Any:
    """Merge two schemas. Both are enforced, so the stricter of two limits is kept."""
    if isinstance(own, dict) and isinstance(overlay, dict):
        named = keyword in ("properties", "$defs")
        return own | {k: _merged(own.get(k), v, "" if named else k) for k, v in overlay.items()}
    if isinstance(own, list) and isinstance(overlay, list) and keyword == "required":
        return list(dict.fromkeys(own + overlay))
    if isinstance(own, list) and isinstance(overlay, list) and keyword == "enum":
        return [value for value in own if value in overlay]
    if isinstance(own, int | float) and isinstance(overlay, int | float):
        if "max" in keyword.lower():
            return min(own, overlay)
        if "min" in keyword.lower():
            return max(own, overlay)
    return overlay
