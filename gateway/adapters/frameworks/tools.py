"""A framework's tools, taken on by the gateway."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, create_model

from gateway.adapters.frameworks.handler import Extra, Handler
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Reply
from gateway.runtime.runtime import Runtime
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
class Brought:
    """A framework's tool. Its arguments follow `model`, else `schema`, else the signature."""

    name: str
    description: str
    function: Callable[..., Any] | None  # None: only the framework can run it
    model: type[BaseModel] | None = None
    schema: Mapping[str, Any] | None = None
    filled: tuple[str, ...] = ()  # the parameters that the framework fills
    needs: str | None = None  # any other reason why it can't be confined
    extra: Extra = None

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
    """What the schema calls a parameter, which may have an alias."""
    aliases = tool.signature.aliases.get(parameter, set()) if tool.signature else set()
    declared = tool.schema.get("properties", {})
    return parameter if parameter in declared else min(aliases & declared.keys(), default=parameter)


class _Adopted(Tool):
    def __init__(self, brought: Brought) -> None:
        name, function = brought.name, brought.function
        signature: Signature | None = None
        if brought.model is not None:
            signature = _ModelSignature(brought.model, brought.filled)
        if signature is None and brought.schema is None and function is not None:
            rest = functools.partial(function, **dict.fromkeys(brought.filled))
            signature = Signature(rest, name)
        schema = signature.schema if signature else brought.schema
        own_code = function is not None and _package(function) not in _RELAYS
        handler = Handler(name, None if brought.filled else function, own_code, brought.extra)
        definition = {"name": name, "description": brought.description, "input_schema": schema}
        super().__init__(definition, handler)
        self.brought, self.signature, self.host_only = brought, signature, brought.host_only
        self.format = None
        if brought.extra:
            self.reply = _first_of_pair

    def same_as(self, other: Tool | None) -> bool:
        return other is self


def _first_of_pair(pair: list[Any]) -> Reply:
    content = pair[0]
    if pictures := illustrated(content):
        return Reply(pictures.text, content)
    if content is None or content == "":
        return Reply("", content)
    return Reply(content if isinstance(content, str) else dump_text(content), content)


def adopt(runtime: Runtime, tools: Iterable[Brought]) -> None:
    """Take on those that the policy lists, together. Those that it has already cost little."""
    with _adopting:
        listed = runtime.current_policy().file.tools
        known, new = dict(runtime.given), {}
        for brought in tools:
            if brought.name in listed and (tool := _replacement(known.get(brought.name), brought)):
                known[brought.name] = new[brought.name] = tool
        if new:
            runtime.add_tools(new.values(), replace=True)


def _replacement(known: Tool | None, brought: Brought) -> Tool | None:
    """What the gateway should have under this name, if not what it has."""
    if known is None:
        return _Adopted(brought)
    if not isinstance(known, _Adopted):
        if not _same_function(known.handler, brought.function):
            raise ValueError(
                f"Two tools are named `{brought.name}`: one given to the Gateway, and the "
                "agent's. Rename one, or give it only to the agent."
            )
        plain = not (brought.model or brought.host_only or brought.extra)
        aware = any(_package(value) in _FRAMEWORKS for value in mentioned(brought.function))
        return None if plain and not aware else _Adopted(brought)
    before = known.brought
    same = _same_function(before.function, brought.function)
    if same and (before.model, before.schema) == (brought.model, brought.schema):
        return None
    tool = _Adopted(brought)
    if (tool.schema, brought.extra) != (known.schema, before.extra):
        raise ValueError(
            f"Two tools are named `{brought.name}`, with different arguments. Rename one or, if "
            "you have redefined it, make a new Gateway."
        )
    if same or known.host_only:
        return None
    # Each call then runs its own agent's function, and never one that holds another user's data.
    tool.host_only, tool.handler = _SEVERAL, Handler(tool.name, None, True, brought.extra)
    return tool


def _same_function(one: Any, other: Any) -> bool:
    """Also true of one `def` that was run twice over the same values."""
    if type(one) is not types.FunctionType or type(other) is not types.FunctionType:
        return one is other or (type(one) is type(other) and bool(one == other))
    if one.__code__ is not other.__code__ or one.__globals__ is not other.__globals__:
        return False
    return list(map(id, _held(one))) == list(map(id, _held(other)))


def _held(function: types.FunctionType) -> list[Any]:
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            held.append(cell.cell_contents)
    return held


def mentioned(function: Any) -> Iterator[Any]:
    """What a function names, itself or through the other functions of its module."""
    waiting, seen = [function], set()
    while waiting:
        next_up = waiting.pop()
        owner, one = getattr(next_up, "__self__", None), getattr(next_up, "__func__", next_up)
        if type(one) is not types.FunctionType or one in seen:
            continue
        seen.add(one)
        names = set(_names(one.__code__))
        values = [*_held(one), *(one.__globals__[n] for n in names & one.__globals__.keys())]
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
    """The names of that package's functions and classes that a function relies on."""
    for value in mentioned(function):
        if _package(value) == package:
            yield getattr(value, "__name__", None) or type(value).__name__
