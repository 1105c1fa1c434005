"""Runs a call on a server, and turns the server's response into an `Outcome`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gateway.base.caller import Caller
from gateway.base.jsonvalue import dump_text
from gateway.base.running import CallInfo, Outcome, Reply
from gateway.mcp.protocol import Message, member, objects
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import ConnectionLost, current_client
from gateway.mcp.waiting import Abandoned

_RESTARTED = "Its server has been restarted, so anything that it kept in memory is gone."
_LISTS = ("content", "contents", "messages")


@dataclass(frozen=True, eq=False)
class ToolRunner:
    server: Server
    definition: Message
    is_read: bool

    @property
    def isolation(self) -> str:
        return self.server.isolation

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        params = {"name": self.definition["name"], "arguments": arguments}
        return await attempt(
            self.server, "tools/call", params, deadline, caller, self.is_read, self.definition
        )


async def attempt(
    server: Server,
    method: str,
    params: Message,
    deadline: float,
    caller: Caller,
    is_read: bool,
    definition: Message | None = None,
) -> Outcome:
    """Send one call. `definition` is the tool's definition that the call was checked against."""
    began = time.monotonic()
    try:
        connection = await server.ready(caller)
    except (ConnectionLost, Abandoned) as error:
        return not_started(error)
    if caller.cancelled:
        return Outcome("not_started", detail="the call was cancelled")
    if definition and server.definitions.get(definition["name"]) != definition:
        return Outcome("not_started", detail="its server has just changed its definition")
    deadline += time.monotonic() - began  # the time of a restart does not count against the call
    schema = definition and definition.get("inputSchema")
    restarted, server.restarted = server.restarted, False
    try:
        body = await connection.call(method, params, deadline, caller, current_client.get(), schema)
    except ConnectionLost as lost:
        outcome = Outcome("raised" if lost.failure else "crashed", None, lost.failure, str(lost))
    except Abandoned as abandoned:
        outcome = Outcome("cancelled" if caller.cancelled else "timeout")
        if abandoned.still_running:
            ended = await server.end_work(connection, deadline, caller, is_read=is_read)
            outcome.still_running = not ended
    except (KeyboardInterrupt, SystemExit):
        await server.end_work(connection, time.monotonic(), caller, is_read=is_read)
        raise
    else:
        outcome = returned(body)
    if outcome.reply is None or outcome.reply.is_error:
        text = outcome.reply.text if outcome.reply else ""
        outcome.blocked = tuple(connection.transport.refusals(text))
    if restarted:
        outcome.notes = (_RESTARTED,)
    return outcome


def not_started(error: ConnectionLost | Abandoned) -> Outcome:
    return Outcome("not_started", detail=str(error) or "its server did not answer in time")


def returned(body: Message) -> Outcome:
    if "error" in body:
        value = {"jsonrpc": "2.0", "error": body["error"]}
        return Outcome("returned", value, reply=Reply(text_of(value), body["error"], True))
    result = body.get("result")
    if type(result) is not dict:
        return Outcome("unreturnable", detail="its server's result is not an object")
    if is_protocol_error(result):  # it would be logged as a result, but passed on as an error
        del result["jsonrpc"]
    text = text_of(result)
    for_rules = result.get("structuredContent", text)
    return Outcome("returned", result, reply=Reply(text, for_rules, result.get("isError") is True))


def is_protocol_error(value: Message) -> bool:
    """Return whether a call's value is a JSON-RPC error, and not a result."""
    return "jsonrpc" in value and "error" in value


def text_of(value: Message) -> str:
    """Return a result as plain text for a model."""
    if type(content := value.get("content")) is list and len(content) == 1:
        only = content[0]
        if type(only) is dict and type(text := only.get("text")) is str:
            return text  # the most common case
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
        block = member(outer, "content") or outer  # a prompt's message holds one block
        if (text := block_text(block)) is not None:
            yield text
        else:
            about = member(block, "resource") or block
            facts = (block.get("type"), about.get("mimeType"), about.get("uri"))
            yield f"[{' '.join(str(fact) for fact in facts if fact)}]"
