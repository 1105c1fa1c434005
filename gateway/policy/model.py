"""The policy format, version 1. The published JSON Schema is generated from these models."""

from __future__ import annotations

import re
import zoneinfo
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    model_validator,
)

from gateway.base.jsonvalue import MAX_BYTES, MAX_DEPTH
from gateway.base.units import parse_duration, parse_size
from gateway.sandbox.hosts import check_host_grant

RULE_KINDS = ("deny", "require", "ask", "allow")


def _expression(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("This must be an expression. If it starts with `[` or `{`, quote it.")
    return str(value)


def _quantity(value: Any) -> Decimal | str:
    """A fixed amount, or the text of an expression that gives one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("This must be a number or an expression.")
    text = str(value).strip()
    if re.fullmatch(r"\+?\d*\.?\d+(e[-+]?\d{1,3})?", text):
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
    check_host_grant(text)
    return text


def _zone(name: str) -> str:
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


def _off(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and value.lower() == "none":
        return None
    raise ValueError("This takes a mapping of settings, or the word `none` to turn it off.")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _name(text: str) -> str:
    if not text.isprintable() or text != text.strip() or re.search("[“”‘’，、]", text):
        raise ValueError(
            f"{text!r} holds a curly quote, a wide comma or an invisible character. Retype it."
        )
    return text


Expression = Annotated[str, PlainValidator(_expression, json_schema_input_type=str | bool | float)]
Quantity = Annotated[Decimal | str, PlainValidator(_quantity, json_schema_input_type=float | str)]
Dollars = Annotated[Decimal, PlainValidator(_fixed_amount, json_schema_input_type=float)]
Duration = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=str | float)]
Size = Annotated[int, PlainValidator(parse_size, json_schema_input_type=str)]
Count = Annotated[StrictInt, Field(ge=1)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(_as_list, json_schema_input_type=list[str] | str)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Rule(Section):
    id: Name | None = Field(default=None, description="Names the rule in results and the log.")
    deny: Expression | None = Field(default=None, description="Refuse the call if this is true.")
    require: Expression | None = Field(
        default=None, description="Refuse the call unless this is true."
    )
    ask: Expression | None = Field(default=None, description="Ask a person if this is true.")
    allow: Expression | None = Field(default=None, description="Run an irreversible call unasked.")
    reason: str | None = Field(default=None, description="Shown to the model or the approver.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in RULE_KINDS) != 1:
            raise ValueError(
                "A rule has exactly one of deny, require, ask and allow. Start each with `- `."
            )
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in RULE_KINDS if getattr(self, kind) is not None)


class Sandbox(Section):
    read: Names = Field(default=[], description="Files and folders that the tool may read.")
    write: Names = Field(default=[], description="Files and folders that it may read and change.")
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


class Spend(Section):
    amount: Quantity = Field(description="Reserved before the call.")
    actual: Expression | None = Field(
        default=None, description="The real cost, read from `result`."
    )


class Breaker(Section):
    failures: Count = Field(default=10, description="Failed calls in a row that trip it.")
    cooldown: Duration = Field(
        default=30.0, description="How long until a call is let through again."
    )


class ToolApproval(Section):
    timeout: Duration


def _spend(value: Any) -> Any:
    return value if isinstance(value, dict) else {"amount": value}


class Defaults(Section):
    scopes: Names = Field(default=[], description="A session needs all of these.")
    rules: list[Rule] = []
    schema_: dict[str, Any] | None = Field(
        default=None,
        alias="schema",
        description="JSON Schema that applies on top of the tool's own.",
    )
    bind: dict[str, Expression] = Field(default={}, description="Arguments that the host fills in.")
    spend: dict[
        str, Annotated[Spend, BeforeValidator(_spend, json_schema_input_type=float | str | Spend)]
    ] = Field(default={}, description="What a call takes from each budget.")
    failed: Expression | None = Field(
        default=None, description="True if `result` reports a failure."
    )
    errors: dict[str, Literal["nothing_changed", "transient"]] = Field(
        default={}, description="What a library's exceptions mean."
    )
    timeout: Duration = Field(default=30.0, description="One deadline for all attempts.")
    attempts: Count = 3
    approval: ToolApproval | None = None
    breaker: Annotated[
        Breaker | None, BeforeValidator(_off, json_schema_input_type=Breaker | Literal["none"])
    ] = Field(default_factory=Breaker)
    sandbox: Annotated[
        Sandbox | None, BeforeValidator(_off, json_schema_input_type=Sandbox | Literal["none"])
    ] = Field(default_factory=Sandbox, description="Grants, or `none` to run in the host process.")


class ToolEntry(Defaults):
    effect: Literal["read", "write", "irreversible"]
    idempotent: bool = Field(
        default=False, description="Running it twice is the same as running it once."
    )


class Principal(Section):
    scopes: Names = []


class Limits(Section):
    steps: Count = Field(default=25, description="Model replies in one user turn.")
    calls: Count | None = Field(default=None, description="Calls that run in one user turn.")
    repeats: Annotated[StrictInt, Field(ge=2)] = Field(
        default=3, description="The same call with the same result, in a row."
    )
    argument_size: Size = MAX_BYTES
    argument_depth: Annotated[StrictInt, Field(ge=1, le=128)] = MAX_DEPTH
    result_length: Annotated[StrictInt, Field(ge=100)] = Field(
        default=100_000, description="Characters of a result that the model gets."
    )
    function_timeout: Duration = Field(default=2.0, description="For a host function in a rule.")


class Budget(Section):
    limit: Quantity
    per: Literal["session", "minute", "hour", "day", "month"]
    by: Expression | None = Field(
        default=None, description="Each value of this has its own budget."
    )
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    meters: Literal["model"] | None = Field(
        default=None, description="Counts model usage, in US dollars."
    )


class Price(Section):
    """US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None


class Notify(Section):
    command: Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None,
        description="A program and its arguments. It gets the request as JSON on stdin.",
    )
    webhook: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = Field(
        default=None, description="A URL that gets the request as JSON in a POST."
    )


class Approval(Section):
    timeout: Duration = 300.0
    notify: Notify | None = None


class Source(Section):
    python: Name | None = Field(default=None, description="A file whose functions are tools.")
    builtin: Literal["files", "command", "http"] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.python is None) == (self.builtin is None):
            raise ValueError("A source has exactly one of python and builtin.")
        return self


class PolicyFile(Section):
    """A tool-gateway policy."""

    version: Literal[1]
    name: Name = Field(description="Budgets, sessions, grants and approvals are kept under it.")
    sources: list[Source] = []
    principals: dict[Name, Principal] = {}
    limits: Limits = Field(default_factory=Limits)
    budgets: dict[Name, Budget] = {}
    prices: dict[str, Price] = {}
    approval: Approval = Field(default_factory=Approval)
    defaults: Defaults = Field(default_factory=Defaults)
    tools: dict[Name, ToolEntry] = Field(default={}, description="The allowlist.")
