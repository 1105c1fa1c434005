"""Validates a call's arguments, repairs them where that is safe, and converts them once."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jsonschema_rs
from pydantic import ValidationError

from gateway.base.jsonvalue import BadJson, checked_copy, dotted, dump, load
from gateway.base.masking import is_secret_name
from gateway.base.text import shorten
from gateway.policy import argument_errors, schema_keywords
from gateway.policy.argument_errors import BadArguments, Fault
from gateway.policy.repair import Path, Repairer
from gateway.policy.schemas import parts_of, validator_for
from gateway.tooling.jsonform import json_form
from gateway.tooling.shape import Shape
from gateway.tooling.tool import Tool

_FAULTS_SHOWN = 8
_REPAIR_ROUNDS = 4
_SCALARS = frozenset({str, int, float, bool, type(None)})
_JSON_TYPES = _SCALARS | {list, dict}
# For a recursive union, a validator tries every branch at every level. Each pair limits the tries:
# the first number for each list or object sent, and the second as an allowance for the whole call.
_TRIES_TO_VALIDATE = (50, 20_000)
_TRIES_TO_EXPLAIN = (8, 200)
# A validator builds all errors at once, and each error has a copy of its path and its choices.
# These limit the memory that the errors could take, when explaining and when converting.
_BYTES_TO_EXPLAIN = 16 * 2**20
_BYTES_PER_ERROR, _BYTES_PER_CHOICE = 800, 50
_BYTES_OF_PATHS = 256 * 2**20


@dataclass(slots=True)
class Frozen:
    """A call's final arguments. The values that are checked are the values that run."""

    json: dict[str, Any]  # what rules, the approver and the log see; never changed
    typed: dict[str, Any]  # the same values, as the handler declares them
    repairs: tuple[str, ...]


class ArgumentChecker:
    """Checks one tool's arguments against its own schema and the policy's `schema` overlay."""

    def __init__(
        self,
        tool: Tool,
        shape: Shape,
        overlay: dict[str, Any] | None,
        bound: Collection[str],
        secret: Collection[str],
        max_depth: int,
    ) -> None:
        self._own = validator_for(tool.schema)
        self._overlay = validator_for(overlay, formats=True) if overlay else None
        self.shape = shape
        self._signature = tool.signature
        self.generated = tool.signature.generated if tool.signature else frozenset()
        self._bound = frozenset(bound)
        self._hidden = self._bound.union(tool.signature.preset if tool.signature else ())
        self._secret = secret
        self._max_depth = max_depth
        self._named = frozenset(self.shape.fields) - self._hidden
        self._flat = not any(field.nests for field in self.shape.fields.values())
        self._schemas = [tool.schema, overlay]
        text = dump(self._schemas)
        self._recursive = b'"$ref"' in text
        self._has_unions = b'"anyOf"' in text or b'"oneOf"' in text
        self._converts_maps = bool(tool.signature) and b'"additionalProperties":{' in text
        self._defaults = {} if tool.signature else self._valid_defaults()
        # `freeze(sent, bound)` returns a Frozen or raises BadArguments. It does not change `sent`.
        self.freeze = (
            self._freeze_with_time_limit if schema_keywords.backtracks(text) else self._freeze
        )

    def _freeze_with_time_limit(self, sent: dict[str, Any], bound: dict[str, Any]) -> Frozen:
        with schema_keywords.matching:
            frozen = self._freeze(sent, bound)
            if (
                schema_keywords.matching.gave_up
            ):  # under `not` or `if`, giving up can look like success
                raise BadArguments([Fault((), f"A value {schema_keywords.TOO_SLOW}.")])
        return frozen

    def chosen(self, frozen: Any, stated: Any) -> Any:
        """Remove generated defaults, such as new ids, which would make a repeated call look new."""
        if type(frozen) is type(stated) is list and len(frozen) == len(stated):
            return list(map(self.chosen, frozen, stated))
        if type(frozen) is not dict or type(stated) is not dict:
            return frozen
        return {
            name: self.chosen(value, stated.get(name))
            for name, value in frozen.items()
            if name in stated or name not in self.generated
        }

    def _freeze(self, sent: dict[str, Any], bound: dict[str, Any]) -> Frozen:
        if not (self._flat and sent.keys() <= self._named):
            self._check_fields_and_size(sent)
        arguments = sent | bound
        repairs: tuple[str, ...] = ()
        if not self._own.is_valid(arguments):
            arguments, repairs = self._repaired(arguments)
        if self._signature:
            given = arguments
            typed, arguments = self._converted(given)
            if self._overlay:
                # A parameter's default of None means "not given", and is not the model's fault.
                stated = {k: v for k, v in arguments.items() if (v, given.get(k)) != (None, None)}
                self._require_valid(self._overlay, stated)
            return Frozen(arguments, typed, repairs)
        if self._defaults and self._own.is_valid(filled := self._defaults | arguments):
            arguments = arguments | filled
        if self._overlay:
            self._require_valid(self._overlay, arguments)
        flat = _SCALARS.issuperset(map(type, arguments.values()))
        return Frozen(arguments, arguments if flat else load(dump(arguments)), repairs)

    def _valid_defaults(self) -> dict[str, Any]:
        stated = {
            name: defaults[0]
            for name, field in self.shape.fields.items()
            if len(defaults := list(field.keyword("default"))) == 1
            and name not in self.shape.required
        }
        errors = self._own.iter_errors(stated) if stated else ()
        failing = {error.instance_path[0] for error in errors if error.instance_path}
        return {name: value for name, value in stated.items() if name not in failing}

    def _check_fields_and_size(self, sent: dict[str, Any]) -> None:
        if found := list(itertools.islice(self._undeclared(sent), _FAULTS_SHOWN)):
            raise BadArguments(found)
        if not self._within_tries(sent, *_TRIES_TO_VALIDATE):
            raise BadArguments([Fault((), "They are nested too deeply to check. Flatten them.")])
        if self._converts_maps and _error_bytes(sent, 0) > _BYTES_OF_PATHS:
            text = f"The paths of the values add up to over {_BYTES_OF_PATHS:,} characters."
            raise BadArguments([Fault((), f"{text} Use shorter keys.")])

    def _undeclared(self, sent: dict[str, Any]) -> Iterator[Fault]:
        for name, value in sent.items():
            if name in self._hidden or not (name in self._named or self.shape.invites_others):
                yield argument_errors.unknown_field((name,), self._named)
            else:
                yield from argument_errors.undeclared_inside(value, self.shape.field(name), (name,))

    def _within_tries(self, arguments: dict[str, Any], for_each: int, in_all: int) -> bool:
        if not self._recursive:
            return True
        tries = list(self.shape.tries(arguments))
        return sum(tries) <= for_each * len(tries) + in_all

    def _errors_fit(self, arguments: dict[str, Any]) -> bool:
        """Return whether an error for every value would fit in the memory limit."""
        longest = max(len(part) for part in parts_of(self._schemas) if isinstance(part, list))
        each = _BYTES_PER_ERROR + _BYTES_PER_CHOICE * longest
        return _error_bytes(arguments, each) <= _BYTES_TO_EXPLAIN

    def _repaired(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
        arguments = load(dump(arguments))
        repairer = Repairer(self._max_depth)
        for _ in range(_REPAIR_ROUNDS):
            faulty: dict[Path, None] = {(): None}
            if self._within_tries(arguments, *_TRIES_TO_EXPLAIN) and self._errors_fit(arguments):
                faulty = {tuple(e.instance_path): None for e in self._own.iter_errors(arguments)}
            if not repairer.repair(arguments, self.shape, faulty):
                break
            # JSON text may have unfolded into objects with fields of their own.
            self._check_fields_and_size(
                {k: v for k, v in arguments.items() if k not in self._bound}
            )
            if self._own.is_valid(arguments):
                break
        self._require_valid(self._own, arguments)
        return arguments, tuple(repairer.repairs[:100])

    def _require_valid(self, validator: jsonschema_rs.Validator, arguments: dict[str, Any]) -> None:
        if validator.is_valid(arguments):
            return
        if not self._within_tries(arguments, *_TRIES_TO_EXPLAIN):
            text = "A deeply nested value does not fit the schema. Try a flatter one to see why."
            raise BadArguments([Fault((), text)])
        errors: list[jsonschema_rs.ValidationError] = []
        if self._errors_fit(arguments):
            errors += itertools.islice(validator.iter_errors(arguments), _FAULTS_SHOWN)
        elif not self._has_unions:  # a union's first error holds all those of its branches
            try:
                validator.validate(arguments)
            except jsonschema_rs.ValidationError as first:
                errors.append(first)
        found = [argument_errors.explain(error, self.shape, self._is_secret) for error in errors]
        text = "A value does not fit the schema, but there are too many to say which. Send fewer."
        raise BadArguments(found or [Fault((), text)])

    def _is_secret(self, name: str) -> bool:
        return name in self._secret or is_secret_name(name[-100:])

    def _converted(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        assert self._signature is not None
        try:
            typed = self._signature.convert(arguments)
            if _SCALARS.issuperset(map(type, typed.values())) and typed == arguments:
                form = typed
            else:
                form = {
                    name: self._json_form(name, value, arguments) for name, value in typed.items()
                }
            if self._signature.aliases:
                form = _as_declared(form, self.shape, self._signature.aliases)
        except ValidationError as error:
            details = error.errors(include_input=False)[:_FAULTS_SHOWN]
            found = [Fault(d["loc"], f"`{dotted(d['loc'])}`: {d['msg']}.") for d in details]
            raise BadArguments(found) from None
        except BadJson as error:
            raise BadArguments([Fault(tuple(error.path), f"{error}.")]) from None
        except Exception as error:  # a validator may raise anything
            why = shorten(f"{type(error).__name__}: {error}", 300)
            raise BadArguments([Fault((), f"The values can't be converted ({why}).")]) from None
        return typed, form

    def _json_form(self, name: str, value: Any, arguments: dict[str, Any]) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES and name in arguments and value == arguments[name]:
            return value if kind in _SCALARS else arguments[name]
        # A conversion can make what parsing refused: "nan" as a float, or a NUL.
        return checked_copy({name: json_form(value)}, 2**40, self._max_depth + 1)[name]


def _error_bytes(value: Any, each: int) -> int:
    """Estimate the memory for one error per member, at `each` bytes plus the path's length."""
    total = each * len(value)
    for key, member in value.items() if type(value) is dict else (("", item) for item in value):
        if type(member) is dict or type(member) is list:
            total += _error_bytes(member, each + len(key) + 1)
    return total


def _as_declared(form: Any, shape: Shape, aliases: dict[str, set[str]]) -> Any:
    """Rename fields from their Python names to the schema's names, which rules use."""
    if isinstance(form, list):
        return [_as_declared(item, shape.items, aliases) for item in form]
    if not isinstance(form, dict):
        return form
    renamed = {}
    for name, value in form.items():
        declared = (
            {name} if name in shape.fields else aliases.get(name, set()) & shape.fields.keys()
        )
        key = min(declared, default=name)
        if len(declared) > 1 or key in renamed:
            raise ValueError(f"`{name}` could be more than one field")
        renamed[key] = _as_declared(value, shape.field(key), aliases)
    return renamed
