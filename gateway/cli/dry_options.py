"""The options and the printing that the workbench's commands share."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.errors import PolicyError
from gateway.base.text import visible
from gateway.cli.common import fail

if TYPE_CHECKING:
    from gateway.workbench.dry import HostInputs

PolicyArgument = Annotated[Path, typer.Argument(help="The policy file.")]
ServerArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- SERVER COMMAND…]", help="An MCP server, as for `gateway mcp`."),
]
ToolsOption = Annotated[
    list[Path] | None,
    typer.Option("--tools", metavar="FILE", help="Tools that the host passes in: .py or .json."),
]
FunctionsOption = Annotated[
    list[Path] | None,
    typer.Option("--functions", metavar="FILE", help="A .py file of functions that rules call."),
]
HookOption = Annotated[
    bool | None,
    typer.Option("--hook/--no-hook", help="Claude Code runs the tools. Default: by their names."),
]

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "bold": 1}


def host_inputs(
    policy: Path,
    tools: Sequence[Path] | None,
    functions: Sequence[Path] | None,
    server: Sequence[str] | None,
    hook: bool | None,
    store: str | None,
) -> HostInputs:
    from gateway.workbench import tool_files
    from gateway.workbench.dry import HostInputs

    if not policy.is_file():
        fail(f"There is no policy file {policy}. `gateway init` writes one.")
    if server and "--" not in sys.argv:
        fail(f"`{server[0]}` is one argument too many. An MCP server's command goes after `--`.")
    listed = _listed_tools(policy) if tools else []
    given = {t.name: t for path in tools or () for t in tool_files.tools_in(path, listed)}
    own_functions = tool_files.functions_in(functions or ())
    return HostInputs(list(given.values()), own_functions, server or (), hook, store)


def _listed_tools(policy: Path) -> list[str]:
    """Return no names if the policy does not load. Its errors are reported later."""
    from gateway.policy import document

    try:
        data = document.from_file(policy, str(policy)).data
    except PolicyError:
        return []
    listed = data.get("tools") if isinstance(data, dict) else None
    return [name for name in listed if name.isidentifier()] if isinstance(listed, dict) else []


def say(*parts: str | tuple[str, str]) -> None:
    """Print one line. A part may be (text, colour)."""
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    line = ""
    for part in parts:
        text, colour = (part, "") if isinstance(part, str) else part
        shown = visible(text)
        line += f"\x1b[{_COLOURS[colour]}m{shown}\x1b[0m" if colour and coloured else shown
    print(line)


def where(file: object, line: int | None) -> str:
    return f"{file}:{line}: " if line else f"{file}: "
