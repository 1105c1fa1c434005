"""`gateway run`: a chat in the terminal, or one answer."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.base.errors import GatewayError, LimitReached
from gateway.base.text import visible
from gateway.cli.common import FINDING, MISUSE, StoreOption, context_entry, fail, only_principal

if TYPE_CHECKING:
    from gateway.adapters.clients import Connection
    from gateway.api.session import Session

_FINE, _INTERRUPTED = 0, 130
_ENDINGS = {"cut_short": "The reply was cut short", "refused": "The model declined to go on"}


def run_command(
    policy: Annotated[Path, typer.Argument(help="The policy. Its `sources` name the tools.")],
    prompt: Annotated[str | None, typer.Argument(help="Answer this and exit.")] = None,
    model: Annotated[str | None, typer.Option(help="The model's name at the provider.")] = None,
    provider: Annotated[
        str | None,
        typer.Option(help="anthropic, openai or openai-responses. Default: by the model's name."),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(help="Another server, such as http://127.0.0.1:11434/v1.")
    ] = None,
    principal: Annotated[
        str | None, typer.Option("--as", help="The principal. Default: the policy's only one.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="The end user for whom the agent acts.")] = None,
    tenant: Annotated[str | None, typer.Option(help="That user's organization.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Text for rules to read; KEY:=JSON for other data."),
    ] = None,
    stream: Annotated[
        bool | None,
        typer.Option("--stream/--no-stream", help="Show text as it comes. Default: in a terminal."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Chat with a model that uses the policy's tools, or get one answer."""
    from gateway.adapters.clients import connect
    from gateway.api.gateway import Gateway
    from gateway.store.location import option_for

    if prompt is not None and not prompt.strip():
        fail("The prompt is empty. Leave it out to chat.")
    values = dict(map(context_entry, context or ()))
    try:
        with Gateway(policy, store=store) as gateway:
            principal = principal or only_principal(list(gateway.policy.principals))
            session = gateway.session(principal, user=user, tenant=tenant, context=values)
            streams = sys.stdout.isatty() if stream is None else stream
            chat = _Chat(session, connect(provider, model, base_url), system, streams)
            status = chat.converse() if prompt is None else chat.answer(prompt)
            chat.sum_up(option_for(store))
    except GatewayError as error:
        fail(str(error))
    raise typer.Exit(status)


class _Chat:
    def __init__(
        self, session: Session, connection: Connection, system: str | None, streams: bool
    ) -> None:
        from rich.console import Console

        from gateway.cli.transcript import Transcript

        self._session, self._connection = session, connection
        self._system, self._streams = system, streams
        self._transcript = Transcript(Console())
        self._notices = Console(stderr=True)
        self._messages: list[Any] = []
        self._cost: Decimal | None = Decimal(0)

    def converse(self) -> int:
        """Answer each line. A person sees each failure; a script gets it in the exit status."""
        if not sys.stdin.isatty():
            return max(map(self.answer, filter(str.strip, _piped_lines())), default=_FINE)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing, wide characters included)
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # for `answer` to refuse
        self._notice(f"Chatting with {self._connection.model}. Ctrl-D leaves.", "dim")
        while True:
            try:
                line = input("> ")
            except (EOFError, KeyboardInterrupt):
                print()
                return _FINE
            if line.strip() in ("exit", "quit", "/exit", "/quit"):
                return _FINE
            if line.strip():
                self.answer(line)

    def answer(self, prompt: str) -> int:
        from gateway.adapters.clients import explain

        if any("\ud800" <= char <= "\udfff" for char in prompt + (self._system or "")):
            self._notice("That text is not UTF-8, so it was not sent.")
            return MISUSE
        try:
            run = self._session.run(
                self._connection.client,
                prompt,
                model=self._connection.model,
                format=self._connection.format,
                system=self._system,
                messages=self._messages,
                on_event=self._transcript.show,
                on_text=self._transcript.say,
                stream=self._streams,
            )
        except KeyboardInterrupt as error:
            self._stop(error, "Interrupted.")
            if not sys.stdin.isatty():
                raise typer.Exit(_INTERRUPTED) from None
            return _INTERRUPTED
        except LimitReached as error:
            return self._stop(error, f"Stopped: {error}")
        except Exception as error:
            if line := explain(error, self._connection.client):
                return self._stop(error, line)
            self._transcript.end_line()
            raise
        self._keep(run.messages, run.cost)
        if run.state == "final":
            return _FINE
        self._notice(f"{_ENDINGS[run.state]} ({run.stop}).")
        return FINDING

    def sum_up(self, options: str) -> None:
        if self._messages:
            cost = f", ${self._cost:.4f} of model use" if self._cost else ""
            command = f"gateway audit list{options}"
            self._notice(f"Session {self._session.id}{cost}. See `{command}`.", "dim")

    def _stop(self, error: BaseException, line: str) -> int:
        messages = getattr(error, "messages", self._messages)
        # A prompt that got no reply is forgotten, so that typing it again does not double it.
        replied = len(messages) > len(self._messages) + 1
        self._keep(messages if replied else self._messages, getattr(error, "cost", None))
        self._notice(line)
        return FINDING

    def _keep(self, messages: list[Any], cost: Decimal | None) -> None:
        self._transcript.end_line()
        self._messages = messages
        self._cost = None if cost is None or self._cost is None else self._cost + cost

    def _notice(self, line: str, style: str = "yellow") -> None:
        self._notices.out(visible(line), style=style, highlight=False)


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")
