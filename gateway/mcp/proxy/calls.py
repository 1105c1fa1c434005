"""A request that the policy decides: a tool call, or the reading of a resource or prompt."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.approval.request import Request as Approval
from gateway.base.diagnostics import log
from gateway.base.errors import GatewayError
from gateway.core.types import Result
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member
from gateway.mcp.proxy import approvals, results
from gateway.mcp.proxy.context import CallContext, SuspendedRequests, Work
from gateway.mcp.proxy.peer import Request
from gateway.mcp.upstream import catalog, transport
from gateway.policy.compiled import Policy
from gateway.runtime.life import CallLife
from gateway.runtime.session import RuntimeSession


class Calls:
    def __init__(self, conversation: RuntimeSession, patience: float, store_option: str) -> None:
        self._conversation, self._runtime = conversation, conversation.runtime
        self._approving = approvals.Approving(self._runtime, patience, store_option)
        self._parking = SuspendedRequests()
        self._visits: set[CallContext] = set()
        self._line = f"mcp {conversation.identity.session}"

    def accept(self, request: Request) -> Work | None:
        """Called in the order of arrival. The work that it returns must be run."""
        params = request.params
        if request.stateless and type(params.get("inputResponses", params)) is not dict:
            raise RpcError(protocol.INVALID_PARAMS, "`inputResponses` must be an object.")
        if request.stateless and params.get("requestState") is not None:
            return self._parking.take_up(request)
        args: Any
        if request.method == "tools/call":
            name, args = request.text("name"), params.get("arguments")
        else:
            name = request.method
            fields = catalog.DEFINITIONS[name]["inputSchema"]["properties"]
            args = {key: params[key] for key in fields if params.get(key) is not None}
        return self._in_order(request, name, lambda: self._conversation.begin(name, args, None))

    def cancel_all(self) -> None:
        for visit in list(self._visits):
            visit.caller.cancel()

    def _in_order(self, request: Request, name: str, begin: Callable[[], CallLife]) -> Work:
        """A pending call gives up its place in the pipeline's line, so it keeps one here."""
        tool = self._runtime.policy.by_any_name.get(name)
        if tool is None or tool.effect == "read":
            return lambda: self._run(request, name, begin)
        lines = self._runtime.lines
        ticket = lines.join(self._line)

        def work() -> None:
            try:
                lines.wait(ticket, request.caller)
                self._run(request, name, begin)
            finally:
                lines.leave(self._line, ticket)

        return work

    def _run(self, request: Request, name: str, begin: Callable[[], CallLife]) -> None:
        visit = CallContext(request, self._policy, self._parking)
        token = transport.current_client.set(visit)
        self._visits.add(visit)
        try:
            life = begin()
            if (result := self._see_through(request, name, life)) is None:
                return
            body = self._body(request, result)
        except Exception as error:
            body = internal_error(error)
        finally:
            self._visits.remove(visit)
            transport.current_client.reset(token)
        visit.finish(body)

    def _see_through(self, request: Request, name: str, life: CallLife) -> Result | None:
        """None if the request is answered some other way."""
        result = life.live(request.caller, False)
        if result.status != "pending":
            return result
        park = partial(self._park, request, name, life)
        return self._approving.see_through(request, life, result, park)

    def _park(
        self, request: Request, name: str, life: CallLife, approval: Approval, question: Message
    ) -> None:
        def carry_on(again: Request) -> Work:
            # The answer is the gateway's, and must not reach the server.
            reply = member(again.params.pop("inputResponses", None), approvals.KEY)

            def answered() -> CallLife:
                again.dismissed = not self._approving.take_answer(approval, reply)
                return life

            return self._in_order(again, name, answered)

        self._parking.park(request, {approvals.KEY: question}, carry_on)

    def _body(self, request: Request, result: Result) -> Message:
        if request.method == "tools/call":
            return results.for_tool(self._runtime.policy, result)
        return results.for_catalog(result)

    def _policy(self) -> Policy:
        return self._runtime.policy


def internal_error(error: Exception) -> Message:
    """A request is answered whatever went wrong."""
    what = str(error) if isinstance(error, GatewayError) else type(error).__name__
    log("error", f"An MCP request failed: {what}")
    return RpcError(protocol.INTERNAL_ERROR, f"The gateway failed: {what}").body
