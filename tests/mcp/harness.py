"""The toy server as tests see it, and a client that speaks plain JSON-RPC."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gateway.mcp.proxy.peer import Peer
from tests.support import eventually

HERE = Path(__file__).parent
PROGRAMS = HERE / ".programs"
GATEWAY = [sys.executable, "-m", "gateway", "mcp"]
PROTOCOLS = ("handshake", "stateless")
READ, WRITE, IRREVERSIBLE = ({"effect": effect} for effect in ("read", "write", "irreversible"))
TOOLS = dict.fromkeys(("echo", "reply", "hang", "ask", "probe"), READ) | {"append": WRITE}


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def search_path():
    return os.pathsep.join([os.environ["PATH"], str(PROGRAMS / "python/bin")])


def require(*programs):
    missing = [name for name in programs if not shutil.which(name, path=search_path())]
    if missing or not (PROGRAMS / "installed").exists():
        pytest.skip(f"needs {' and '.join(programs)}, and a run of tests/mcp/install.sh")


def text_of(reply):
    return "\n".join(block["text"] for block in reply["result"]["content"] if "text" in block)


def policy_for(*sources, tools=None, **top):
    listed = TOOLS | (tools or {})
    sources = [{"mcp": source} for source in sources]
    return {"version": 1, "name": "test", "sources": sources, "tools": listed, **top}


def save(policy, path):
    path.write_text(json.dumps(policy))
    return path


class Toy:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def command(self, protocol_kind="handshake"):
        return [sys.executable, "-IS", str(HERE / "toy_server.py"), str(self.folder), protocol_kind]

    def source(self, protocol_kind="handshake", **settings):
        return {"command": self.command(protocol_kind), "sandbox": "none", **settings}

    def confined(self, **grants):
        return self.source(sandbox={"write": [str(self.folder)], **grants})

    def heard(self, method):
        lines = (self.folder / "heard").read_text().split("\n")[:-1]
        return [one for one in map(json.loads, lines) if one.get("method") == method]

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().split() if path.exists() else []


class Client:
    def __init__(self, protocol_kind="handshake", capabilities=None):
        self.stateless, self.capabilities = protocol_kind == "stateless", capabilities or {}
        self.messages = []
        self._ids = itertools.count(1)

    def attach(self, proxy):
        """To a proxy in this process."""
        peer = Peer(lambda message: message and self.messages.append(message))
        loop, closed = asyncio.new_event_loop(), asyncio.Event()

        async def serve():
            await closed.wait()
            peer.cancel_all()
            await proxy.wind_down()

        def run():
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(serve())

        async def receive(message):
            proxy.receive(peer, peer.channel, json.loads(json.dumps(message)))

        def close():
            loop.call_soon_threadsafe(closed.set)
            thread.join()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self.write = lambda sent: asyncio.run_coroutine_threadsafe(receive(sent), loop).result()
        self.close = close
        return self.open()

    def spawn(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen([*GATEWAY, *map(str, arguments)], **pipes, **options)

        def read():
            self.messages.extend(map(json.loads, self.process.stdout))

        self._reader = threading.Thread(target=read, daemon=True)
        self._reader.start()
        return self.open()

    def write(self, message):
        self.process.stdin.write(
            message if type(message) is bytes else json.dumps(message).encode()
        )
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def close(self):
        self.process.stdin.close()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        self._reader.join()

    def open(self):
        if self.stateless:
            self.about = self.request("server/discover")["result"]
        else:
            hello = {"protocolVersion": "2025-11-25", "capabilities": self.capabilities}
            self.about = self.request("initialize", **hello)["result"]
            self.notify("notifications/initialized")
        return self

    def notify(self, method, **params):
        self.write({"jsonrpc": "2.0", "method": method, "params": params})

    def send(self, method, **params):
        if self.stateless:
            params["_meta"] = params.get("_meta", {}) | {
                "io.modelcontextprotocol/protocolVersion": "2026-07-28",
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
            }
        id = f"request {next(self._ids)}"
        self.write({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        return id

    def replies(self, id):
        return [one for one in self.messages if "method" not in one and one["id"] == id]

    def reply(self, id):
        return eventually(lambda: self.replies(id))[0]

    def request(self, method, **params):
        return self.reply(self.send(method, **params))

    def start(self, tool, **arguments):
        return self.send("tools/call", name=tool, arguments=arguments)

    def call(self, tool, **arguments):
        return self.reply(self.start(tool, **arguments))

    def told(self, method):
        return [one for one in self.messages if one.get("method") == method]

    def tools(self):
        return {tool["name"]: tool for tool in self.request("tools/list")["result"]["tools"]}

    def call_answering(self, answer, tool, **arguments):
        """Returns the one question that the call raises, and its reply."""
        earlier = len(self.messages)
        id = self.start(tool, **arguments)
        if self.stateless:
            asked = self.reply(id)["result"]
            ((key, question),) = asked["inputRequests"].items()
            again = {"inputResponses": {key: answer}, "requestState": asked["requestState"]}
            return question, self.request("tools/call", name=tool, arguments=arguments, **again)
        (question,) = eventually(
            lambda: [one for one in self.messages[earlier:] if {"id", "method"} <= one.keys()]
        )
        self.write({"jsonrpc": "2.0", "id": question["id"], "result": answer})
        return question, self.reply(id)


@contextlib.contextmanager
def serving(*command, **options):
    """Runs a server that prints its URL."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        try:
            url = process.stdout.readline().decode().strip()
            assert url.startswith("http://127.0.0.1:")
            yield url
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
