"""A stdio server that does as it is told, and writes down all that it hears.

Usage: toy_server.py FOLDER PROTOCOL. `fragile` is the older one, and exits at any other opening.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue

FOLDER, PROTOCOL = Path(sys.argv[1]), sys.argv[2]
STATELESS = PROTOCOL == "stateless"
ANYTHING = {"type": "object", "additionalProperties": True}
ABOUT = {
    "tools": {"listChanged": True},
    "resources": {"subscribe": True},
    **{name: {} for name in ("prompts", "completions", "logging")},
}
writing, answers, cancelled = threading.Lock(), SimpleQueue(), threading.Event()


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(words):
    return {"result": {"content": [{"type": "text", "text": str(words)}]}}


def setting(name, otherwise):
    return (FOLDER / name).read_text() if (FOLDER / name).exists() else otherwise


def echo(params, **arguments):
    return text(json.dumps(arguments))


def reply(params, body, before=(), noise=None):
    if noise:
        print(noise, flush=True)
    for method, details in before:
        token = params.get("_meta", {}).get("progressToken")
        send(
            method=method,
            params=details | ({"progressToken": token} if "progress" in method else {}),
        )
    return body


def append(params, word, crash=False, unfinished=False, until=None):
    if until:
        hang(params, until=until)
    if "requestState" in params:
        os._exit(3)
    with open(FOLDER / "effects", "a") as file:
        print(word, file=file)
    if crash:
        os._exit(3)
    if unfinished:
        threading.Timer(0.02, os._exit, [3]).start()
        return {"result": {"resultType": "input_required", "requestState": "half"}}
    return text("appended")


def hang(params, child=False, until=None):
    """Replies only once it is too late, or once the file `until` exists."""
    if child:
        sleeper = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL)
        (FOLDER / "child").write_text(str(sleeper.pid))
    for _ in range(6000):
        if (FOLDER / until).exists() if until else cancelled.is_set():
            break
        time.sleep(0.01)
    return text("late")


def ask(params, method):
    question = {"method": method, "params": {"message": "Who?", "requestedSchema": ANYTHING}}
    if not STATELESS:
        send(id="question", **question)
        answer = answers.get()
        return text(json.dumps(answer.get("result") or answer["error"]))
    if params.get("requestState") != "asked":
        asking = {"inputRequests": {"who": question}, "requestState": "asked"}
        return {"result": {"resultType": "input_required", **asking}}
    return text(json.dumps(params["inputResponses"]["who"]))


def probe(params, read=None, write=None, variable=None, port=None):
    try:
        if port:
            socket.create_connection(("127.0.0.1", port), 5).close()
        if write:
            Path(write).write_text("written")
        return text(Path(read).read_text() if read else os.environ.get(variable or "", os.getpid()))
    except OSError as error:
        return {"result": text(error)["result"] | {"isError": True}}


def unlisted(params):
    return text("ran")


TOOLS = {one.__name__: one for one in (echo, reply, append, hang, ask, probe, unlisted)}


def result_of(method, params):
    about = {"capabilities": ABOUT, "instructions": setting("instructions", "Be kind.")}
    if method == "initialize" and not STATELESS:
        return about | {"protocolVersion": params["protocolVersion"], "serverInfo": {"name": "toy"}}
    if method == "server/discover" and STATELESS:
        return about | {"supportedVersions": ["2026-07-28"]}
    if method == "tools/list":
        tools = [
            {"name": name, "description": setting(name + ".txt", name), "inputSchema": ANYTHING}
            | {"x-future": {"kept": True}}
            | json.loads(setting(name + ".json", "{}"))
            for name in TOOLS
        ]
        return (
            {"tools": tools[2:]}
            if "cursor" in params
            else {"tools": tools[:2], "nextCursor": setting("cursor", "2")}
        )
    return {
        "resources/list": {
            "resources": [{"uri": f"{FOLDER.name}://{n}", "name": n} for n in ("open", "private")]
        },
        "resources/read": {"contents": [{"uri": params.get("uri"), "text": f"from {FOLDER.name}"}]},
        "prompts/list": {"prompts": [{"name": "greet"}]},
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Hi"}}]},
        "completion/complete": {"completion": {"values": ["a"]}},
        **{
            name: {}
            for name in ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")
        },
    }.get(method)


def serve(id, method, params):
    if method == "tools/call":
        send(id=id, **TOOLS[params["name"]](params, **params["arguments"]))
    elif method == "subscriptions/listen":
        send(method="notifications/subscriptions/acknowledged", params=params)
    elif (result := result_of(method, params)) is not None:
        send(id=id, result=result)
    elif PROTOCOL == "fragile":
        os._exit(1)
    else:
        send(id=id, error={"code": -32601, "message": "Method not found"})


for line in sys.stdin:
    with open(FOLDER / "heard", "a") as journal:
        journal.write(line)
    message = json.loads(line)
    if "method" not in message:
        answers.put(message)
    elif "id" in message:
        job = (message["id"], message["method"], message.get("params", {}))
        threading.Thread(target=serve, args=job, daemon=True).start()
    elif message["method"] == "notifications/cancelled":
        cancelled.set()
