"""The sandbox as the pipeline sees it: tools go in, runners come out."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.base.errors import SandboxError
from gateway.base.running import Runner
from gateway.sandbox import layout, tuning
from gateway.sandbox.backend import CHOICES, Backend, choose_backend
from gateway.sandbox.group import Group
from gateway.sandbox.loading import NotReady
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from gateway.sandbox.plan import Plan
from gateway.sandbox.program import Program
from gateway.sandbox.refusals import PathJudge
from gateway.sandbox.runner import SandboxRunner, Sharing
from gateway.sandbox.snapshot import Snapshot, take_snapshot, unimportable
from gateway.sandbox.staleness import HostCopy

if TYPE_CHECKING:
    from gateway.sandbox.reach import Binding

_ALWAYS_TRIED = 8
_NO_NETWORK_GRANTS = (
    "a `network` grant, which can't be enforced here: it needs a seccomp listener, and macOS, some "
    f"WSL2 kernels and some containers give none. Run the gateway on Linux itself. {CHOICES}"
)


@dataclass(eq=False)
class _Entry:
    """A group, and the tools that it was made for."""

    tools: Sequence[ConfinedTool]
    backend: Backend
    snapshot: Snapshot
    group: Group
    host_copies: list[HostCopy]
    imported_differently: list[list[Binding]] = field(default_factory=list)
    runners: weakref.WeakSet[SandboxRunner] = field(default_factory=weakref.WeakSet)

    def serves(self, tools: Sequence[ConfinedTool]) -> bool:
        if tools[0].grants != self.tools[0].grants:
            return False
        mine = {tool.name: tool.handler for tool in self.tools}
        if any(mine.get(tool.name) != tool.handler for tool in tools):
            return False
        # With no memory to keep, a new snapshot brings the host's changes in.
        return self.group.has_memory or not any(copy.changed() for copy in self.host_copies)


class _Fleet:
    """Every group of one Sandbox. It does not refer to the Sandbox, which can so be collected."""

    def __init__(self, settings: tuning.Tuning) -> None:
        self.entries: list[_Entry] = []
        self.closed = False
        self._settings = settings
        self._begin()
        _fleets.add(self)

    def _begin(self) -> None:
        self.lock = threading.RLock()
        self._wake = threading.Event()
        self._reaper: threading.Thread | None = None
        self._reaper_lock = threading.Lock()

    def note_start(self) -> None:
        with self._reaper_lock:
            if self._reaper is None:
                self._reaper = threading.Thread(
                    target=self._reap_forever, name="gateway-sandbox-reaper", daemon=True
                )
                self._reaper.start()
        self._wake.set()

    def _reap_forever(self) -> None:
        interval = min(self._settings.idle_fresh, self._settings.idle_warm) / 4
        while not self.closed:
            self._wake.wait(interval)
            self._wake.clear()
            self.reap()

    def reap(self) -> None:
        settings = self._settings
        running = [entry for entry in self.entries if entry.group.is_running]
        surplus = len(running) - settings.idle_groups
        for entry in sorted(running, key=lambda entry: entry.group.last_used):
            group = entry.group
            patience = settings.idle_warm if group.has_memory else settings.idle_fresh
            expired = time.monotonic() - group.last_used > patience
            if not self.closed and (expired or (surplus > 0 and not group.has_memory)):
                surplus -= group.reap(keep_memory=bool(entry.runners))
        if self.lock.acquire(blocking=False):
            self.entries = [e for e in self.entries if e.runners or e.group.is_running]
            self.lock.release()

    def close(self) -> None:
        self.closed = True
        self._wake.set()
        for entry in self.entries:
            entry.group.ask_to_close()
        for entry in self.entries:
            entry.group.stop()
        if self._reaper and self._reaper is not threading.current_thread():
            self._reaper.join()

    def disown(self) -> None:
        self._begin()
        for entry in self.entries:
            entry.group.disown()


_fleets: weakref.WeakSet[_Fleet] = weakref.WeakSet()


def _disown_all() -> None:
    for fleet in list(_fleets):
        fleet.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


class Sandbox:
    """No worker can read or write `hidden`, and none can write `read_only`."""

    def __init__(self, *, hidden: Sequence[Path], read_only: Sequence[Path]) -> None:
        self._hidden = [os.path.realpath(path) for path in hidden]
        self._read_only = [*map(os.path.realpath, read_only), *layout.own_python()]
        self._working_folder = os.getcwd()
        self._settings = tuning.current
        self._fleet = _Fleet(self._settings)
        self._sharing = Sharing()
        self._current: list[_Entry] = []
        self._close = weakref.finalize(self, self._fleet.close)

    def close(self) -> None:
        self._close()

    def prepare(self, tools: Sequence[ConfinedTool]) -> dict[str, Runner]:
        """Snapshot the tools and try loading them. If this raises, earlier runners still work."""
        by_grants: dict[SandboxPermissions, list[ConfinedTool]] = {}
        for tool in tools:
            grants = _resolved(tool.grants)
            by_grants.setdefault(grants, []).append(dataclasses.replace(tool, grants=grants))
        with self._fleet.lock:
            if self._fleet.closed:
                raise SandboxError("The sandbox has been closed.")
            kept = {
                grants: entry
                for entry in self._fleet.entries
                if (grants := entry.tools[0].grants) in by_grants
                and entry.serves(by_grants[grants])
            }
            made = self._make([group for key, group in by_grants.items() if key not in kept], tools)
            self._note_replaced(made)
            self._current = [*kept.values(), *made]
            self._find_shared_variables()
            wanted = {(tool.name, grants) for grants, group in by_grants.items() for tool in group}
            return {
                tool.name: self._runner(entry, index)
                for entry in self._current
                for index, tool in enumerate(entry.tools)
                if (tool.name, tool.grants) in wanted
            }

    def launch(
        self,
        command: Sequence[str],
        grants: SandboxPermissions,
        folder: str,
        search_first: Sequence[str],
        on_output: Callable[[bytes], object],
    ) -> Program:
        """Start a program in `folder`, with `search_first` at the head of its PATH.

        Unlike a tool, it can't read the project's code. The caller must end it.
        """
        grants = dataclasses.replace(_resolved(grants), mode="warm")
        backend = choose_backend(grants, self._settings)
        files = layout.Layout(self._hidden, self._read_only, folder, project_code=False)
        scratch_parent = layout.scratch_parent({*grants.read, *grants.write})
        plan = self._plan(grants, backend, b"", files, scratch_parent)
        env = {**plan.env, "PATH": os.pathsep.join([*search_first, plan.env["PATH"]])}
        plan = dataclasses.replace(plan, command=tuple(command), working_folder=folder, env=env)
        judge = PathJudge(plan.access, self._hidden, self._read_only, folder)
        group = Group(plan, judge, lambda: None)
        program = Program(group, self._settings.import_timeout, on_output)
        program.isolation = backend.isolation(grants, group.brokered)
        if grants.network and backend.method != "none" and not group.brokered:
            program.end()
            raise SandboxError(f"it has {_NO_NETWORK_GRANTS}")
        return program

    def _make(
        self, groups: Sequence[Sequence[ConfinedTool]], everyone: Sequence[ConfinedTool]
    ) -> list[_Entry]:
        if not groups:
            return []
        backends = [choose_backend(tools[0].grants, self._settings) for tools in groups]
        scripts = unimportable(layout.users_modules())
        snapshots = [take_snapshot(tools, tools[0].grants, scripts) for tools in groups]
        late = {name for snapshot in snapshots for name in snapshot.late_imports}
        files = layout.Layout(self._hidden, self._read_only, self._working_folder, late)
        granted = {path for tool in everyone for path in (*tool.grants.read, *tool.grants.write)}
        scratch_parent = layout.scratch_parent(granted)
        made = [
            self._entry(tools, backend, snapshot, files, scratch_parent)
            for tools, backend, snapshot in zip(groups, backends, snapshots, strict=True)
        ]
        self._fleet.entries = [*self._fleet.entries, *made]
        tried: dict[object, Group] = {}
        try:
            for number, entry in enumerate(made):
                grants = entry.tools[0].grants
                # A long policy does not wait for the same imports to be tried again and again.
                likeness = (entry.snapshot.imports, grants.env, grants.setup, grants.confine)
                if number < _ALWAYS_TRIED or likeness not in tried:
                    self._try_out(entry)
                    tried[likeness] = entry.group
                self._check_network(entry, tried[likeness])
                values = tried[likeness].imported_values
                entry.imported_differently = [copy.unlike(values) for copy in entry.host_copies]
        except BaseException:
            self._fleet.entries = [entry for entry in self._fleet.entries if entry not in made]
            for entry in made:
                entry.group.stop()
            raise
        return made

    def _entry(
        self,
        tools: Sequence[ConfinedTool],
        backend: Backend,
        snapshot: Snapshot,
        files: layout.Layout,
        scratch_parent: str,
    ) -> _Entry:
        plan = self._plan(tools[0].grants, backend, snapshot.data, files, scratch_parent)
        unwritable = (*self._read_only, *files.searched)
        judge = PathJudge(plan.access, self._hidden, unwritable, self._working_folder)
        group = Group(plan, judge, self._fleet.note_start)
        return _Entry(tools, backend, snapshot, group, [*map(HostCopy, snapshot.bindings)])

    def _plan(
        self,
        grants: SandboxPermissions,
        backend: Backend,
        snapshot: bytes,
        files: layout.Layout,
        scratch_parent: str,
    ) -> Plan:
        access = files.access(grants)
        return Plan(
            grants=grants,
            method=backend.method,
            rights=backend.rights,
            filters=backend.filters,
            access=access,
            env=layout.environment(grants, access),
            imports=files.imports,
            snapshot=snapshot,
            scratch_parent=scratch_parent,
            working_folder=self._working_folder,
            addresses=self._settings.addresses,
            import_in_worker=grants.mode == "warm",
        )

    def _try_out(self, entry: _Entry) -> None:
        try:
            entry.group.try_out(self._settings.import_timeout)
        except NotReady as error:
            names = ", ".join(f"`{tool.name}`" for tool in entry.tools[:5])
            others = " and others" if len(entry.tools) > 5 else ""
            raise SandboxError(f"{names}{others} can't start: {error}. {CHOICES}") from None

    def _check_network(self, entry: _Entry, tried: Group) -> None:
        entry.group.brokered = tried.brokered
        if entry.tools[0].grants.network and entry.backend.method != "none" and not tried.brokered:
            raise SandboxError(f"`{entry.tools[0].name}` has {_NO_NETWORK_GRANTS}")

    def _note_replaced(self, made: Sequence[_Entry]) -> None:
        remembering = {
            tool.name for entry in self._current if entry.group.has_memory for tool in entry.tools
        }
        for entry in made:
            if remembering & _names(entry.tools):
                entry.group.lost_memory = "its code or its grants were changed"

    def _find_shared_variables(self) -> None:
        reached = [
            {part for tool in entry.snapshot.bindings for binding in tool for part in binding.parts}
            for entry in self._current
        ]
        groups = Counter(part for parts in reached for part in parts)
        self._sharing.parts = {
            part
            for entry, parts in zip(self._current, reached, strict=True)
            if entry.tools[0].grants.mode == "warm"
            for part in parts
            if groups[part] > 1
        }
        current = [entry.group for entry in self._current]
        writers = list(self._sharing.writers.items())
        self._sharing.writers = {part: writer for part, writer in writers if writer[0] in current}

    def _runner(self, entry: _Entry, index: int) -> SandboxRunner:
        tool = entry.tools[index]
        runner = SandboxRunner(
            name=tool.name,
            index=index,
            isolation=entry.backend.isolation(tool.grants, entry.group.brokered),
            group=entry.group,
            snapshot=entry.snapshot,
            host_copy=entry.host_copies[index],
            imported_differently=entry.imported_differently[index],
            sharing=self._sharing,
            owner=self,
        )
        entry.runners.add(runner)
        return runner


def _names(tools: Sequence[ConfinedTool]) -> set[str]:
    return {tool.name for tool in tools}


def _resolved(grants: SandboxPermissions) -> SandboxPermissions:
    read, write = (
        tuple(sorted(set(map(os.path.realpath, paths)))) for paths in (grants.read, grants.write)
    )
    network, env = tuple(sorted(grants.network)), tuple(sorted(grants.env))
    return dataclasses.replace(grants, read=read, write=write, network=network, env=env)
