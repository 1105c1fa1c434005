"""A policy's servers: starting them, and turning what they offer into pinned tools."""

from __future__ import annotations

import os
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gateway.base import diagnostics
from gateway.base.caller import Caller
from gateway.base.diagnostics import log
from gateway.base.errors import GatewayError, PolicyError, StoreError, needs_extra
from gateway.base.jsonvalue import load
from gateway.base.masking import Masker
from gateway.base.running import Runner
from gateway.mcp import protocol
from gateway.mcp.protocol import Message, RpcError
from gateway.mcp.upstream import catalog
from gateway.mcp.upstream.connection import ClientOptions
from gateway.mcp.upstream.install import servers_folder
from gateway.mcp.upstream.process import Output, Process, Unconfined
from gateway.mcp.upstream.runners import ToolRunner
from gateway.mcp.upstream.server import Server
from gateway.mcp.upstream.spec import Declared, ServerSpec, declared, resolve
from gateway.mcp.upstream.stdio import StdioTransport
from gateway.mcp.upstream.transport import (
    Abandoned,
    ConnectionLost,
    Deliver,
    Downstream,
    Proxying,
    Transport,
)
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import Protected
from gateway.store import Store, locate
from gateway.store.pins import INSTRUCTIONS, Change, Pins
from gateway.tooling.tool import Tool

if TYPE_CHECKING:
    from gateway.sandbox import Sandbox

_POLL = 0.25


class ServedTool(Tool):
    """It keeps its definition whole, for the proxy to pass on."""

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
        """It must not wait."""


class _Offering(NamedTuple):
    catalog: catalog.Catalog
    instructions: str
    held: Sequence[Change]


class Upstreams:
    """The engine calls `tools` and `settle` under its own lock."""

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
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None
        usual = store.place == locate(None) and not os.environ.get("GATEWAY_STORE")
        self.store_option = "" if usual else f" --store {shlex.quote(str(store.place))}"

    @property
    def catalog(self) -> catalog.Catalog:
        return self._offering.catalog

    @property
    def instructions(self) -> str:
        return self._offering.instructions

    def tools(self, document: Document, file: PolicyFile, protected: Protected) -> Sequence[Tool]:
        """Starts the servers that are not running. Raises PolicyError."""
        specs = self._specs(document, file, protected)
        self.secrets = list({*self.secrets, *(secret for s in specs for secret in s.secrets)})
        self._start({s: one for s, one in specs.items() if s not in self._servers}, document)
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
        shelf = catalog.Catalog(servers)
        self._proposed = _Offering(shelf, "\n\n".join(filter(None, instructions)), held)
        where = "".join(spec.confinement for spec in specs)
        for method, definition in catalog.DEFINITIONS.items() if servers else ():
            tools[method] = ServedTool(definition, catalog.CatalogRunner(shelf, method), where)
        return list(tools.values())

    def settle(self) -> None:
        """What `tools` last returned is now in force."""
        earlier, self._offering = self._offering, self._proposed
        for spec, server in list(self._servers.items()):
            if server not in self.catalog.servers:
                self._servers.pop(spec).close()
        for change in self._offering.held:
            if change not in earlier.held:
                log("warning", self._why_held(change))
        if self._offering.held and self._watcher is None:
            self._watcher = threading.Thread(target=self._watch_pins, name="gateway", daemon=True)
            self._watcher.start()
        if self.clients:
            self.clients.policy_changed()

    def close(self) -> None:
        self._closed.set()
        for server in list(self._servers.values()):
            server.close()

    def redefined(self) -> None:
        try:
            if not self._closed.is_set():
                self._changed()
        except GatewayError as error:
            log("error", f"A server's changed tools were not taken on: {error}")

    def notify(self, message: Message) -> None:
        if self.clients:
            self.clients.notify(message)

    def ask(
        self, requests: Mapping[str, Message], deadline: float, caller: Caller
    ) -> dict[str, Message]:
        if self.clients is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, "No client is connected.")
        return self.clients.ask(requests, deadline, caller)

    def _specs(
        self, document: Document, file: PolicyFile, protected: Protected
    ) -> dict[ServerSpec, Declared]:
        specs: dict[ServerSpec, Declared] = {}
        for one in declared(document, file, self._proxying.command if self._proxying else ()):
            spec = resolve(one, document, file, protected, servers_folder(self._store.place))
            if any(spec.name == other.name for other in specs):
                message = f"Two servers go by the name `{spec.name}`."
                raise PolicyError(document.problem(one.place, message, "Give one a `name`."))
            specs[spec] = one
        return specs

    def _start(self, specs: Mapping[ServerSpec, Declared], document: Document) -> None:
        if not specs:
            return
        sandbox = self._sandbox() if any(spec.grants for spec in specs) else None
        with ThreadPoolExecutor(len(specs)) as pool:
            faults = list(pool.map(lambda spec: self._start_one(spec, sandbox), specs))
        places = (one.place for one in specs.values())
        if problems := [document.problem(p, *f) for p, f in zip(places, faults, strict=True) if f]:
            raise PolicyError(*problems)

    def _start_one(self, spec: ServerSpec, sandbox: Sandbox | None) -> tuple[str, str] | None:
        """Returns what went wrong, and the fix."""
        # A server's log is masked a line at a time.
        lines = (line.strip() for secret in self.secrets for line in secret.splitlines())
        masker = Masker({*self.secrets, *lines})
        diagnostics.hide_secrets_of(masker)
        output = Output(spec.name, masker, shown=self._proxying is not None)
        latest: list[Transport] = []

        def open_link(deliver: Deliver) -> Transport:
            latest[:] = [_open_link(spec, sandbox, output, deliver)]
            return latest[0]

        server = Server(spec, self._terms(spec), open_link, self)
        try:
            server.start()
        except (ConnectionLost, Abandoned) as error:
            server.close()
            why = str(error) or f"it did not answer within {spec.start_timeout:g} s"
            said = list(output.last_lines)
            fixes = [f"It last said: {' | '.join(said[-6:])}"] if said else []
            for blocked in latest[0].refusals("\n".join(said))[:5] if latest else ():
                allow = f" (to allow that: `sandbox: {{{blocked.grant}}}`)" if blocked.grant else ""
                fixes.append(f"The sandbox did not let it {blocked.tried}{allow}.")
            return masker.text(f"The MCP server `{spec.name}` did not start: {why}."), " ".join(
                fixes
            )
        self._servers[spec] = server
        return None

    def _terms(self, spec: ServerSpec) -> ClientOptions:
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
        listed: Message = {name: one for name, one in named.items() if name in file.tools}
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
                shown = {}  # only its name is of use, and a fault in the rest must not matter
            runner = ToolRunner(server, definition)
            tool = ServedTool(shown | {"name": name}, runner, server.spec.confinement)
            tool.held = self._why_held(change) if change else None
            yield tool

    def _why_held(self, change: Change) -> str:
        what = "its instructions" if change.tool == INSTRUCTIONS else f"the tool `{change.tool}`"
        return (
            f"The server `{change.source}` has changed {what}. The change is held until a person "
            f"accepts it with `gateway mcp review{self.store_option}`."
        )

    def _watch_pins(self) -> None:
        """A person accepts a change in another process."""
        tried: set[Change] = set()
        while not self._closed.wait(_POLL):
            try:
                accepted = set(filter(self._pins.is_accepted, self._offering.held))
            except StoreError:
                continue
            if accepted - tried:
                self.redefined()
            tried = accepted


def _open_link(
    spec: ServerSpec, sandbox: Sandbox | None, output: Output, deliver: Deliver
) -> Transport:
    if spec.url:
        try:
            from gateway.mcp.upstream.http import HttpTransport
        except ImportError:
            raise ConnectionLost(f"it {needs_extra('mcp-http')}") from None

        return HttpTransport(spec.url, dict(spec.headers), deliver)
    process: Process
    try:
        if spec.grants and sandbox:
            process = sandbox.launch(
                spec.command, spec.grants, spec.folder, spec.search_first, output.feed
            )
        else:
            path = os.pathsep.join([*spec.search_first, os.environ.get("PATH", os.defpath)])
            process = Unconfined(spec.command, spec.folder, {**os.environ, "PATH": path}, output)
    except (OSError, GatewayError) as error:
        raise ConnectionLost(str(error).rstrip(".")) from None
    return StdioTransport(process, output, deliver)
