"""A scripted model on loopback, which speaks the providers' wire formats to the real SDKs.

    with ModelServer(calls(("get_order", {"order_id": "A7"})), says("It has shipped.")) as server:
        session.run(server.client("anthropic"), "Where is A7?", model="claude-haiku-4-5")

Like the real APIs, it refuses a history in which a call has no answer.
"""

import gzip
import itertools
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FORMATS = ("anthropic", "openai", "openai-responses")
MODELS = {"anthropic": "claude-haiku-4-5", "openai": "gpt-4o", "openai-responses": "gpt-4o"}
_PATHS = {
    "/v1/messages": FORMATS[0],
    "/v1/chat/completions": FORMATS[1],
    "/v1/responses": FORMATS[2],
}
_STOPS = {
    "calls": ("tool_use", "tool_calls", None),
    "final": ("end_turn", "stop", None),
    "cut_short": ("max_tokens", "length", "max_output_tokens"),
    "refused": ("refusal", "content_filter", "content_filter"),
}


@dataclass
class Reply:
    """One reply, in whichever format is asked for."""

    text: str = ""
    calls: tuple = ()  # (name, arguments) or (name, arguments, id); arguments may be raw text
    ending: str = "final"  # a key of _STOPS
    usage: tuple | None = (100, 20)  # tokens in and out
    fields: dict = field(default_factory=dict)  # these replace the body's own
    keep_events: int | None = None  # end a stream after this many events
    last_event: dict | None = None  # and then send this one
    gzip: bool = False


@dataclass
class Raw:
    """A response exactly as given."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


HANG_UP = object()  # read the request, then close the connection


def says(text, **options):
    return Reply(text, **options)


def calls(*asked, **options):
    return Reply(calls=asked, **{"ending": "calls", **options})


def fails(status, message="Something went wrong.", **headers):
    body = {"type": "error", "error": {"type": "error", "message": message}}
    return Raw(body, status, {name.replace("_", "-"): str(v) for name, v in headers.items()})


def body_of(reply, format, model=None):
    """The reply as a provider would send it."""
    key = uuid.uuid4().hex
    asked = [(*call, f"call_{key[:8]}_{n}")[:3] for n, call in enumerate(reply.calls)]
    stop = _STOPS[reply.ending][FORMATS.index(format)]
    body, names = _BODIES[format](reply.text, asked, stop)
    if reply.usage:
        body["usage"] = dict(zip(names, reply.usage, strict=True))
    return {"id": f"id_{key}", "model": model or MODELS[format], **body, **reply.fields}


def _as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _anthropic(text, asked, stop):
    content = [{"type": "text", "text": text}] if text else []
    content += [{"type": "tool_use", "id": i, "name": n, "input": a} for n, a, i in asked]
    body = {"type": "message", "role": "assistant", "content": content, "stop_reason": stop}
    return body, ("input_tokens", "output_tokens")


def _chat(text, asked, stop):
    message = {"role": "assistant", "content": text or None}
    if asked:
        message["tool_calls"] = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": _as_text(a)}}
            for n, a, i in asked
        ]
    choices = [{"index": 0, "message": message, "finish_reason": stop}]
    body = {"object": "chat.completion", "created": 1, "choices": choices}
    return body, ("prompt_tokens", "completion_tokens")


def _responses(text, asked, stop):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
    output = [message] if text else []
    output += [
        {"type": "function_call", "call_id": i, "name": n, "arguments": _as_text(a)}
        for n, a, i in asked
    ]
    body = {"object": "response", "output": output, "status": "completed"}
    if stop:
        body |= {"status": "incomplete", "incomplete_details": {"reason": stop}}
    return body, ("input_tokens", "output_tokens")


_BODIES = dict(zip(FORMATS, (_anthropic, _chat, _responses), strict=True))


def _pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


def _anthropic_events(body, request):
    usage = body.get("usage", {})
    opening = {"content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    yield {"type": "message_start", "message": body | opening}
    for index, block in enumerate(body["content"]):
        start, deltas = dict(block), []
        for key in ("text", "thinking", "signature"):
            if key in block:
                start[key] = ""
                whole = [block[key]] if key == "signature" else _pieces(block[key])
                deltas += [{"type": f"{key}_delta", key: piece} for piece in whole]
        if "input" in block:
            start["input"] = {}
            pieces = _pieces(_as_text(block["input"]))
            deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    written = {"output_tokens": usage.get("output_tokens", 0)}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": written}
    yield {"type": "message_stop"}


def _chat_events(body, request):
    head = {key: body[key] for key in ("id", "model", "created")}
    head["object"] = "chat.completion.chunk"

    def chunk(delta, finish=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    choice = body["choices"][0]
    yield chunk({"role": "assistant"})
    for piece in _pieces(choice["message"]["content"] or ""):
        yield chunk({"content": piece})
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        function = call["function"]
        opening = {**call, "index": index, "function": {**function, "arguments": ""}}
        yield chunk({"tool_calls": [opening]})
        for piece in _pieces(function["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, choice["finish_reason"])
    if request.get("stream_options", {}).get("include_usage") and "usage" in body:
        yield {**head, "choices": [], "usage": body["usage"]}
    yield "[DONE]"


def _responses_events(body, request):
    opening = {**body, "output": [], "status": "in_progress", "usage": None}
    yield {"type": "response.created", "response": opening}
    for index, item in enumerate(body["output"]):
        at = {"output_index": index}
        empty = {"content": []} if item["type"] == "message" else {}
        yield {"type": "response.output_item.added", **at, "item": item | empty}
        for part in item.get("content", ()):
            at |= {"item_id": item["id"], "content_index": 0, "logprobs": []}
            yield {"type": "response.content_part.added", **at, "part": {**part, "text": ""}}
            for piece in _pieces(part["text"]):
                yield {"type": "response.output_text.delta", **at, "delta": piece}
        yield {"type": "response.output_item.done", **at, "item": item}
    yield {"type": f"response.{body['status']}", "response": body}


_EVENTS = dict(zip(FORMATS, (_anthropic_events, _chat_events, _responses_events), strict=True))


def events_of(body, format, request=None):
    return list(_EVENTS[format](body, request or {}))


def frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def history_fault(messages):
    """Why a provider would refuse this history, in any of the formats; None if it would not."""
    waiting = []
    for message in messages:
        content = message.get("content")
        blocks = [message, *(content if isinstance(content, list) else ())]
        answered = [
            block.get("tool_use_id") or block.get("tool_call_id") or block.get("call_id")
            for block in blocks
            if block.get("role") == "tool" or re.search("^tool_result|call_output", _kind(block))
        ]
        asked = [call["id"] for call in message.get("tool_calls") or ()]
        asked += [block["id"] for block in blocks if _kind(block) == "tool_use"]
        asked += [message["call_id"]] if _kind(message) == "function_call" else []
        if answered != waiting[: len(answered)]:
            return f"results {answered} do not match the calls {waiting}"
        waiting = waiting[len(answered) :]
        if waiting and message.get("role") in ("user", "assistant") and not _kind(message):
            return f"calls without results: {waiting}"
        waiting += asked
        if content == [] or not all(waiting) or len(set(waiting)) < len(waiting):
            return "an empty message, or a missing or repeated call id"
    return f"calls without results: {waiting}" if waiting else None


def _kind(block):
    return str(block.get("type") or "")


class ModelServer:
    """Plays the script, then repeats its last step. A step may be a function of the request."""

    def __init__(self, *script):
        self.requests = []  # the JSON bodies received
        self.paths = []
        self.headers = []
        self._lock = threading.Lock()
        self.play(*script)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def play(self, *script):
        script = script or (says("Done."),)
        self._script = itertools.chain(script, itertools.repeat(script[-1]))

    def base_url(self, format):
        return self.url if format == "anthropic" else f"{self.url}/v1"

    def client(self, format="anthropic", *, is_async=False, **options):
        if format == "anthropic":
            import anthropic

            kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        else:
            import openai

            kind = openai.AsyncOpenAI if is_async else openai.OpenAI
        return kind(**{"api_key": "test", "base_url": self.base_url(format), **options})

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _next(self, path, headers, body):
        with self._lock:
            self.paths.append(path)
            self.headers.append(headers)
            self.requests.append(body)
            step = next(self._script)
        history = body.get("messages") or body.get("input")
        continued = body.get("previous_response_id") or body.get("thread")
        if isinstance(history, list) and path in _PATHS and not continued:  # noqa: SIM102
            if fault := history_fault(history):
                return fails(400, fault)
        return step(body) if callable(step) else step


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = json.loads(raw) if raw.startswith(b"{") else {}
        path = self.path.partition("?")[0]
        step = self.server.model._next(path, dict(self.headers), request)
        if step is HANG_UP:
            return
        if not isinstance(step, Raw) and path not in _PATHS:
            step = fails(404, "No such route.")
        if isinstance(step, Raw):
            text = step.body if isinstance(step.body, str) else json.dumps(step.body)
            self._send(step.status, {"content-type": "application/json", **step.headers}, text)
            return
        body = body_of(step, _PATHS[path], request.get("model"))
        kind, text = "application/json", json.dumps(body)
        if request.get("stream"):
            events = events_of(body, _PATHS[path], request)[: step.keep_events]
            events += [step.last_event] if step.last_event else []
            kind, text = "text/event-stream", "".join(map(frame, events))
        self._send(200, {"content-type": kind}, text, step.gzip)

    do_GET = do_POST

    def _send(self, status, headers, text, compressed=False):
        payload = gzip.compress(text.encode()) if compressed else text.encode()
        headers |= {"content-encoding": "gzip"} if compressed else {}
        try:
            self.send_response(status)
            for name, value in {**headers, "content-length": len(payload)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(payload)
        except ConnectionError:
            pass  # the client gave up
