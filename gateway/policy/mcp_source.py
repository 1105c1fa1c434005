"""The settings of `sources: [{mcp: …}]`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gateway.policy.fields import Duration, Name, Sandbox, Section, off


def _words(value: Any) -> Any:
    if isinstance(value, str):
        try:
            return shlex.split(value)
        except ValueError:
            raise ValueError("A quote is not closed. Close it, or write a list.") from None
    if isinstance(value, list):
        return [str(word) if type(word) is int else word for word in value]
    return value


class McpSource(Section):
    command: (
        Annotated[
            list[str],
            Field(min_length=1),
            BeforeValidator(_words, json_schema_input_type=list[str | int] | str),
        ]
        | None
    ) = Field(default=None, description="A local server. It starts in the policy's folder.")
    url: Annotated[str, Field(pattern=r"^(https?://[^\s/]|\$\{)\S*$")] | None = Field(
        default=None, description="A Streamable HTTP server."
    )
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], str] = Field(
        default={}, description="Sent to `url`. ${NAME} stands for one of the host's variables."
    )
    sandbox: Annotated[
        Sandbox | None, BeforeValidator(off, json_schema_input_type=Sandbox | Literal["none"])
    ] = Field(default_factory=Sandbox, description="Grants for `command`, in place of `defaults`.")
    name: Name | None = Field(default=None, description="Its definitions are pinned under this.")
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]*$")] = Field(
        default="", description="Goes before the names of its tools and prompts."
    )
    may_request: list[Literal["elicitation", "sampling", "roots"]] = Field(
        default=["elicitation"], description="What it may ask of the proxy's client."
    )
    protocol: (
        Literal["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"] | None
    ) = Field(default=None, description="The revision to try first.")
    start_timeout: Duration = 30.0

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("An MCP source has exactly one of command and url.")
        if self.url and "sandbox" in self.model_fields_set:
            raise ValueError("A server at a URL can't be confined from here. Remove `sandbox`.")
        if self.command and self.headers:
            raise ValueError("`headers` go with `url`. Give a command `sandbox: {env: [NAME]}`.")
        return self
