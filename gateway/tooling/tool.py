"""A tool: what the model is told, and what runs."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gateway.base.running import Reply, Runner, WithDict
from gateway.tooling.signature import Signature

# Where each format keeps the schema of the arguments.
_SCHEMA_KEYS = {"input_schema": "anthropic", "inputSchema": "mcp", "parameters": "openai"}


class Tool:
    """An Anthropic, OpenAI or MCP tool definition, and a handler that takes keyword arguments."""

    def __init__(self, definition: Mapping[str, Any], handler: Callable[..., Any]) -> None:
        if not isinstance(definition, Mapping) or not callable(handler):
            raise TypeError("Tool takes a definition (a dict) and then a handler (a function).")
        nested = isinstance(definition.get("function"), Mapping)
        fields = copy.deepcopy(dict(definition["function"] if nested else definition))
        name = fields.pop("name", None)
        if not isinstance(name, str) or not name:
            raise TypeError("A tool's definition needs a `name`.")
        key = next((key for key in _SCHEMA_KEYS if key in fields), None)
        if key is None and (stray := fields.keys() & {"schema", "properties", "args_schema"}):
            raise TypeError(f"In the definition of `{name}`, put `{min(stray)}` in `input_schema`.")
        flat_openai = fields.get("type") == "function"
        if fields.get("type") in ("function", "custom"):
            del fields["type"]
        self.name = name
        self.description: str = fields.pop("description", None) or ""
        self.schema: dict[str, Any] = fields.pop(key or "", None) or {
            "type": "object",
            "properties": {},
        }
        if not isinstance(self.schema, Mapping):
            raise TypeError(f"In the definition of `{name}`, `{key}` must be a JSON object.")
        self.format = "openai-responses" if flat_openai else _SCHEMA_KEYS.get(key or "")
        self.extras: dict[str, Any] = fields
        self.handler = handler
        self.signature: Signature | None = None
        # Set by adapters, for a tool that runs elsewhere: in an MCP server, or in a hooked client.
        self.runner: Runner | None = None
        self.reply: Callable[[Any], Reply] | None = None  # if its handler returns an envelope
        self.ordered = True  # false if whoever runs it decides the order of calls
        self.confinement = ""  # a digest of that runner's sandbox settings
        self.held: str | None = None  # why the tool may not be called at present
        self.host_only: str | None = None  # why the tool can't be confined, as "it needs …"
        # If set, only these (tenant, subject) pairs may call it, since it may hold their data.
        self.users: set[tuple[str | None, str]] | None = None
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(f"`{name}` is a generator. A tool returns its whole result at once.")

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], *, name: str | None = None, description: str = ""
    ) -> Tool:
        """Make a tool. Its schema comes from the annotations, and its text from the docstring."""
        name = name or getattr(getattr(function, "func", function), "__name__", None)
        if not name or name == "<lambda>" or inspect.isclass(function):
            raise TypeError(
                f"{function!r} is not a named function. Pass Tool.from_function(f, name=…) or, "
                "for an object with to_schema(), Tool.from_object(instance)."
            )
        signature = Signature(function, name)
        text = description or signature.description
        tool = cls({"name": name, "description": text, "input_schema": signature.schema}, function)
        tool.signature, tool.format = signature, None
        return tool

    @classmethod
    def from_object(cls, source: Any, method: str = "safe_run") -> Tool:
        """Make a tool from an object with `to_schema()` and a method that takes one dict."""
        for needed in ("to_schema", method):
            if not callable(getattr(source, needed, None)):
                raise TypeError(
                    f"{type(source).__name__} has no method `{needed}`. Tool.from_object needs "
                    "to_schema() and a method that takes a dict, named with method=…"
                )
        return cls(source.to_schema(), WithDict(getattr(source, method)))

    def same_as(self, other: Tool | None) -> bool:
        parts = ("name", "description", "schema", "handler", "runner")
        return other is not None and all(getattr(self, p) == getattr(other, p) for p in parts)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def as_tool(candidate: Any) -> Tool:
    if isinstance(candidate, Tool):
        return candidate
    if hasattr(candidate, "to_schema") and not inspect.isclass(candidate):
        return Tool.from_object(candidate)
    if not callable(candidate):
        raise TypeError(
            f"A {type(candidate).__name__} is not a tool. Pass a function, or "
            "Tool(definition, handler)."
        )
    return Tool.from_function(candidate)
