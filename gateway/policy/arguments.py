"""One tool's arguments: validated, repaired, converted once and frozen."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jsonschema_rs
from pydantic import ValidationError

from gateway.base.jsonvalue import BadJson, checked_copy, dotted, dump, dump_text, load
from gateway.base.text import nearest, shorten, suggest
from gateway.policy.repair import Path, Repairer
from gateway.policy.schemas import validator_for
from gateway.tooling.jsonform import json_form
from gateway.tooling.shape import Shape
from gateway.tooling.tool import Tool

_FAULTS_SHOWN = 8
_REPAIR_ROUNDS = 4
_SCALARS = frozenset({str, int, float, bool, type(None)})


class Fault(NamedTuple):
    path: Path
    text: str


class BadArguments(Exception):
    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(" ".join(fault.text for fault in faults))
        self.faults = faults


@dataclass(slots=True)
class Frozen:
    json: dict[str, Any]  # what rules, the approver and the log see; never changed
    typed: dict[str, Any]  # the same values, as the handler declares them
    repairs: tuple[str, ...]


class ArgumentChecker:
    def __init__(
        self, tool: Tool, overlay: dict[str, Any] | None, bound: Collection[str], max_depth: int
    ) -> None:
        self.shape = Shape.of(tool.schema)
        self._signature = tool.signature
        self._own = validator_for(tool.schema)
        self._overlay = validator_for(overlay, formats=True) if overlay else None
        self._bound = frozenset(bound)
        self._max_depth = max_depth
        self._named = frozenset(self.shape.fields) - self._bound
        self._flat = not any(field.nests for field in self.shape.fields.values())
        self._defaults = {} if tool.signature else self._valid_defaults()

    def freeze(self, sent: dict[str, Any], bound: dict[str, Any]) -> Frozen:
        """Raises BadArguments. `sent` is left as it is."""
        if not (self._flat and sent.keys() <= self._named):
            self._refuse_undeclared(sent)
        arguments = sent | bound
        repairs: tuple[str, ...] = ()
        if not self._own.is_valid(arguments):
            arguments, repairs = self._repaired(arguments)
        if self._signature:
            given = arguments
            typed, arguments = self._converted(given)
            if self._overlay:
                # A parameter's default of None means "not given", and is not the model's fault.
                self._meet_overlay(
                    {
                        k: v
                        for k, v in arguments.items()
                        if v is not None or given.get(k) is not None
                    }
                )
            return Frozen(arguments, typed, repairs)
        if self._defaults and self._own.is_valid(filled := self._defaults | arguments):
            arguments = arguments | filled
        if self._overlay:
            self._meet_overlay(arguments)
        flat = _SCALARS.issuperset(map(type, arguments.values()))
        return Frozen(arguments, arguments if flat else load(dump(arguments)), repairs)

    def _valid_defaults(self) -> dict[str, Any]:
        stated = {
            name: defaults[0]
            for name, field in self.shape.fields.items()
            if len(defaults := list(field.keyword("default"))) == 1
            and name not in self.shape.required
        }
        faults = self._own.iter_errors(stated) if stated else ()
        failing = {fault.instance_path[0] for fault in faults if fault.instance_path}
        return {name: value for name, value in stated.items() if name not in failing}

    def _refuse_undeclared(self, sent: dict[str, Any]) -> None:
        if faults := list(itertools.islice(self._undeclared(sent), _FAULTS_SHOWN)):
            raise BadArguments(faults)

    def _undeclared(self, sent: dict[str, Any]) -> Iterator[Fault]:
        for name, value in sent.items():
            if name in self._bound or not (name in self._named or self.shape.invites_others):
                yield _unknown((name,), self._named)
            else:
                yield from _undeclared_inside(value, self.shape.field(name), (name,))

    def _repaired(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
        arguments = load(dump(arguments))
        repairer = Repairer(self._max_depth)
        for _ in range(_REPAIR_ROUNDS):
            faulty = {
                tuple(fault.instance_path): None for fault in self._own.iter_errors(arguments)
            }
            if not repairer.mend(arguments, self.shape, faulty):
                break
        # JSON text may have unfolded into objects with fields of their own.
        self._refuse_undeclared({k: v for k, v in arguments.items() if k not in self._bound})
        self._meet(self._own, arguments)
        return arguments, tuple(repairer.made[:100])

    def _meet_overlay(self, arguments: dict[str, Any]) -> None:
        assert self._overlay is not None
        self._meet(self._overlay, arguments)

    def _meet(self, validator: jsonschema_rs.Validator, arguments: dict[str, Any]) -> None:
        if not validator.is_valid(arguments):
            errors = itertools.islice(validator.iter_errors(arguments), _FAULTS_SHOWN)
            raise BadArguments([_explain(error, self.shape) for error in errors])

    def _converted(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        assert self._signature is not None
        try:
            typed = self._signature.convert(arguments)
            form = typed if _SCALARS.issuperset(map(type, typed.values())) else json_form(typed)
            # A conversion can make what parsing refused: "nan" as a float, or a NUL.
            if form != arguments:
                form = checked_copy(form, 2**40, self._max_depth + 1)
        except ValidationError as error:
            details = error.errors(include_input=False)[:_FAULTS_SHOWN]
            faults = [Fault(d["loc"], f"`{dotted(d['loc'])}`: {d['msg']}.") for d in details]
            raise BadArguments(faults) from None
        except BadJson as error:
            raise BadArguments([Fault(tuple(error.path), f"{error}.")]) from None
        except Exception as error:  # a validator may raise anything
            why = shorten(f"{type(error).__name__}: {error}", 300)
            raise BadArguments([Fault((), f"The values can't be converted ({why}).")]) from None
        if names := self._signature.sent_names:
            form = {names.get(name, name): value for name, value in form.items()}
        return typed, form


def _undeclared_inside(value: Any, shape: Shape, path: Path) -> Iterator[Fault]:
    if not shape.nests:
        return
    if isinstance(value, list) and shape.items.nests:
        for index, item in enumerate(value):
            yield from _undeclared_inside(item, shape.items, (*path, index))
    elif isinstance(value, dict):
        for name, item in value.items():
            if shape.closed and name not in shape.fields:
                yield _unknown((*path, name), shape.fields)
            elif isinstance(item, dict | list):
                yield from _undeclared_inside(item, shape.field(name), (*path, name))


def _unknown(path: Path, known: Collection[str]) -> Fault:
    hint = suggest(str(path[-1]), known) if known else "The tool takes no arguments."
    what = "an argument" if len(path) == 1 else "a field"
    return Fault((), f"`{dotted(path)}` is not {what} of this tool. {hint}")


def _explain(error: jsonschema_rs.ValidationError, shape: Shape) -> Fault:
    kinds = jsonschema_rs.ValidationErrorKind
    path, kind = tuple(error.instance_path), error.kind
    if isinstance(kind, kinds.AnyOf | kinds.OneOfNotValid):
        # For `X | None`, say what is wrong with it as an X.
        likely = [
            branch[0]
            for branch in kind.context
            if branch
            and not (isinstance(branch[0].kind, kinds.Type) and branch[0].instance_path == [*path])
        ]
        if len(likely) == 1:
            return _explain(likely[0], shape)
    for step in path:
        shape = shape.items if isinstance(step, int) else shape.field(step)
    where = f"`{dotted(path)}`" if path else "The arguments"
    given = shorten(dump_text(error.instance), 80)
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
        return Fault(path, f"{where} takes too long to match against its pattern.")
    message = error.message
    if len(message) > 240:
        message = f"{message[:80]}…{message[-150:]}"
    return Fault(path, f"{where}: {message}.")
