"""Resources and prompts. Each way to read one is a tool, so that the policy has to list it."""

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
from gateway.mcp.upstream.transport import Abandoned, ConnectionLost

READ, GET, COMPLETE = "resources/read", "prompts/get", "completion/complete"
# Each list's key in its result, and the capability of servers that have it.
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

    def items(self, method: str, caller: Caller) -> list[Message]:
        """One list of all the servers' entries. Raises ConnectionLost or Abandoned."""
        key, capability = LISTS[method]
        found = []
        for server in self.having(capability):
            for item in server.ready(caller).items(method, key, server.deadline(), caller):
                if key == "prompts":
                    item["name"] = f"{server.spec.prefix}{item.get('name')}"
                found.append((server, item))
        self._known[method] = found
        return [item for _, item in found]

    def route(self, method: str, arguments: Message, caller: Caller) -> tuple[Server, Message]:
        """The server that is meant, and the arguments in its own terms. Raises RpcError too."""
        named = protocol.member(arguments, "ref") if method == COMPLETE else arguments
        if "uri" in named:
            return self.resource_owner(str(named["uri"]), caller), arguments
        name = str(named.get("name"))
        candidates = [one for one in self.having("prompts") if name.startswith(one.spec.prefix)]
        if len(candidates) > 1:
            candidates = self._listing("prompts/list", "name", name, caller)
        server = _only(candidates, "prompt", {"name": name})
        named = named | {"name": name.removeprefix(server.spec.prefix)}
        return server, arguments | {"ref": named} if method == COMPLETE else named

    def resource_owner(self, uri: str, caller: Caller) -> Server:
        candidates = self.having("resources")
        if len(candidates) > 1:
            candidates = self._listing("resources/list", "uri", uri, caller) or self._listing(
                "resources/templates/list", "uriTemplate", uri, caller
            )
        return _only(candidates, "resource", {"uri": uri})

    def _listing(self, method: str, key: str, wanted: str, caller: Caller) -> list[Server]:
        def fits(listed: str) -> bool:
            if key == "uriTemplate":
                return wanted.startswith(listed.partition("{")[0])
            return wanted == listed

        def look() -> list[Server]:
            known = self._known.get(method, ())
            return list({server: None for server, item in known if fits(str(item.get(key)))})

        if not look():
            self.items(method, caller)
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

    @property
    def isolation(self) -> str:
        return ", ".join(sorted({server.isolation for server in self.catalog.servers}))

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        try:
            server, params = self.catalog.route(self.method, dict(arguments), caller)
        except RpcError as error:
            return runners.returned(error.body)
        except (ConnectionLost, Abandoned) as error:
            return runners.unstarted(error)
        return runners.attempt(server, self.method, params, deadline, caller)
