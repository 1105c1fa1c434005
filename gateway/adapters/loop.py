"""The bounded agent loop: written once in `_Loop`, with a sync and an async driver for I/O."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from gateway.adapters import formats, history, meter, retries, structured, turns
from gateway.adapters.billing import Account
from gateway.adapters.wire import Assembler, Json, Reply, member, objects, plain, text_of
from gateway.adapters.worst_case import output_limit
from gateway.base.caller import Caller
from gateway.base.errors import Pending
from gateway.base.running import running_call
from gateway.core.types import Result
from gateway.runtime.messages import Observer
from gateway.runtime.threads import in_thread

if TYPE_CHECKING:
    from gateway.runtime.session import RuntimeSession


@dataclass(frozen=True)
class Run:
    """How a run ended."""

    text: str  # the model's last reply
    stop: str  # the provider's word for why it ended
    state: str  # the same for every provider: "final", "cut_short" or "refused"
    messages: list[Any]  # the whole conversation, to pass to the next run
    results: list[Result]  # of every call in this run
    cost: Decimal | None  # in US dollars; None if a price or usage is not known
    output: Any = None  # the validated answer, if `output` was given


def run(conversation: RuntimeSession, client: Any, prompt: Any = None, **options: Any) -> Run:
    """Ask the model and answer its calls until it is done. `_Loop` lists the options."""
    from tenacity import Retrying

    loop = _Loop(conversation, client, prompt, is_async=False, **options)

    def ask() -> Reply:
        response = loop.send()
        if loop.is_stream(response):
            with response:
                for event in response:
                    loop.hear(event)
        loop.receive(response)
        return loop.reply

    with loop.keeping_progress():
        loop.begin()
        while not (ended := loop.advance(Retrying(**loop.retries)(ask), Caller())):
            pass
        return ended


async def arun(
    conversation: RuntimeSession, client: Any, prompt: Any = None, **options: Any
) -> Run:
    from tenacity import AsyncRetrying

    loop = _Loop(conversation, client, prompt, is_async=True, **options)

    async def ask() -> Reply:
        response = await loop.send()
        if loop.is_stream(response):
            async with response:
                async for event in response:
                    await _if_awaitable(loop.hear(event))
        await _if_awaitable(loop.receive(response))
        return loop.reply

    with loop.keeping_progress():
        await in_thread(lambda _: loop.begin())
        while True:
            reply: Reply = await AsyncRetrying(**loop.retries)(ask)
            if ended := await in_thread(partial(loop.advance, reply)):
                return ended


async def _if_awaitable(value: object) -> None:
    if inspect.isawaitable(value):
        await value


class _Loop:
    reply: Reply  # the latest

    def __init__(
        self,
        conversation: RuntimeSession,
        client: Any,
        prompt: Any,
        *,
        is_async: bool,
        model: str,
        system: Any = None,
        messages: Iterable[Any] | None = None,
        wait: bool = True,
        observer: Observer | None = None,
        format: str | None = None,
        output: type[BaseModel] | None = None,
        on_text: Callable[[str], object] | None = None,
        tools: Iterable[Any] = (),
        **request: Any,
    ) -> None:
        self._conversation = conversation
        self._format = _format_for(client, format, is_async)
        self._wire = formats.named(self._format)
        self._prompt, self._system, self._wait = prompt, system, wait
        self._observer, self._on_text, self._output = observer, on_text, output
        self._other_tools = list(tools)
        self._tools: list[Any] = []
        self._messages = list(messages or ())
        self._results: list[Result] = []
        _check(prompt, self._messages, output, request)
        if prompt is not None:
            self._messages.append({"role": "user", "content": prompt})

        self._streams = bool(request.pop("stream", on_text is not None))
        self._request = {**request, "model": model} | ({"stream": True} if self._streams else {})
        if output:
            self._request = self._wire.ask_for(output, self._request)
        stated = request | member(request, "extra_body")
        self._account = Account(conversation, may_shorten=not output_limit(stated))
        self._create = self._wire.endpoint(meter.charging(self._account, client, max_retries=0))
        self._heard: Assembler = self._wire.assembler()
        self._response: Any = None
        self._shown = False
        # Text that has been shown can't be taken back, so its request is not repeated.
        self.retries = retries.plan(int(client.max_retries) + 1, lambda: not self._shown)

    def begin(self) -> None:
        history.note(self._conversation, self._messages, aside=True)
        if self._prompt is not None:
            self._conversation.new_turn()
            # Inside a tool, the prompt is likely to be another model's words.
            if running_call.get(None) is None:
                texts = [text_of(block.get("text")) for block in objects(self._prompt)]
                for text in filter(None, [text_of(self._prompt), *texts]):
                    self._conversation.trust(text)
        self._offer()

    def _offer(self) -> None:
        self._tools = turns.tools(self._conversation, self._format) + self._other_tools

    def send(self) -> Any:
        self._heard, self._shown = self._wire.assembler(), False
        options = self._request | ({"tools": self._tools} if self._tools else {})
        return self._create(**self._wire.request(list(self._messages), self._system, options))

    def is_stream(self, response: Any) -> bool:
        # A server that can't stream may send the whole response instead.
        return self._streams and "json" not in response.response.headers.get("content-type", "")

    def hear(self, event: Any) -> object:
        return self._show(self._heard.add(plain(event)))

    def receive(self, response: Any) -> object:
        streamed = self.is_stream(response)
        if self._streams:
            response = self._heard.response() if streamed else response.response.json()
        self._response = response
        self.reply = self._wire.read(formats.recognise(response)[1])
        return None if streamed else self._show(self.reply.turn.text)

    def _show(self, text: str) -> object:
        if not text or self._on_text is None:
            return None
        self._shown = True
        return self._on_text(text)

    def advance(self, reply: Reply, caller: Caller) -> Run | None:
        """Answer one reply. Returns the run if it ends here."""
        try:
            self._answer(reply, caller)
        except Pending as pending:
            pending.response = self._response
            raise
        turn = reply.turn
        if turn.state in ("calls", "paused"):
            self._offer()  # the policy may have been reloaded
            return None
        output = structured.parse(self._output, turn) if self._output else None
        cost = self._account.cost
        return Run(turn.text, turn.stop, turn.state, self._messages, self._results, cost, output)

    def _answer(self, reply: Reply, caller: Caller) -> None:
        try:
            messages, results = turns.answer(
                self._conversation,
                self._wire,
                reply,
                caller,
                wait=self._wait,
                fresh=True,
                observer=self._observer,
            )
        except Pending:
            raise
        except BaseException as error:
            self._keep(vars(error).get("messages", []), vars(error).get("results", []))
            raise
        self._keep(messages, results)

    def _keep(self, messages: list[Any], results: list[Result]) -> None:
        self._messages += messages
        self._results += results

    @contextlib.contextmanager
    def keeping_progress(self) -> Iterator[None]:
        """Whatever ends the run carries the history so far, from which another can go on."""
        try:
            yield
        except BaseException as error:
            vars(error).update(
                messages=self._messages, results=self._results, cost=self._account.cost
            )
            raise


def _format_for(client: Any, format: str | None, is_async: bool) -> str:
    sdk = meter.sdk_of(client)
    if sdk is None:
        raise TypeError(
            "`run` takes a client of the anthropic or openai package, such as "
            f"`anthropic.Anthropic()`, but this is a {type(client).__name__}. "
            "With any other, write the loop around `session.handle`."
        )
    if meter.is_async(client) != is_async:
        fix = "session.run(...)" if is_async else "await session.arun(...)"
        raise TypeError(f"With a client of the class {type(client).__name__}, use `{fix}`.")
    if format is not None and formats.named(format) and not format.startswith(sdk):
        raise ValueError(f"A client of the {sdk} package does not speak the format `{format}`.")
    return format or sdk


def _check(prompt: Any, messages: list[Any], output: Any, request: Json) -> None:
    if prompt is None and not messages:
        raise ValueError("Give `run` a prompt, or `messages` to go on from.")
    if prompt is not None and not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("The prompt is empty. To go on from `messages`, pass None.")
    if any("role" in block for block in objects(prompt)):
        raise ValueError("The prompt is a list of messages. Pass it as `messages=` instead.")
    if output is not None and not (isinstance(output, type) and issubclass(output, BaseModel)):
        raise TypeError("`output` takes a subclass of pydantic.BaseModel.")
    for key in ("previous_response_id", "conversation", "thread", "background"):
        if request.get(key):
            raise ValueError(
                f"`run` keeps the history and waits for each reply, so it can't take `{key}`. "
                "Pass `messages=`, or write the loop around `session.handle`."
            )
