"""What runs for a framework's tool. Workers import this, so it imports no framework."""

from __future__ import annotations

import base64
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from gateway.base.errors import ToolError

# With these errors, a tool tells the model that it can't do what was asked.
_FOR_THE_MODEL = {
    "langchain_core.ToolException",
    "pydantic_ai.ModelRetry",
    "pydantic_ai.ToolFailed",
    "anthropic.ToolError",
}

# What a tool may return beside the model's part. Its result is then a pair of the two.
Extra = Literal["artifact", "metadata"] | None


@dataclass
class HostCall:
    """One call's own function, with its framework's context. Only the host process has one."""

    function: Callable[..., Any]
    returned: Any = None  # unconverted, with the parts that are not for the model


host_calls: ContextVar[Mapping[str, HostCall]] = ContextVar("host_calls")  # by the name of the tool


@dataclass(frozen=True)
class Handler:
    name: str
    function: Callable[..., Any] | None  # None: it can run only as a `HostCall`
    own_code: bool = True  # false for a library's function, whose failure may have had effects
    extra: Extra = None

    def current_target(self) -> Callable[..., Any] | None:
        """Return the function that a call would run, so the runtime can tell if it is async."""
        call = host_calls.get({}).get(self.name)
        function = call.function if call else self.function
        return function.function if isinstance(function, ByPosition) else function

    def __call__(self, /, **arguments: Any) -> Any:
        call = host_calls.get({}).get(self.name)
        function = call.function if call else self.function
        if function is None:
            raise ToolError(f"`{self.name}` runs only when its framework's agent calls it.")
        with self._translating_errors():
            value = function(**arguments)
        return self._later(value, call) if inspect.isawaitable(value) else self._data(value, call)

    async def _later(self, value: Awaitable[Any], call: HostCall | None) -> Any:
        with self._translating_errors():
            returned = await value
        return self._data(returned, call)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.own_code and class_names(error) & _FOR_THE_MODEL:
                raise ToolError(str(error)) from error
            raise

    def _data(self, value: Any, call: HostCall | None) -> Any:
        if call:
            call.returned = value
        elif any("langgraph.Command" in class_names(part) for part in as_list(value)):
            raise TypeError("only a tool under `sandbox: none` can return a Command")
        if not self.extra:
            return _for_the_model(value)
        if self.extra == "metadata":
            rich = "pydantic_ai.ToolReturn" in class_names(value)
            value = (value, {"metadata": value.metadata, "tools": value.tools} if rich else None)
        elif not isinstance(value, tuple) or len(value) != 2:
            raise TypeError("with `content_and_artifact`, a tool returns a pair")
        return [_for_the_model(value[0]), None if call else value[1]]


@dataclass(frozen=True)
class ByPosition:
    """A function of one argument, whatever the model calls it."""

    function: Callable[[Any], Any]

    def __call__(self, /, **arguments: Any) -> Any:
        return self.function(*arguments.values())


def class_names(value: Any) -> set[str]:
    """Return `package.Name` for the value's class and each base, without importing the package."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    return {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in bases}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _for_the_model(value: Any) -> Any:
    """Convert a framework's own kinds of result to data and content blocks."""
    if as_list(value) and all(map(_is_text_block, as_list(value))):
        return "\n".join(block["text"] for block in as_list(value))
    if type(value) in (list, tuple):
        return [_block(item) for item in value]
    if "pydantic_ai.ToolReturn" in class_names(value):
        extra = as_list(value.content or [])
        return _for_the_model(
            [*as_list(value.return_value), *extra] if extra else value.return_value
        )
    return _block(value)


def _is_text_block(value: Any) -> bool:
    if type(value) is not dict or value.keys() != {"type", "text"}:
        return False
    return type(value["text"]) is type(value["type"]) is str and value["type"] == "text"


def _block(value: Any) -> Any:
    if type(value).__module__ == "builtins":
        return value
    names = class_names(value)
    if "pydantic_ai.BinaryContent" in names and value.is_image:
        data = base64.b64encode(value.data).decode()
        return {"type": "image", "data": data, "mimeType": value.media_type}
    if "pydantic_ai.ImageUrl" in names:
        return {"type": "image", "url": value.url}
    if "agents.ToolOutputText" in names:
        return value.text
    if "langchain_core.ToolMessage" in names:
        if value.status == "error":
            raise RuntimeError(value.text)
        return value.content
    if "langgraph.Command" in names:
        said = reply_in(value)
        return said["content"] if said else "Done."
    return value


def reply_in(returned: Any) -> dict[str, Any] | None:
    """Find the fields of the message with which a tool answers its call, alone or in a command.

    The message may be an object or a dict, under any key of the graph's state.
    """
    is_command = "langgraph.Command" in class_names(returned)
    values = [value for _, value in returned._update_as_tuples()] if is_command else [returned]
    for one in reversed([part for value in values for part in as_list(value)]):
        fields = vars(one) if "langchain_core.ToolMessage" in class_names(one) else one
        if isinstance(fields, dict) and fields.keys() >= {"tool_call_id", "content"}:
            return fields
    return None
