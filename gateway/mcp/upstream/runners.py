"""Running a call on a server, and saying in the pipeline's terms how it ended."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.base.caller import Caller
from gateway.base.jsonvalue import dump_text
from gateway.base.running import CallInfo, Outcome, Reply
from gateway.mcp.protocol import Message, member, objects
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import Abandoned, ConnectionLost, Unanswered, visitor

_RESTARTED = "Its server has been restarted, so anything that it kept in memory is gone."
_LISTS = ("content", "contents", "messages")


class ToolRunner:
    def __init__(self, server: Server, definition: Message) -> None:
        self._server, self._definition = server, definition

    @property
    def isolation(self) -> str:
        return self._server.isolation

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        params = {"name": self._definition["name"], "arguments": arguments}
        return attempt(self._server, "tools/call", params, deadline, caller, self._definition)


def attempt(
    server: Server,
    method: str,
    params: Message,
    deadline: float,
    caller: Caller,
    definition: Message | None = None,
) -> Outcome:
    began = time.monotonic()
    try:
        connection = server.ready(caller)
    except (ConnectionLost, Abandoned) as error:
        return unstarted(error)
    if definition and server.definitions.get(definition["name"]) != definition:
        return Outcome("not_started", detail="its server has just changed its definition")
    deadline += time.monotonic() - began  # a restart is not the call's to pay for
    schema = definition and definition.get("inputSchema")
    restarted, server.restarted = server.restarted, False
    try:
        reply = connection.call(method, params, deadline, caller, visitor.get(), schema)
    except ConnectionLost as lost:
        outcome = Outcome("raised" if lost.failure else "crashed", None, lost.failure, str(lost))
    except Abandoned as how:
        stopped = isinstance(how, Unanswered) or (
            not caller.cancelled and server.end_work(connection)
        )
        outcome = Outcome("cancelled" if caller.cancelled else "timeout", still_running=not stopped)
    else:
        outcome = returned(reply)
    if outcome.reply is None or outcome.reply.is_error:
        outcome.blocked = tuple(
            connection.link.refusals(outcome.reply.text if outcome.reply else "")
        )
    if restarted:
        outcome.notes = (_RESTARTED,)
    return outcome


def unstarted(error: ConnectionLost | Abandoned) -> Outcome:
    return Outcome("not_started", detail=str(error) or "its server did not answer in time")


def returned(reply: Message) -> Outcome:
    if "error" in reply:
        value = {"jsonrpc": "2.0", "error": reply["error"]}
        return Outcome("returned", value, reply=Reply(text_of(value), reply["error"], True))
    result = reply.get("result")
    if type(result) is not dict:
        return Outcome("unreturnable", detail="its server's result is not an object")
    if is_protocol_error(result):  # or it would be logged as one thing, and passed on as another
        del result["jsonrpc"]
    text = text_of(result)
    for_rules = result.get("structuredContent", text)
    return Outcome("returned", result, reply=Reply(text, for_rules, result.get("isError") is True))


def is_protocol_error(value: Message) -> bool:
    """Whether a call's value is a JSON-RPC error, in place of a result."""
    return "jsonrpc" in value and "error" in value


def text_of(value: Message) -> str:
    """What a model that can only read makes of a result."""
    if type(content := value.get("content")) is list and len(content) == 1:
        only = content[0]
        if type(only) is dict and type(text := only.get("text")) is str:
            return text  # by far the most common
    if is_protocol_error(value):
        return f"The server refused the call: {member(value, 'error').get('message')}"
    for key in _LISTS:
        if blocks := objects(value.get(key)):
            return "\n".join(_texts(blocks))
    rest = value.get("structuredContent", value.get("completion"))
    return "" if rest is None else dump_text(rest)


def block_text(block: Message) -> str | None:
    text = block.get("text", member(block, "resource").get("text"))
    return text if type(text) is str else None


def _texts(blocks: list[Message]) -> Iterator[str]:
    for outer in blocks:
        block = member(outer, "content") or outer  # a prompt's message holds one
        if (text := block_text(block)) is not None:
            yield text
        else:
            about = member(block, "resource") or block
            facts = (block.get("type"), about.get("mimeType"), about.get("uri"))
            yield f"[{' '.join(str(fact) for fact in facts if fact)}]"
