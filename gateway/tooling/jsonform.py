"""The JSON form of a typed value: what rules, approvers and the log see."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from gateway.base.jsonvalue import canonical

_PLAIN = frozenset({str, int, float, bool, type(None)})


def json_form(value: Any) -> Any:
    """Return the value as JSON data, or raise ValueError if it has no JSON form.

    Pydantic's own dump is not used. With serializers, excluded fields or SecretStr, a rule would
    see other values than the tool gets. A Decimal would also become text.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return {_key(key): json_form(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [json_form(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(json_form, value), key=canonical)
    if isinstance(value, Enum):
        return json_form(value.value)
    if isinstance(value, Decimal):
        return _number(value)
    if isinstance(value, RootModel):
        return json_form(value.root)
    if isinstance(value, BaseModel):
        named = _fields(value, type(value).model_fields)
        extra = value.model_extra or {}
        if shadowing := extra.keys() & {*named, *type(value).model_fields}:
            raise ValueError(f"`{min(shadowing)}` would take the place of a declared field")
        return json_form(extra | named)
    if hasattr(value, "get_secret_value"):
        return json_form(value.get_secret_value())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: None for field in dataclasses.fields(value)}
        return json_form(_fields(value, getattr(value, "__pydantic_fields__", declared)))
    if hasattr(value, "__next__"):
        raise ValueError("an iterator can be read only once, so declare a list")
    return to_jsonable_python(value)


def _fields(value: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        _sent_as(name, getattr(field, "validation_alias", None)): getattr(value, name)
        for name, field in fields.items()
        if hasattr(value, name)
    }


def _sent_as(name: str, alias: Any) -> str:
    choices = getattr(alias, "choices", [alias])
    return next((choice for choice in choices if isinstance(choice, str)), name)


def _key(key: Any) -> str:
    form = json_form(key)
    return form if isinstance(form, str) else canonical(form).decode()


def _number(value: Decimal) -> int | float:
    if not value.is_finite() or abs(value.adjusted()) > 300:
        raise ValueError("a number must be finite and of ordinary size")
    if value == value.to_integral_value():
        return int(value)
    if Decimal(repr(float(value))) != value:
        raise ValueError(f"{value} has too many digits to check exactly; use at most 15")
    return float(value)
