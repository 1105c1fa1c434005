"""The real pipeline with nothing at stake: no tool runs, nobody is told, no record is kept."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.adapters.hook import catalog, fitting, places
from gateway.approval.request import Approver
from gateway.base import clock
from gateway.base.caller import Caller
from gateway.base.failure import describe
from gateway.base.running import CallInfo, Outcome
from gateway.mcp.upstream import Proxying
from gateway.mcp.upstream.install import servers_folder
from gateway.policy.compiled import Policy
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.runtime.breaker import Breakers
from gateway.runtime.runtime import Functions, PolicySource, Runtime
from gateway.store import Location, Store
from gateway.tooling.tool import Tool

# What one session can leave behind for another. The rest is kept by session.
_SHARED_TABLES = ("counters", "marks", "replays", "requests", "grants")


@dataclass(frozen=True)
class Supplies:
    """What the host would bring to a policy."""

    tools: Sequence[Any] = ()
    functions: Functions = ()
    server: Sequence[str] = ()  # the command of an MCP server that the policy does not name
    hook: bool | None = None  # whether Claude Code runs the tools; None: tell from the policy
    store: Location = None  # the real one. It is never opened, but no grant may cover it.

    def named_functions(self) -> dict[str, Callable[..., Any]]:
        if isinstance(self.functions, Mapping):
            return dict(self.functions)
        return {getattr(one, "__name__", ""): one for one in self.functions}

    def is_hook(self, file: PolicyFile) -> bool:
        if self.hook is not None:
            return self.hook
        unexplained = not (file.sources or self.tools or self.server)
        return unexplained and not catalog.DESCRIBED.isdisjoint(file.tools)


class Script:
    """Answers for every tool with `next`: a value, an exception to raise, or a whole Outcome."""

    isolation = "none"

    def __init__(self) -> None:
        self.next: Any = None

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        if isinstance(self.next, Outcome):
            return self.next
        if isinstance(self.next, Exception):
            return Outcome("raised", failure=describe(self.next))
        return Outcome("returned", self.next)


class NoValueGiven(Exception):
    """A function is known only from the policy's tests, and this one gives it no value."""


class DryEngine(Runtime):
    """MCP servers are started, to list their tools. Python sources are imported."""

    def __init__(
        self,
        policy: PolicySource | Document,
        supplies: Supplies,
        approver: Approver | None,
        scratch: Path,
    ) -> None:
        self.script = Script()
        self.function_results: dict[str, Any] = {}  # these take the place of the host's functions
        self.is_hook = False
        self._supplies, self._scratch = supplies, scratch
        self._real_functions = supplies.named_functions()
        self._document = policy if isinstance(policy, Document) else None
        super().__init__(
            (policy.path or {}) if isinstance(policy, Document) else policy,
            supplies.tools,
            self._real_functions,
            supplies.store,
            approver or (lambda _: False),
            proxying=Proxying(supplies.server, capabilities={}) if supplies.server else None,
            client=self._fitted,
            stand_in=self.script,
        )

    def start_afresh(self) -> None:
        """New sessions then find no spend, grant or request of earlier ones."""
        with self.store.transaction():
            for table in _SHARED_TABLES:
                self.store.database.change(f"DELETE FROM {table}", ())
        self.breakers, self.function_results = Breakers(), {}

    def context_for(self, given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """`given`, over what the way in would supply to an agent that works in `folder`."""
        if not self.is_hook:
            return dict(given)
        return places.rule_context(self, str(folder), None) | dict(given)

    def _fitted(self, text: Document, file: PolicyFile) -> fitting.Fitted:
        supplies = self._supplies
        named = {name for case in file.tests for step in case.sequence for name in step.functions}
        self._functions = {**self._real_functions, **{n: self._scripted(n) for n in named}}
        self.is_hook = supplies.is_hook(file)
        tools: Mapping[str, Tool] = {}
        if self.is_hook:
            file, tools = fitting.for_hook(text, file)
        changes: dict[str, Any] = {"approval": file.approval.model_copy(update={"notify": None})}
        if supplies.server:  # its own definitions take the place of saved ones
            changes["sources"] = [source for source in file.sources if not source.schemas]
        return file.model_copy(update=changes), tools

    def _scripted(self, name: str) -> Callable[..., Any]:
        real = self._real_functions.get(name)

        def answer(*arguments: Any) -> Any:
            if name in self.function_results:
                return self.function_results[name]
            if real is None:
                raise NoValueGiven
            return real(*arguments)

        def of_any_arity(a: Any = 0, b: Any = 0, c: Any = 0, d: Any = 0, e: Any = 0) -> Any:
            return answer()

        return functools.wraps(real)(answer) if real else of_any_arity

    def _build(self, replacement: Mapping[str, Any] | None = None) -> Policy:
        with contextlib.redirect_stdout(sys.stderr):  # a source may print as it is imported
            return self._checked(self._document) if self._document else super()._build(replacement)

    def _follow_file(self) -> None:
        """One run judges one policy, even if its file is saved meanwhile."""

    def _opened_store(self) -> Store:
        if self._store is None:
            self._store = Store(self._scratch / "dry.db")
            servers_folder(self._store.place).symlink_to(servers_folder(self._place))
        return self._store

    def warn(self, warnings: Iterable[str]) -> None:
        """They are in the policy's `warnings`, for a command to show."""


@contextlib.contextmanager
def dry_engine(
    policy: PolicySource | Document,
    supplies: Supplies | None = None,
    approver: Approver | None = None,
) -> Iterator[DryEngine]:
    """Set `engine.script.next` before each call. With no approver, a call that waits is refused."""
    with tempfile.TemporaryDirectory(prefix="gateway-dry-") as scratch:
        engine = DryEngine(policy, supplies or Supplies(), approver, Path(scratch))
        try:
            yield engine
        finally:
            engine.close()


@contextlib.contextmanager
def going_by(now: Callable[[], float]) -> Iterator[None]:
    """Rules, budgets, facts, grants and requests go by this clock."""
    token = clock.override.set(now)
    try:
        yield
    finally:
        clock.override.reset(token)
