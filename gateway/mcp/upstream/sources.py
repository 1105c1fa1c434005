"""Starts a policy's MCP servers, and turns what they offer into pinned tools."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gateway.base import diagnostics, threads
from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import GatewayError, PolicyError, StoreError, needs_extra
from gateway.base.jsonvalue import load
from gateway.base.masking import Masker
from gateway.base.running import Runner
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError
from gateway.mcp.upstream import catalog
from gateway.mcp.upstream.connection import ClientOptions
from gateway.mcp.upstream.install import servers_folder
from gateway.mcp.upstream.process import Process, ServerLog, UnconfinedProcess
from gateway.mcp.upstream.runners import ToolRunner
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.spec import Declared, ServerSpec, declared, resolve
from gateway.mcp.upstream.stdio import StdioTransport
from gateway.mcp.upstream.transport import ConnectionLost, Deliver, Downstream, Transport
from gateway.mcp.waiting import Abandoned, start_job
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import Protected
from gateway.store import Store, locate
from gateway.store.pins import INSTRUCTIONS, Change, Pins
from gateway.tooling.tool import Tool

if TYPE_CHECKING:
    from gateway.sandbox import Sandbox

_PIN_POLL = 0.25
_CLOSE_TIMEOUT = 5.0


@dataclass(frozen=True)
class Proxying:
    """What the proxy knows before its servers start."""

    command: Sequence[str] = ()  # a server named on the command line
    version: str | None = None  # the protocol version of the only client
    capabilities: Message | None = None
    shared: bool = False  # the clients must not hear of each other's calls


class ServedTool(Tool):
    """A server's tool. The whole definition is kept, for the proxy to pass on."""

    def __init__(self, definition: Message, runner: Runner, confinement: str) -> None:
        known = {key: definition.get(key) for key in ("name", "description", "inputSchema")}
        if type(known["description"]) is not str:
            del known["description"]
        if type(known["inputSchema"]) is not dict:
            del known["inputSchema"]
        super().__init__(known, _runs_elsewhere)
        self.definition, self.runner, self.confinement = definition, runner, confinement


def _runs_elsewhere(**arguments: Any) -> None:
    raise RuntimeError("An MCP server's tool is run by its runner.")


class Clients(Downstream, Protocol):
    def policy_changed(self) -> None:
        """Take note of a new policy, without waiting. Any thread may call this."""


class _Offering(NamedTuple):
    """What the servers offer besides tools, and the changes that wait for a person."""

    catalog: catalog.Catalog
    instructions: str
    held: Sequence[Change]


class Upstreams:
    """All of a policy's servers. The runtime calls `tools` and `settle` under its own lock."""

    def __init__(
        self,
        store: Store,
        sandbox: Callable[[], Sandbox],
        changed: Callable[[], None],
        proxying: Proxying | None = None,
    ) -> None:
        self.secrets: Sequence[str] = ()
        self.clients: Clients | None = None
        self._store, self._sandbox, self._changed = store, sandbox, changed
        self._proxying = proxying
        self._pins = Pins(store)
        self._servers: dict[ServerSpec, Server] = {}
        self._offering = self._proposed = _Offering(catalog.Catalog(()), "", ())
        self._closed = self._watching_pins = False
        self._pin_watcher = Caller()
        usual = store.place == locate(None) and not os.environ.get("GATEWAY_STORE")
        self.store_option = "" if usual else f" --store {shlex.quote(str(store.place))}"

    @property
    def catalog(self) -> catalog.Catalog:
        return self._offering.catalog

    @property
    def instructions(self) -> str:
        return self._offering.instructions

    def tools(self, document: Document, file: PolicyFile, protected: Protected) -> Sequence[Tool]:
        """Start the servers that are not running, and return all tools. Raises PolicyError."""
        specs = self._specs(document, file, protected)
        self.secrets = list({*self.secrets, *(secret for s in specs for secret in s.secrets)})
        self._start({spec: specs[spec] for spec in specs if spec not in self._servers}, document)
        servers = [self._servers[spec] for spec in specs]
        tools: dict[str, Tool] = {}
        held: list[Change] = []
        instructions = []
        for server in servers:
            definitions, text = server.definitions, server.instructions
            names = {server.spec.prefix + name for name in definitions}
            if clashes := names & tools.keys() & file.tools.keys():
                message = f"Another server also has a tool `{min(clashes)}`."
                fix = "Give one of them a `prefix`."
                raise PolicyError(document.problem(specs[server.spec].place, message, fix))
            changes = self._compare(file, server.spec, definitions, text)
            held += changes.values()
            instructions.append(load(c.accepted) if (c := changes.get(INSTRUCTIONS)) else text)
            for tool in self._tools_of(server, definitions, changes, file):
                tools.setdefault(tool.name, tool)
        combined = catalog.Catalog(servers)
        self._proposed = _Offering(combined, "\n\n".join(filter(None, instructions)), held)
        where = "".join(spec.confinement for spec in specs)
        for method, definition in catalog.DEFINITIONS.items() if servers else ():
            runner = catalog.CatalogRunner(combined, method, _is_read(file, method))
            tools[method] = ServedTool(definition, runner, where)
        return list(tools.values())

    def settle(self) -> None:
        """Put in force what `tools` last returned, and end the servers that it does not use."""
        earlier, self._offering = self._offering, self._proposed
        for spec, server in list(self._servers.items()):
            if server not in self.catalog.servers:
                self._servers.pop(spec).close()
        for change in self._offering.held:
            if change not in earlier.held:
                diagnostics.warning("mcp_change_held", "{reason}", reason=self._why_held(change))
        self._start_watching_pins()
        if self.clients:
            self.clients.policy_changed()

    async def refresh(self, caller: Caller) -> None:
        """Look for changed definitions that the servers did not announce."""
        self._start_watching_pins()
        for server in self.catalog.servers:
            await server.refresh(caller)

    def close(self) -> None:
        """End every server. Any thread may call this, any number of times.

        A finalizer may call this on a thread that the closing has to wait for. So the servers are
        closed on other threads, and the wait for those threads has a limit.
        """
        self._closed = True
        self._pin_watcher.cancel()
        servers, ended = list(self._servers.values()), threading.Semaphore(0)
        for server in servers:
            threads.start_or_run(server.close, lambda *_: ended.release())
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for _ in servers:
            ended.acquire(timeout=max(deadline - time.monotonic(), 0))

    def redefined(self) -> None:
        try:
            if not self._closed:
                self._changed()
        except GatewayError as error:
            message = "A server's changed tools were not taken on: {error}"
            diagnostics.error("mcp_tools_not_updated", message, error=error)

    def notify(self, message: Message) -> None:
        if self.clients:
            self.clients.notify(message)

    async def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        if self.clients is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, "No client is connected.")
        return await self.clients.ask(requests, deadline, caller)

    def _specs(
        self, document: Document, file: PolicyFile, protected: Protected
    ) -> dict[ServerSpec, Declared]:
        specs: dict[ServerSpec, Declared] = {}
        for source in declared(document, file, self._proxying.command if self._proxying else ()):
            spec = resolve(source, document, file, protected, servers_folder(self._store.place))
            if any(spec.name == other.name for other in specs):
                message = f"Two servers go by the name `{spec.name}`."
                raise PolicyError(document.problem(source.place, message, "Give one a `name`."))
            specs[spec] = source
        return specs

    def _start(self, specs: Mapping[ServerSpec, Declared], document: Document) -> None:
        """Start the servers at the same time. Raises PolicyError."""
        sandbox = self._sandbox() if any(spec.permissions for spec in specs) else None
        faults: dict[ServerSpec, tuple[str, str] | None] = {}

        async def start(spec: ServerSpec) -> None:
            faults[spec] = await self._start_one(spec, sandbox)

        run_blocking(Caller().gather([partial(start, spec) for spec in specs]))
        if problems := [
            document.problem(source.place, *fault)
            for spec, source in specs.items()
            if (fault := faults[spec])
        ]:
            raise PolicyError(*problems)

    async def _start_one(self, spec: ServerSpec, sandbox: Sandbox | None) -> tuple[str, str] | None:
        """Start a server. If that fails, return what went wrong and the fix."""
        # A server's log is masked a line at a time.
        lines = (line.strip() for secret in self.secrets for line in secret.splitlines())
        masker = Masker({*self.secrets, *lines})
        diagnostics.hide_secrets_of(masker)
        log = ServerLog(spec.name, masker, shown=self._proxying is not None)
        latest: list[Transport] = []

        def open_transport(deliver: Deliver) -> Transport:
            latest[:] = [self._open_transport(spec, sandbox, log, deliver)]
            return latest[0]

        server = Server(spec, self._client_options(spec), open_transport, self)
        try:
            await server.start(Caller())
        except (ConnectionLost, Abandoned) as error:
            server.close()
            why = str(error) or f"it did not answer within {spec.start_timeout:g} s"
            said = list(log.last_lines)
            fixes = [f"It last said: {' | '.join(said[-6:])}"] if said else []
            for blocked in latest[0].refusals("\n".join(said))[:5] if latest else ():
                allow = f" (to allow that: `sandbox: {{{blocked.grant}}}`)" if blocked.grant else ""
                fixes.append(f"The sandbox did not let it {blocked.tried}{allow}.")
            fault = masker.text(f"The MCP server `{spec.name}` did not start: {why}.")
            return fault, " ".join(fixes)
        self._servers[spec] = server
        if self._closed:
            server.close()
        return None

    def _open_transport(
        self, spec: ServerSpec, sandbox: Sandbox | None, log: ServerLog, deliver: Deliver
    ) -> Transport:
        try:
            if spec.url:
                from gateway.mcp.upstream.http import HttpTransport

                return HttpTransport(spec.url, dict(spec.headers), deliver)
            process = _launch(spec, sandbox, log)
            return StdioTransport(process, log, deliver, read_on_loop=self._proxying is not None)
        except ImportError:
            raise ConnectionLost(f"it {needs_extra('mcp-http')}") from None
        except (OSError, GatewayError, RuntimeError) as error:  # RuntimeError: no thread is left
            raise ConnectionLost(str(error).rstrip(".")) from None

    def _client_options(self, spec: ServerSpec) -> ClientOptions:
        proxying = self._proxying or Proxying(capabilities={})
        offered = proxying.capabilities
        if offered is None:
            offered = {"elicitation": {}, "sampling": {}, "roots": {"listChanged": True}}
        return ClientOptions(
            spec.version or proxying.version or protocol.STATELESS_VERSION,
            spec.may_request,
            {name: offered[name] for name in spec.may_request if name in offered},
            proxying.shared,
        )

    def _compare(
        self,
        file: PolicyFile,
        spec: ServerSpec,
        definitions: Mapping[str, Message],
        instructions: str,
    ) -> dict[str, Change]:
        named = {spec.prefix + name: definition for name, definition in definitions.items()}
        listed: Message = {name: named[name] for name in named if name in file.tools}
        masked = Masker(spec.secrets).for_model(listed | {INSTRUCTIONS: instructions})
        return {change.tool: change for change in self._pins.compare(file.name, spec.name, masked)}

    def _tools_of(
        self,
        server: Server,
        definitions: Mapping[str, Message],
        changes: Mapping[str, Change],
        file: PolicyFile,
    ) -> Iterator[Tool]:
        for definition in definitions.values():
            name = server.spec.prefix + definition["name"]
            change = changes.get(name) if name != INSTRUCTIONS else None
            # The policy's rules are checked against what a person accepted.
            shown = load(change.accepted) if change else definition
            if name not in file.tools:
                shown = {}  # only the name is used, so a fault in the definition does not matter
            runner = ToolRunner(server, definition, _is_read(file, name))
            tool = ServedTool(shown | {"name": name}, runner, server.spec.confinement)
            tool.held = self._why_held(change) if change else None
            yield tool

    def _why_held(self, change: Change) -> str:
        what = "its instructions" if change.tool == INSTRUCTIONS else f"the tool `{change.tool}`"
        return (
            f"The server `{change.source}` has changed {what}. The change is held until a person "
            f"accepts it with `gateway mcp review{self.store_option}`."
        )

    def _start_watching_pins(self) -> None:
        if self._offering.held and not self._watching_pins:
            self._watching_pins = start_job(self._watch_pins, self._pin_watcher)

    async def _watch_pins(self, caller: Caller) -> None:
        """Poll the store, because a person accepts a change in another process."""
        tried: set[Change] = set()
        while not caller.cancelled:
            with contextlib.suppress(StoreError):
                accepted = set(filter(self._pins.is_accepted, self._offering.held))
                if accepted - tried:
                    self.redefined()
                tried = accepted
            await caller.sleep(_PIN_POLL)


def _launch(spec: ServerSpec, sandbox: Sandbox | None, log: ServerLog) -> Process:
    if spec.permissions and sandbox:
        return sandbox.launch(
            spec.command, spec.permissions, spec.folder, spec.search_first, log.feed
        )
    path = os.pathsep.join([*spec.search_first, os.environ.get("PATH", os.defpath)])
    return UnconfinedProcess(spec.command, spec.folder, {**os.environ, "PATH": path}, log)


def _is_read(file: PolicyFile, name: str) -> bool:
    return name in file.tools and file.tools[name].effect == "read"
