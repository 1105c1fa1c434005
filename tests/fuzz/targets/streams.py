"""What arrives from other processes: a worker's frames, and MCP's lines."""

import asyncio
import atexit
import functools
import json
import os
import socket
import time

from gateway.base.caller import Caller, run_blocking
from gateway.base.jsonvalue import dump
from gateway.base.running import encode_result
from gateway.mcp import protocol
from gateway.mcp.proxy.approvals import InteractiveCalls
from gateway.mcp.proxy.dispatch import Proxy
from gateway.mcp.proxy.peer import Peer
from gateway.mcp.upstream import Proxying
from gateway.runtime.runtime import Runtime
from gateway.runtime.session import open_session
from gateway.sandbox import wire
from gateway.sandbox.config import Access
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.runner import _read_reply
from gateway.sandbox.worker_client import WorkerClient
from tests.fuzz.draw import CHARACTERS
from tests.fuzz.scratch import folder
from tests.fuzz.targets.arguments import JSON_PIECES
from tests.support import echo, policy

FAILURE = {
    "types": ["builtins.OSError"],
    "message": "no",
    "http_status": 429,
    "retry_after": 1.5,
    "nothing_changed": False,
    "reason_types": [],
}
ODD = [*CHARACTERS, "\0", "\ud800"]
META = {protocol.VERSION_KEY: protocol.STATELESS_VERSION, protocol.CAPABILITIES_KEY: {}}
REQUESTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"roots": {}}},
    "tools/call": {"name": "echo", "arguments": {"a": [1]}, "_meta": {"progressToken": 1}},
    "tools/list": {"cursor": "a"},
    "server/discover": {"_meta": META},
    "resources/read": {"uri": "a"},
    "resources/subscribe": {"uri": "a"},
    "prompts/get": {"name": "a", "arguments": {}},
    "completion/complete": {"ref": {"type": "ref/prompt", "name": "a"}, "argument": {"name": "a"}},
    "logging/setLevel": {"level": "info"},
    "notifications/cancelled": {"requestId": 1},
}
MCP_KEYS = [*META, *("id", "method", "params", "result", "error", "_meta", "requestState", "task")]


def frames(draw):
    """However a stream is cut, it gives the frames that were sent, up to one over the limit."""
    sent = draw.some(lambda: (bytes([draw.below(256)]), draw.raw(24)), 5)
    fits = [len(body) <= 20 for _, body in sent] + [False]
    reader, got = wire.Frames(20), []
    try:
        for chunk in draw.chunks(b"".join(wire.frame(*one) for one in sent)):
            for frame in reader.feed(chunk):
                got.append(frame)
        assert len(got) == len(sent)
    except wire.BadFrame:
        assert len(got) < len(sent)
    assert got == sent[: fits.index(False)]


def replies(draw):
    """A result arrives unchanged. Whatever else a worker sends becomes bounded, storable text."""
    value = draw.value()
    assert dump(_read_reply(wire.RETURNED, encode_result(value), False).value) == dump(value)
    stream = b"".join(draw.some(lambda: _frame(draw), 3))
    if draw.one_in(4):
        stream = draw.retyped(stream, JSON_PIECES)
    (line, worker), (control, supervisor), (output, printer) = *_pairs(), os.pipe()
    explainer = DenialExplainer(Access(*[frozenset()] * 3), (), (), str(folder()))
    client = WorkerClient([line.detach(), control.detach(), output], explainer, 100)
    with worker, supervisor, open(printer, "wb"):
        worker.sendall(stream)
        worker.shutdown(socket.SHUT_WR)
        kind, body = run_blocking(client.receive(time.monotonic() + 60, Caller()))
        client.close()
    for blocked in client.blocked:
        assert f"{blocked.tried}{blocked.grant}".isprintable()
    if outcome := _read_reply(kind, body, draw.one_in(2)):
        json.dumps(outcome.value, allow_nan=False)
        dump([outcome.value, outcome.detail, outcome.failure])


def _pairs():
    return socket.socketpair(), socket.socketpair()


def _frame(draw):
    kind, body = draw.pick(
        [
            (wire.RETURNED, {"a": [1.5]}),
            (wire.RAISED, FAILURE),
            (wire.BAD_ARGUMENTS, FAILURE),
            (wire.UNRETURNABLE, ["why"]),
            (wire.DENIED_PATH, ["create", "/" + draw.text(ODD)]),
            (wire.CHANGED, ["a"]),
            (wire.STARTED, []),
        ]
    )
    return wire.frame(
        kind, draw.retyped(json.dumps(draw.altered(body, ODD)).encode(), JSON_PIECES, 1)
    )


def lines(draw):
    """However a stream is cut, it gives the same lines. What is passed on is JSON, and the same."""
    stream = draw.text(["\n", "\r\n", "a", "bbbb", "é"], 16).encode() + b"\n"
    reader = protocol.Lines(8)
    got = [line for chunk in draw.chunks(stream) for line in reader.feed(chunk)]
    assert got == [line if len(line) <= 8 else None for line in stream.split(b"\n")[:-1]]

    line = draw.retyped(json.dumps(draw.value(3, ODD)).encode(), [*JSON_PIECES, ",NaN", ",1e999"])
    try:
        message = protocol.decode(line)
    except ValueError:
        return
    encoded = protocol.encode(message)
    assert b"\n" not in encoded
    again = json.loads(encoded, parse_constant=_not_json)
    assert again == json.loads(json.dumps(json.loads(line)), parse_constant=str)
    dump(protocol.decode_lossy(line))


def _not_json(name):
    raise AssertionError(f"{name} is not JSON")


@functools.cache
def proxy(place):
    tool = echo({"type": "object", "additionalProperties": True})
    settings = policy({"echo": {"effect": "read"}})
    engine = Runtime(settings, [tool], (), place / "mcp.db", None, proxying=Proxying(()))
    atexit.register(engine.close)
    return Proxy(InteractiveCalls(open_session(engine), 1))


def requests(draw):
    """A request gets one response, under its id and never an internal error. Others get none."""
    method = draw.pick(list(REQUESTS))
    params = REQUESTS[method] | ({"_meta": META} if draw.one_in(3) else {})
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    message = protocol.decode(json.dumps(draw.altered(message, ODD, MCP_KEYS, 3)))
    sent = []
    peer, server = Peer(sent.append), proxy(folder())

    async def exchange():
        server.receive(peer, sent.append, message)
        await server.idle()
        server.forget(peer)
        await server.idle()

    asyncio.run(exchange())
    responses = [json.loads(protocol.encode(one)) for one in sent if one and "id" in one]
    if not (protocol.malformed(message) or {"id", "method"} <= message.keys()):
        assert not responses
        return
    (response,) = responses
    assert response["id"] == (message["id"] if protocol.is_id(message.get("id")) else None)
    assert ("result" in response) != ("error" in response)
    assert response.get("error", {}).get("code") != protocol.INTERNAL_ERROR
    assert not peer.requests
