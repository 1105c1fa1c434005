"""Loading a policy, following its file, and starting what runs its tools."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.base import diagnostics
from gateway.base.errors import GatewayError, PolicyError, StoreError
from gateway.base.forks import on_fork
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Runner
from gateway.core.types import ToolTraits
from gateway.policy import document
from gateway.policy.build import build_policy
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import Protected
from gateway.policy.reading import read_policy
from gateway.runtime import sources
from gateway.runtime.host import rule_functions
from gateway.runtime.resources import Resources
from gateway.store import store_files
from gateway.store.location import store_secrets

if TYPE_CHECKING:
    from gateway.tooling.tool import Tool

PolicySource = str | os.PathLike[str] | Mapping[str, Any]
Functions = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]
# Fits a policy to a client that has tools of its own. At every load it refuses what the client
# can't enforce (PolicyError), and returns the policy as it applies there, with the client's tools.
Client = Callable[[Document, PolicyFile], tuple[PolicyFile, Mapping[str, "Tool"]]]

# Half of a file that is being saved may be a valid policy with fewer rules, so wait for quiet.
_QUIET_SECONDS = 0.1
_BURST_SECONDS = 0.001


class DryRun(NamedTuple):
    """Changes for the workbench, which tries one version of a policy with nothing at stake."""

    runs: Callable[[ToolPolicy], bool]  # whether the tool needs its real runner
    runner_for: Callable[[ToolPolicy, Runner | None], Runner]  # takes the real runner, if any
    functions_for: Callable[[PolicyFile], Functions]


class LoadedPolicy(NamedTuple):
    policy: Policy
    runners: Mapping[str, Runner]
    traits: Mapping[str, ToolTraits]


class PolicyLoader:
    """Holds the policy in force."""

    loaded: LoadedPolicy  # without a look at the file

    def __init__(
        self,
        source: PolicySource | Document,
        tools: Iterable[Any],
        functions: Functions,
        resources: Resources,
        client: Client | None,
        dry_run: DryRun | None,
    ) -> None:
        self.given = sources.by_name(tools)  # from the host or an adapter, and not from `sources`
        self._source, self._resources = source, resources
        self._client, self._dry_run = client, dry_run
        self._functions = functions if isinstance(functions, Mapping) else list(functions)
        path = source.path if isinstance(source, Document) else source
        self._path = None if path is None or isinstance(path, Mapping) else os.path.abspath(path)
        self._warned: set[str] = set()
        self._stamp, self._next_look = self._file_stamp(), 0.0
        self._reset_lock()
        on_fork(self, PolicyLoader._reset_lock)

    def start(self, recover: Callable[[], object]) -> None:
        """Load the policy. `recover` is called once it is valid, before any tool can run."""
        with self._lock:  # an MCP server may announce a change before the start is over
            policy = self._build(self._read(self._source))
            recover()
            self._put_in_force(policy)

    def has_changed(self) -> bool:
        return self._file_stamp() != self._stamp

    def current(self) -> LoadedPolicy:
        """Return the policy in force, after loading its file again if that has changed."""
        if self._file_stamp() != self._stamp:
            self._follow_file()
        return self.loaded

    def may_be_stale(self) -> bool:
        """Like `has_changed`, for a burst of checks: it looks at the file once a millisecond."""
        if (now := time.monotonic()) <= self._next_look:
            return False
        if self.has_changed():
            return True
        self._next_look = now + _BURST_SECONDS
        return False

    def reload(self, replacement: Mapping[str, Any] | None = None) -> None:
        """Load the policy again. If this raises, the old policy stays in force."""
        with self._lock:
            if replacement is not None and self._path is not None:
                raise ValueError("This gateway follows a file. Change the file instead.")
            source = self._source if replacement is None else replacement
            stamp, name = self._file_stamp(), self.loaded.policy.name
            policy = self._build(self._read(source))
            if policy.name != name:
                message = f"The name can't change from `{name}` while the gateway runs."
                fix = "Budgets and sessions are kept under it: restore it, or restart."
                raise PolicyError(policy.document.problem(("name",), message, fix))
            self._put_in_force(policy)
            self._source, self._stamp = source, stamp

    def add_tools(self, tools: Iterable[Any], *, replace: bool = False) -> None:
        """Take on more tools, such as a framework's. If this raises, none of them is added."""
        with self._lock:
            known = self.given
            new = {n: t for n, t in sources.by_name(tools).items() if not t.same_as(known.get(n))}
            if not replace and (taken := new.keys() & known.keys()):
                raise ValueError(f"Two tools are named `{min(taken)}`. Rename one.")
            self.given = known | new
            try:
                if new.keys() & self.loaded.policy.file.tools.keys():
                    self.rebuild()
            except BaseException:
                self.given = known
                raise

    def serve_client(self, client: Client) -> None:
        """Fit the policy to this client from now on. If this raises, the last client stays."""
        with self._lock:
            before, self._client = self._client, client
            try:
                self.rebuild()
            except BaseException:
                self._client = before
                raise

    def rebuild(self) -> None:
        """Apply the policy in force to the tools as they are now."""
        with self._lock:
            self._put_in_force(self._build(self.loaded.policy.document), record=False)

    def warn_once(self, warnings: Iterable[str]) -> None:
        """Report each warning the first time. A dry run's command shows them in its own way."""
        for warning in warnings:
            if warning not in self._warned and not self._dry_run:
                self._warned.add(warning)
                diagnostics.warning("policy_warning", "{warning}", warning=warning)

    def _follow_file(self) -> None:
        with self._lock:
            stamp = self._file_stamp()
            if stamp == self._stamp:
                return
            for _ in range(20):
                if stamp is not None and abs(time.time() - stamp[0] / 1e9) > _QUIET_SECONDS:
                    break
                time.sleep(_QUIET_SECONDS)
                earlier, stamp = stamp, self._file_stamp()
                if stamp == earlier:
                    break
            try:
                self.reload()
            except StoreError:
                raise  # the policy is not at fault, so try again at the next call
            except GatewayError as error:
                self._stamp = stamp
                message = "The changed policy was not loaded, so the old one stays: {error}"
                diagnostics.error("policy_not_reloaded", message, error=error)

    def _file_stamp(self) -> tuple[int, ...] | None:
        if self._path is None or self._dry_run:
            return None
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino

    def _read(self, source: PolicySource | Document) -> Document:
        if isinstance(source, Document):
            return source
        if isinstance(source, Mapping):
            return document.from_mapping(source)
        return document.from_file(Path(str(self._path)), os.fspath(source))

    def _build(self, text: Document) -> Policy:
        file, given, resources = read_policy(text), self.given, self._resources
        functions = self._dry_run.functions_for(file) if self._dry_run else self._functions
        if self._client:
            file, client_tools = self._client(text, file)
            given = {**client_tools, **given}
        # Whoever can write a source runs code in the host at its next start.
        read_only = dict.fromkeys(sources.source_files(text, file), "a file of tools")
        if text.path:
            read_only[text.path] = "the policy itself"
        hidden = dict.fromkeys(store_files(resources.location), f"the store, {resources.location}")
        protected, secrets = Protected(hidden, read_only), list(store_secrets(resources.location))
        served: Sequence[Tool] = ()
        if resources.needs_upstreams(file):
            upstreams = resources.started_upstreams(self.rebuild, self._path)
            served = upstreams.tools(text, file, protected)
            secrets += upstreams.secrets
        tools = sources.find_tools(text, file, given, served, dry=self._dry_run is not None)
        timed = list(rule_functions(functions, file.limits.function_timeout))
        return build_policy(text, file, tools, timed, protected, secrets)

    def _put_in_force(self, policy: Policy, *, record: bool = True) -> None:
        dry_run, resources = self._dry_run, self._resources
        real = [tool for tool in policy.tools.values() if not dry_run or dry_run.runs(tool)]
        runners = resources.runners_for(policy, real, self._path)
        if dry_run:
            runners = {n: dry_run.runner_for(t, runners.get(n)) for n, t in policy.tools.items()}
        if record:
            text = dump_text(policy.masker.for_policy(policy.document.data))
            resources.opened_store().log.note_policy(policy.name, policy.digest, text, self._path)
            if not dry_run:
                resources.follow_retention(policy)
        self.warn_once(policy.warnings)
        traits = {name: traits_of(policy, tool) for name, tool in policy.tools.items()}
        self.loaded = LoadedPolicy(policy, runners, traits)
        if resources.upstreams:
            resources.upstreams.settle()

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


def traits_of(policy: Policy, tool: ToolPolicy) -> ToolTraits:
    return ToolTraits(
        name=tool.name,
        effect=tool.effect,
        repeatable=tool.repeatable,
        exclusive=tool.in_order,
        ordered=tool.tool.ordered,
        reads_memory=tool.recalls,
        sets_facts=bool(tool.remember),
        is_counted=tool.name in policy.counted,
        trusted=tool.trusted,
        errors=tool.entry.errors,
        bound=tuple(tool.bind),
        confinement=tool.confinement,
        quorum=tool.quorum,
    )
