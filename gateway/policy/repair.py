"""Repairs an invalid value, but only if the schema shows what was meant and nothing is lost."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from gateway.base.jsonvalue import BadJson, dotted, parse
from gateway.tooling.shape import NUMBERS, Shape, type_of

Path = tuple[str | int, ...]

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?")
_NO_REPAIR = object()


class Repairer:
    def __init__(self, max_depth: int) -> None:
        self.repairs: list[str] = []
        self._max_depth = max_depth

    def repair(self, arguments: dict[str, Any], shape: Shape, faulty: Iterable[Path]) -> bool:
        """Change `arguments` in place, at or under the paths that the validator named."""
        before = len(self.repairs)
        for path in faulty:
            owner: Any = arguments
            owner_shape = shape
            try:
                for step in path[:-1]:
                    owner, owner_shape = owner[step], _inside(owner_shape, step)
                if path:
                    self._repair(owner, owner_shape, path, invalid=True)
                else:
                    self._repair_inside(arguments, shape, ())
            except (LookupError, TypeError):
                continue  # an earlier repair removed this path
        return len(self.repairs) > before

    def _repair(self, owner: Any, owner_shape: Shape, path: Path, *, invalid: bool) -> None:
        step = path[-1]
        value, shape = owner[step], _inside(owner_shape, step)
        mismatched = not _has_type(value, shape)
        if value is None:
            optional = step in owner_shape.fields and step not in owner_shape.required
            if optional and (invalid or mismatched):
                del owner[step]
                self.repairs.append(f"{dotted(path)}: null read as not given")
        elif mismatched:
            meant = self._meant(value, shape, len(path))
            if meant is not _NO_REPAIR:
                owner[step] = meant
                self.repairs.append(f"{dotted(path)}: {type_of(value)} read as {type_of(meant)}")
        else:
            self._repair_inside(value, shape, path)

    def _repair_inside(self, value: Any, shape: Shape, path: Path) -> None:
        """Repair the members of a value. A union's error names the whole value, not the member."""
        if isinstance(value, dict | list):
            for step in list(value) if isinstance(value, dict) else range(len(value)):
                self._repair(value, shape, (*path, step), invalid=False)

    def _meant(self, value: Any, shape: Shape, depth: int) -> Any:
        types = shape.types or frozenset()
        if type(value) is int and shape.only("string"):
            # The number may have lost a leading zero, so the schema must list its digits.
            return str(value) if str(value) in (shape.choices or ()) else _NO_REPAIR
        if not isinstance(value, str):
            return _NO_REPAIR
        text = value.strip()
        if "boolean" in types and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if types & NUMBERS and _JSON_NUMBER.fullmatch(text):
            return _number(text, whole="number" not in types)
        if types & {"array", "object"} and text[:1] in ("[", "{"):
            try:
                parsed = parse(text, len(text) * 4, self._max_depth - depth)
            except BadJson:
                return _NO_REPAIR
            return parsed if type_of(parsed) in types else _NO_REPAIR
        return _NO_REPAIR


def _number(text: str, *, whole: bool) -> Any:
    if "." not in text:
        return int(text)
    # "1.000" is one to some people, and a thousand to others.
    if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) or Decimal(repr(float(text))) != Decimal(text):
        return _NO_REPAIR
    if not whole:
        return float(text)
    return int(float(text)) if float(text).is_integer() else _NO_REPAIR


def _inside(shape: Shape, step: str | int) -> Shape:
    return shape.items if isinstance(step, int) else shape.field(step)


def _has_type(value: Any, shape: Shape) -> bool:
    kind = type_of(value)
    if shape.types is None or kind in shape.types:
        return True
    return kind in NUMBERS and bool(shape.types & NUMBERS)
