"""An MCP client that speaks plain JSON-RPC, with or without a handshake."""

import itertools
import json

from gateway.mcp import protocol
from tests.server.harness import raw


def begun(node, secret, protocol_kind, method, **params):
    headers, message = Client(node.client(secret), protocol_kind).compose(method, params)
    head = "\n".join(["POST /mcp", *(f"{name}: {value}" for name, value in headers.items())])
    return raw(node.url, head, secret, json.dumps(message).encode())


class Client:
    def __init__(self, http, protocol_kind, capabilities=None):
        self.http, self.capabilities = http, capabilities or {}
        self.session, self.heard, self._ids = None, [], itertools.count(1)
        if protocol_kind == "handshake":
            params = {"protocolVersion": "2025-11-25", "capabilities": self.capabilities}
            opening = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
            self.session = http.post("/mcp", json=opening).headers["mcp-session-id"]

    def compose(self, method, params):
        """The headers and the message."""
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        headers = {"content-type": "application/json"}
        if self.session:
            return headers | {"mcp-session-id": self.session}, message
        params["_meta"] = {
            protocol.VERSION_KEY: protocol.STATELESS_VERSION,
            protocol.CAPABILITIES_KEY: self.capabilities,
        }
        headers |= {"mcp-protocol-version": protocol.STATELESS_VERSION, "mcp-method": method}
        return headers | ({"mcp-name": params["name"]} if "name" in params else {}), message

    def post(self, method, **params):
        headers, message = self.compose(method, params)
        return self.http.post("/mcp", json=message, headers=headers)

    def call(self, tool, /, **arguments):
        response = self.post("tools/call", name=tool, arguments=arguments)
        if response.headers["content-type"] == "application/json":
            return response.json()["result"]
        lines = response.text.splitlines()
        *others, last = (json.loads(line[5:]) for line in lines if line.startswith("data:"))
        self.heard += others
        return last["result"]
