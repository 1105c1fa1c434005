"""One conversation with a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from gateway.adapters import frameworks
from gateway.base.caller import Caller
from gateway.pipeline.assessment import Decision
from gateway.pipeline.conversation import Conversation, open_conversation
from gateway.pipeline.messages import Result
from gateway.pipeline.threads import in_thread

if TYPE_CHECKING:
    from gateway.adapters.frameworks.guard import Guard
    from gateway.adapters.loop import Run

Arguments = Mapping[str, Any] | str | None
Client = TypeVar("Client")
T = TypeVar("T")
P = ParamSpec("P")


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
        return self._conversation.call(name, args, call_id, wait)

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

    def wrap(self, function: Callable[P, T], *, name: str | None = None) -> Callable[P, T]:
        """A guarded callable with the function's signature, for any framework.

        It returns the result as JSON data or, if there is none, text for the model.
        """
        from gateway.adapters.frameworks.wrap import wrap

        return wrap(self._guard, function, name)

    def langchain(self, *, wait: bool = True) -> Any:
        """A middleware for `create_agent`, to list last. With `wait=False`, approvals interrupt."""
        return frameworks.load("langchain", "langchain").GatewayMiddleware(self._guard, wait)

    def langgraph(self, graph: T, *, wait: bool = True) -> T:
        """A guarded copy of a compiled graph. With `wait=False`, approvals interrupt."""
        guarded: T = frameworks.load("langchain", "langchain").guard_graph(self._guard, graph, wait)
        return guarded

    def openai_agents(self, agent: T, *, wait: bool = True) -> T:
        """A guarded copy of an agent and its team. With `wait=False`, approvals interrupt."""
        adapter = frameworks.load("openai_agents", "openai-agents")
        guarded: T = adapter.guard_agent(self._guard, agent, wait)
        return guarded

    def pydantic_ai(self, *, wait: bool = True) -> Any:
        """A capability for an agent or a run. With `wait=False`, approvals are deferred."""
        return frameworks.load("pydantic_ai", "pydantic-ai").GatewayCapability(self._guard, wait)

    def tool_runner(
        self, client: Any, *, tools: Iterable[Any] | None = None, wait: bool = True, **options: Any
    ) -> Any:
        """`client.beta.messages.tool_runner`, metered and guarded. `tools` defaults to all."""
        from gateway.adapters.frameworks.tool_runner import tool_runner

        return tool_runner(self._guard, client, tools, wait, options)

    @functools.cached_property
    def _guard(self) -> Guard:
        from gateway.adapters.frameworks.guard import Guard

        return Guard(self._conversation)

    def __repr__(self) -> str:
        return f"<Session {self.id} of {self.principal or 'no principal'}>"
