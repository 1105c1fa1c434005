"""The kinds of value that a policy holds, and the settings that tools and sources share."""

from __future__ import annotations

import re
import zoneinfo
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
)

from gateway.base.units import parse_duration, parse_size
from gateway.policy.document import AMBIGUOUS_NUMBER
from gateway.policy.variables import expand_path, expand_setting
from gateway.sandbox.hosts import check_host_grant


def _expression(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("This must be an expression. If it starts with `[` or `{`, quote it.")
    return str(value)


def _quantity(value: Any) -> Decimal | str:
    """Return a fixed amount, or the text of an expression that computes the amount."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("This must be a number or an expression.")
    text = str(value).strip()
    if re.fullmatch(r"\+?(\d++|\d*+\.\d++)(e[-+]?\d{1,3})?", text):
        return Decimal(text)
    if re.fullmatch(r"-[\d.e-]+", text):
        raise ValueError(f"{text} is negative. Use zero or more.")
    if re.fullmatch(r"([^\w\s(]{0,2}|[A-Z]{3})\s*\d[\d\s,.'’]*([^\w\s)]|[A-Za-z]{1,8})?", text):
        raise ValueError(
            f"{text!r} is not a plain number. Write it like 1000 or 1.50, with no separator, "
            "currency or unit."
        )
    return text


def _fixed_amount(value: Any) -> Decimal:
    if isinstance(amount := _quantity(value), str):
        raise ValueError("This must be a number, such as 2.50.")
    return amount


def _host(text: str) -> str:
    check_host_grant(text := expand_setting(text))
    return text


def _limit(value: Any) -> Decimal | str:
    if isinstance(value, str) and "${" in value:
        value = expand_setting(value)
        if AMBIGUOUS_NUMBER.fullmatch(value):
            raise ValueError(
                f"In `{value}`, the point could mark decimals or thousands. Write it like 1000 "
                "or 1.5."
            )
    return _quantity(value)


def _url(text: str) -> str:
    # The message leaves the URL out, because a variable may hold a secret.
    if not re.fullmatch(r"https?://\S+", text := expand_setting(text)):
        raise ValueError("This is not a URL. It must start with https:// or http://.")
    return text


def zone_name(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. Use a name like Asia/Taipei.") from None
    return name


def _env_entries(value: Any) -> dict[str, str | None]:
    entries: dict[str, str | None] = {}
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str):
            name, has_value, text = entry.partition("=")
            entry = {name: text if has_value else None}
        if not isinstance(entry, dict):
            raise ValueError("List names, as in [API_KEY, MODEL_KEY=placeholder].")
        for name, text in entry.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not a variable's name. List each one by itself.")
            if not isinstance(text, str | None):
                raise ValueError(f"The value of {name} must be text. Put it in quotes.")
            entries[name] = text
    return entries


def off(value: Any) -> Any:
    """Accept a section's settings, or the word `none`, which turns the section off."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.lower() == "none":
        return None
    raise ValueError("This takes a mapping of settings, or the word `none` to turn it off.")


def _as_list(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        raise ValueError(f"{value!r} would be one name. Write a list as [a, b].")
    return [value] if isinstance(value, str) else value


def _name(text: str) -> str:
    if not text.isprintable() or text != text.strip() or re.search("[“”‘’，、]", text):
        raise ValueError(
            f"{text!r} holds a curly quote, a wide comma or an invisible character. Retype it."
        )
    return text


Expression = Annotated[str, PlainValidator(_expression, json_schema_input_type=str | bool | float)]
Quantity = Annotated[Decimal | str, PlainValidator(_quantity, json_schema_input_type=float | str)]
Limit = Annotated[Decimal | str, PlainValidator(_limit, json_schema_input_type=float | str)]
Url = Annotated[str, AfterValidator(_url)]
Dollars = Annotated[Decimal, PlainValidator(_fixed_amount, json_schema_input_type=float)]
Duration = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=str | float)]
Size = Annotated[int, PlainValidator(parse_size, json_schema_input_type=str)]
Count = Annotated[StrictInt, Field(ge=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]
Paths = Annotated[
    list[Annotated[Name, AfterValidator(expand_path)]],
    BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Sandbox(Section):
    read: Paths = Field(
        default=[],
        description="Files and folders that the tool may read. A path may hold ${session.tenant}, "
        "${session.user}, ${context.NAME} and the host's ${NAME}.",
    )
    write: Paths = Field(default=[], description="Files and folders that it may read and change.")
    network: Annotated[
        list[Annotated[str, AfterValidator(_host)]],
        BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
    ] = Field(default=[], description="Hosts that it may reach.")
    env: Annotated[
        dict[str, str | None],
        PlainValidator(
            _env_entries,
            json_schema_input_type=list[str | dict[str, str]] | dict[str, str | None] | str,
        ),
    ] = Field(default={}, description="NAME passes the host's variable on; NAME=text sets one.")
    memory: Size | None = None
    cpu: Duration | None = Field(default=None, description="Processor time for one call.")
    file_size: Size | None = None
    processes: Count | None = None
    output: Size | None = Field(default=None, description="How much of stdout and stderr is kept.")
    mode: Literal["fresh", "warm"] = "fresh"
    workers: Count | None = Field(default=None, description="The size of a warm pool.")
    setup: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = Field(
        default=None, description="module:function, run once in each worker."
    )
    confine: bool = Field(default=True, description="False: a separate process, but not confined.")
