"""Builds a JSON Schema from a function's parameters, and converts arguments to their types."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NotRequired

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from gateway.base.jsonvalue import checked_copy, dump
from gateway.tooling.jsonform import json_form

_JSON_TYPES: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
_HAVE_FIELDS = ("typed-dict", "model-fields", "dataclass-args")
_PLAIN = tuple(_JSON_TYPES)


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        target = _defining_function(function)
        documentation = docstring_parser.parse(inspect.getdoc(target) or "")
        self.description = (documentation.description or "").strip()
        described = {entry.arg_name: entry.description for entry in documentation.params}
        hints = type_hints(function, name)
        fields: dict[str, Any] = {}
        config = ConfigDict(extra="forbid", val_json_bytes="utf8")
        others = None
        preset = function.keywords if isinstance(function, functools.partial) else {}
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                config["extra"] = "allow"
                others = _JSON_TYPES.get(hints.get(parameter.name))
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(
                    f"`{name}` takes `{parameter}` by position, but a model names its arguments. "
                    "Make it an ordinary parameter, or a list."
                )
            elif parameter.name not in preset:
                hint = hints.get(parameter.name, Any)
                fields[parameter.name] = _field(parameter, hint, described.get(parameter.name))
        typed_dict: Any = TypedDict
        arguments = typed_dict("Arguments", fields)
        arguments.__pydantic_config__ = config
        try:
            adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(arguments)
            self.schema = adapter.json_schema(schema_generator=_ClosedSchema)
        except PydanticUserError as error:
            raise TypeError(
                f"`{name}` has a parameter that JSON can't express: "
                f"{error.message.splitlines()[0]} Use plain types or pydantic models."
            ) from None
        self.schema.pop("title", None)
        if others:
            self.schema["additionalProperties"] = {"type": others}
        validator = adapter.validator
        # JSON mode is what lets a strict model take a date as text. Plain parameters don't need it.
        plain = config["extra"] == "forbid" and all(hints.get(k) in _PLAIN for k in fields)
        self.convert: Callable[[dict[str, Any]], dict[str, Any]] = (
            validator.validate_python
            if plain
            else lambda arguments: validator.validate_json(dump(arguments))
        )
        core = list(_core_schemas(adapter.core_schema))
        if any(schema.get("type") == "generator" for schema in core):
            raise TypeError(f"`{name}` takes an iterable, which can't be frozen. Declare a list.")
        self.aliases = _aliases(core)
        self.generated = _generated(core, self.aliases)
        self.preset = frozenset(preset)
        self.types = tuple(dict.fromkeys(_classes(tuple(hints.get(key) for key in fields))))


def type_hints(function: Callable[..., Any], name: str) -> dict[str, Any]:
    target = _defining_function(function)
    try:
        return typing.get_type_hints(target, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"The annotations of `{name}` can't be resolved: {error}. Define or import that name "
            "at the top level of its module."
        ) from None


def _defining_function(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def _field(parameter: inspect.Parameter, hint: Any, description: str | None) -> Any:
    if description:
        # The docstring's text goes first, so that a description in the annotation overrides it.
        base, *metadata = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        hint = Annotated[base, Field(description=description), *metadata]
    default = parameter.default
    if default is parameter.empty:
        return hint
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    try:
        checked_copy(json_form(default))
    except ValueError:
        return NotRequired[hint]  # a sentinel or a live object: left for Python to fill in
    return Annotated[hint, Field(default=default)]


def _core_schemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        schema = [value for key, value in schema.items() if key not in ("default", "metadata")]
    if isinstance(schema, list | tuple):
        for member in schema:
            yield from _core_schemas(member)


def _fields(core: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and schema of every field of every type."""
    for schema in core:
        fields = schema.get("fields") if schema.get("type") in _HAVE_FIELDS else None
        yield from (
            fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields or ())
        )


def _aliases(core: list[dict[str, Any]]) -> dict[str, set[str]]:
    """Return the aliases of each field."""
    aliases: dict[str, set[str]] = {}
    for name, field in _fields(core):
        if alias := field.get("validation_alias"):
            paths = [alias] if isinstance(alias, str) else alias
            names = (path if isinstance(path, str) else path[0] for path in paths)
            aliases.setdefault(name, set()).update(names)
    return aliases


def _generated(core: list[dict[str, Any]], aliases: dict[str, set[str]]) -> frozenset[str]:
    """Return the fields whose default may differ each time, such as an id or the current time."""
    return frozenset(
        one
        for name, field in _fields(core)
        if field["schema"].get("default_factory", list) not in (list, dict, set, tuple)
        for one in (name, *aliases.get(name, ()))
    )


def _classes(hints: tuple[Any, ...]) -> Iterator[type]:
    for hint in hints:
        if isinstance(hint, type) and hint.__module__ not in ("builtins", "typing"):
            yield hint
        yield from _classes(typing.get_args(hint))


class _ClosedSchema(GenerateJsonSchema):
    """Generates schemas without titles that refuse unknown fields, which pydantic would drop."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        if schema.get("type") in ("model", "dataclass", "typed-dict"):
            resolved = self.resolve_ref_schema(generated)
            if "properties" in resolved:
                resolved.setdefault("additionalProperties", False)
        return generated
