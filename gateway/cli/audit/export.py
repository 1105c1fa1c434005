"""`export` and `report`."""

from __future__ import annotations

import enum
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gateway.base.text import counted, visible
from gateway.cli.audit import options
from gateway.cli.audit.display import progress, say
from gateway.cli.common import FINDING, StoreOption, fail, open_store


class Format(enum.StrEnum):
    jsonl = "jsonl"
    csv = "csv"


def export_command(
    context: typer.Context,
    store: StoreOption = None,
    format: Annotated[
        Format,
        typer.Option(
            case_sensitive=False,
            help="jsonl: the whole log, verifiable. csv: one row a call, and takes the filters.",
        ),
    ] = Format.jsonl,
    since: options.Since = None,
    until: options.Until = None,
    session: options.Session = None,
    user: options.User = None,
    tenant: options.Tenant = None,
    policy: options.Policy = None,
    principal: options.Principal = None,
    tool: options.Tool = None,
    status: options.Status = None,
) -> None:
    """Write the log to stdout."""
    from gateway.audit import entries
    from gateway.audit.calls import calls
    from gateway.audit.search import Filter
    from gateway.audit.spreadsheet import write_csv

    opened = open_store(store)
    only = options.filter_of(opened, context.params)
    if format is Format.jsonl and only != Filter():
        fail("Part of a log can't be verified. Filter with --format csv, or with `list --json`.")
    with progress("Exporting", printing=True) as shown:
        if format is Format.csv:
            file = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", newline="")
            try:
                write_csv(calls(opened, only, progress=shown), file)
            finally:
                file.detach()
            return
        try:
            with entries.stored(opened, shown) as stream:
                lines = entries.as_lines(stream)
                if sys.stdout.isatty():  # a record's exact bytes could act on a terminal
                    lines = (visible(x.decode(errors="replace"), keep="\n").encode() for x in lines)
                sys.stdout.buffer.writelines(lines)
        except entries.Tampered as error:
            fail(str(error), FINDING)
    sys.stdout.flush()


def report_command(
    context: typer.Context,
    store: StoreOption = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ] = Path("audit-report.html"),
    since: options.Since = None,
    until: options.Until = None,
    session: options.Session = None,
    user: options.User = None,
    tenant: options.Tenant = None,
    policy: options.Policy = None,
    principal: options.Principal = None,
) -> None:
    """Write one self-contained HTML page. Exits with 1 if the log fails verification."""
    from gateway.audit.report import write_report
    from gateway.audit.verify import verify
    from gateway.store import store_files

    opened, target = open_store(store), Path(os.path.realpath(output))
    only = options.filter_of(opened, context.params)
    if target in store_files(opened.place) or (target.exists() and not target.is_file()):
        fail(f"{output} is not a file that a report may replace. Name another with --output.")
    try:
        # The file is private like the store, and appears only when it is complete.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".report-") as folder:
            with progress("Verifying") as shown:
                result = verify(opened, progress=shown)
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with draft.open("wb") as file, progress("Writing") as shown:
                calls = write_report(opened, only, result, file, shown)
            draft.replace(target)
    except OSError as error:
        fail(f"{output} can't be written: {error.strerror}. Name another file with --output.")
    say(f"Wrote {output}: {counted(calls, 'call')}.")
    if result.fault:
        fail(f"The log failed verification. {result.fault}", FINDING)
