"""`gateway serve`: the policy as a service for a team."""

from __future__ import annotations

import contextlib
import os
import resource
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.errors import needs_extra
from gateway.base.text import visible
from gateway.cli.common import StoreOption, fail
from gateway.cli.dry_options import FunctionsOption

if TYPE_CHECKING:
    from gateway.server.node import Node
    from gateway.server.service import Service

_SPARE_FILES = 1024


def serve_command(
    policy: Annotated[Path, typer.Argument(help="The policy file.")],
    store: StoreOption = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8720,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="What clients use, behind a reverse proxy."),
    ] = None,
    functions: FunctionsOption = None,
    rate: Annotated[int, typer.Option(min=1, help="Requests a second, for each token.")] = 200,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="Of one request.")] = "8MiB",
    max_running: Annotated[
        int, typer.Option(min=2, help="Requests at work. One token may have half.")
    ] = 512,
    max_waiting: Annotated[
        int,
        typer.Option(min=2, help="Queued calls, long polls and streams. One token may have half."),
    ] = 4096,
    max_pending: Annotated[
        int, typer.Option(min=1, help="Calls that wait for a person, for each token.")
    ] = 2000,
) -> None:
    """Serve the policy over HTTP and MCP, with a web inbox for approvers."""
    from gateway.base.units import parse_size
    from gateway.mcp.upstream import Proxying
    from gateway.runtime.runtime import Runtime
    from gateway.store.location import option_for
    from gateway.workbench.tool_files import functions_in

    try:
        from gateway.server.limits import Limits
        from gateway.server.node import Node, listen
        from gateway.server.service import Service
    except ModuleNotFoundError as error:
        fail(f"The service {needs_extra('server')} ({error}).")
    try:
        body = parse_size(f"{max_body} B" if max_body.isdigit() else max_body)
    except ValueError as error:
        fail(f"--max-body: {error}")
    public = _public_url(url, host)
    wanted = 2 * (max_running + max_waiting)
    # If few files may be open, the quotas shrink too, so agents' requests can't use them all up.
    connections = _room_for_connections(wanted)
    limits = Limits(
        body=body,
        rate=rate,
        running=max(max_running * connections // wanted, 2),
        waiting=max(max_waiting * connections // wanted, 2),
        pending=max_pending,
        connections=connections,
    )
    try:
        listener = listen(host, port)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        fail(f"Can't listen on {host}, port {port}: {why}. Choose with --host and --port.")
    given = functions_in(functions or ())
    with (
        listener,
        contextlib.closing(
            Runtime(policy, (), given, store, None, proxying=Proxying(shared=True))
        ) as runtime,
    ):
        runtime.loader.warn_once(runtime.policy.absent.values())
        if not runtime.policy.tools:
            fail("Nothing to serve. Give the policy `tools`, and the `sources` that have them.")
        address, bound = listener.getsockname()[:2]
        local = f"http://{f'[{address}]' if ':' in address else address}:{bound}"
        node = Node(Service(runtime, public or local, limits))
        _stop_on_signals(node)
        _greet(node.service, policy, option_for(store))
        print(local, flush=True)
        node.run([listener])


def _public_url(url: str | None, host: str) -> str | None:
    from gateway.server.middleware import host_name, is_local, public_url

    if url is None:
        if not is_local(host):
            fail(
                "Other machines could connect, so say what address they use: "
                "--url https://gateway.example.com, with TLS at a reverse proxy."
            )
        return None
    try:
        public = public_url(url)
    except ValueError as error:
        fail(f"--url: {error}.")
    scheme, _, authority = public.partition("://")
    if scheme == "http" and not is_local(host_name(authority) or ""):
        _say("Warning: tokens will cross the network unencrypted. Put TLS in front.")
    return public


def _room_for_connections(wanted: int) -> int:
    """Raise the limit on open files, and return how many connections fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= files:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        raised = files if hard == resource.RLIM_INFINITY else min(files, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(soft - _SPARE_FILES, soft // 2)


def _stop_on_signals(node: Node) -> None:
    signals = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signals.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        node.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if node.service.count_running():
            with contextlib.suppress(OSError):
                os.write(2, b"Waiting for running calls. Ctrl-C now would leave them `unknown`.\n")

    for number in signals:
        signal.signal(number, stop)


def _greet(service: Service, policy: Path, store: str) -> None:
    runtime, url = service.runtime, service.url
    _say(f"Serving the policy `{runtime.name}`.")
    _say(f"  Inbox  {url}/\n  API    {url}/v1, described at {url}/openapi.json\n  MCP    {url}/mcp")
    roles = {token.role for token in service.tokens.all()}
    if {"agent", "approver"} <= roles:
        return
    create = f"  gateway tokens create {shlex.quote(str(policy))}"
    principal = next(iter(runtime.policy.principals), None)
    _say("Everything needs a token. In another terminal, make one for an agent and one for you:")
    _say(
        f"{create} --agent my-agent{f' --as {shlex.quote(principal)}' if principal else ''}{store}"
    )
    _say(f"{create} --approver YOUR_NAME{store}")


def _say(text: str) -> None:
    print(visible(text, keep="\n"), file=sys.stderr, flush=True)
