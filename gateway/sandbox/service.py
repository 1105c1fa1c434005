"""The sandbox's entry point. It turns tools into runners, and launches programs."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from gateway.base.errors import SandboxError
from gateway.base.running import Runner
from gateway.sandbox import config as sandbox_config
from gateway.sandbox import layout
from gateway.sandbox.backend import CHOICES, Backend, choose_backend
from gateway.sandbox.config import SandboxConfig
from gateway.sandbox.denials import DenialExplainer
from gateway.sandbox.folders import make_private_folder
from gateway.sandbox.permissions import ConfinedTool, SandboxPermissions
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.program import Program
from gateway.sandbox.registry import PoolEntry, PoolRegistry
from gateway.sandbox.runner import SandboxRunner, SharedVariables
from gateway.sandbox.snapshot import Snapshot, take_snapshot, unimportable
from gateway.sandbox.staleness import HostVariables
from gateway.sandbox.startup import NotReady

# Beyond this many pools, one is test-loaded only if its imports or settings are new.
_ALWAYS_TESTED = 8
_NO_NETWORK_GRANTS = (
    "a `network` grant, which can't be enforced here: it needs a seccomp listener, and macOS, some "
    f"WSL2 kernels and some containers give none. Run the gateway on Linux itself. {CHOICES}"
)


class Sandbox:
    """Owns all the confined processes of one gateway. It closes itself when it is dropped.

    No worker can read or write the paths in `hidden`, and none can write those in `read_only`.
    """

    def __init__(self, *, hidden: Sequence[Path], read_only: Sequence[Path]) -> None:
        self._hidden = [os.path.realpath(path) for path in hidden]
        self._read_only = [*map(os.path.realpath, read_only), *layout.python_paths()]
        self._working_folder = os.getcwd()
        self._settings = sandbox_config.settings
        self._registry = PoolRegistry(self._settings)
        self._sharing = SharedVariables()
        self._current: list[PoolEntry] = []
        self._finalizer = weakref.finalize(self, self._registry.close)

    def close(self) -> None:
        """End every process, and close the descriptors. Any thread may call this, at any time.

        In a forked child, only the processes that the child started are ended.
        """
        self._finalizer.detach()
        self._registry.close()

    def prepare(self, tools: Sequence[ConfinedTool]) -> dict[str, Runner]:
        """Return a runner for each tool, by name. If this raises, earlier runners still work."""
        by_permissions: dict[SandboxPermissions, list[ConfinedTool]] = {}
        for tool in tools:
            permissions = _resolved(tool.permissions)
            by_permissions.setdefault(permissions, []).append(
                dataclasses.replace(tool, permissions=permissions)
            )
        with self._registry.lock:
            self._registry.check_open()
            kept = {
                permissions: entry
                for entry in self._registry.entries
                if (permissions := entry.permissions) in by_permissions
                and entry.serves(by_permissions[permissions])
            }
            created = self._create_pools(
                [group for key, group in by_permissions.items() if key not in kept], tools
            )
            self._note_replaced(created)
            self._current = [*kept.values(), *created]
            self._find_shared_variables()
            wanted = {
                (tool.name, permissions)
                for permissions, group in by_permissions.items()
                for tool in group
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

        Unlike a tool, the program can't read the project's code. This method blocks. The program
        runs until it is ended or the sandbox is closed.
        """
        permissions = dataclasses.replace(_resolved(permissions), mode="warm")
        backend = choose_backend(permissions, self._settings)
        files = layout.Layout(self._hidden, self._read_only, folder, project_code=False)
        scratch_parent = layout.scratch_parent(permissions.named_paths)
        config = self._config(permissions, backend, b"", files, scratch_parent)
        env = {**config.env, "PATH": os.pathsep.join([*search_first, config.env["PATH"]])}
        config = dataclasses.replace(config, command=tuple(command), working_folder=folder, env=env)
        explainer = DenialExplainer(config.access, self._hidden, self._read_only, folder)
        pool = WorkerPool(config, explainer, lambda: True)
        program = Program(pool, self._settings.import_timeout, on_output)
        self._registry.add_program(program)
        program.isolation = backend.isolation(permissions, pool.brokered)
        if permissions.network and backend.method != "none" and not pool.brokered:
            program.end()
            raise SandboxError(f"it has {_NO_NETWORK_GRANTS}")
        return program

    def _create_pools(
        self, groups: Sequence[Sequence[ConfinedTool]], all_tools: Sequence[ConfinedTool]
    ) -> list[PoolEntry]:
        if not groups:
            return []
        backends = [choose_backend(tools[0].permissions, self._settings) for tools in groups]
        _make_template_roots(all_tools)
        scripts = unimportable(layout.users_modules())
        snapshots = [take_snapshot(tools, tools[0].permissions, scripts) for tools in groups]
        late = {name for snapshot in snapshots for name in snapshot.late_imports}
        files = layout.Layout(self._hidden, self._read_only, self._working_folder, late)
        granted = {path for tool in all_tools for path in tool.permissions.named_paths}
        scratch_parent = layout.scratch_parent(granted)
        created = [
            self._entry(tools, backend, snapshot, files, scratch_parent)
            for tools, backend, snapshot in zip(groups, backends, snapshots, strict=True)
        ]
        tested: dict[object, WorkerPool] = {}
        try:
            self._registry.add_pools(created)
            for number, entry in enumerate(created):
                permissions = entry.permissions
                load_key = (
                    entry.snapshot.imports,
                    permissions.env,
                    permissions.setup,
                    permissions.confine,
                )
                if number < _ALWAYS_TESTED or load_key not in tested:
                    self._test_load(entry)
                    tested[load_key] = entry.pool
                self._check_network(entry, tested[load_key])
                values = tested[load_key].imported_values
                entry.imported_differently = [
                    variables.differing_from(values) for variables in entry.host_variables
                ]
        except BaseException:
            self._registry.entries = [
                entry for entry in self._registry.entries if entry not in created
            ]
            for entry in created:
                entry.pool.close()
            raise
        return created

    def _entry(
        self,
        tools: Sequence[ConfinedTool],
        backend: Backend,
        snapshot: Snapshot,
        files: layout.Layout,
        scratch_parent: str,
    ) -> PoolEntry:
        config = self._config(tools[0].permissions, backend, snapshot.data, files, scratch_parent)
        unwritable = (*self._read_only, *files.searched)
        roots = [template.root for template in config.permissions.templates]
        explainer = DenialExplainer(
            config.access, self._hidden, unwritable, self._working_folder, roots
        )
        pool = WorkerPool(config, explainer, self._registry.wake_reaper)
        return PoolEntry(tools, backend, snapshot, pool, [*map(HostVariables, snapshot.bindings)])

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
            idle_workers=self._settings.idle_workers,
            import_in_worker=permissions.mode == "warm",
        )

    def _test_load(self, entry: PoolEntry) -> None:
        try:
            entry.pool.test_load(self._settings.import_timeout)
        except NotReady as error:
            names = ", ".join(f"`{tool.name}`" for tool in entry.tools[:5])
            others = " and others" if len(entry.tools) > 5 else ""
            raise SandboxError(f"{names}{others} can't start: {error}. {CHOICES}") from None

    def _check_network(self, entry: PoolEntry, tested: WorkerPool) -> None:
        entry.pool.brokered = tested.brokered
        if entry.permissions.network and entry.backend.method != "none" and not tested.brokered:
            raise SandboxError(f"`{entry.tools[0].name}` has {_NO_NETWORK_GRANTS}")

    def _note_replaced(self, created: Sequence[PoolEntry]) -> None:
        with_memory = {
            tool.name: entry.pool.paths_with_memory()
            for entry in self._current
            for tool in entry.tools
        }
        for entry in created:
            lost = (paths for tool in entry.tools for paths in with_memory.get(tool.name, ()))
            entry.pool.lost_memory = dict.fromkeys(lost, "its code or its grants were changed")

    def _find_shared_variables(self) -> None:
        """Find the variables of warm pools that another pool has its own copy of."""
        reached = [
            {part for tool in entry.snapshot.bindings for binding in tool for part in binding.parts}
            for entry in self._current
        ]
        pools = Counter(part for parts in reached for part in parts)
        self._sharing.parts = {
            part
            for entry, parts in zip(self._current, reached, strict=True)
            if entry.permissions.mode == "warm"
            for part in parts
            if pools[part] > 1
        }
        current = [entry.pool for entry in self._current]
        writers = list(self._sharing.writers.items())
        self._sharing.writers = {part: writer for part, writer in writers if writer[0] in current}

    def _runner(self, entry: PoolEntry, index: int) -> SandboxRunner:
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


def _make_template_roots(tools: Sequence[ConfinedTool]) -> None:
    for root in {t.root for tool in tools for t in tool.permissions.templates if t.writable}:
        try:
            make_private_folder(root)
        except OSError as error:
            raise SandboxError(f"The folder {root} can't be made: {error.strerror}.") from None


def _resolved(permissions: SandboxPermissions) -> SandboxPermissions:
    """Resolve links and sort the entries, so that equivalent permissions compare equal."""
    read, write = (
        tuple(sorted(set(map(os.path.realpath, paths))))
        for paths in (permissions.read, permissions.write)
    )
    network, env = tuple(sorted(permissions.network)), tuple(sorted(permissions.env))
    return dataclasses.replace(permissions, read=read, write=write, network=network, env=env)
