"""`gateway mcp`: runs the proxy, fetches its servers, and reviews their changed definitions."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from gateway.base.errors import needs_extra
from gateway.base.text import json_text, visible
from gateway.cli.common import (
    FINDING,
    JsonOption,
    StoreOption,
    fail,
    open_store,
    print_json,
    read_policy_file,
)

if TYPE_CHECKING:
    from gateway.mcp.proxy.dispatch import Proxy
    from gateway.mcp.upstream import Proxying
    from gateway.policy.model import PolicyFile
    from gateway.store.location import StoreLocation
    from gateway.store.pins import Change

_TOKEN = "GATEWAY_MCP_TOKEN"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class _ServeByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "--help"):
            args = ["serve", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_ServeByDefault,
    help="Put a policy in front of MCP servers: gateway mcp POLICY [-- SERVER COMMAND…]",
    no_args_is_help=True,
    rich_markup_mode=None,
)

PolicyArgument = Annotated[Path, typer.Argument(help="The policy file.")]
CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- SERVER COMMAND…]", help="It gets the grants under `defaults`."),
]
PrincipalOption = Annotated[
    str | None, typer.Option("--as", "--principal", metavar="PRINCIPAL", help="Whose scopes apply.")
]
UserOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The end user for whom the client acts.")
]
TenantOption = Annotated[str | None, typer.Option(metavar="NAME", help="That user's organization.")]
ContextOption = Annotated[
    str | None, typer.Option(metavar="JSON", help="What rules see as `context`.")
]


@app.command()
def serve(
    policy: PolicyArgument,
    command: CommandArgument = None,
    store: StoreOption = None,
    principal: PrincipalOption = None,
    user: UserOption = None,
    tenant: TenantOption = None,
    context: ContextOption = None,
    cwd: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", exists=True, file_okay=False, help="Work from this folder."),
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve on loopback, not on stdio.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For --http. 0 picks a free one.")
    ] = 8722,
    patience: Annotated[
        str,
        typer.Option(metavar="TIME", help="How long a call waits for approval before it says so."),
    ] = "45s",
) -> None:
    """Serve the policy's tools. The word `serve` may be left out."""
    from gateway.base.units import parse_duration

    try:
        seconds = parse_duration(patience)
    except ValueError as error:
        fail(f"--patience: {error}")
    given = _parsed_context(context)

    from gateway.store.location import locate

    place = locate(store) if store else None
    if cwd:
        policy = policy.absolute()
        os.chdir(cwd)

    @contextlib.contextmanager
    def opened(proxying: Proxying) -> Iterator[Proxy]:
        from gateway.mcp.proxy.approvals import InteractiveCalls
        from gateway.mcp.proxy.dispatch import Proxy
        from gateway.runtime.runtime import Runtime
        from gateway.runtime.session import open_session

        with contextlib.closing(Runtime(policy, store=place, proxying=proxying)) as runtime:
            if not (command or _has_runnable_source(runtime.policy.file)):
                fail("Nothing to serve. Add `-- SERVER COMMAND…`, or give the policy `sources`.")
            session = open_session(runtime, principal, context=given, user=user, tenant=tenant)
            yield Proxy(InteractiveCalls(session, seconds))

    for number in _STOP_SIGNALS:  # until the event loop runs
        signal.signal(number, lambda *_: sys.exit())
    if http:
        _serve_http(opened, command or [], port)
        return
    from gateway.mcp.proxy.stdio import Stdio

    stdio = Stdio()
    with opened(stdio.proxying(command or [])) as proxy:
        _run_until_signal(stdio.serve(proxy))


def _parsed_context(text: str | None) -> dict[str, Any] | None:
    from gateway.base.jsonvalue import parse

    try:
        given = parse(text) if text else None
    except ValueError as error:
        fail(f"--context: {error}.")
    if not isinstance(given, dict | None):
        fail("--context must be a JSON object.")
    return given


def _has_runnable_source(file: PolicyFile) -> bool:
    return any(not source.schemas for source in file.sources)


def _run_until_signal(serving: Coroutine[Any, Any, None]) -> None:
    """A signal cancels the task, which then settles the running calls."""
    import asyncio

    async def run() -> None:
        task, loop = asyncio.ensure_future(serving), asyncio.get_running_loop()

        def stop(number: int) -> None:
            signal.signal(number, signal.SIG_DFL)  # a second signal does not wait for the records
            task.cancel()

        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(run())


def _serve_http(
    opened: Callable[[Proxying], AbstractContextManager[Proxy]], command: list[str], port: int
) -> None:
    from gateway.mcp.upstream import Proxying

    try:
        from gateway.mcp.proxy import http, middleware
    except ImportError:
        fail(f"--http {needs_extra('mcp-http')}.")
    token = os.environ.pop(_TOKEN, None)
    if not token and not middleware.can_tell_users():
        fail(f"Any user could connect here. Set {_TOKEN} to a bearer token for clients.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        fail(f"Port {port} can't be used: {os.strerror(error.errno or 0)}. Choose one with --port.")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, opened(Proxying(command)) as proxy:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}{http.PATH}", flush=True)
        _run_until_signal(http.serve(proxy, listener, token))


@app.command()
def install(
    policy: PolicyArgument,
    command: CommandArgument = None,
    store: StoreOption = None,
    principal: PrincipalOption = None,
    user: UserOption = None,
    tenant: TenantOption = None,
    context: ContextOption = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Fetch again.")] = False,
    scripts: Annotated[
        bool, typer.Option("--scripts", help="Let packages run their build steps, unconfined.")
    ] = False,
) -> None:
    """Fetch what npx or uvx would, pin its version, and print a client's settings."""
    from gateway.store.location import for_settings, locate

    if policy.name in ("npx", "uvx"):
        fail("Name the policy first: gateway mcp install POLICY -- SERVER COMMAND…")
    _parsed_context(context)
    file = read_policy_file(policy)
    if not (command or _has_runnable_source(file)):
        fail("Nothing to install. Add `-- SERVER COMMAND…`, or give the policy `sources`.")
    path = locate(store)
    for source in file.sources:
        if source.mcp and source.mcp.command:
            with contextlib.chdir(policy.absolute().parent):
                fetch_server(source.mcp.command, path, upgrade, scripts)
    # A client starts the proxy from a folder, and with variables, of its own choosing.
    arguments = ["-P", "-m", "gateway", "mcp", str(policy.absolute()), "--cwd", os.getcwd()]
    if store or os.environ.get("GATEWAY_STORE"):
        arguments += ["--store", for_settings(path)]
    options = {"--as": principal, "--user": user, "--tenant": tenant, "--context": context}
    for option, value in options.items():
        arguments += [] if value is None else [option, value]
    if command:
        arguments += ["--", *fetch_server(command, path, upgrade, scripts)]
    plain, secret = _needed_variables(policy)
    entry = {"command": sys.executable, "args": arguments} | ({"env": plain} if plain else {})
    print(json_text({"mcpServers": {file.name: entry}}, indent=2), flush=True)
    if secret:
        note = (
            f"The policy also needs these variables: {', '.join(secret)}. Their values may be "
            "secrets, so they are not printed. Add each variable to the entry's `env`."
        )
        print(visible(note), file=sys.stderr)


def _needed_variables(policy: Path) -> tuple[dict[str, str], list[str]]:
    """Return the policy's plain variables with their values, and the names of the secret ones."""
    from gateway.policy import document
    from gateway.policy.variables import host_variables

    uses = sorted(host_variables(document.from_file(policy.absolute(), str(policy)).data))
    secret = {name for name, is_secret in uses if is_secret}
    plain = {name: os.environ[name] for name, _ in uses if name in os.environ.keys() - secret}
    return plain, sorted(secret)


def fetch_server(
    command: list[str], store: StoreLocation, upgrade: bool, scripts: bool
) -> list[str]:
    """Fetch the server. Return its command, with a pinned version or its program's full path."""
    from gateway.mcp.upstream import install

    try:
        package = install.parse(command)
    except ValueError as error:
        fail(str(error))
    if package is None:
        return [shutil.which(command[0]) or command[0], *command[1:]]
    home = install.servers_folder(store)
    installed = None if upgrade else install.find(package, home)
    installed = installed or install.install(package, home, scripts=scripts)
    print(visible(f"{package.name} {installed.version} is in {installed.folder}"), file=sys.stderr)
    return package.pinned(installed.version).command()


@app.command()
def review(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Show how the definitions that are held have changed. On a terminal, ask about each."""
    from gateway.store.location import option_for
    from gateway.store.pins import Pins

    with contextlib.closing(open_store(store)) as opened:
        changes = Pins(opened).held()
    if not (changes or as_json):
        print("No definition has changed.")
    left = len(changes)
    for change in changes:
        if as_json:
            versions = {
                "accepted": json.loads(change.accepted),
                "offered": json.loads(change.offered),
            }
            print_json({"id": change.id, **change._asdict(), **versions})
            continue
        print(visible(f"{change.id}  {change.tool}, of {change.source} (policy {change.policy})"))
        print(*_diff(change), sep="\n")
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            option = option_for(store)
            print(f"To accept it: gateway mcp accept {change.id}{option}\n")
        elif _confirmed():
            accept([change.id], store)
            left -= 1
    if left:
        raise typer.Exit(FINDING)


@app.command()
def accept(
    ids: Annotated[list[str], typer.Argument(metavar="ID…", help="From `gateway mcp review`.")],
    store: StoreOption = None,
) -> None:
    """Accept changed definitions. A running proxy offers them at once."""
    from gateway.approval.prompt.user import os_user
    from gateway.store.pins import Pins

    with contextlib.closing(open_store(store)) as opened:
        pins = Pins(opened)
        held = {change.id: change for change in pins.held()}
        for id in ids:
            if id not in held or not pins.accept(held[id], os_user()):
                fail(f"No change {id!r} is held. See `gateway mcp review` again.")
            print(visible(f"Accepted {held[id].tool}, of {held[id].source}."))


def _confirmed() -> bool:
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # keys typed before the diff appeared
    return typer.confirm("Accept this change?", default=False)


def _diff(change: Change) -> Iterator[str]:
    before, after = (json_text(json.loads(text), indent=2).split("\n") for text in change[3:])
    return difflib.unified_diff(before, after, "accepted", "offered", lineterm="")
