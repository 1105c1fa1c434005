"""The agent loop behind `run` and `arun`, written once for blocking and async callers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from gateway.adapters import formats, hosted, meter, turns
from gateway.adapters.billing import Account
from gateway.adapters.wire import Json, Reply, member, objects, plain, text_of
from gateway.adapters.worst_case import output_limit
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError
from gateway.base.failure import Failure, describe
from gateway.base.jsonvalue import dotted
from gateway.base.running import running_call
from gateway.base.text import shorten, visible
from gateway.core.failures import is_transient
from gateway.core.types import Result
from gateway.runtime import backoff, host
from gateway.runtime.messages import Turn
from gateway.runtime.session import RuntimeSession

_LONGEST_RETRY_AFTER = 60.0
# Errors inside a stream arrive under the status 200, or none.
_STATUS_OF = {
    "overloaded_error": 529,
    "api_error": 500,
    "server_error": 500,
    "rate_limit_error": 429,
}


class OutputError(GatewayError):
    """The final answer is not the structured output asked for. `text` is what the model said."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(visible(message))
        self.text = text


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


def run(session: RuntimeSession, client: Any, prompt: Any = None, **options: Any) -> Run:
    """Run the loop on this thread. `Loop` lists the options."""
    return run_blocking(Loop(session, Caller(), client, prompt, **options).run())


class Loop:
    """Asks the model and answers its calls, until the model is done."""

    def __init__(
        self,
        session: RuntimeSession,
        caller: Caller,
        client: Any,
        prompt: Any,
        /,
        *,
        model: str,
        system: Any = None,
        messages: Iterable[Any] | None = None,
        wait: bool = True,
        format: str | None = None,
        output: type[BaseModel] | None = None,
        on_text: Callable[[str], object] | None = None,
        on_event: turns.OnEvent | None = None,
        tools: Iterable[Any] = (),
        **request: Any,
    ) -> None:
        self._session, self._caller = session, caller
        self._format = _format_for(client, format, caller.is_async)
        self._wire = formats.named(self._format)
        self._prompt, self._system, self._wait = prompt, system, wait
        self._on_event, self._on_text, self._output = on_event, on_text, output
        self._other_tools, self._messages = list(tools), list(messages or ())
        self._results: list[Result] = []
        _check(prompt, self._messages, output, request)
        if prompt is not None:
            self._messages.append({"role": "user", "content": prompt})

        self._streams = bool(request.pop("stream", on_text is not None))
        self._request = {**request, "model": model} | ({"stream": True} if self._streams else {})
        if output:
            self._request = self._wire.ask_for(output, self._request)
        stated = request | member(request, "extra_body")
        self._account = Account(session, may_shorten=not output_limit(stated))
        self._client = meter.charging(self._account, client, max_retries=0)
        self._has_shown_text = False
        # Text that has been shown can't be taken back, so its request is not repeated.
        self._retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: not self._has_shown_text and _worth_repeating(e)),
            stop=stop_after_attempt(int(client.max_retries) + 1),
            wait=backoff.wait(_retry_after),
            sleep=caller.sleep,
            reraise=True,
        )

    async def run(self) -> Run:
        """Any error carries the history so far, from which another run can go on."""
        try:
            await self._session.runtime.store.offload(self._caller, self._begin)
            while (turn := await self._step()).state in ("calls", "paused"):
                pass
            output = _parse_output(self._output, turn) if self._output else None
        except BaseException as error:
            vars(error).update(
                messages=self._messages, results=self._results, cost=self._account.cost
            )
            raise
        cost = self._account.cost
        return Run(turn.text, turn.stop, turn.state, self._messages, self._results, cost, output)

    def _begin(self) -> None:
        hosted.note_history(self._session, self._messages, is_side_request=True)
        if self._prompt is not None:
            self._session.new_turn()
            # Inside a tool, the prompt is likely to be another model's words.
            if running_call.get(None) is None:
                texts = [text_of(block.get("text")) for block in objects(self._prompt)]
                for text in filter(None, [text_of(self._prompt), *texts]):
                    self._session.trust(text)

    async def _step(self) -> Turn:
        session, caller = self._session, self._caller
        # The tools are listed for each request, since the policy may have been reloaded.
        own = await session.runtime.store.offload(
            caller, lambda: turns.tools(session, self._format)
        )
        response: Any
        reply: Reply
        response, reply = await self._retrying(self._ask, own + self._other_tools)
        calls = turns.ReplyCalls(session, self._wire, reply, caller, self._on_event)
        try:
            await calls.answer(response, wait=self._wait, is_new=True)
        finally:
            self._messages += calls.messages
            self._results += calls.results
        return reply.turn

    async def _ask(self, tools: list[Any]) -> tuple[Any, Reply]:
        self._caller.raise_if_interrupted()
        self._has_shown_text = False
        options = self._request | ({"tools": tools} if tools else {})
        sent = self._wire.send(self._client, list(self._messages), self._system, options)
        response = await sent if self._caller.is_async else sent
        # A server that can't stream may send the whole response instead.
        if self._streams and "json" not in response.response.headers.get("content-type", ""):
            response = await self._read_stream(response)
            return response, self._wire.read(formats.recognise(response)[1])
        response = response.response.json() if self._streams else response
        reply = self._wire.read(formats.recognise(response)[1])
        await self._show(reply.turn.text)
        return response, reply

    async def _read_stream(self, stream: Any) -> Json:
        assembler = self._wire.assembler()
        if self._caller.is_async:
            async with stream:
                async for event in stream:
                    await self._show(assembler.add(plain(event)))
        else:
            with stream:
                for event in stream:
                    await self._show(assembler.add(plain(event)))
        return assembler.response()

    async def _show(self, text: str) -> None:
        if text and self._on_text:
            self._has_shown_text = True
            await host.notify(self._on_text, text, self._caller)
            self._caller.raise_if_interrupted()


def _parse_output(output: type[BaseModel], turn: Turn) -> BaseModel:
    name = output.__name__
    if turn.state == "cut_short":
        why = f"The {name} was cut short ({turn.stop}). Allow the model more output tokens."
    elif turn.state != "final":
        why = f"The model gave no {name} ({turn.stop}). {shorten(turn.text, 300)}".strip()
    else:
        try:
            return output.model_validate_json(turn.text)
        except ValidationError as error:
            faults = (f"{dotted(f['loc']) or 'the answer'}: {f['msg']}" for f in error.errors()[:5])
            why = f"The model's answer is not a valid {name}: {shorten('; '.join(faults), 600)}."
    raise OutputError(why, turn.text)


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


def _worth_repeating(error: BaseException) -> bool:
    headers = getattr(getattr(error, "response", None), "headers", {})
    out_of_credit = getattr(error, "code", None) == "insufficient_quota"
    if out_of_credit or headers.get("x-should-retry") == "false":
        return False
    failure = _failure(error)
    return is_transient(failure) and (failure.retry_after or 0) <= _LONGEST_RETRY_AFTER


def _retry_after(state: RetryCallState) -> float | None:
    error = state.outcome.exception() if state.outcome else None
    return _failure(error).retry_after if error else None


def _failure(error: BaseException) -> Failure:
    failure = describe(error)
    body = getattr(error, "body", None)
    kind = member(body, "error").get("type") or getattr(error, "type", None)
    if failure.http_status in (None, 200) and str(kind) in _STATUS_OF:
        return dataclasses.replace(failure, http_status=_STATUS_OF[str(kind)])
    return failure
