"""A guarded callable, for any framework that takes plain functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError, WrapValidator

from gateway.adapters.frameworks.guard import Guard, data_or_text, on_loop
from gateway.adapters.frameworks.handler import HostCall, host_calls
from gateway.adapters.frameworks.tools import ToolSpec, sent_name
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dump
from gateway.runtime.host import is_async
from gateway.tooling.images import illustrated
from gateway.tooling.jsonform import json_form
from gateway.tooling.signature import type_hints
from gateway.tooling.tool import Tool

_VALIDATORS = (AfterValidator, BeforeValidator, WrapValidator)


def wrap(guard: Guard, function: Callable[..., Any], name: str | None) -> Callable[..., Any]:
    function = unwrapped(function)
    tool = Tool.from_function(function, name=name)
    spec = ToolSpec(tool.name, tool.description, function)
    entry = guard.session.runtime.current_policy().file
    own = entry.tools.get(tool.name)
    bound = (own if own and "bind" in own.model_fields_set else entry.defaults).bind
    declared = inspect.signature(function)
    hints = {key: _unvalidated(hint) for key, hint in type_hints(function, tool.name).items()}
    preset = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [
        parameter.replace(annotation=hints.get(parameter.name, parameter.annotation))
        for parameter in declared.parameters.values()
        if parameter.name not in bound and parameter.name not in preset
    ]
    signature = declared.replace(parameters=parameters)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    has_classes = bool(tool.signature and tool.signature.types)
    # It is adopted later, because a decorator runs before the rest of the function's module exists.
    guard.unadopted.append(spec)
    guard.wrapped.add(tool.name)

    async def call(values: tuple[Any, ...], keywords: dict[str, Any], caller: Caller) -> Any:
        signature.bind_partial(*values, **{k: v for k, v in keywords.items() if k in positional})
        given = dict(zip(positional, values, strict=False)) | keywords
        arguments = {sent_name(tool, key): value for key, value in given.items()}
        with contextlib.suppress(ValueError, RecursionError):  # the runtime will say why
            if has_classes:
                _refuse_second_change(arguments, tool.name)
            arguments = json_form(arguments)
        waiting = guard.unadopted[:]
        del guard.unadopted[: len(waiting)]
        await guard.run_store_work(lambda: guard.adopt([*waiting, spec]), caller)
        token = host_calls.set({tool.name: HostCall(function)})
        try:
            receipt = await guard.session.submit(tool.name, arguments, caller)
        finally:
            host_calls.reset(token)
        result = receipt.result
        return result.value if result.ok and illustrated(result.value) else data_or_text(receipt)

    def guarded(*values: Any, **keywords: Any) -> Any:
        return run_blocking(call(values, keywords, Caller()))

    async def aguarded(*values: Any, **keywords: Any) -> Any:
        return await on_loop(call, values, keywords)

    wrapper: Any = aguarded if is_async(function) else guarded
    # No `__wrapped__`: a framework that unwraps functions would go round the gateway.
    wrapper.__name__ = wrapper.__qualname__ = tool.name
    wrapper.__doc__ = inspect.getdoc(getattr(function, "func", function))
    wrapper.__signature__, wrapper._gateway_function = signature, function
    wrapper.__annotations__ = {p.name: hints[p.name] for p in parameters if p.name in hints}
    wrapper.__annotations__ |= {"return": hints["return"]} if "return" in hints else {}
    result: Callable[..., Any] = wrapper
    return result


def _unvalidated(hint: Any) -> Any:
    """The gateway runs a parameter's validators, so the framework must not run them too."""
    if get_origin(hint) is not Annotated:
        return hint
    base, *metadata = get_args(hint)
    kept = [one for one in metadata if not isinstance(one, _VALIDATORS)]
    return Annotated[base, *kept] if kept else base


def _refuse_second_change(value: Any, tool: str) -> None:
    """Refuse a pydantic model that its validators would change in a second conversion."""
    if isinstance(value, BaseModel):
        form = json_form(value)
        with contextlib.suppress(ValidationError):  # the runtime will say why
            if json_form(value.model_validate_json(dump(form))) != form:
                raise GatewayError(
                    f"`{tool}` did not run: the validators of `{type(value).__name__}` have run "
                    "already, and would change it again. Move that change into the function."
                )
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            _refuse_second_change(member, tool)


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function behind a wrapper from `wrap`, so that it is not guarded twice."""
    made_here = getattr(function, "__globals__", None) is globals()
    return vars(function)["_gateway_function"] if made_here else function
