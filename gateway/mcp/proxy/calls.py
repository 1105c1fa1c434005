"""Requests that the policy decides: a tool call, or the reading of a resource or a prompt."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Any, Protocol

from gateway.base import diagnostics
from gateway.base.caller import Caller
from gateway.base.errors import GatewayError
from gateway.core.types import Result
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError
from gateway.mcp.proxy import results
from gateway.mcp.proxy.context import CallContext, SuspendedRequests
from gateway.mcp.proxy.peer import Request
from gateway.mcp.upstream import catalog
from gateway.mcp.upstream.transport import current_client
from gateway.runtime.messages import CallOptions, Receipt
from gateway.runtime.session import RuntimeSession

SEND_AGAIN = "Then send the identical call again: it joins this request, and runs at most once."


class Submit(Protocol):
    """Hands one call to the runtime."""

    def __call__(self, caller: Caller, *, options: CallOptions) -> Awaitable[Receipt]: ...


class Calls(ABC):
    """Hands one session's calls to the runtime. A subclass says how they wait for a person."""

    def __init__(self, session: RuntimeSession) -> None:
        self.session = session
        self._suspended = SuspendedRequests()

    def accept(self, request: Request) -> Coroutine[Any, Any, None] | None:
        """Return the work that answers the request, if any is needed. Raises RpcError."""
        params = request.params
        if request.stateless and type(params.get("inputResponses", params)) is not dict:
            raise RpcError(protocol.INVALID_PARAMS, "`inputResponses` must be an object.")
        if request.stateless and params.get("requestState") is not None:
            return self._suspended.take(request)(request)
        args: Any
        if request.method == "tools/call":
            name, args = request.text("name"), params.get("arguments")
        else:
            name = request.method
            fields = catalog.DEFINITIONS[name]["inputSchema"]["properties"]
            args = {key: params[key] for key in fields if params.get(key) is not None}
        return self._answer(request, partial(self.session.submit, name, args))

    @abstractmethod
    async def _run(self, request: Request, submit: Submit) -> Result | None:
        """Submit the call, with no wait before that. Return None if the request was suspended."""

    async def _answer(self, request: Request, submit: Submit) -> None:
        runtime = self.session.runtime
        context = CallContext(request, lambda: runtime.policy, self._suspended)
        current_client.set(context)  # each request is a task, with context variables of its own
        try:
            if (result := await self._run(request, submit)) is None:
                return
            is_tool = request.method == "tools/call"
            body = (
                results.for_tool(runtime.policy, result) if is_tool else results.for_catalog(result)
            )
        except Exception as error:
            body = error_body(error)
        context.finish(body)


def error_body(error: Exception) -> Message:
    """Return the response to a request that raised. A request is answered whatever went wrong."""
    if isinstance(error, RpcError):
        return error.body
    what = str(error) if isinstance(error, GatewayError) else type(error).__name__
    diagnostics.error("mcp_request_failed", "An MCP request failed: {error}", error=what)
    return RpcError(protocol.INTERNAL_ERROR, f"The gateway failed: {what}").body
