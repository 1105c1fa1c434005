"""The Agent SDK's function tools: taken out of their server, and served through the runtime."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from claude_agent_sdk import SdkMcpTool
from mcp.server.lowlevel import Server
from mcp.types import CallToolRequestParams, CallToolResult, ListToolsResult

from gateway.adapters.frameworks.handler import HostCall, host_calls
from gateway.adapters.frameworks.tools import ToolSpec
from gateway.adapters.hook.reports import text_in
from gateway.adapters.wire import member, objects, text_of
from gateway.base.caller import async_caller
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Reply, WithDict
from gateway.core.types import Result
from gateway.runtime.messages import NO_WAIT, WAIT
from gateway.runtime.session import RuntimeSession


def spec_of(name: str, source: SdkMcpTool[Any], listed: Mapping[str, Any]) -> ToolSpec:
    function, definition = WithDict(source.handler), {**listed, "name": name}
    spec = ToolSpec(name, source.description, function, schema=listed["inputSchema"])
    return replace(spec, reply=read_result, definition=definition)


def client_name(server: str, tool: str) -> str:
    """Return Claude Code's name for an MCP server's tool."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", f"mcp__{server}__{tool}")


def functions_in(server: Any) -> list[tuple[SdkMcpTool[Any], dict[str, Any]]] | None:
    """Return each function and its definition, if `create_sdk_mcp_server` made the server.

    The SDK keeps them only in the closures of its handlers.
    """
    try:
        run_tool = _captured(server.get_request_handler("tools/call").handler, "run_tool")
        sources = _captured(run_tool, "tools_by_name")
        listed = _captured(server.get_request_handler("tools/list").handler, "tools")
        return [(sources[t.name], t.model_dump(by_alias=True, exclude_none=True)) for t in listed]
    except (AttributeError, KeyError, TypeError):
        return None


def guarded_server(
    name: str, session: RuntimeSession, tools: Mapping[str, str], specs: list[ToolSpec], wait: bool
) -> Server[Any]:
    """`tools` maps each name on this server to the policy's name."""
    descriptions = {spec.name: spec.description for spec in specs}

    async def list_tools(_context: Any, _params: Any) -> ListToolsResult:
        offers = {offer.name: offer for offer in session.offers()}
        entries = session.runtime.policy.tools
        listed = [
            {
                **(offer.extras if offer.format == "mcp" else {}),
                "name": served,
                "description": descriptions.get(own, offer.description),
                "inputSchema": offer.schema,
            }
            for served, own in tools.items()
            if own in entries and (offer := offers.get(entries[own].alias))
        ]
        for tool in listed:  # Claude Code runs only reads side by side
            is_read = entries[tools[tool["name"]]].effect == "read"
            tool["annotations"] = member(tool, "annotations") | {"readOnlyHint": is_read}
        return ListToolsResult.model_validate({"tools": listed})

    async def call_tool(_context: Any, params: CallToolRequestParams) -> CallToolResult:
        call_id = text_of((params.meta or {}).get("claudecode/toolUseId")) or None
        own = tools.get(params.name) or client_name(name, params.name)
        key, options = session.key_for(call_id) if call_id else None, WAIT if wait else NO_WAIT
        token = host_calls.set({s.name: HostCall(s.function) for s in specs if s.function})
        try:
            with async_caller() as caller:
                receipt = await session.submit(own, params.arguments, caller, key, options)
        finally:
            host_calls.reset(token)
        return _as_mcp(receipt.result)

    return Server(name, on_list_tools=list_tools, on_call_tool=call_tool)


def _captured(function: Any, name: str) -> Any:
    return inspect.getclosurevars(function).nonlocals[name]


def read_result(value: Any) -> Reply:
    if not isinstance(value, dict) or "content" not in value:
        return Reply(value if isinstance(value, str) else dump_text(value), value)
    text = text_in(value["content"])
    return Reply(text, text, is_error=bool(value.get("is_error")))


def _as_mcp(result: Result) -> CallToolResult:
    blocks = objects(result.value.get("content")) if isinstance(result.value, dict) else []
    images = [
        {"type": "image", "data": block["data"], "mimeType": block["mimeType"]}
        for block in blocks
        if block.get("type") == "image" and text_of(block.get("data"))
        if text_of(block.get("mimeType"))
    ]
    content = [{"type": "text", "text": result.content}, *images]
    return CallToolResult.model_validate({"content": content, "isError": not result.ok})
