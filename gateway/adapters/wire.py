"""What every provider format has in common: a reply, read into plain data."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

from pydantic import BaseModel

from gateway.core.types import Result
from gateway.runtime.messages import Offer, ToolCall, Turn
from gateway.tooling.images import Image, illustrated

Json = dict[str, Any]

# The SDKs' parsing helpers add these, and the APIs refuse to take them back.
_SDK_ONLY = frozenset({"parsed", "parsed_output", "parsed_arguments"})


@dataclass(frozen=True)
class Usage:
    """Counts under the names that genai-prices uses: each total includes its parts."""

    counts: Mapping[str, int]
    model: str | None = None  # if not the reply's own
    context: Mapping[str, str] = field(default_factory=dict)  # such as the service tier


@dataclass(frozen=True)
class Reply:
    turn: Turn
    echo: list[Json]  # the assistant's turn, fit to send back


class Assembler(Protocol):
    """Builds a whole response from the events of a stream."""

    def add(self, event: Json) -> str:
        """Take one event, and return the text that it adds to the answer."""

    @property
    def complete(self) -> bool:
        """The provider has said how the response ends."""

    def response(self) -> Json: ...


class Wire(Protocol):
    """One provider format. Each is a module of this package."""

    def define(self, offer: Offer, extras: Mapping[str, Any]) -> Json: ...

    def read(self, response: Json) -> Reply: ...

    def usage(self, response: Json) -> list[Usage]: ...

    def answer(self, reply: Reply, results: Sequence[Result]) -> list[Json]: ...

    def send(self, client: Any, messages: list[Any], system: Any, options: Json) -> Any: ...

    def ask_for(self, output: type[BaseModel], options: Json) -> Json:
        """Return `options` with the request that the final answer follow this model's schema."""

    def assembler(self) -> Assembler: ...


def plain(value: Any) -> Any:
    """Convert an SDK object or its dict to dicts and lists, without the fields that are unset."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, BaseModel | SimpleNamespace):
        value = {**vars(value), **(getattr(value, "model_extra", None) or {})}
    if not isinstance(value, Mapping):
        return value
    # A call's arguments are the model's own: a null there is a value, and nesting has no limit.
    return {
        "async" if key == "async_" else key: item if key in ("input", "arguments") else plain(item)
        for key, item in value.items()
        if item is not None and key not in _SDK_ONLY
    }


def sendable(value: Any) -> Any:
    """Return a copy that an SDK can encode: lone surrogates become `?`, and NaN becomes text."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return json.loads(text.encode(errors="replace"), parse_constant=str)


def arguments_object(arguments: Any) -> Json:
    """Copy a call's arguments as an object. Servers refuse a history with any other form."""
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        if isinstance(value, dict):
            return dict(sendable(value))
    except RecursionError:
        return {"invalid_json": "nested too deeply to repeat"}
    except ValueError:
        pass
    return {} if arguments is None else {"invalid_json": sendable(str(arguments))}


def arguments_text(arguments: Any) -> str:
    """Like `arguments_object`, as JSON text. Valid text keeps its spelling."""
    echoed = arguments_object(arguments)
    if isinstance(arguments, str) and arguments and "invalid_json" not in echoed:
        return arguments
    return json.dumps(echoed, ensure_ascii=False)


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def member(value: Any, key: str) -> Json:
    inner = value.get(key) if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else {}


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e15 else 0


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def identified(response: Json, calls: Sequence[tuple[Any, Any, Any]]) -> tuple[ToolCall, ...]:
    """Make calls from (id, name, arguments). A missing or repeated id gets a stable new id."""
    seen: set[str] = set()
    made = []
    for index, (call_id, name, arguments) in enumerate(calls):
        if not text_of(call_id).strip() or not call_id.isprintable() or call_id in seen:
            seed = (response.get("id"), response.get("created"), response.get("usage"))
            call_id = "call_" + digest(seed, index, name, arguments_object(arguments))[:24]
        seen.add(call_id)
        made.append(ToolCall(call_id, name, {} if arguments is None else arguments))
    return tuple(made)


def qualified(group: Any, name: Any) -> Any:
    """A tool in a namespace or toolset is not the plain tool of the same name."""
    return f"{group}.{name}" if group else name


def images_of(result: Result) -> list[Image]:
    """Return the images to send after the result's text, which marks the place of each."""
    pictures = illustrated(result.value)
    return pictures.images if pictures else []


def object_schema(offer: Offer) -> Json:
    return {"type": "object", "properties": {}, **offer.schema}


def described(offer: Offer) -> Json:
    return {"name": offer.name} | ({"description": offer.description} if offer.description else {})


class Pieces:
    """Text that arrives in pieces for the fields of objects, joined once at the end."""

    def __init__(self) -> None:
        self._fields: dict[tuple[int, str], tuple[Json, list[str]]] = {}

    def add(self, target: Json, key: str, piece: str) -> None:
        slot = self._fields.setdefault((id(target), key), (target, [text_of(target.get(key))]))
        slot[1].append(piece)

    def join(self) -> None:
        for (_, key), (target, pieces) in self._fields.items():
            target[key] = "".join(pieces)
        self._fields.clear()
