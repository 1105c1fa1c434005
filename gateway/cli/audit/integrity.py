"""`verify`, `checkpoint`, `prune` and `erase`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.base.text import counted
from gateway.cli.audit import options
from gateway.cli.audit.display import local, progress, say
from gateway.cli.common import FINDING, JsonOption, StoreOption, fail, open_store, print_json

if TYPE_CHECKING:
    from gateway.audit.verify import Verification
    from gateway.store import Store

_MOMENT = "%Y-%m-%d %H:%M:%S"
_Yes = Annotated[bool, typer.Option("--yes", help="Don't ask first.")]


def verify_command(
    file: Annotated[
        Path | None, typer.Argument(help="An export. Default: the store itself.")
    ] = None,
    store: StoreOption = None,
    checkpoint: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Hold the log to checkpoints that were kept elsewhere."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="HEX", help="The public key that must have signed it.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that the log is as it was written. Exits with 1 if it is not."""
    from gateway.audit.entries import kept_checkpoints
    from gateway.audit.verify import verify, verify_export

    if file and store:
        fail("Name an export or --store, not both.")
    if key is not None and not re.fullmatch("[0-9a-f]{64}", key := key.strip().lower()):
        fail("--key must be 64 hex digits: the `key` of any of the store's checkpoints.")
    try:
        kept = [one for path in checkpoint or () for one in kept_checkpoints(path)]
        with progress("Verifying") as shown:
            if file:
                result = verify_export(file, kept, key, shown)
            else:
                result = verify(open_store(store), kept, key, shown)
    except ValueError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename or file} can't be read: {error.strerror}.")
    if as_json:
        heads = {chain: {"seq": seq, "hash": hash} for chain, (seq, hash) in result.heads.items()}
        print_json({"ok": not result.fault} | dataclasses.asdict(result) | {"heads": heads})
    elif result.fault:
        say(f"FAILED. {result.fault}", style="bold red")
    else:
        _print_success(result)
    if result.fault:
        raise typer.Exit(FINDING)


def _print_success(result: Verification) -> None:
    say(f"OK. The log is intact: {counted(result.records, 'record')}.", style="bold green")
    if result.pruned:
        say(f"{counted(result.pruned, 'older record')}, up to a signed boundary", "  Pruned     ")
    say(f"{counted(result.uncovered, 'record')} newer than any checkpoint", "  Unsigned   ")
    if result.signed_at:
        say(local(result.signed_at, _MOMENT), "  Signed at  ")
    say(str(result.key), "  Key        ")
    vouched = f"It matches {result.key_from}." if result.key_from else None
    say(vouched or "Only the log vouches for it. Pass --key or --checkpoint.", " " * 13)
    if result.kept_covers is None:
        kept = (
            "None given, so someone with the store's files could have cut the log short or "
            "rewritten it. Keep the output of `gateway audit checkpoint` elsewhere."
        )
    elif result.kept_covers or not result.pruned:
        newer = result.records - result.kept_covers
        kept = f"Covers {counted(result.kept_covers, 'record')}; {newer:,} newer."
    else:
        kept = "All that it covered has been pruned, so it confirms only the key."
    say(kept, "  Kept copy  ")


def checkpoint_command(store: StoreOption = None) -> None:
    """Print a signed checkpoint to keep elsewhere."""
    opened = open_store(store)
    _require_intact(opened, "No checkpoint was made")
    print_json(opened.maintenance.checkpoint().fields)


def prune_command(
    before: Annotated[
        str, typer.Option(metavar="TIME", help="Remove what is older: 90d, or 2027-01-31.")
    ],
    store: StoreOption = None,
    yes: _Yes = False,
) -> None:
    """Remove old records, leaving a signed boundary."""
    from gateway.approval.prompt.user import os_user
    from gateway.audit.prune import prunable, prune
    from gateway.runtime.recovery import end_overdue_requests
    from gateway.store.log import timestamp

    opened, moment = open_store(store), options.moment(before, "--before")
    if moment > options.moment("now", "--before"):
        fail(f"--before {before!r} is in the future. To remove everything, write `now`.")
    _require_intact(opened, "Nothing was pruned")
    if not yes:
        what = f"{counted(prunable(opened, moment), 'record')} from before "
        _confirm_removal(what + local(timestamp(moment), _MOMENT))
    with contextlib.closing(opened), progress("Pruning") as shown:
        requests = end_overdue_requests(opened, moment)
        done = prune(opened, moment, os_user(), shown)
        done.requests = requests
    say(
        f"Removed {counted(done.records, 'record')}, and the sealed values of "
        f"{counted(done.results, 'result')}, {counted(done.requests, 'request')} and "
        f"{counted(done.sessions, 'session')}."
    )


def erase_command(
    user: Annotated[str, typer.Argument(help="The `user` of the sessions.")],
    store: StoreOption = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="ID", help="The user's tenant, if the sessions had one.")
    ] = None,
    policy: options.Policy = None,
    yes: _Yes = False,
) -> None:
    """End an end user's sessions, and erase the values that are kept whole for that user."""
    from gateway.approval.prompt.user import os_user
    from gateway.runtime.erasure import erase

    with contextlib.closing(open_store(store)) as opened:
        if not yes:
            _confirm_removal(f"the sessions and stored values of the user {user!r}")
        try:
            done = erase(opened, user, tenant, policy, os_user())
        except ValueError as error:
            fail(str(error))
    if not (done.sessions or done.tokens):
        fail(f"No session has the user {user!r}. Check --tenant and --policy.", FINDING)
    nouns = ("session", "request", "result", "grant", "token")
    counts = ", ".join(counted(getattr(done, f"{noun}s"), noun) for noun in nouns)
    say(f"Erased {counts}. The log keeps its records.")
    if done.running:
        fail(f"Still running: {counted(done.running, 'call')}. Erase again afterwards.", FINDING)


def _confirm_removal(what: str) -> None:
    if not sys.stdin.isatty():
        fail(f"This would remove {what} for good. Pass --yes to do it.")
    typer.confirm(f"Remove {what} for good?", abort=True)


def _require_intact(store: Store, otherwise: str) -> None:
    from gateway.audit.verify import verify

    with progress("Verifying") as shown:
        result = verify(store, progress=shown)
    if result.fault:
        fail(f"{otherwise}, because the log fails verification. {result.fault}", FINDING)
