"""`gateway demo`: a scripted model drives the real gateway through a shop's support chat."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import fail


def demo_command(
    fast: Annotated[bool, typer.Option("--fast", help="Leave out the pauses for reading.")] = False,
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A new file for the store. Default: one in a temporary folder."
        ),
    ] = None,
) -> None:
    """Watch the gateway guard a support chat. Needs no key and no network."""
    from gateway.cli.demo.tour import give_tour

    if store is not None and os.path.lexists(store.expanduser()):
        fail(f"{store} exists, and the demo keeps a store of its own. Name a new file.")
    raise typer.Exit(give_tour(store, fast=fast))
