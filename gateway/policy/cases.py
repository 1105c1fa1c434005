"""The format of a policy's `tests`."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from gateway.policy.fields import Duration, Name, Names, Section

VERDICTS = ("allow", "ask", "deny")
_CALL_KEYS = {"args", "result", "error", "approve", "expect", "rule", "says"}


def parse_moment(value: Any) -> float:
    """Return seconds since the epoch. A time with no offset is read as UTC on every machine."""
    try:
        moment = datetime.fromisoformat(value)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{value!r} is not a date and time. Write it like 2027-01-04T09:30:00+08:00."
        ) from None


Moment = Annotated[float, PlainValidator(parse_moment, json_schema_input_type=str)]
Expected = Literal[
    "allow", "ask", "deny", "ok", "error", "invalid", "denied", "rejected", "over_budget"
]


class Step(Section):
    at: Moment | None = Field(default=None, description="Sets the clock.")
    after: Duration | None = Field(default=None, description="Moves the clock on.")
    user: str | None = Field(default=None, description="The user's words. They start a turn.")
    functions: dict[Name, Any] = Field(
        default={}, description="What each of the host's functions returns from here on."
    )
    call: str | None = Field(default=None, description="The tool that the model asks for.")
    args: Any = Field(default=None, description="A mapping, or JSON text.")
    result: Any = Field(default=None, description="What the tool returns, if it is run.")
    error: str | None = Field(default=None, description="The tool raises ToolError with this.")
    approve: Literal[True, False, "session"] | None = Field(
        default=None, description="A person's answer. `session` also grants it for the session."
    )
    expect: Expected | None = Field(default=None, description="A verdict, or a final status.")
    rule: str | None = Field(default=None, description="A rule that must be among the deciding.")
    says: str | None = Field(default=None, description="Words that the reason must hold.")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = self.model_fields_set
        if self.call is None and (stray := given & _CALL_KEYS):
            raise ValueError(f"`{min(stray)}` needs a call. Put it in the same step as `call`.")
        if {"result", "error"} <= given:
            raise ValueError("A tool gives a result or an error. Keep one.")
        if self.at is not None and self.after is not None:
            raise ValueError("`at` and `after` both set the clock. Keep one.")
        return self


class Case(Step):
    name: Annotated[str, Field(min_length=1)] | None = None
    principal: Name | None = Field(default=None, alias="as", description="Whose session it is.")
    user_id: Name | None = Field(default=None, description="What rules see as `session.user`.")
    tenant: Name | None = Field(default=None, description="What rules see as `session.tenant`.")
    scopes: Names | None = Field(default=None, description="Narrows the principal's scopes.")
    context: dict[str, Any] = Field(default={}, description="What rules see as `context`.")
    cwd: Name = Field(default=".", description="Where relative paths in arguments start.")
    steps: list[Step] = Field(default=[], description="A sequence, in one session.")

    @model_validator(mode="after")
    def _asserts_something(self) -> Self:
        if self.steps and self.call is not None:
            raise ValueError("A test has `call` or `steps`. Move the call into the steps.")
        if not any(step.expect for step in self.sequence):
            raise ValueError("This test expects nothing. Add `expect` with allow, ask or deny.")
        return self

    @property
    def sequence(self) -> list[Step]:
        """Return the steps in order. The test's own keys make the first step."""
        return [self, *self.steps]
