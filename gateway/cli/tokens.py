"""`gateway tokens`: makes, lists and revokes the service's tokens."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from gateway.base.text import suggest, visible
from gateway.cli.common import (
    JsonOption,
    StoreOption,
    context_entry,
    fail,
    only_principal,
    open_store,
    print_json,
    print_table,
    read_policy_file,
)

if TYPE_CHECKING:
    from gateway.policy.model import PolicyFile
    from gateway.store.tokens import Token

app = typer.Typer(
    help="Make, list and revoke tokens for `gateway serve`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_SHORTEST_ID = 6


def _name_option(meaning: str) -> Any:
    return typer.Option(metavar="NAME", help=meaning)


@app.command()
def create(
    policy: Annotated[Path, typer.Argument(help="The policy file.")],
    agent: Annotated[str | None, _name_option("For an agent, which makes calls.")] = None,
    approver: Annotated[str | None, _name_option("For a person who answers requests.")] = None,
    auditor: Annotated[str | None, _name_option("For a reader of the log and metrics.")] = None,
    principal: Annotated[
        str | None, typer.Option("--as", metavar="PRINCIPAL", help="Whose scopes the agent has.")
    ] = None,
    scope: Annotated[list[str] | None, _name_option("Only this scope. Repeat for more.")] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Fixed `context` for rules. KEY:=JSON for data."),
    ] = None,
    user: Annotated[str | None, _name_option("Confine the token to this end user.")] = None,
    tenant: Annotated[str | None, _name_option("Confine the token to this tenant.")] = None,
    may: Annotated[
        list[str] | None,
        typer.Option(metavar="WHAT", help="Any of sessions, context, trust, turns and users."),
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 12h or 90d. Default: never.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a token, and print it. It is never shown again."""
    from gateway.approval.prompt.user import os_user
    from gateway.store import Store
    from gateway.store.tokens import ROLES, Tokens

    given = zip(ROLES, (agent, approver, auditor), strict=True)
    named = [(role, name.strip()) for role, name in given if name is not None]
    if len(named) != 1:
        fail("Say whose it is, with one of --agent NAME, --approver NAME and --auditor NAME.")
    ((role, name),) = named
    if not (0 < len(name) <= 100 and name.isprintable()):
        fail("A name must be printable text of 1 to 100 characters.")
    file, terms = read_policy_file(policy), {}
    if role == "agent":
        terms = _agent_terms(file, name, principal, scope, context or [], may or [])
    elif principal or scope or context or may:
        fail("--as, --scope, --context and --may are for agents' tokens.")
    for option, value in (("user", user), ("tenant", tenant)):
        if value is not None and not (0 < len(value) <= 200 and value.isprintable()):
            fail(f"--{option} must be printable text of 1 to 200 characters.")
        terms[option] = value
    lifetime = None if expires is None else _lifetime(expires)
    with contextlib.closing(Store(store)) as opened:
        tokens = Tokens(opened, file.name)
        secret, token = tokens.create(role, name, by=os_user(), lifetime=lifetime, **terms)
    if as_json:
        print_json(token.described() | {"token": secret})
        return
    print(secret, flush=True)
    use = "Sign in to the inbox with it" if approver else "Send it as `Authorization: Bearer …`"
    note = f"That is the token of the {role} {name}, with the id {token.id}. {use}."
    print(visible(f"{note} It is not shown again."), file=sys.stderr)


def _agent_terms(
    file: PolicyFile,
    name: str,
    principal: str | None,
    scopes: list[str] | None,
    context: list[str],
    may: list[str],
) -> dict[str, Any]:
    from gateway.base.jsonvalue import BadJson, checked_copy
    from gateway.store.tokens import Permission

    principals = file.principals
    principal = principal or (name if name in principals else only_principal(list(principals)))
    if principal is not None and principal not in principals:
        fail(f"The policy has no principal {principal!r}. {suggest(principal, principals)}")
    held = principals[principal].scopes if principal else ()
    for scope in scopes or ():
        if scope not in held:
            fail(f"The agent's principal has no scope {scope!r}. {suggest(scope, held)}")
    permissions = [word.strip() for entry in may for word in entry.split(",")]
    for word in permissions:
        if word not in get_args(Permission):
            fail(f"--may takes {', '.join(get_args(Permission))}, not {word!r}.")
    try:
        fixed = checked_copy(dict(map(context_entry, context)))
    except BadJson as error:
        fail(f"In --context, {error}.")
    return {"principal": principal, "scopes": scopes or None, "context": fixed, "may": permissions}


def _lifetime(text: str) -> float:
    from gateway.base.units import parse_duration

    if text.strip().replace(".", "").isdigit():
        fail(f"--expires needs a unit, as in {text.strip()}d or {text.strip()}h.")
    try:
        return parse_duration(text)
    except ValueError as error:
        fail(f"--expires: {error}")


@app.command("list")
def list_tokens(
    policy: Annotated[Path | None, typer.Argument(help="Only this policy's.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tokens that have not been revoked."""
    from gateway.store.tokens import Tokens

    with contextlib.closing(open_store(store)) as opened:
        tokens, now = (
            Tokens(opened, read_policy_file(policy).name if policy else None).all(),
            opened.now(),
        )
    if as_json:
        for token in tokens:
            print_json(token.described())
    elif not tokens:
        print("There are no tokens. Make one with `gateway tokens create`.")
    else:
        print_table(
            ("ID", "POLICY", "ROLE", "NAME", "EXPIRES", "TERMS"),
            [(t.id, t.policy, t.role, t.name, _expiry(t, now), _terms(t)) for t in tokens],
        )


def _expiry(token: Token, now: float) -> str:
    if token.expires is None:
        return "never"
    moment = time.strftime("%Y-%m-%d %H:%M", time.localtime(token.expires))
    return moment if token.expires > now else "expired"


def _terms(token: Token) -> str:
    terms = {
        "as": [token.principal] if token.principal else (),
        "user": [token.user] if token.user else (),
        "tenant": [token.tenant] if token.tenant else (),
        "scopes": token.scopes,
        "context": token.context,
        "may": token.may,
    }
    return "; ".join(f"{name} {', '.join(words)}" for name, words in terms.items() if words) or "-"


@app.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="TOKEN", help="Its id, its name, or itself.")],
    store: StoreOption = None,
) -> None:
    """End a token and its sign-ins, on every node at once, and its approver's unused approvals."""
    from gateway.approval.manager import Approvals
    from gateway.approval.prompt.user import os_user
    from gateway.store.tokens import Tokens

    with contextlib.closing(open_store(store)) as opened:
        tokens = Tokens(opened)
        itself = tokens.find(which.strip())
        found = [
            token
            for token in tokens.all()
            if (itself and token.id in (itself.id, itself.parent))
            or which == token.name
            or (len(which) >= _SHORTEST_ID and token.id.endswith(which))
        ]
        if not found:  # what was typed may be a secret, so it is not repeated
            fail("There is no such token. See `gateway tokens list`.")
        if len(found) > 1:
            fail(f"That could be {', '.join(token.id for token in found)}. Give one id.")
        tokens.revoke(token := found[0], by=os_user())
        print(visible(f"Revoked {token.id}, of the {token.role} {token.name}."))
        approvals = Approvals(opened, token.policy)
        if token.role != "approver":
            return
        if count := approvals.withdraw(token.name, by=os_user(), covers=token.covers):
            print(f"Their grants and unused approvals are void too: {count:,} in all.")
