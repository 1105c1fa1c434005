"""The API's requests and replies. Their descriptions go into the OpenAPI document."""

from __future__ import annotations

from collections.abc import Container
from datetime import datetime
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, SkipValidation, create_model

from gateway.approval import request
from gateway.core import types
from gateway.core.refusals import Status
from gateway.server.sessions import NAME
from gateway.store.tokens import Token

ID = "[0-9a-f]{21}"

Json = dict[str, Any]
SessionId = Annotated[
    str | None, Field(max_length=200, description="A session's id. Default: the token's own.")
]
Word = Annotated[str | None, Field(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
Name = Annotated[
    str | None, Field(min_length=1, max_length=200, description="Needs `--may users`.")
]
Names = Annotated[list[str], Field(max_length=1000)]


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(BaseModel):
    error: str = Field(description="A code for programs, such as `rate_limited`.")
    message: str


def _reply(source: type, title: str = "", without: Container[str] = (), **overrides: Any) -> Any:
    """Make the model of a reply that has the fields of one of the gateway's own types."""
    fields = {name: hint for name, hint in get_type_hints(source).items() if name not in without}
    return create_model(title or source.__name__, **fields | overrides)


Decision = _reply(types.Decision)
Result = _reply(
    types.Result,
    content=(str, Field(description="Text for the model.")),
    value=(Any, Field(description="What the tool returned.")),
)
Me = _reply(
    Token,
    "Me",
    without={"parent"},
    id=(str, Field(description="For an agent, also the id of its own session.")),
    created=datetime,
    expires=datetime | None,
    scopes=(list[str] | None, Field(description="Null: all of the principal's.")),
    context=(list[str], Field(description="The keys of `context` that the token fixes.")),
)
BudgetUse = _reply(request.BudgetUse, amount=str, left=str, limit=str)
Grant = _reply(request.Grant, expires=datetime | None)
Request = _reply(
    request.Request,
    without={"policy", "quorum", "closed", "check_edit"},
    version=(str, Field(description="Changes whenever the question does.")),
    created=datetime,
    expires=datetime,
    budgets=list[BudgetUse],  # type: ignore[valid-type]
    bound=(list[str], Field(description="Arguments that can't be edited.")),
    origins=(dict[str, str], Field(description="Where an untrusted argument first appeared.")),
    required=(int, Field(description="How many people must approve.")),
    original=(Json | None, Field(description="The arguments before an approver's edit.")),
)


class NewSession(Input):
    name: str | None = Field(
        None, pattern=f"^{NAME}$", description="The same name gives the same session again."
    )
    parent: str | None = Field(
        None, min_length=1, description="For a sub-agent: whose budgets and memory it shares."
    )
    scopes: Names | None = None
    context: Json | None = None
    user: Name = None
    tenant: Name = None


class NewContext(Input):
    context: Json


class TrustedText(Input):
    text: str = Field(max_length=1_000_000)


class Session(BaseModel):
    id: str
    root: str = Field(description="The session whose budgets and memory it shares.")
    principal: str | None
    user: str | None
    tenant: str | None
    scopes: list[str]


class ToolsQuery(Input):
    session: SessionId = None
    format: Literal["anthropic", "openai", "openai-responses"] = "anthropic"


class Tools(BaseModel):
    tools: list[Json]


class Call(Input):
    tool: SkipValidation[str]
    args: SkipValidation[Json | str | None] = Field(
        None, description="An object, or the JSON text that the model wrote."
    )
    session: SessionId = None


class Wait(Input):
    wait: float = Field(
        0, ge=0, le=120, description="How many seconds to wait for a person's answer."
    )


class ResultQuery(Wait):
    session: SessionId = Field(None, description="Needed if the token passed a user or tenant.")


class RequestsQuery(Input):
    user: Word = None
    tenant: Word = None
    session: Word = None
    limit: int = Field(50, ge=1, le=500)
    cursor: str | None = Field(None, pattern=f"^{ID}$", description="The last page's `next`.")


class Requests(BaseModel):
    requests: list[Request]  # type: ignore[valid-type]
    next: str | None


class Answer(Input):
    approved: bool
    version: str | None = Field(
        None, description="Of the request as you saw it. Needed to approve one that has changed."
    )
    reason: str | None = None
    args: Json | None = Field(None, description="Edited arguments. They are checked again.")
    grant: Literal["session"] | Annotated[float, Field(gt=0, lt=1e9)] | None = Field(
        None, description="Also approve like calls, for the session or for so many seconds."
    )
    free: Names = Field(default_factory=list, description="Arguments that the grant lets vary.")


class Answered(BaseModel):
    needed: int = Field(description="How many more people must approve. 0: it is settled.")


class Grants(BaseModel):
    grants: list[Grant]  # type: ignore[valid-type]


class Balance(BaseModel):
    policy: str
    budget: str
    period: str
    session: str | None
    by: str | None
    limit: str | None
    spent: str
    held: str
    left: str | None


class Budgets(BaseModel):
    budgets: list[Balance]


class LogQuery(RequestsQuery):
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    principal: Word = None
    tool: Word = None
    status: Literal[Status, "running"] | None = None
    rule: Word = None
    text: Word = Field(None, description="Anywhere in the call, in either case.")
    cursor: str | None = Field(
        None, pattern=f"^[0-9T:.-]{{26}}Z{ID}$", description="The last page's `next`."
    )


class LoggedCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    time: datetime
    session: str | None
    principal: str | None
    tool: str | None
    args: Any
    status: str
    rule: str | None


class Log(BaseModel):
    calls: list[LoggedCall]
    next: str | None


class Story(BaseModel):
    call: LoggedCall
    records: list[Json]
