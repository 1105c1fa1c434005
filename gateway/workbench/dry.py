"""A runtime for trying a policy: tools are scripted, nobody is notified, and no record is kept."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from gateway.adapters.hook import catalog, client_policy, protected_paths
from gateway.approval.request import Answer, Approver
from gateway.base import clock
from gateway.base.caller import Caller
from gateway.base.failure import describe
from gateway.base.running import CallInfo, Outcome, Runner
from gateway.mcp.upstream import Proxying
from gateway.mcp.upstream.install import servers_folder
from gateway.policy.compiled import ToolPolicy
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.runtime.runtime import DryRun, Functions, PolicySource, Runtime
from gateway.store import Location, Store, locate
from gateway.tooling.tool import Tool

# What one session can leave behind for another, apart from the counters of budgets.
_SHARED_TABLES = ("calls", "results", "replay_keys", "marks", "requests", "grants")


@dataclass(frozen=True)
class HostInputs:
    """What the host would pass to `Gateway` beside the policy."""

    tools: Sequence[Any] = ()
    functions: Functions = ()
    server: Sequence[str] = ()  # the command of an MCP server that the policy does not name
    hook: bool | None = None  # whether Claude Code runs the tools; None: tell from the policy
    store: Location = None  # the real store, which no sandbox may cover

    def named_functions(self) -> dict[str, Callable[..., Any]]:
        if isinstance(self.functions, Mapping):
            return dict(self.functions)
        return {getattr(one, "__name__", ""): one for one in self.functions}

    def is_hook(self, file: PolicyFile) -> bool:
        if self.hook is not None:
            return self.hook
        has_no_tools = not (file.sources or self.tools or self.server)
        return has_no_tools and not catalog.DESCRIBED.isdisjoint(file.tools)


class NoValueGiven(Exception):
    """A function is known only from the policy's tests, and this test gives it no value."""


class DryRuntime:
    """Use it in a `with` block. It imports Python sources, and starts MCP servers to list tools."""

    def __init__(
        self,
        policy: PolicySource | Document,
        inputs: HostInputs | None = None,
        approver: Approver = lambda _: False,
        *,
        really_runs: Callable[[ToolPolicy], bool] = lambda _: False,
        uses_real_store: bool = False,
    ) -> None:
        # By name, these take the place of the real ones. A tool's may be an exception to raise.
        self.tool_results: dict[str, Any] = {}
        self.function_results: dict[str, Any] = {}
        self.function_names: Collection[str] = ()
        self.is_hook = False
        self._inputs = inputs = inputs or HostInputs()
        dry_run = DryRun(really_runs, self._runner_for, self._functions_for)
        # A source may print as it is imported.
        with contextlib.ExitStack() as undo, contextlib.redirect_stdout(sys.stderr):
            scratch = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="gateway-dry-")))
            self.runtime = Runtime(
                policy,
                inputs.tools,
                store=inputs.store,
                approver=approver,
                proxying=Proxying(inputs.server, capabilities={}) if inputs.server else None,
                client=self._adapt_policy,
                dry_run=dry_run,
                open_store=None if uses_real_store else lambda: _scratch_store(scratch, inputs),
            )
            undo.callback(self.runtime.close)
            self.close = undo.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def reset(self, kept_budgets: Collection[str] = ()) -> None:
        """Remove the spend, grants and requests of earlier sessions from the scratch store."""
        database = self.runtime.store.database
        with database.transaction():
            for table in _SHARED_TABLES:
                database.change(f"DELETE FROM {table}", ())
            marks = ", ".join("?" * len(kept_budgets))
            database.change(f"DELETE FROM counters WHERE budget NOT IN ({marks})", (*kept_budgets,))
        self.runtime.breakers.reset()
        self.function_results.clear()

    def answer(self, id: str, approve: bool | str) -> None:
        """Answer a request as each person that the policy needs. "session" also makes a grant."""
        request = self.runtime.approvals.get(id)
        is_granted = approve == "session" and request.grantable
        answer = Answer(bool(approve), grant="session" if is_granted else None)
        others = (f"the test's person {n + 2}" for n in range(request.quorum.required))
        names = filter(None, (*request.quorum.approvers, "the test", *others, request.user))
        for by in filter(request.quorum.includes, names):
            if not self.runtime.approvals.answer(id, replace(answer, by=by, verified=True)):
                return

    def hook_context(self, project: str, config: str | None = None) -> dict[str, Any]:
        """Return what the hook adds to the context of an agent that works in `project`."""
        return protected_paths.rule_context(self.runtime, project, config)

    def _adapt_policy(
        self, text: Document, file: PolicyFile
    ) -> tuple[PolicyFile, Mapping[str, Tool]]:
        self.is_hook = self._inputs.is_hook(file)
        file, tools = client_policy.for_hook(text, file) if self.is_hook else (file, {})
        changes: dict[str, Any] = {"approval": file.approval.model_copy(update={"notify": None})}
        if self._inputs.server:  # the server's own definitions take the place of saved ones
            changes["sources"] = [source for source in file.sources if not source.schemas]
        return file.model_copy(update=changes), tools

    def _runner_for(self, tool: ToolPolicy, real: Runner | None) -> Runner:
        return _ScriptedRunner(tool.name, real, self.tool_results)

    def _functions_for(self, file: PolicyFile) -> Functions:
        real, results = self._inputs.named_functions(), self.function_results
        scripted = {
            name for case in file.tests for step in case.sequence for name in step.functions
        }
        self.function_names = scripted | real.keys()
        return real | {name: scripted_function(name, real.get(name), results) for name in scripted}


@dataclass
class _ScriptedRunner:
    name: str
    real: Runner | None
    results: Mapping[str, Any]

    @property
    def isolation(self) -> str:
        return self.real.isolation if self.real and self.name not in self.results else "stand-in"

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        if self.real and self.name not in self.results:
            return await self.real.run(arguments, call, deadline, caller)
        if isinstance(result := self.results.get(self.name), Exception):
            return Outcome("raised", failure=describe(result))
        return Outcome("returned", result)


def scripted_function(
    name: str, real: Callable[..., Any] | None, results: Mapping[str, Any]
) -> Callable[..., Any]:
    """Make a function for rules that returns `results[name]`, or else calls the real function."""

    def answer(*arguments: Any) -> Any:
        if name in results:
            return results[name]
        if real is None:
            raise NoValueGiven
        return real(*arguments)

    def of_any_arity(a: Any = 0, b: Any = 0, c: Any = 0, d: Any = 0, e: Any = 0, f: Any = 0) -> Any:
        return answer()

    return functools.wraps(real)(answer) if real else of_any_arity


def _scratch_store(folder: Path, inputs: HostInputs) -> Store:
    """Open a new store that shares the real store's installed MCP servers."""
    store = Store(folder / "dry.db")
    servers_folder(store.place).symlink_to(servers_folder(locate(inputs.store)))
    return store


@contextlib.contextmanager
def going_by(now: Callable[[], float]) -> Iterator[None]:
    """Make rules, budgets, facts, grants and requests use this clock."""
    token = clock.override.set(now)
    try:
        yield
    finally:
        clock.override.reset(token)
