"""What the commands share: options, safe output, and exits."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from gateway.base.text import json_text, visible

if TYPE_CHECKING:
    from gateway.policy.model import PolicyFile
    from gateway.store import Location, Store

FINDING, MISUSE = 1, 2

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="A file, or a postgresql:// URL. Default: GATEWAY_STORE, else the one in your state "
        "folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]

STATUS_COLOURS = {"ok": "green", "pending": "yellow", "running": "yellow", "unknown": "magenta"}


def fail(message: str, code: int = MISUSE) -> NoReturn:
    print(f"gateway: {visible(message, keep=chr(10))}", file=sys.stderr)
    raise SystemExit(code)


def open_store(location: Location) -> Store:
    from gateway.store import Store

    return Store(location, create=False)


def read_policy_file(path: Path) -> PolicyFile:
    """Read the policy without loading its tools or compiling its rules."""
    from gateway.policy import document
    from gateway.policy.reading import read_policy

    return read_policy(document.from_file(path.absolute(), str(path)))


def only_principal(principals: list[str]) -> str | None:
    if len(principals) > 1:
        fail(f"Choose a principal with --as: {', '.join(principals)}.")
    return principals[0] if principals else None


def context_entry(entry: str) -> tuple[str, Any]:
    from gateway.base import jsonvalue

    key, equals, value = entry.partition("=")
    if not equals or not key.strip(": "):
        fail(f"--context takes KEY=VALUE, such as customer_id=C7, not `{entry}`.")
    if not key.endswith(":"):
        return key.strip(), value
    try:
        return key[:-1].strip(), jsonvalue.parse(value)
    except jsonvalue.BadJson as error:
        fail(f"In --context {key}=…, {error}. For text, leave out the colon.")


def print_json(value: Any) -> None:
    print(json_text(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. On a terminal, the last column is cut to fit."""
    from rich.cells import cell_len, set_cell_size
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False)
    lines = [list(headings), *([visible(cell) for cell in row] for row in rows)]
    widths = [max(cell_len(line[i]) for line in lines) for i in range(len(headings) - 1)]
    for number, line in enumerate(lines):
        text = Text(style="bold" if number == 0 else "")
        for heading, cell, width in zip(headings, line, widths, strict=False):
            style = STATUS_COLOURS.get(cell, "red") if number and heading == "STATUS" else ""
            text.append(set_cell_size(cell, width + 2), style)
        text.append(line[-1])
        if console.is_terminal:
            text.truncate(console.width, overflow="ellipsis")
        console.print(text, soft_wrap=True)
