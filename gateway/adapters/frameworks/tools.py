"""Adopts a framework's tools, so that the gateway can check and run them."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, create_model

from gateway.adapters.frameworks.handler import Extra, Handler
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Reply, WithDict
from gateway.runtime.session import RuntimeSession
from gateway.tooling.images import illustrated
from gateway.tooling.signature import Signature
from gateway.tooling.tool import Tool

_FRAMEWORKS = ("langchain_core", "langgraph", "pydantic_ai", "agents", "anthropic")
_RELAYS = ("langchain_mcp_adapters", "anthropic")  # their tools call MCP servers
_SEVERAL = (
    "different functions go by this name, and a sandbox holds only one (if you have redefined "
    "it, make a new Gateway)"
)
_adopting = threading.RLock()


@dataclass(frozen=True)
class ToolSpec:
    """A framework's tool. Its arguments follow `model`, else `schema`, else the signature."""

    name: str
    description: str
    function: Callable[..., Any] | None  # None: only the framework can run it
    model: type[BaseModel] | None = None
    schema: Mapping[str, Any] | None = None
    filled: tuple[str, ...] = ()  # the parameters that the framework fills
    needs: str | None = None  # any other reason why it can't be confined
    extra: Extra = None
    reply: Callable[[Any], Reply] | None = None  # reads the result, if that is an MCP envelope
    definition: Mapping[str, Any] | None = None  # the whole MCP definition, with its extra keys

    @property
    def host_only(self) -> str | None:
        if self.filled:
            return f"it needs the framework's live context, as `{self.filled[0]}`"
        return self.needs or (None if self.function else "only its framework can run it")


class _ModelSignature(Signature):
    """The fields of a model as the arguments of a function."""

    def __init__(self, model: type[BaseModel], filled: Iterable[str]) -> None:
        absent: dict[str, Any] = {n: (Any, None) for n in filled if n in model.model_fields}
        own = create_model(model.__name__, __base__=model, **absent) if absent else model

        def carrier(fields: Any) -> None:
            pass

        carrier.__annotations__ = {"fields": own}
        super().__init__(carrier, model.__name__)
        self.schema, self.preset, whole = own.model_json_schema(), frozenset(filled), self.convert
        for name in absent:
            del self.schema["properties"][name]
        self.convert = lambda sent: {
            name: value for name, value in whole({"fields": sent})["fields"] if name not in absent
        }


def sent_name(tool: Tool, parameter: str) -> str:
    """Return the schema's name for a parameter, which may be an alias."""
    aliases = tool.signature.aliases.get(parameter, set()) if tool.signature else set()
    declared = tool.schema.get("properties", {})
    return parameter if parameter in declared else min(aliases & declared.keys(), default=parameter)


class _Adopted(Tool):
    def __init__(self, spec: ToolSpec) -> None:
        name, function = spec.name, spec.function
        signature: Signature | None = None
        if spec.model is not None:
            signature = _ModelSignature(spec.model, spec.filled)
        if signature is None and spec.schema is None and function is not None:
            rest = functools.partial(function, **dict.fromkeys(spec.filled))
            signature = Signature(rest, name)
        schema = signature.schema if signature else spec.schema
        own_code = function is not None and _package(function) not in _RELAYS
        handler = Handler(name, None if spec.filled else function, own_code, spec.extra)
        definition = {"name": name, "description": spec.description, "input_schema": schema}
        super().__init__(spec.definition or definition, handler)
        self.spec, self.signature, self.host_only = spec, signature, spec.host_only
        self.format = "mcp" if spec.definition else None
        self.users = None if _is_shareable(handler.function) else set()
        self.runs_only_in_agents = handler.function is None
        self.reply = _first_of_pair if spec.extra else spec.reply

    def same_as(self, other: Tool | None) -> bool:
        return other is self


def _first_of_pair(pair: list[Any]) -> Reply:
    content = pair[0]
    if pictures := illustrated(content):
        return Reply(pictures.text, content)
    if content is None or content == "":
        return Reply("", content)
    return Reply(content if isinstance(content, str) else dump_text(content), content)


def adopt(session: RuntimeSession, tools: Sequence[ToolSpec], *, unlisted: bool = False) -> None:
    """Give the runtime the tools that the policy lists. A tool that it has already costs little."""
    loader = session.runtime.loader
    with _adopting:
        listed = session.runtime.current_policy().file.tools
        known, new = dict(loader.given), {}
        for spec in tools:
            is_wanted = unlisted or spec.name in listed
            if is_wanted and (tool := _replacement(known.get(spec.name), spec)):
                known[spec.name] = new[spec.name] = tool
        if new:
            loader.add_tools(new.values(), replace=True)
        user = (session.identity.tenant, session.identity.subject)
        for spec in tools:
            if (tool := known.get(spec.name)) and tool.users is not None:
                tool.users.add(user)
                if len(tool.users) > 1 and tool.description != spec.description:
                    tool.description = ""  # it may be about one user; each agent shows its own


def _is_shareable(function: Any) -> bool:
    """Whether this is a plain function. A closure or a method may hold one user's data."""
    function = function.method if isinstance(function, WithDict) else function
    if type(function) is not types.FunctionType:
        return False
    return "<locals>" not in function.__code__.co_qualname or not _captured(function)


def _replacement(known: Tool | None, spec: ToolSpec) -> Tool | None:
    """Return the tool that should replace `known`, or None if `known` can stay."""
    if known is None:
        return _Adopted(spec)
    if not isinstance(known, _Adopted):
        if not _same_function(known.handler, spec.function):
            raise ValueError(
                f"Two tools are named `{spec.name}`: one given to the Gateway, and the "
                "agent's. Rename one, or give it only to the agent."
            )
        plain = not (spec.model or spec.host_only or spec.extra or spec.reply)
        aware = any(_package(value) in _FRAMEWORKS for value in referenced_values(spec.function))
        if plain and not aware:
            return None
    elif (known.spec.model, known.spec.schema) == (spec.model, spec.schema) and _same_function(
        known.spec.function, spec.function
    ):
        return None
    tool = _Adopted(spec)
    if not isinstance(known, _Adopted):
        tool.users = None  # the host gave it to the Gateway, for every session
        return tool
    if (tool.schema, spec.extra) != (known.schema, known.spec.extra):
        raise ValueError(
            f"Two tools are named `{spec.name}`, with different arguments. Rename one or, if "
            "you have redefined it, make a new Gateway."
        )
    if _same_function(known.spec.function, spec.function) or known.runs_only_in_agents:
        return None
    # Each call then runs its own agent's function, and never one that holds another user's data.
    tool.host_only, tool.handler = (
        known.host_only or _SEVERAL,
        Handler(tool.name, None, True, spec.extra),
    )
    tool.users, tool.description = known.users or set(), known.description
    tool.runs_only_in_agents = True
    return tool


def _same_function(one: Any, other: Any) -> bool:
    """Two closures are the same if they come from one `def` and hold the same values."""
    if type(one) is not types.FunctionType or type(other) is not types.FunctionType:
        return one is other or (type(one) is type(other) and bool(one == other))
    if one.__code__ is not other.__code__ or one.__globals__ is not other.__globals__:
        return False
    return list(map(id, _captured(one))) == list(map(id, _captured(other)))


def _captured(function: types.FunctionType) -> list[Any]:
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            held.append(cell.cell_contents)
    return held


def referenced_values(function: Any) -> Iterator[Any]:
    """Yield the values that a function names, directly or through its module's other functions."""
    waiting, seen = [function], set()
    while waiting:
        next_up = waiting.pop()
        owner, one = getattr(next_up, "__self__", None), getattr(next_up, "__func__", next_up)
        if type(one) is not types.FunctionType or one in seen:
            continue
        seen.add(one)
        names = set(_names(one.__code__))
        values = [*_captured(one), *(one.__globals__[n] for n in names & one.__globals__.keys())]
        for holder in [owner, *(v for v in values if isinstance(v, types.ModuleType))]:
            members = getattr(holder, "__dict__", {})
            values += [members[name] for name in names & members.keys()]
        yield from values
        waiting += [getattr(one, "__wrapped__", None)]
        waiting += [v for v in values if type(v) is type(one) and v.__module__ == one.__module__]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _package(value: Any) -> str:
    source = value if isinstance(value, type | types.FunctionType) else type(value)
    return str(source.__module__).partition(".")[0]


def uses(function: Any, package: str) -> Iterator[str]:
    """Yield the names of that package's functions and classes that a function relies on."""
    for value in referenced_values(function):
        if _package(value) == package:
            yield getattr(value, "__name__", None) or type(value).__name__
