"""One conversation with a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.base.running import Caller
from gateway.pipeline.assessment import Decision
from gateway.pipeline.conversation import Conversation, open_conversation
from gateway.pipeline.messages import Result
from gateway.pipeline.threads import in_thread

if TYPE_CHECKING:
    from gateway.adapters.loop import Run

Arguments = Mapping[str, Any] | str | None
Client = TypeVar("Client")


class Session:
    """Made by `Gateway.session`. Its state lives in the store, and threads may share it."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    @property
    def id(self) -> str:
        return self._conversation.identity.session

    @property
    def principal(self) -> str | None:
        return self._conversation.identity.principal

    @property
    def scopes(self) -> frozenset[str]:
        return self._conversation.identity.scopes_under(self._conversation.engine.latest)

    def child(self, scopes: Iterable[str] | None = None, *, id: str | None = None) -> Session:
        """A session for a sub-agent: no more scopes than this one, and the same budgets."""
        engine, parent = self._conversation.engine, self._conversation.identity
        return Session(open_conversation(engine, parent.principal, id, scopes, None, parent))

    def new_turn(self) -> None:
        """Start counting steps, calls and repeats afresh, as after a final answer."""
        self._conversation.new_turn()

    def trust(self, text: str) -> None:
        """Mark text as the user's own words, for `trusted` in rules."""
        self._conversation.trust(text)

    def check(self, name: str, args: Arguments = None) -> Decision:
        """The decision alone, with no effect and no record."""
        return self._conversation.check(name, args)

    async def acheck(self, name: str, args: Arguments = None) -> Decision:
        return await in_thread(lambda caller: self._conversation.check(name, args, caller))

    def call(
        self, name: str, args: Arguments = None, *, call_id: str | None = None, wait: bool = True
    ) -> Result:
        """Check, approve, run and record one call. Nothing that a model sends makes it raise.

        The same `call_id`, tool and arguments again, in this session, get the stored result.
        With `wait=False`, a call that needs a person comes back `pending`.
        """
        return self._conversation.begin(name, args, call_id).live(Caller(), wait)

    async def acall(
        self, name: str, args: Arguments = None, *, call_id: str | None = None, wait: bool = True
    ) -> Result:
        life = self._conversation.begin(name, args, call_id)
        return await in_thread(lambda caller: life.live(caller, wait))

    def resume(self, id: str, *, wait: bool = True) -> Result:
        """Finish a `pending` call, in any process. It runs at most once."""
        return self._conversation.resume(id, Caller(), wait)

    async def aresume(self, id: str, *, wait: bool = True) -> Result:
        return await in_thread(lambda caller: self._conversation.resume(id, caller, wait))

    def tools(self, format: str) -> list[Any]:
        """Definitions of the tools that this session may call, for a provider's request."""
        from gateway.adapters import turns

        return turns.tools(self._conversation, format)

    def handle(self, response: Any, *, wait: bool = True) -> list[Any]:
        """Run a response's calls. Returns the assistant's turn and the results, to append."""
        from gateway.adapters import turns

        return turns.handle(self._conversation, response, wait=wait)

    async def ahandle(self, response: Any, *, wait: bool = True) -> list[Any]:
        from gateway.adapters import turns

        return await turns.ahandle(self._conversation, response, wait=wait)

    def meter(self, client: Client) -> Client:
        """The same client, reserving before each request and charging after it."""
        from gateway.adapters.meter import meter

        return meter(self._conversation, client)

    def run(
        self,
        client: Any,
        prompt: Any = None,
        *,
        model: str,
        system: Any = None,
        messages: Iterable[Any] | None = None,
        **options: Any,
    ) -> Run:
        """The whole loop, within the policy's limits.

        Options: `wait`, `format`, `stream`, `on_text`, `observer`, `output` and `tools`.
        Any other goes to the provider's request.
        """
        from gateway.adapters import loop

        options |= {"model": model, "system": system, "messages": messages}
        return loop.run(self._conversation, client, prompt, **options)

    async def arun(self, client: Any, prompt: Any = None, *, model: str, **options: Any) -> Run:
        """`run`, for an async client."""
        from gateway.adapters import loop

        return await loop.arun(self._conversation, client, prompt, model=model, **options)

    def __repr__(self) -> str:
        return f"<Session {self.id} of {self.principal or 'no principal'}>"
