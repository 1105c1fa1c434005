"""The policy format, version 1. The published JSON Schema is generated from these models."""

from __future__ import annotations

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gateway.base.jsonvalue import MAX_BYTES, MAX_DEPTH
from gateway.base.units import parse_age, parse_duration
from gateway.core.quorum import UserRule, person
from gateway.policy.cases import Case
from gateway.policy.fields import (
    Count,
    Dollars,
    Duration,
    Expression,
    Limit,
    Name,
    Names,
    Quantity,
    Sandbox,
    Section,
    Size,
    Url,
    off,
    zone_name,
)
from gateway.policy.mcp_source import McpSource

RULE_KINDS = ("deny", "require", "ask", "allow", "withhold")
_RESERVED_RULE_IDS = re.compile(
    "parse|allowlist|scopes|schema|pinned|breaker|store|sandbox|cancelled|turn|failed"
    r"|already succeeded|after unknown|effect: .*|grant .*|(bind|budgets|limits)\..*"
)


class Rule(Section):
    id: Name | None = Field(default=None, description="Names the rule in results and the log.")
    deny: Expression | None = Field(default=None, description="Refuse the call if this is true.")
    require: Expression | None = Field(
        default=None, description="Refuse the call unless this is true."
    )
    ask: Expression | None = Field(default=None, description="Ask a person if this is true.")
    allow: Expression | None = Field(default=None, description="Run an irreversible call unasked.")
    withhold: Expression | None = Field(
        default=None, description="After the call, keep `result` from the model if this is true."
    )
    reason: str | None = Field(default=None, description="Shown to the model or the approver.")

    @field_validator("id")
    @classmethod
    def _own_id(cls, id: str) -> str:
        if _RESERVED_RULE_IDS.fullmatch(id):
            raise ValueError(f"The gateway gives its own decisions the id `{id}`. Choose another.")
        return id

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in RULE_KINDS) != 1:
            raise ValueError(
                "A rule has exactly one of deny, require, ask, allow and withhold. "
                "Start each with `- `."
            )
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in RULE_KINDS if getattr(self, kind) is not None)


class Spend(Section):
    amount: Quantity = Field(description="Reserved before the call.")
    actual: Expression | None = Field(
        default=None, description="The real cost, read from `result`."
    )


class Remember(Section):
    fact: Name
    key: Expression | None = None
    value: Expression = "result"
    once: bool = Field(default=False, description="Keep the first value.")
    max_age: Duration | None = Field(default=None, description="Forget it after this long.")


class Breaker(Section):
    failures: Count = Field(default=10, description="Failed calls in a row that trip it.")
    cooldown: Duration = Field(
        default=30.0, description="How long until a call is let through again."
    )


def _approvers(names: list[str]) -> list[str]:
    people = list(map(person, names))
    if not names or ("any" in people and len(names) > 1):
        raise ValueError("List the approvers' names, or write `any` by itself.")
    for name, key in zip(names, people, strict=True):
        if people.count(key) > 1:
            raise ValueError(f"`{name}` is listed twice. Case and spaces don't tell names apart.")
    return [] if people == ["any"] else names


class ToolApproval(Section):
    """A key that is left out is inherited: from `defaults`, then from the top level."""

    timeout: Duration = 300.0
    approvers: Annotated[Names, AfterValidator(_approvers)] = Field(
        default=[], description="Who may answer, by the names on their tokens; or `any`."
    )
    required: Count = Field(default=1, description="How many different people must approve.")
    user: UserRule = Field(
        default="any", description="Whether `only` the call's own user may answer, or `never`."
    )


def _timeout(value: Any) -> float:
    return math.inf if str(value).lower() == "none" and value else parse_duration(value)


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
    reveal: Names = Field(
        default=[], description="Bound arguments that hold no credential, and so are not masked."
    )
    spend: dict[
        str, Annotated[Spend, BeforeValidator(_spend, json_schema_input_type=float | str | Spend)]
    ] = Field(default={}, description="What a call takes from each budget.")
    redact: Names = Field(default=[], description="More fields to mask in records.")
    remember: list[Remember] = Field(default=[], description="Facts to keep from each success.")
    failed: Expression | None = Field(
        default=None, description="True if `result` reports a failure."
    )
    errors: dict[str, Literal["nothing_changed", "transient"]] = Field(
        default={}, description="What a library's exceptions mean."
    )
    timeout: Annotated[float, PlainValidator(_timeout, json_schema_input_type=str | float)] = Field(
        default=30.0,
        description="One deadline for all attempts. With `sandbox: none`, it may be `none`.",
    )
    attempts: Count = 3
    approval: ToolApproval | None = None
    breaker: Annotated[
        Breaker | None, BeforeValidator(off, json_schema_input_type=Breaker | Literal["none"])
    ] = Field(default_factory=Breaker)
    sandbox: Annotated[
        Sandbox | None, BeforeValidator(off, json_schema_input_type=Sandbox | Literal["none"])
    ] = Field(default_factory=Sandbox, description="Grants, or `none` to run in the host process.")


class ToolEntry(Defaults):
    effect: Literal["read", "write", "irreversible"]
    idempotent: bool = Field(
        default=False, description="Running it twice is the same as running it once."
    )
    returns: Literal["trusted", "untrusted"] = Field(
        default="untrusted", description="Trusted: no outsider can put words in its results."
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


Age = Annotated[float, PlainValidator(parse_age, json_schema_input_type=str | float)]


class Retention(Section):
    """How long the store keeps what this policy's calls leave in it."""

    log: Age | None = Field(default=None, description="Prune older records. Default: keep all.")
    results: Age | None = Field(default=None, description="Drop older results; 30d at most.")
    sessions: Age | None = Field(
        default=None, description="End a session that has been idle for this long."
    )
    replay_keys: Age | None = Field(
        default=None, description="A call that is sent again after this long runs again."
    )

    @field_validator("log", "results", "sessions", "replay_keys")
    @classmethod
    def _in_range(cls, seconds: float | None, info: ValidationInfo) -> float | None:
        if seconds and seconds < 3600:
            raise ValueError("Retention is applied once an hour. Write 1h or more, such as 90d.")
        if seconds and seconds > 30 * 86400 and info.field_name == "results":
            raise ValueError("No result is kept for more than 30 days. Write 30d or less.")
        return seconds


class Budget(Section):
    limit: Limit
    per: Literal["session", "minute", "hour", "day", "month"]
    by: Expression | None = Field(
        default=None, description="Each value of this has its own budget."
    )
    timezone: Annotated[str, AfterValidator(zone_name)] | None = None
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
    webhook: Url | None = Field(
        default=None, description="A URL that gets the request as JSON in a POST."
    )


class Approval(ToolApproval):
    notify: Notify | None = None


class Source(Section):
    python: Name | None = Field(default=None, description="A file whose functions are tools.")
    builtin: Literal["files", "command", "http"] | None = None
    schemas: Name | None = Field(
        default=None, description="A JSON file of definitions, for commands that run no tool."
    )
    mcp: McpSource | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (
            sum(kind is not None for kind in (self.python, self.schemas, self.builtin, self.mcp))
            != 1
        ):
            raise ValueError("A source has exactly one of python, schemas, builtin and mcp.")
        return self


class PolicyFile(Section):
    """A tool-gateway policy."""

    version: Literal[1]
    name: Name = Field(description="Budgets, sessions, grants and approvals are kept under it.")
    sources: list[Source] = []
    principals: dict[Name, Principal] = {}
    limits: Limits = Field(default_factory=Limits)
    retention: Retention = Field(default_factory=Retention)
    budgets: dict[Name, Budget] = {}
    prices: dict[str, Price] = {}
    approval: Approval = Field(default_factory=Approval)
    hosted: Names = Field(
        default=[], description="Tools that a provider runs itself, beyond the gateway's reach."
    )
    redact: Names = Field(default=[], description="More fields to mask, in every tool.")
    defaults: Defaults = Field(default_factory=Defaults)
    tools: dict[Name, ToolEntry] = Field(default={}, description="The allowlist.")
    tests: list[Case] = Field(default=[], description="Run by `gateway test`.")

    def approval_for(self, tool: str) -> ToolApproval:
        """Merge approval settings key by key, so a tool's own timeout keeps the approvers."""
        stated = {
            key: getattr(section, key)
            for section in (self.approval, self.defaults.approval, self.tools[tool].approval)
            if section is not None
            for key in section.model_fields_set
        }
        return ToolApproval.model_construct(**stated)
