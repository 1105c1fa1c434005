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
from gateway.sandbox import config as sandbox_config
from gateway.sandbox import layout
from gateway.sandbox.backend import CHOICES, Backend, choose_backend
from gateway.sandbox.config import SandboxConfig, Settings
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.program import Program
from gateway.sandbox.runner import SandboxRunner, SharedVariables
from gateway.sandbox.snapshot import Snapshot, take_snapshot, unimportable
from gateway.sandbox.staleness import HostVariables
from gateway.sandbox.startup import NotReady

if TYPE_CHECKING:
    from gateway.sandbox.variables import Binding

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
    pool: WorkerPool
    host_variables: list[HostVariables]
    imported_differently: list[list[Binding]] = field(default_factory=list)
    runners: weakref.WeakSet[SandboxRunner] = field(default_factory=weakref.WeakSet)

    def serves(self, tools: Sequence[ConfinedTool]) -> bool:
        if tools[0].permissions != self.tools[0].permissions:
            return False
        mine = {tool.name: tool.handler for tool in self.tools}
        if any(mine.get(tool.name) != tool.handler for tool in tools):
            return False
        # With no memory to keep, a new snapshot brings the host's changes in.
        return self.pool.has_memory or not any(copy.changed() for copy in self.host_variables)


class _Registry:
    """Every group of one Sandbox. It does not refer to the Sandbox, which can so be collected."""

    def __init__(self, settings: Settings) -> None:
        self.entries: list[_Entry] = []
        self.closed = False
        self._settings = settings
        self._begin()
        _registries.add(self)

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
        running = [entry for entry in self.entries if entry.pool.is_running]
        surplus = len(running) - settings.idle_pools
        for entry in sorted(running, key=lambda entry: entry.pool.last_used):
            pool = entry.pool
            idle_limit = settings.idle_warm if pool.has_memory else settings.idle_fresh
            expired = time.monotonic() - pool.last_used > idle_limit
            if not self.closed and (expired or (surplus > 0 and not pool.has_memory)):
                surplus -= pool.reap(keep_memory=bool(entry.runners))
        if self.lock.acquire(blocking=False):
            self.entries = [e for e in self.entries if e.runners or e.pool.is_running]
            self.lock.release()

    def close(self) -> None:
        self.closed = True
        self._wake.set()
        for entry in self.entries:
            entry.pool.ask_to_close()
        for entry in self.entries:
            entry.pool.stop()
        if self._reaper and self._reaper is not threading.current_thread():
            self._reaper.join()

    def reset_after_fork(self) -> None:
        self._begin()
        for entry in self.entries:
            entry.pool.reset_after_fork()


_registries: weakref.WeakSet[_Registry] = weakref.WeakSet()


def _disown_all() -> None:
    for registry in list(_registries):
        registry.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


class Sandbox:
    """No worker can read or write `hidden`, and none can write `read_only`."""

    def __init__(self, *, hidden: Sequence[Path], read_only: Sequence[Path]) -> None:
        self._hidden = [os.path.realpath(path) for path in hidden]
        self._read_only = [*map(os.path.realpath, read_only), *layout.python_paths()]
        self._working_folder = os.getcwd()
        self._settings = sandbox_config.settings
        self._registry = _Registry(self._settings)
        self._sharing = SharedVariables()
        self._current: list[_Entry] = []
        self._close = weakref.finalize(self, self._registry.close)

    def close(self) -> None:
        self._close()

    def prepare(self, tools: Sequence[ConfinedTool]) -> dict[str, Runner]:
        """Snapshot the tools and try loading them. If this raises, earlier runners still work."""
        by_permissions: dict[SandboxPermissions, list[ConfinedTool]] = {}
        for tool in tools:
            permissions = _resolved(tool.permissions)
            by_permissions.setdefault(permissions, []).append(
                dataclasses.replace(tool, permissions=permissions)
            )
        with self._registry.lock:
            if self._registry.closed:
                raise SandboxError("The sandbox has been closed.")
            kept = {
                permissions: entry
                for entry in self._registry.entries
                if (permissions := entry.tools[0].permissions) in by_permissions
                and entry.serves(by_permissions[permissions])
            }
            made = self._make(
                [pool for key, pool in by_permissions.items() if key not in kept], tools
            )
            self._note_replaced(made)
            self._current = [*kept.values(), *made]
            self._find_shared_variables()
            wanted = {
                (tool.name, permissions)
                for permissions, pool in by_permissions.items()
                for tool in pool
            }
            return {
                tool.name: self._runner(entry, index)
                for entry in self._current
                for index, tool in enumerate(entry.tools)
                if (tool.name, tool.permissions) in wanted
            }

    def launch(
        self,
        command: Sequence[str],
        permissions: SandboxPermissions,
        folder: str,
        search_first: Sequence[str],
        on_output: Callable[[bytes], object],
    ) -> Program:
        """Start a program in `folder`, with `search_first` at the head of its PATH.

        Unlike a tool, it can't read the project's code. The caller must end it.
        """
        permissions = dataclasses.replace(_resolved(permissions), mode="warm")
        backend = choose_backend(permissions, self._settings)
        files = layout.Layout(self._hidden, self._read_only, folder, project_code=False)
        scratch_parent = layout.scratch_parent({*permissions.read, *permissions.write})
        config = self._config(permissions, backend, b"", files, scratch_parent)
        env = {**config.env, "PATH": os.pathsep.join([*search_first, config.env["PATH"]])}
        config = dataclasses.replace(config, command=tuple(command), working_folder=folder, env=env)
        explainer = DenialExplainer(config.access, self._hidden, self._read_only, folder)
        pool = WorkerPool(config, explainer, lambda: None)
        program = Program(pool, self._settings.import_timeout, on_output)
        program.isolation = backend.isolation(permissions, pool.brokered)
        if permissions.network and backend.method != "none" and not pool.brokered:
            program.end()
            raise SandboxError(f"it has {_NO_NETWORK_GRANTS}")
        return program

    def _make(
        self, pools: Sequence[Sequence[ConfinedTool]], all_tools: Sequence[ConfinedTool]
    ) -> list[_Entry]:
        if not pools:
            return []
        backends = [choose_backend(tools[0].permissions, self._settings) for tools in pools]
        scripts = unimportable(layout.users_modules())
        snapshots = [take_snapshot(tools, tools[0].permissions, scripts) for tools in pools]
        late = {name for snapshot in snapshots for name in snapshot.late_imports}
        files = layout.Layout(self._hidden, self._read_only, self._working_folder, late)
        granted = {
            path for tool in all_tools for path in (*tool.permissions.read, *tool.permissions.write)
        }
        scratch_parent = layout.scratch_parent(granted)
        made = [
            self._entry(tools, backend, snapshot, files, scratch_parent)
            for tools, backend, snapshot in zip(pools, backends, snapshots, strict=True)
        ]
        self._registry.entries = [*self._registry.entries, *made]
        tried: dict[object, WorkerPool] = {}
        try:
            for number, entry in enumerate(made):
                permissions = entry.tools[0].permissions
                # A long policy does not wait for the same imports to be tried again and again.
                load_key = (
                    entry.snapshot.imports,
                    permissions.env,
                    permissions.setup,
                    permissions.confine,
                )
                if number < _ALWAYS_TRIED or load_key not in tried:
                    self._test_load(entry)
                    tried[load_key] = entry.pool
                self._check_network(entry, tried[load_key])
                values = tried[load_key].imported_values
                entry.imported_differently = [
                    copy.differing_from(values) for copy in entry.host_variables
                ]
        except BaseException:
            self._registry.entries = [
                entry for entry in self._registry.entries if entry not in made
            ]
            for entry in made:
                entry.pool.stop()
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
        config = self._config(tools[0].permissions, backend, snapshot.data, files, scratch_parent)
        unwritable = (*self._read_only, *files.searched)
        explainer = DenialExplainer(config.access, self._hidden, unwritable, self._working_folder)
        pool = WorkerPool(config, explainer, self._registry.note_start)
        return _Entry(tools, backend, snapshot, pool, [*map(HostVariables, snapshot.bindings)])

    def _config(
        self,
        permissions: SandboxPermissions,
        backend: Backend,
        snapshot: bytes,
        files: layout.Layout,
        scratch_parent: str,
    ) -> SandboxConfig:
        access = files.access(permissions)
        return SandboxConfig(
            permissions=permissions,
            method=backend.method,
            rights=backend.rights,
            filters=backend.filters,
            access=access,
            env=layout.environment(permissions, access),
            imports=files.imports,
            snapshot=snapshot,
            scratch_parent=scratch_parent,
            working_folder=self._working_folder,
            addresses=self._settings.addresses,
            import_in_worker=permissions.mode == "warm",
        )

    def _test_load(self, entry: _Entry) -> None:
        try:
            entry.pool.test_load(self._settings.import_timeout)
        except NotReady as error:
            names = ", ".join(f"`{tool.name}`" for tool in entry.tools[:5])
            others = " and others" if len(entry.tools) > 5 else ""
            raise SandboxError(f"{names}{others} can't start: {error}. {CHOICES}") from None

    def _check_network(self, entry: _Entry, tried: WorkerPool) -> None:
        entry.pool.brokered = tried.brokered
        if (
            entry.tools[0].permissions.network
            and entry.backend.method != "none"
            and not tried.brokered
        ):
            raise SandboxError(f"`{entry.tools[0].name}` has {_NO_NETWORK_GRANTS}")

    def _note_replaced(self, made: Sequence[_Entry]) -> None:
        remembering = {
            tool.name for entry in self._current if entry.pool.has_memory for tool in entry.tools
        }
        for entry in made:
            if remembering & _names(entry.tools):
                entry.pool.lost_memory = "its code or its grants were changed"

    def _find_shared_variables(self) -> None:
        reached = [
            {part for tool in entry.snapshot.bindings for binding in tool for part in binding.parts}
            for entry in self._current
        ]
        pools = Counter(part for parts in reached for part in parts)
        self._sharing.parts = {
            part
            for entry, parts in zip(self._current, reached, strict=True)
            if entry.tools[0].permissions.mode == "warm"
            for part in parts
            if pools[part] > 1
        }
        current = [entry.pool for entry in self._current]
        writers = list(self._sharing.writers.items())
        self._sharing.writers = {part: writer for part, writer in writers if writer[0] in current}

    def _runner(self, entry: _Entry, index: int) -> SandboxRunner:
        tool = entry.tools[index]
        runner = SandboxRunner(
            name=tool.name,
            index=index,
            isolation=entry.backend.isolation(tool.permissions, entry.pool.brokered),
            pool=entry.pool,
            snapshot=entry.snapshot,
            host_variables=entry.host_variables[index],
            imported_differently=entry.imported_differently[index],
            sharing=self._sharing,
            owner=self,
        )
        entry.runners.add(runner)
        return runner


def _names(tools: Sequence[ConfinedTool]) -> set[str]:
    return {tool.name for tool in tools}


def _resolved(permissions: SandboxPermissions) -> SandboxPermissions:
    read, write = (
        tuple(sorted(set(map(os.path.realpath, paths))))
        for paths in (permissions.read, permissions.write)
    )
    network, env = tuple(sorted(permissions.network)), tuple(sorted(permissions.env))
    return dataclasses.replace(permissions, read=read, write=write, network=network, env=env)
