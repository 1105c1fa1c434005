"""`gateway audit`: what happened, and whether the record of it was altered."""

from __future__ import annotations

import typer

from gateway.cli.audit import evidence, listing, outputs, stats, story
from gateway.cli.audit.listing import print_calls

__all__ = ["app", "print_calls"]

app = typer.Typer(
    help="Review, export and verify the audit log.", no_args_is_help=True, rich_markup_mode=None
)
app.command("list")(listing.list_command)
app.command("show")(story.show_command)
app.command("tail")(listing.tail_command)
app.command("stats")(stats.stats_command)
app.command("policy")(story.policy_command)
app.command("report")(outputs.report_command)
app.command("export")(outputs.export_command)
app.command("verify")(evidence.verify_command)
app.command("checkpoint")(evidence.checkpoint_command)
app.command("prune")(evidence.prune_command)
