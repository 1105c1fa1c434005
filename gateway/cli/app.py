"""The commands, put together. Exit 0 is fine, 1 is a finding, 2 is misuse."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from gateway.base.errors import GatewayError
from gateway.cli import approvals, audit, hook, mcp, tokens
from gateway.cli.budgets import budgets_command
from gateway.cli.check import check_command, schema_command
from gateway.cli.common import fail
from gateway.cli.demo import demo_command
from gateway.cli.doctor import doctor
from gateway.cli.evaluate import eval_command
from gateway.cli.explain import explain_command
from gateway.cli.init import init_command
from gateway.cli.learn import learn_command
from gateway.cli.replay import replay_command
from gateway.cli.run import run_command
from gateway.cli.serve import serve_command
from gateway.cli.test import test_command

app = typer.Typer(
    help="Check, approve, sandbox and record the tool calls of LLM agents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, which hold arguments
)
app.command("demo")(demo_command)
app.command("run")(run_command)
app.add_typer(approvals.app, name="approvals")
app.command("init")(init_command)
app.command("check")(check_command)
app.command("test")(test_command)
app.command("explain")(explain_command)
app.command("replay")(replay_command)
app.command("learn")(learn_command)
app.command("eval")(eval_command)
app.command("budgets")(budgets_command)
app.add_typer(audit.app, name="audit")
app.add_typer(mcp.app, name="mcp")
app.add_typer(hook.app, name="hook")
app.command("serve")(serve_command)
app.add_typer(tokens.app, name="tokens")
app.command("doctor")(doctor)
app.command("schema")(schema_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tool-gateway {version('tool-gateway')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def run_app() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gateway")
    except GatewayError as error:
        fail(str(error))
