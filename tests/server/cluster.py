"""Several `gateway serve` processes on one PostgreSQL, and a light client for loading them."""

import asyncio
import contextlib
import json
import os
from urllib.parse import urlsplit

from gateway.store import Store
from gateway.store.tokens import Tokens
from tests.server.harness import process
from tests.store.server import KEY, Server

TOOLS = '''
import os, time
from gateway import current_call

def pay(reference: str, amount: int):
    """Leaves a line in the ledger."""
    ledger = os.open(LEDGER, os.O_WRONLY | os.O_APPEND)
    os.write(ledger, f"{reference} {amount} {current_call().id} {time.time()}\\n".encode())
    os.close(ledger)
    return reference

def look(reference: str, amount: int):
    return reference
'''


class Cluster(contextlib.ExitStack):
    """A context manager. `pay` draws on one shared budget, and asks a person above 100."""

    def __init__(self, folder, cap, *, confined):
        super().__init__()
        (folder / "data").mkdir()
        self.ledger, self._policy = folder / "data/ledger", folder / "policy.yaml"
        self.ledger.touch()
        (folder / "till.py").write_text(f"LEDGER = {str(self.ledger)!r}\n{TOOLS}")
        pay = {"effect": "write", "rules": [{"ask": "args.amount > 100"}]}
        pay |= {"spend": {"money": "args.amount"}, "breaker": "none", "timeout": "2m"}
        policy = {"version": 1, "name": "till", "sources": [{"python": "till.py"}]}
        policy["defaults"] = {"sandbox": {"write": ["data"]} if confined else "none"}
        policy["budgets"] = {"money": {"limit": cap, "per": "month"}}
        policy["tools"] = {"pay": pay, "look": {"effect": "read"}}
        self._policy.write_text(json.dumps(policy))
        self._log = folder / "nodes.log"

    def __enter__(self):
        os.environ["GATEWAY_KEY"] = KEY
        self.database = self.enter_context(Server())
        self.store = self.database.new_store()
        return self

    def start_node(self):
        log = self.enter_context(self._log.open("a"))
        options = ("--store", self.store, "--rate", 10**6)
        return self.enter_context(process(self._policy, *options, stderr=log))

    def tokens(self, role, count):
        with contextlib.closing(Store(self.store)) as store:
            tokens = Tokens(store, "till")
            return [tokens.create(role, f"{role}-{n}", by="test")[0] for n in range(count)]

    def effects(self):
        rows = map(str.split, self.ledger.read_text().splitlines())
        return [(name, int(amount), call, float(time)) for name, amount, call, time in rows]


class Client:
    """One token, with a connection to each node. A full client would cost more than the node."""

    def __init__(self, secret):
        self._secret, self._connections = secret, {}

    async def send(self, node, method, path, body=None, key=None):
        """The status and the body, or (None, None) if the connection failed."""
        address, content = urlsplit(node.url), json.dumps(body) if body else ""
        head = [f"{method} {path} HTTP/1.1", f"host: {address.netloc}"]
        head += [f"authorization: Bearer {self._secret}", "content-type: application/json"]
        head += [f"content-length: {len(content)}", *([f"idempotency-key: {key}"] if key else [])]
        try:
            reader, writer = self._connections.pop(node, None) or await asyncio.open_connection(
                address.hostname, address.port
            )
            writer.write("\r\n".join([*head, "", content]).encode())
            answer = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(answer.partition(b"content-length:")[2].split()[0])
            received = json.loads(await reader.readexactly(length))
        except (OSError, asyncio.IncompleteReadError):
            return None, None
        self._connections[node] = (reader, writer)
        return int(answer.split()[1]), received

    def call(self, node, tool, reference, amount):
        body = {"tool": tool, "args": {"reference": reference, "amount": amount}}
        return self.send(node, "POST", "/v1/calls", body, reference)
