"""What a gateway must close: the store, the sandbox and MCP servers. Each is opened on use."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.base.caller import Event
from gateway.base.forks import on_fork
from gateway.base.running import Runner
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.model import PolicyFile
from gateway.runtime import searching
from gateway.runtime.host import HostRunner
from gateway.runtime.retention import RetentionJob
from gateway.sandbox.permissions import ConfinedTool
from gateway.store import Store, StoreLocation, store_files

if TYPE_CHECKING:
    from gateway.mcp.upstream import Proxying, Upstreams
    from gateway.sandbox import Sandbox

_SETTLING_SECONDS = 2.0


class Resources:
    def __init__(
        self, location: StoreLocation, open_store: Callable[[], Store], proxying: Proxying | None
    ) -> None:
        """No tool may reach `location`, even if `open_store` opens a scratch store in its place."""
        self.location, self._open_store, self._proxying = location, open_store, proxying
        self.upstreams: Upstreams | None = None
        self._sandbox: Sandbox | None = None
        self._store: Store | None = None
        self._retention: RetentionJob | None = None
        # The calls that this process has admitted and not settled. Each event is set at the end.
        self.running: dict[str, Event] = {}
        on_fork(self, lambda resources: resources.running.clear())

    def opened_store(self) -> Store:
        if self._store is None:
            self._store = self._open_store()
        return self._store

    def follow_retention(self, policy: Policy) -> None:
        self._retention = self._retention or RetentionJob(self.opened_store(), policy.name)
        self._retention.follow(policy.file.retention)

    def needs_upstreams(self, file: PolicyFile) -> bool:
        return bool(self.upstreams or self._proxying or any(one.mcp for one in file.sources))

    def started_upstreams(self, rebuild: Callable[[], None], policy_path: str | None) -> Upstreams:
        if self.upstreams is None:
            from gateway.mcp.upstream import Upstreams

            sandbox = partial(self._started_sandbox, policy_path)
            self.upstreams = Upstreams(self.opened_store(), sandbox, rebuild, self._proxying)
        return self.upstreams

    def runners_for(
        self, policy: Policy, tools: Iterable[ToolPolicy], policy_path: str | None
    ) -> dict[str, Runner]:
        runners: dict[str, Runner] = {}
        confined = []
        for entry in tools:
            tool, handler = entry.tool, searching.handler_of(policy, entry)
            if entry.grants is None:
                runners[entry.name] = tool.runner or HostRunner(handler)
            else:
                types = tool.signature.types if tool.signature else ()
                confined.append(ConfinedTool(entry.name, handler, entry.grants, types))
        if confined:
            runners |= self._started_sandbox(policy_path).prepare(confined)
        return runners

    def close(self) -> None:
        for part in (self._retention, self.upstreams, self._sandbox):
            if part is not None:
                part.close()
        # The calls whose workers have just ended still have their outcomes to record.
        give_up = time.monotonic() + _SETTLING_SECONDS
        while self.running and time.monotonic() < give_up:
            time.sleep(0.01)
        if self._store is not None:
            self._store.close()

    def _started_sandbox(self, policy_path: str | None) -> Sandbox:
        if self._sandbox is None:
            from gateway.sandbox import Sandbox

            read_only = [Path(policy_path)] if policy_path else []
            self._sandbox = Sandbox(hidden=store_files(self.location), read_only=read_only)
        return self._sandbox
