"""One conversation with a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from gateway.adapters import frameworks
from gateway.base.caller import Caller, async_caller, run_blocking
from gateway.core.types import Decision, Result
from gateway.runtime.messages import NO_WAIT, WAIT, Receipt
from gateway.runtime.session import RuntimeSession, open_session

if TYPE_CHECKING:
    from gateway.adapters.frameworks.guard import Guard
    from gateway.adapters.loop import Run
    from gateway.adapters.turns import OnEvent

Arguments = Mapping[str, Any] | str | None
Client = TypeVar("Client")
T = TypeVar("T")
P = ParamSpec("P")


class Session:
    """Made by `Gateway.session`. Its state lives in the store, and threads may share it."""

    def __init__(self, session: RuntimeSession) -> None:
        self._session = session

    @property
    def id(self) -> str:
        return self._session.identity.session

    @property
    def principal(self) -> str | None:
        return self._session.identity.principal

    @property
    def user(self) -> str | None:
        return self._session.identity.user

    @property
    def tenant(self) -> str | None:
        return self._session.identity.tenant

    @property
    def scopes(self) -> frozenset[str]:
        return self._session.identity.scopes_under(self._session.runtime.policy.principals)

    def child(self, scopes: Iterable[str] | None = None, *, id: str | None = None) -> Session:
        """Open a session for a sub-agent, with the same budgets and no more scopes."""
        runtime, parent = self._session.runtime, self._session.identity
        return Session(open_session(runtime, id=id, scopes=scopes, parent=parent))

    async def achild(
        self, scopes: Iterable[str] | None = None, *, id: str | None = None
    ) -> Session:
        with async_caller() as caller:
            return await caller.offload(lambda: self.child(scopes, id=id))

    def new_turn(self) -> None:
        """Start counting steps, calls and repeats afresh, as after a final answer."""
        self._session.new_turn()

    def trust(self, text: str) -> None:
        """Mark text as the user's own words, for `trusted` in rules."""
        self._session.trust(text)

    def check(self, name: str, args: Arguments = None) -> Decision:
        """Return the decision alone, with no effect and no record."""
        return self._session.check(name, args)

    async def acheck(self, name: str, args: Arguments = None) -> Decision:
        with async_caller() as caller:
            return await self._session.acheck(name, args, caller)

    def call(
        self, name: str, args: Arguments = None, *, call_id: str | None = None, wait: bool = True
    ) -> Result:
        """Check, approve, run and record one call. Nothing that a model sends makes it raise.

        The same `call_id`, tool and arguments again, in this session, get the stored result.
        With `wait=False`, a call that needs a person comes back `pending`.
        """
        return run_blocking(self._submit(name, args, Caller(), call_id, wait)).result

    async def acall(
        self, name: str, args: Arguments = None, *, call_id: str | None = None, wait: bool = True
    ) -> Result:
        with async_caller() as caller:
            return (await self._submit(name, args, caller, call_id, wait)).result

    def resume(self, id: str, *, wait: bool = True) -> Result:
        """Finish a `pending` call, in any process. It runs at most once."""
        return run_blocking(self._session.resume(id, Caller(), WAIT if wait else NO_WAIT)).result

    async def aresume(self, id: str, *, wait: bool = True) -> Result:
        with async_caller() as caller:
            return (await self._session.resume(id, caller, WAIT if wait else NO_WAIT)).result

    def tools(self, format: str) -> list[Any]:
        """Return definitions of the tools that this session may call, for a provider's request."""
        from gateway.adapters import turns

        return turns.tools(self._session, format)

    def handle(
        self, response: Any, *, wait: bool = True, on_event: OnEvent | None = None
    ) -> list[Any]:
        """Run a response's calls. Returns the assistant's turn and the results, to append."""
        from gateway.adapters import turns

        return run_blocking(turns.handle(self._session, response, Caller(), wait, on_event))

    async def ahandle(
        self, response: Any, *, wait: bool = True, on_event: OnEvent | None = None
    ) -> list[Any]:
        from gateway.adapters import turns

        with async_caller() as caller:
            return await turns.handle(self._session, response, caller, wait, on_event)

    def meter(self, client: Client) -> Client:
        """Return a copy of the client, which reserves before each request and charges after it."""
        from gateway.adapters import billing, meter

        return meter.charging(billing.Account(self._session), client)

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
        """Run the whole loop, within the policy's limits.

        Options: `wait`, `format`, `stream`, `on_text`, `on_event`, `output` and `tools`.
        Any other goes to the provider's request.
        """
        from gateway.adapters import loop

        options |= {"model": model, "system": system, "messages": messages}
        return loop.run(self._session, client, prompt, **options)

    async def arun(self, client: Any, prompt: Any = None, *, model: str, **options: Any) -> Run:
        """`run`, for an async client."""
        from gateway.adapters import loop

        with async_caller() as caller:
            return await loop.Loop(
                self._session, caller, client, prompt, model=model, **options
            ).run()

    def wrap(self, function: Callable[P, T], *, name: str | None = None) -> Callable[P, T]:
        """Return a guarded callable with the function's signature, for any framework.

        It returns the result as JSON data or, if there is none, text for the model.
        """
        from gateway.adapters.frameworks.wrap import wrap

        return wrap(self._guard, function, name)

    def langchain(self, *, wait: bool = True) -> Any:
        """Return a middleware for `create_agent`. With `wait=False`, approvals interrupt."""
        return frameworks.load("langchain", "langchain").GatewayMiddleware(self._guard, wait)

    def langgraph(self, graph: T, *, wait: bool = True) -> T:
        """Return a guarded copy of a compiled graph. With `wait=False`, approvals interrupt."""
        guarded: T = frameworks.load("langchain", "langchain").guard_graph(self._guard, graph, wait)
        return guarded

    def openai_agents(self, agent: T, *, wait: bool = True) -> T:
        """Return a guarded copy of an agent. With `wait=False`, approvals interrupt."""
        adapter = frameworks.load("openai_agents", "openai-agents")
        guarded: T = adapter.guard_agent(self._guard, agent, wait)
        return guarded

    def pydantic_ai(self, *, wait: bool = True) -> Any:
        """Return a capability for an agent or a run. With `wait=False`, approvals are deferred."""
        return frameworks.load("pydantic_ai", "pydantic-ai").GatewayCapability(self._guard, wait)

    def tool_runner(
        self, client: Any, *, tools: Iterable[Any] | None = None, wait: bool = True, **options: Any
    ) -> Any:
        """`client.beta.messages.tool_runner`, metered and guarded. `tools` defaults to all."""
        from gateway.adapters.frameworks.tool_runner import tool_runner

        return tool_runner(self._guard, client, tools, wait, options)

    def _submit(
        self, name: str, args: Arguments, caller: Caller, call_id: str | None, wait: bool
    ) -> Coroutine[Any, Any, Receipt]:
        key = None if call_id is None else self._session.key_for(call_id)
        return self._session.submit(name, args, caller, key, WAIT if wait else NO_WAIT)

    @functools.cached_property
    def _guard(self) -> Guard:
        from gateway.adapters.frameworks.guard import Guard

        return Guard(self._session)

    def __repr__(self) -> str:
        return f"<Session {self.id} of {self.principal or 'no principal'}>"
