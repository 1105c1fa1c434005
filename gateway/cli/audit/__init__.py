"""`gateway audit`: what happened, and whether the record of it was altered."""

from __future__ import annotations

import typer

from gateway.cli.audit import export, integrity, listing, show, stats
from gateway.cli.audit.listing import print_calls

__all__ = ["app", "print_calls"]

app = typer.Typer(
    help="Review, export and verify the audit log.", no_args_is_help=True, rich_markup_mode=None
)
app.command("list")(listing.list_command)
app.command("show")(show.show_command)
app.command("tail")(listing.tail_command)
app.command("stats")(stats.stats_command)
app.command("policy")(show.policy_command)
app.command("report")(export.report_command)
app.command("export")(export.export_command)
app.command("verify")(integrity.verify_command)
app.command("checkpoint")(integrity.checkpoint_command)
app.command("prune")(integrity.prune_command)
app.command("erase")(integrity.erase_command)
