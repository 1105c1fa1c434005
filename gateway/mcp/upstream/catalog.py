"""The resources and prompts of all the servers.

Each method that reads a resource or a prompt is a tool, so that the policy has to list it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.base.caller import Caller
from gateway.base.running import CallInfo, Outcome
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError
from gateway.mcp.upstream import runners
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.transport import ConnectionLost
from gateway.mcp.waiting import Abandoned

READ, GET, COMPLETE = "resources/read", "prompts/get", "completion/complete"
# For each list method: the key of the entries in its result, and the capability that it needs.
LISTS = {
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resourceTemplates", "resources"),
    "prompts/list": ("prompts", "prompts"),
}

_TEXT, _OBJECT = {"type": "string"}, {"type": "object", "additionalProperties": True}


def _definition(name: str, text: str, required: Message, optional: Message) -> Message:
    schema = {"type": "object", "properties": required | optional, "required": list(required)}
    return {"name": name, "description": text, "inputSchema": schema}


DEFINITIONS = {
    READ: _definition(READ, "Read a resource.", {"uri": _TEXT}, {}),
    GET: _definition(GET, "Get a prompt.", {"name": _TEXT}, {"arguments": _OBJECT}),
    COMPLETE: _definition(
        COMPLETE,
        "Suggest values for an argument of a prompt or a resource template.",
        {"ref": _OBJECT, "argument": _OBJECT},
        {"context": _OBJECT},
    ),
}


class Catalog:
    def __init__(self, servers: Sequence[Server]) -> None:
        self.servers = servers
        self._known: dict[str, list[tuple[Server, Message]]] = {}

    def having(self, capability: str) -> list[Server]:
        return [server for server in self.servers if capability in server.capabilities]

    async def items(self, method: str, caller: Caller) -> list[Message]:
        """Return all the servers' entries as one list. Raises ConnectionLost or Abandoned."""
        key, capability = LISTS[method]
        found = []
        for server in self.having(capability):
            connection = await server.ready(caller)
            for item in await connection.items(method, key, server.deadline(), caller):
                if key == "prompts":
                    item["name"] = f"{server.spec.prefix}{item.get('name')}"
                found.append((server, item))
        self._known[method] = found
        return [item for _, item in found]

    async def route(
        self, method: str, arguments: Message, caller: Caller
    ) -> tuple[Server, Message]:
        """Return the server for a request, and the arguments without that server's prefix."""
        named = protocol.member(arguments, "ref") if method == COMPLETE else arguments
        if "uri" in named:
            return await self.resource_owner(str(named["uri"]), caller), arguments
        name = str(named.get("name"))
        candidates = [s for s in self.having("prompts") if name.startswith(s.spec.prefix)]
        if len(candidates) > 1:
            candidates = await self._listing("prompts/list", "name", name, caller)
        server = _only(candidates, "prompt", {"name": name})
        named = named | {"name": name.removeprefix(server.spec.prefix)}
        return server, arguments | {"ref": named} if method == COMPLETE else named

    async def resource_owner(self, uri: str, caller: Caller) -> Server:
        candidates = self.having("resources")
        if len(candidates) > 1:
            candidates = await self._listing("resources/list", "uri", uri, caller)
            if not candidates:
                templates = "resources/templates/list"
                candidates = await self._listing(templates, "uriTemplate", uri, caller)
        return _only(candidates, "resource", {"uri": uri})

    async def _listing(self, method: str, key: str, wanted: str, caller: Caller) -> list[Server]:
        """Return the servers whose list has an entry for `wanted`."""

        def fits(listed: str) -> bool:
            if key == "uriTemplate":
                return wanted.startswith(listed.partition("{")[0])
            return wanted == listed

        def look() -> list[Server]:
            known = self._known.get(method, ())
            return list({server: None for server, item in known if fits(str(item.get(key)))})

        if not look():
            await self.items(method, caller)
        return look()


def _only(servers: Sequence[Server], what: str, data: Message) -> Server:
    if len(servers) != 1:
        who = "More than one server" if servers else "No server"
        raise RpcError(protocol.INVALID_PARAMS, f"{who} has that {what}.", data)
    return servers[0]


@dataclass(frozen=True)
class CatalogRunner:
    catalog: Catalog
    method: str
    is_read: bool

    @property
    def isolation(self) -> str:
        return ", ".join(sorted({server.isolation for server in self.catalog.servers}))

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        try:
            server, params = await self.catalog.route(self.method, dict(arguments), caller)
        except RpcError as error:
            return runners.returned(error.body)
        except (ConnectionLost, Abandoned) as error:
            return runners.not_started(error)
        return await runners.attempt(server, self.method, params, deadline, caller, self.is_read)
