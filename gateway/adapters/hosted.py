"""What reaches a model without passing the gateway: hosted tools, and an earlier history."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gateway.adapters.wire import Json, member, objects, plain, text_of
from gateway.base.errors import GatewayError
from gateway.base.text import shorten, visible
from gateway.policy.evaluate import printable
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


def check(session: RuntimeSession, *names: str | None, so: str = "nothing was sent") -> None:
    """Raise GatewayError unless the policy lists this tool, by any of its names."""
    known = [_VERSION.sub("", name, count=1) for name in names if name]
    listed = session.runtime.current_policy().file.hosted
    if not {*known, *names}.intersection(listed):
        name = visible(shorten(known[0], 100))
        raise GatewayError(
            f"The gateway can't intercept calls to the tool `{name}`, so {so}. To "
            f"permit it unchecked, add `hosted: [{name}]` to the policy."
        )


def offered(body: Mapping[str, Any]) -> list[Json]:
    """Return the tools of a request in any format, with the tools that its history adds."""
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


def check_request(session: RuntimeSession, body: Mapping[str, Any]) -> None:
    for tool in offered(body):
        kind, name = text_of(tool.get("type")), text_of(tool.get("name"))
        if not kind and not tool.keys() & _DEFINES_A_FUNCTION:
            check(session, next(iter(tool)))
        elif kind and not (kind in OWN_TOOLS or _is_harmless(kind, name)):
            label = text_of(tool.get("server_label") or tool.get("mcp_server_name"))
            check(session, label, name, kind.removesuffix("_toolset"))
    for server in objects(body.get("mcp_servers")):
        check(session, text_of(server.get("name")), "mcp")
    if body.get("web_search_options") is not None:
        check(session, "web_search")


def _is_harmless(kind: str, name: str) -> bool:
    """Whether the application runs the tool, or the tool finds only the request's own tools."""
    return bool(name and kind.startswith(CLIENT_TOOLS)) or kind.startswith("tool_search")


def note_response(session: RuntimeSession, response: Json) -> None:
    """Taint the session if the response shows that a hosted tool gave the model some text."""
    note_blocks(session, objects(response.get("content")) + objects(response.get("output")))
    for choice in objects(response.get("choices")):
        if cited := member(choice, "message").get("annotations"):
            note(session, "web_search", cited)


def note_blocks(session: RuntimeSession, blocks: Iterable[Json]) -> None:
    for block in blocks:
        kind = text_of(block.get("type"))
        name = text_of(block.get("name")) or re.sub("_(tool_result|call)$", "", kind)
        if _USE.fullmatch(kind) and not name.startswith("tool_search"):
            note(session, name, block)


def note(session: RuntimeSession, name: str, found: Any) -> None:
    text = json.dumps(found, ensure_ascii=False, default=str)
    session.taint(f"the hosted tool `{visible(shorten(name, 100))}`", text)


def note_history(
    session: RuntimeSession, messages: Any, *, unseen: bool = False, is_side_request: bool = False
) -> None:
    """Taint a new session whose first request holds tool results, since they came from elsewhere.

    `unseen` says that the provider holds earlier messages. A side request, as for a title, may
    come before the session's real first request.
    """
    if session.has_taken_turn:
        return
    messages = objects(plain(messages))
    has_results = unseen or any(map(_holds_results, messages))
    if has_results and session.is_new():
        session.taint("the earlier messages", printable(messages, 100_000))
    if has_results or not is_side_request:
        session.has_taken_turn = True


def _holds_results(message: Any) -> bool:
    """Whether the message holds a tool's output, in any provider's format or LangChain's."""
    return any(
        "tool" in (part.get("role"), part.get("type"))
        or text_of(part.get("type")).endswith(("_result", "_output"))
        for part in [message, *objects(message.get("content"))]
    )
