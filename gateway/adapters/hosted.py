"""Tools whose calls the gateway can't intercept, such as those that a provider runs itself."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from gateway.adapters.wire import Json, member, objects, text_of
from gateway.base.errors import GatewayError
from gateway.base.text import shorten, visible

if TYPE_CHECKING:
    from gateway.runtime.session import RuntimeSession

OWN_TOOLS = (None, "function", "custom", "namespace")
# The provider defines these, and the application runs them.
CLIENT_TOOLS = (
    "bash",
    "text_editor",
    "computer",
    "browser",
    "memory",
    "local_shell",
    "apply_patch",
    "wait",
)
_VERSION = re.compile(r"(_preview)?(_\d{8}|_\d{4}_\d\d_\d\d)?$")
_DEFINES_A_FUNCTION = {"name", "function", "title", "toolSpec", "function_declarations"}
_USE = re.compile(
    r"(server|mcp)_tool_\w+|mcp_list_tools|\w+_tool_result"
    r"|(?!function|custom_tool|tool_call)\w+_call"
)


def check(conversation: RuntimeSession, *names: str | None, so: str = "nothing was sent") -> None:
    """Raises GatewayError unless the policy lists this tool, by any of its names."""
    known = [_VERSION.sub("", name, count=1) for name in names if name]
    listed = conversation.runtime.current_policy().file.hosted
    if not {*known, *names}.intersection(listed):
        name = visible(shorten(known[0], 100))
        raise GatewayError(
            f"The gateway can't intercept calls to the tool `{name}`, so {so}. To "
            f"permit it unchecked, add `hosted: [{name}]` to the policy."
        )


def offered(body: Mapping[str, Any]) -> list[Json]:
    """The tools of a request in any provider's format, with those that its history adds."""
    tools = objects(body.get("tools"))
    for message in objects(body.get("messages")):
        for block in objects(message.get("content")):
            for change in (block, *objects(block.get("tool_changes"))):
                tools.append(member(member(change, "tool"), "definition"))
    for item in objects(body.get("input")):
        if item.get("type") != "mcp_list_tools":
            update = member(item, "tools")
            tools += objects(item.get("tools"))
            for entry in objects(update.get("add")) + objects(update.get("replace")):
                tools.append(member(entry, "definition") or member(entry, "reference"))
    return [tool for tool in tools if tool]


def check_request(conversation: RuntimeSession, body: Mapping[str, Any]) -> None:
    for tool in offered(body):
        kind, name = text_of(tool.get("type")), text_of(tool.get("name"))
        if not kind and not tool.keys() & _DEFINES_A_FUNCTION:
            check(conversation, next(iter(tool)))
        elif kind and not (kind in OWN_TOOLS or _is_harmless(kind, name)):
            label = text_of(tool.get("server_label") or tool.get("mcp_server_name"))
            check(conversation, label, name, kind.removesuffix("_toolset"))
    for server in objects(body.get("mcp_servers")):
        check(conversation, text_of(server.get("name")), "mcp")
    if body.get("web_search_options") is not None:
        check(conversation, "web_search")


def _is_harmless(kind: str, name: str) -> bool:
    """Its calls come back by name like any other's, or it finds only the request's own tools."""
    return bool(name and kind.startswith(CLIENT_TOOLS)) or kind.startswith("tool_search")


def note_response(conversation: RuntimeSession, response: Json) -> None:
    """What such a tool found has reached the model, and is not to be trusted."""
    note_blocks(conversation, objects(response.get("content")) + objects(response.get("output")))
    for choice in objects(response.get("choices")):
        if cited := member(choice, "message").get("annotations"):
            note(conversation, "web_search", cited)


def note_blocks(conversation: RuntimeSession, blocks: Iterable[Json]) -> None:
    for block in blocks:
        kind = text_of(block.get("type"))
        name = text_of(block.get("name")) or re.sub("_(tool_result|call)$", "", kind)
        if _USE.fullmatch(kind) and not name.startswith("tool_search"):
            note(conversation, name, block)


def note(conversation: RuntimeSession, name: str, found: Any) -> None:
    text = json.dumps(found, ensure_ascii=False, default=str)
    conversation.taint(f"the hosted tool `{visible(shorten(name, 100))}`", text)
