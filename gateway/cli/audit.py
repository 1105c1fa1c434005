"""`gateway audit`: what happened, and whether the record of it was altered."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any

import typer

from gateway.base.text import shorten, suggest, visible
from gateway.cli.common import (
    FINDING,
    JsonOption,
    StoreOption,
    fail,
    json_text,
    open_store,
    print_json,
    print_table,
)

app = typer.Typer(help="Review and verify the audit log.", no_args_is_help=True)

_SHOWN_BY_DEFAULT = 50
_IDENTITY = ("tool", "effect", "principal", "session", "policy")


@app.command("list")
def list_command(
    store: StoreOption = None,
    session: Annotated[str | None, typer.Option(help="Only this session.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only this tool.")] = None,
    status: Annotated[str | None, typer.Option(help="Only this status.")] = None,
    last: Annotated[
        int | None, typer.Option(min=1, help="Only the newest. Default: 50, or all with --json.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List calls, oldest first."""
    from typing import get_args

    from gateway.audit.calls import calls, newest_calls
    from gateway.pipeline.messages import Status

    statuses = (*get_args(Status), "running")
    if status is not None and status not in statuses:
        fail(f"There is no status {status!r}. {suggest(status, statuses)}")
    wanted = {"session": session, "tool": tool, "status": status}
    count = last or (None if as_json else _SHOWN_BY_DEFAULT)
    found: Iterator[dict[str, Any]] = (
        call
        for call in (calls if count is None else newest_calls)(open_store(store))
        if all(value is None or call[key] == value for key, value in wanted.items())
    )
    chosen = found if count is None else reversed(list(itertools.islice(found, count)))
    if as_json:
        for call in chosen:
            print_json(call)
        return
    print_calls(chosen)
    if next(found, None):
        print(f"Earlier calls are not shown. Ask for more than {count} with --last.")


def print_calls(calls: Iterable[dict[str, Any]]) -> None:
    rows = [
        (
            str(call["id"])[-8:],
            _local(call["time"], "%m-%d %H:%M:%S"),
            str(call["status"]),
            f"{shorten(str(call['tool']), 64)}({_arguments(call['args'])})",
        )
        for call in calls
    ]
    if rows:
        print_table(("ID", "TIME", "STATUS", "CALL"), rows)
    else:
        print("No calls.")


@app.command()
def show(
    id: Annotated[str, typer.Argument(help="A call's id, or its last digits.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tell the story of one call."""
    from gateway.audit.calls import BOOKKEEPING, find_calls, records_of, summary

    opened = open_store(store)
    matches = find_calls(opened, id)
    if len(matches) != 1:
        why = f"could be {', '.join(matches)}" if matches else "is not the id of any call"
        fail(f"{id!r} {why}. See `gateway audit list`.", FINDING)
    records = records_of(opened, matches[0])
    call = summary(opened, records)
    if as_json:
        print_json(call | {"records": records})
        return
    print(visible(f"Call {call['id']}: {call['status']}"))
    _print_fields({key: call.get(key) for key in _IDENTITY})
    told = {key: call.get(key) for key in _IDENTITY}
    for record in records:
        print(visible(f"\n{_local(record.get('time'), '%Y-%m-%d %H:%M:%S')}  {_event(record)}"))
        news = {k: v for k, v in record.items() if k not in BOOKKEEPING and told.get(k) != v}
        _print_fields({k: v for k, v in news.items() if not k.endswith("_digest")})
        told |= news


@app.command()
def verify(store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Check every record's hash and its place in the chain. Exits with 1 if one is bad."""
    from gateway.audit.verify import verify as verify_log

    verdict = verify_log(open_store(store))
    if as_json:
        heads = {chain: {"seq": seq, "hash": hash} for chain, (seq, hash) in verdict.heads.items()}
        summary = {"ok": not verdict.fault, "records": verdict.records, "fault": verdict.fault}
        print_json(summary | {"heads": heads})
    elif verdict.fault:
        print(visible(f"FAILED. {verdict.fault} The {verdict.records:,} before it are intact."))
    else:
        print(f"OK. {verdict.records:,} records are intact and in order. The newest:")
        for chain, (seq, head) in verdict.heads.items():
            print(visible(f"  chain {chain}, record {seq}") + f"\n  {head}")
        print("Keep that elsewhere: a chain alone can't show that its end was removed.")
    if verdict.fault:
        raise typer.Exit(FINDING)


def _event(record: dict[str, Any]) -> str:
    if record.get("kind") == "decision":
        verdicts = {"allow": "Allowed", "ask": "Put to a person", "deny": "Did not run"}
        return verdicts.get(str(record.get("verdict")), "Decided")
    events = {"outcome": "Ended", "answer": "Answered", "grant": "Granted", "repeat": "Sent again"}
    return events.get(str(record.get("kind")), str(record.get("kind")))


def _print_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value is None or value is False:
            continue
        text = visible(value, keep="\n") if isinstance(value, str) else json_text(value)
        if len(text) > 64 and not isinstance(value, str):
            text = json_text(value, 2)
        print(f"  {visible(name):<13} " + text.replace("\n", "\n" + " " * 16))


def _arguments(args: Any) -> str:
    if not isinstance(args, dict):
        return shorten(json_text(args), 300)
    return shorten(", ".join(f"{k}={shorten(json_text(v), 200)}" for k, v in args.items()), 300)


def _local(time: Any, pattern: str) -> str:
    try:
        return datetime.fromisoformat(time).astimezone().strftime(pattern)
    except (TypeError, ValueError):
        return "?"
