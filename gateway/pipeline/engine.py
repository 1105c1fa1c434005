"""What every call shares: the policy in force, its tools' runners, the store and the approver."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.approval.desk import Approvals
from gateway.approval.request import Approver
from gateway.approval.waiting import Waiting
from gateway.base.diagnostics import log
from gateway.base.errors import GatewayError, PolicyError, StoreError
from gateway.base.forks import on_fork
from gateway.base.jsonvalue import dump_text
from gateway.base.running import Runner
from gateway.pipeline import recovery, searching, sources, spans
from gateway.pipeline.breaker import Breakers
from gateway.pipeline.host import HostRunner, rule_functions
from gateway.pipeline.order import Lines
from gateway.policy import document
from gateway.policy.build import build_policy
from gateway.policy.compiled import Policy
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import Protected
from gateway.policy.reading import read_policy
from gateway.sandbox.permissions import ConfinedTool
from gateway.store import Location, Store, locate, store_files
from gateway.store.location import option_for, store_secrets
from gateway.store.log import new_id

if TYPE_CHECKING:
    from gateway.mcp.upstream import Proxying, Upstreams
    from gateway.sandbox import Sandbox
    from gateway.tooling.tool import Tool

PolicySource = str | os.PathLike[str] | Mapping[str, Any]
Functions = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]
# A client with tools of its own. At every load it refuses what it can't enforce (PolicyError), and
# returns the policy as it applies there, with those of its tools that the policy lists.
Client = Callable[[document.Document, PolicyFile], tuple[PolicyFile, Mapping[str, "Tool"]]]

# Half of a file that is being saved may be a valid policy with fewer rules.
_STILL_SECONDS = 0.1
_SETTLING_SECONDS = 2.0
_LOOK_EVERY = 0.001


class Loaded(NamedTuple):
    policy: Policy
    runners: Mapping[str, Runner]


class _Recent(set[str]):
    def add(self, member: str) -> None:
        if len(self) > 10_000:
            self.clear()
        super().add(member)


class Engine:
    _loaded: Loaded

    def __init__(
        self,
        policy: PolicySource,
        tools: Iterable[Any],
        functions: Functions,
        store: Location,
        approver: Approver | None,
        *,
        proxying: Proxying | None = None,
        client: Client | None = None,
        stand_in: Runner | None = None,
    ) -> None:
        """With a `stand_in`, that answers for every tool, and none of their code runs."""
        self._stand_in = stand_in
        if approver is not None and not callable(approver):
            raise TypeError("`approver` must be a function that takes a request.")
        self._source, self._client = policy, client
        self._path = None if isinstance(policy, Mapping) else os.path.abspath(policy)
        self._tools = sources.by_name(tools)
        self._functions = functions if isinstance(functions, Mapping) else list(functions)
        self._place = locate(store)
        self._sandbox: Sandbox | None = None
        self._store: Store | None = None
        self._upstreams: Upstreams | None = None
        self._proxying = proxying
        self._warned: set[str] = set()
        self._reset_thread_state()
        on_fork(self, Engine._reset_thread_state)
        self._stamp, self._look_again = self._file_stamp(), 0.0
        try:
            with self._reloading:  # a server may announce a change before the start is over
                checked = self._build()
                self.store = self._opened_store()
                recovery.start_up(self.store)
                self._put_in_force(checked)
        except BaseException:
            self.close()
            raise
        self.name = checked.name
        self.approvals = Approvals(self.store, self.name, lambda: self.current().policy)
        self.waiting = Waiting(self.store, self.approvals, approver, option_for(store))
        self.lines = Lines()
        self.started = new_id()  # the ids of earlier calls sort before it
        self.tracer = spans.tracer()
        self.tainted = _Recent()  # sessions whose taint is stored already

    def current(self) -> Loaded:
        """The policy in force, read again first if its file has changed."""
        if self._path is not None and self._file_stamp() != self._stamp:
            self._follow_file()
        return self._loaded

    def recent(self) -> Policy:
        """For a burst of checks, which run nothing: the file is looked at once a millisecond."""
        if (now := time.monotonic()) > self._look_again:
            self.current()
            self._look_again = now + _LOOK_EVERY
        return self._loaded.policy

    @property
    def upstreams(self) -> Upstreams | None:
        return self._upstreams

    @property
    def latest(self) -> Policy:
        """The policy in force, without looking at its file."""
        return self._loaded.policy

    def reload(self, policy: Mapping[str, Any] | None = None) -> None:
        """Raises if the new policy does not load, and the old one stays in force."""
        with self._reloading:
            if policy is not None and self._path is not None:
                raise ValueError("This gateway follows a file. Change the file instead.")
            stamp = self._file_stamp()
            checked = self._build(policy)
            if checked.name != self.name:
                message = f"The name can't change from `{self.name}` while the gateway runs."
                fix = "Budgets and sessions are kept under it: restore it, or restart."
                raise PolicyError(checked.document.problem(("name",), message, fix))
            self._put_in_force(checked)
            self._source, self._stamp = self._source if policy is None else policy, stamp

    @property
    def given(self) -> Mapping[str, Tool]:
        """The tools that the host or an adapter brought, without those of `sources`."""
        return self._tools

    def add_tools(self, tools: Iterable[Any], *, replace: bool = False) -> None:
        """Take on more tools, such as a framework's. If this raises, none of them is added."""
        with self._reloading:
            known = self._tools
            new = {n: t for n, t in sources.by_name(tools).items() if not t.same_as(known.get(n))}
            if not replace and (taken := new.keys() & known.keys()):
                raise ValueError(f"Two tools are named `{min(taken)}`. Rename one.")
            self._tools = known | new
            try:
                if new.keys() & self.latest.file.tools.keys():
                    self.rebuild()
            except BaseException:
                self._tools = known
                raise

    def serve_client(self, client: Client) -> None:
        """If this raises, the client before it stays."""
        with self._reloading:
            before, self._client = self._client, client
            try:
                self.rebuild()
            except BaseException:
                self._client = before
                raise

    def rebuild(self) -> None:
        """Apply the policy in force to the tools as they are now."""
        with self._reloading:
            self._put_in_force(self._checked(self.latest.document), record=False)

    def warn_of_absent_tools(self) -> None:
        """Not at the start, because an adapter may bring its tools later."""
        self.warn(self.latest.absent.values())

    def close(self) -> None:
        for runners in (self._upstreams, self._sandbox):
            if runners is not None:
                runners.close()
        # The calls whose workers just ended still have their outcomes to record.
        give_up = time.monotonic() + _SETTLING_SECONDS
        while self.executing and time.monotonic() < give_up:
            time.sleep(0.01)
        if self._store is not None:
            self._store.close()

    def _reset_thread_state(self) -> None:
        self._reloading = threading.RLock()
        self.breakers = Breakers()
        self.executing: set[str] = set()  # the ids of calls that have started and not settled

    def _follow_file(self) -> None:
        with self._reloading:
            stamp = self._file_stamp()
            if stamp == self._stamp:
                return
            for _ in range(20):
                if stamp is not None and abs(time.time() - stamp[0] / 1e9) > _STILL_SECONDS:
                    break
                time.sleep(_STILL_SECONDS)
                earlier, stamp = stamp, self._file_stamp()
                if stamp == earlier:
                    break
            try:
                self.reload()
            except StoreError:
                raise  # the policy is not at fault: try again at the next call
            except GatewayError as error:
                self._stamp = stamp
                log("error", f"The changed policy was not loaded, so the old one stays: {error}")

    def _file_stamp(self) -> tuple[int, ...] | None:
        if self._path is None:
            return None
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino

    def _build(self, replacement: Mapping[str, Any] | None = None) -> Policy:
        source = self._source if replacement is None else replacement
        if isinstance(source, Mapping):
            text = document.from_mapping(source)
        else:
            text = document.from_file(Path(str(self._path)), os.fspath(source))
        return self._checked(text)

    def _checked(self, text: document.Document) -> Policy:
        file, given = read_policy(text), self._tools
        if self._client:
            file, its_tools = self._client(text, file)
            given = {**its_tools, **given}
        # Whoever can write a source runs code in the host at its next start.
        read_only = dict.fromkeys(sources.source_files(text, file), "a file of tools")
        if text.path:
            read_only[text.path] = "the policy itself"
        hidden = dict.fromkeys(store_files(self._place), f"the store, {self._place}")
        protected = Protected(hidden, read_only)
        served: Sequence[Tool] = ()
        if self._upstreams or self._proxying or any(source.mcp for source in file.sources):
            served = self._started_upstreams().tools(text, file, protected)
        return build_policy(
            text,
            file,
            sources.find_tools(text, file, given, served, dry=self._stand_in is not None),
            list(rule_functions(self._functions, file.limits.function_timeout)),
            protected,
            [*store_secrets(self._place), *(self._upstreams.secrets if self._upstreams else ())],
        )

    def _put_in_force(self, policy: Policy, *, record: bool = True) -> None:
        runners: dict[str, Runner] = {}
        confined = []
        for name, entry in policy.tools.items():
            tool, handler = entry.tool, searching.handler_of(policy, entry)
            if self._stand_in is not None:
                runners[name] = self._stand_in
            elif entry.grants is None:
                runners[name] = tool.runner or HostRunner(handler)
            else:
                types = tool.signature.types if tool.signature else ()
                confined.append(ConfinedTool(name, handler, entry.grants, types))
        if confined:
            runners |= self._started_sandbox().prepare(confined)
        if record:
            text = dump_text(policy.masker.for_policy(policy.document.data))
            self.store.log.note_policy(policy.name, policy.digest, text, self._path)
        self.warn(policy.warnings)
        self._loaded = Loaded(policy, runners)
        if self._upstreams:
            self._upstreams.settle()

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log("warning", warning)

    def _opened_store(self) -> Store:
        if self._store is None:
            self._store = Store(self._place)
        return self._store

    def _started_upstreams(self) -> Upstreams:
        if self._upstreams is None:
            from gateway.mcp.upstream import Upstreams

            self._upstreams = Upstreams(
                self._opened_store(), self._started_sandbox, self.rebuild, self._proxying
            )
        return self._upstreams

    def _started_sandbox(self) -> Sandbox:
        if self._sandbox is None:
            from gateway.sandbox import Sandbox

            read_only = [Path(self._path)] if self._path else []
            self._sandbox = Sandbox(hidden=store_files(self._place), read_only=read_only)
        return self._sandbox
