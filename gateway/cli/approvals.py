"""`gateway approvals`: the live inbox, and the same answers for scripts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.base.errors import ApprovalError
from gateway.base.text import json_text, visible
from gateway.base.units import amount_text
from gateway.cli.audit.options import Tenant, User, typed
from gateway.cli.common import (
    FINDING,
    MISUSE,
    JsonOption,
    StoreOption,
    fail,
    open_store,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from gateway.approval.manager import Approvals
    from gateway.approval.request import Grant, Request
    from gateway.store import Store
    from gateway.store.tokens import Token

app = typer.Typer()

TOKEN_VARIABLE = "GATEWAY_APPROVER_TOKEN"

Id = Annotated[str, typer.Argument(metavar="ID", help="The id, or its last six or more digits.")]


@app.callback(invoke_without_command=True)
def inbox(
    context: typer.Context, user: User = None, tenant: Tenant = None, store: StoreOption = None
) -> None:
    """Answer requests for approval. With no command, prompt for each one as it arrives."""
    from gateway.approval.prompt import device
    from gateway.approval.prompt.screen import Unreachable

    if context.invoked_subcommand:
        if context.invoked_subcommand not in ("list", "grants") and (user, tenant) != (None, None):
            fail("--user and --tenant go with `list`, `grants` or no command.")
        return
    if not device.available():
        fail("The inbox needs a terminal. Use `gateway approvals list`, `approve` and `reject`.")
    from gateway.approval.manager import Approvals
    from gateway.approval.prompt.inbox import Inbox
    from gateway.store import Store

    # The inbox may be opened before any agent has run, but a named store may be a typing slip.
    with contextlib.closing(open_store(store) if store else Store()) as opened:
        try:
            Inbox(Approvals(opened), _report, _token(opened), **_filters(context)).run()
        except Unreachable:
            fail("The inbox lost its terminal. Unanswered requests still wait.", FINDING)


@app.command("list")
def list_requests(
    context: typer.Context,
    user: User = None,
    tenant: Tenant = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the requests that wait, oldest first."""
    with _open_approvals(context, store) as (approvals, _):
        requests = approvals.list(**_filters(context))
    if as_json:
        for request in requests:
            print_json(_request_json(request))
    elif requests:
        owners = [key for key in ("user", "tenant") if any(getattr(one, key) for one in requests)]
        headings = ("ID", "TOOL", *map(str.upper, owners), "LEFT", "ARGUMENTS")
        print_table(headings, (_request_row(request, owners) for request in requests))
    else:
        print("No request is waiting.")


@app.command()
def show(
    context: typer.Context, id: Id, store: StoreOption = None, as_json: JsonOption = False
) -> None:
    """Show one request in full, as the prompt would."""
    from gateway.approval.prompt import card

    with _open_approvals(context, store, id) as (approvals, _):
        request = approvals.get(id)
    if as_json:
        print_json(_request_json(request))
        return
    width = shutil.get_terminal_size().columns
    for rows in (card.title(card.time_left(request), width), card.call(request, width)):
        for row in rows:
            print(row.text)


@app.command()
def approve(
    context: typer.Context,
    id: Id,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="Replace all the arguments with these.")
    ] = None,
    grant: Annotated[
        str | None,
        typer.Option(metavar="session|DURATION", help="Also approve calls like it, for this long."),
    ] = None,
    free: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Let the grant cover any value of this. Repeatable."),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Approve a request."""
    from gateway.approval.prompt import card
    from gateway.approval.prompt.dialogue import parse_span
    from gateway.approval.prompt.user import signed
    from gateway.approval.request import Answer

    if free and grant is None:
        fail("--free goes with --grant, as in --grant 30m --free amount.")
    if args is not None and grant is not None:
        fail("An edited call can be approved only once. Give --args or --grant, not both.")
    try:
        span = None if grant is None else parse_span(grant)
    except ValueError as error:
        fail(f"--grant takes `session` or a duration. {error}")
    edit = None if args is None else _edited_arguments(args)
    with _open_approvals(context, store, id) as (approvals, opened):
        request = approvals.get(id)
        answer = Answer(True, args=edit, grant=span, free=free or ())
        needed = approvals.answer(request.id, signed(answer, request, _token(opened)))
    print(card.answered(request, answer, needed))
    if span is not None:
        for row in card.reach(request, span, free or (), shutil.get_terminal_size().columns):
            print(row.text)


@app.command()
def reject(
    context: typer.Context,
    id: Id,
    reason: Annotated[str | None, typer.Option(help="Why. The model reads this.")] = None,
    store: StoreOption = None,
) -> None:
    """Reject a request."""
    from gateway.approval.prompt.user import signed
    from gateway.approval.request import Answer

    with _open_approvals(context, store, id) as (approvals, opened):
        request = approvals.get(id)
        approvals.answer(request.id, signed(Answer(False, reason=reason), request, _token(opened)))
    print(f"Rejected {request.id}.")


@app.command()
def grants(
    context: typer.Context,
    user: User = None,
    tenant: Tenant = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the grants in force."""
    with _open_approvals(context, store) as (approvals, _):
        standing = approvals.grants(**_filters(context))
    if as_json:
        for grant in standing:
            print_json(vars(grant) | {"expires": _time(grant.expires)})
    elif standing:
        width = shutil.get_terminal_size().columns
        print("\n\n".join("\n".join(_grant_lines(grant, width)) for grant in standing))
    else:
        print("No grant is in force.")


@app.command()
def revoke(context: typer.Context, id: Id, store: StoreOption = None) -> None:
    """End a grant."""
    from gateway.approval.prompt.user import os_user

    with _open_approvals(context, store) as (approvals, _):
        approvals.revoke(id, by=os_user())
    print(f"Revoked {visible(id)}.")


@contextlib.contextmanager
def _open_approvals(
    context: typer.Context, path: str | None, request_id: str = ""
) -> Iterator[tuple[Approvals, Store]]:
    from gateway.approval.manager import Approvals

    # `--store` may come before the command or after it.
    given_before = context.parent.params["store"] if context.parent else None
    with contextlib.closing(open_store(path or given_before)) as store:
        try:
            yield Approvals(store), store
        except ApprovalError as error:
            # Coming too late is a finding. A wrong id, or an answer that can't be used, is misuse.
            named = store.requests.ending_with(request_id) if request_id else []
            found = store.requests.find(named[0].id if len(named) == 1 else request_id)
            too_late = found is not None and not store.requests.is_open(found.id)
            fail(str(error), FINDING if too_late else MISUSE)


def _filters(context: typer.Context) -> dict[str, str]:
    """Return `--user` and `--tenant`, which may come before the command or after it."""
    given = (one.params for one in (context.parent, context) if one)
    names = ("user", "tenant")
    return {key: typed(one[key]) for one in given for key in names if one.get(key) is not None}


def _report(text: str) -> None:
    print(visible(text), flush=True)


def _token(store: Store) -> Token | None:
    """Read the token from the environment, because any user can read a command's arguments."""
    if not (secret := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return None
    from gateway.store.tokens import Tokens

    token = Tokens(store).find(secret)
    if token is None or token.role != "approver" or token.parent:
        fail(f"{TOKEN_VARIABLE} is not an approver's token in force. See `gateway tokens list`.")
    return token


def _edited_arguments(text: str) -> dict[str, Any]:
    from gateway.base import jsonvalue

    try:
        edit = jsonvalue.parse(text)
    except jsonvalue.BadJson as error:
        fail(f"--args: {error}.")
    if not isinstance(edit, dict):
        fail("""--args takes a JSON object with every argument, such as '{"amount": 40}'.""")
    return edit


def _time(seconds: float | None) -> str | None:
    from gateway.store.log import timestamp

    return None if seconds is None else timestamp(seconds)


def _request_json(request: Request) -> dict[str, Any]:
    fields = {k: v for k, v in vars(request).items() if k not in ("closed", "check_edit")}
    fields["quorum"] = dataclasses.asdict(request.quorum)
    budgets = [
        vars(use) | {key: amount_text(getattr(use, key)) for key in ("amount", "left", "limit")}
        for use in request.budgets
    ]
    times = {"created": _time(request.created), "expires": _time(request.expires)}
    return fields | times | {"budgets": budgets}


def _request_row(request: Request, owners: list[str]) -> tuple[str, ...]:
    from gateway.approval.prompt import layout

    left = layout.duration(request.expires - time.time())
    names = (getattr(request, key) or "-" for key in owners)
    return request.id, request.tool, *names, left, json_text(request.args)


def _grant_lines(grant: Grant, width: int) -> Iterator[str]:
    from gateway.approval.prompt import card, layout
    from gateway.core.identity import user_fields

    sessions = card.owners_sessions(grant.user, grant.tenant)
    left = "" if grant.expires is None else layout.duration(grant.expires - time.time())
    fields = {
        "Grant": f"{grant.id}, by {grant.by}",
        "Tool": f"{grant.tool} (policy {grant.policy})",
        "Principal": grant.principal or "none",
        **{key.title(): name for key, name in user_fields(grant.user, grant.tenant).items()},
        "Covers": f"session {grant.session}" if grant.session else f"{sessions}, {left} left",
        "Answers": ", ".join(grant.rules),
        "Pinned": json_text(grant.pinned),
        "Free": ", ".join(map(layout.argument_name, grant.free)) or "none",
    }
    return (row.text for label, text in fields.items() for row in layout.field(label, text, width))
