"""Translates the gateway's tools and results to MCP."""

from __future__ import annotations

from gateway.base.jsonvalue import dump
from gateway.core import wording
from gateway.core.types import Result
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError, member, objects
from gateway.mcp.upstream.runners import ToolRunner, block_text, is_protocol_error, text_of
from gateway.mcp.upstream.sources import ServedTool
from gateway.policy.compiled import Policy, ToolPolicy

# Outside the range that JSON-RPC and MCP keep for themselves.
NOT_DELIVERED = 403
STATUS_KEY = "tool-gateway/result"


def definition(policy: Policy, entry: ToolPolicy, *, stateless: bool) -> Message:
    tool = entry.tool
    if not isinstance(tool, ServedTool):
        extras = tool.extras if tool.format == "mcp" else {}
        shown = {key: value for key, value in extras.items() if key != "outputSchema"}
        shown |= {"name": entry.name, "description": tool.description}
        return shown | {"inputSchema": entry.offered_schema}
    whole: Message = dict(policy.masker.for_model(tool.definition)) | {"name": entry.name}
    if entry.entry.schema_ or entry.bind or not member(whole, "inputSchema"):
        whole["inputSchema"] = policy.masker.for_model(entry.offered_schema)
    if not stateless and member(whole, "outputSchema").get("type") != "object":
        whole.pop("outputSchema", None)  # the handshake versions allow only objects
    return whole


def for_tool(policy: Policy, result: Result) -> Message:
    entry = policy.tools.get(result.tool)
    tool = entry.tool if entry and isinstance(entry.tool.runner, ToolRunner) else None
    value = result.value if tool and type(result.value) is dict else None
    if value is not None and is_protocol_error(value):
        return {"error": value["error"]}
    if value is not None and STATUS_KEY in (
        meta := member(value, "_meta")
    ):  # a server may not set it
        value = value | {"_meta": {key: meta[key] for key in meta if key != STATUS_KEY}}
    if value is not None and result.content == (text_of(value) or wording.NO_OUTPUT):
        limit = policy.file.limits.result_length
        if "structuredContent" not in value or not _is_too_long(value["structuredContent"], limit):
            return {"result": value if result.ok else value | {"isError": True}}
    shaped = _reworded(value or {}, result, policy.file.limits.result_length)
    promised = isinstance(tool, ServedTool) and "outputSchema" in tool.definition
    if result.ok and promised and "structuredContent" not in shaped:
        # A client throws away a success that lacks what the tool's schema promises.
        note = "The call succeeded, but its structured result is not passed on."
        shaped["content"].append({"type": "text", "text": note})
        shaped["isError"] = True
    return {"result": shaped}


def for_catalog(result: Result) -> Message:
    """Translate a resource, a prompt or a completion. These can fail only with a JSON-RPC error."""
    if type(result.value) is dict:
        if is_protocol_error(result.value):
            return {"error": result.value["error"]}
        if result.ok:
            return {"result": result.value}
    code = protocol.INVALID_PARAMS if result.status == "invalid" else NOT_DELIVERED
    return RpcError(code, result.content, _status(result)).body


def _reworded(value: Message, result: Result, limit: int) -> Message:
    """Replace the server's text with the gateway's: a refusal, or text that was cut or added to."""
    others = [block for block in objects(value.get("content")) if block_text(block) is None]
    shaped = value | {
        "content": [{"type": "text", "text": result.content}, *others],
        "isError": not result.ok,
        "_meta": member(value, "_meta") | {STATUS_KEY: _status(result)},
    }
    if _is_too_long(shaped.get("structuredContent"), limit):
        del shaped["structuredContent"]
    return shaped


def _is_too_long(structured: object, limit: int) -> bool:
    return len(dump(structured)) > limit and _characters(structured) > limit


def _characters(value: object) -> int:
    """Count characters as the limit on results does. An image's data is not counted."""
    if type(value) is dict:
        binary = ("data", "blob") if "mimeType" in value else ()
        return sum(len(k) + _characters(v) for k, v in value.items() if k not in binary)
    if type(value) is list:
        return sum(map(_characters, value))
    return len(str(value))


def _status(result: Result) -> Message:
    return {"status": result.status, "id": result.id, "rule": result.rule}
