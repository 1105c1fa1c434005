"""`show`, for a call or for a session, and `policy`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.base.text import counted, json_text, shorten, visible
from gateway.cli.audit import options
from gateway.cli.audit.display import as_typed, heading, local, say
from gateway.cli.common import (
    FINDING,
    JsonOption,
    StoreOption,
    fail,
    open_store,
    print_json,
)

if TYPE_CHECKING:
    from gateway.store import Store

Record = dict[str, Any]

_UNFINISHED = {
    "unknown": "It started, and its process ended before any outcome was recorded.",
    "running": "It is still running.",
}
_HOST_EVENTS = {
    "new_turn": "began a new user turn",
    "taint": "marked the session as tainted",
    "context": "set the context",
}
_OF_SESSION = ("principal", "user", "tenant", "policy")
_SHORT_DIGEST = 12
_LONGEST_SHOWN = 4000
_MOST_LINES = 60


def show_command(
    id: Annotated[str, typer.Argument(help="A call's or a session's id, or the end of it.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tell the story of one call, or of one session."""
    from gateway.audit.calls import summary
    from gateway.audit.search import Search

    opened, id = open_store(store), options.typed(id.strip())
    with opened.snapshot() as snapshot:
        search = Search(snapshot)
        calls, sessions = search.calls_ending(id), search.sessions_ending(id)
        matches = [id] if id in sessions else calls + sessions
        if len(matches) != 1:
            why = (
                f"could be {', '.join(matches)}"
                if matches
                else "is not the id of any call or session"
            )
            fail(f"{id!r} {why}. See `gateway audit list`.", FINDING)
        records = [] if matches == sessions else search.records_of(matches[0])
    if not records:
        _show_session(opened, matches[0], as_json)
    elif as_json:
        print_json(summary(opened, records) | {"records": records})
    else:
        _show_call(summary(opened, records), records)


def policy_command(
    digest: Annotated[
        str | None, typer.Argument(help="Its digest, or the start of it. Default: list them all.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a policy as it was when it decided."""
    from gateway.audit.search import Search

    with open_store(store).snapshot() as snapshot:
        kept = list(Search(snapshot).policies().values())
    matches = [one for one in kept if str(one.get("policy_digest")).startswith(digest or "")]
    if digest is None:
        for one in kept:
            if as_json:
                print_json(
                    {key: one.get(key) for key in ("policy_digest", "time", "policy", "path")}
                )
            else:
                when = local(one.get("time"), "%Y-%m-%d %H:%M:%S")
                say(f"{str(one.get('policy_digest'))[:_SHORT_DIGEST]}  {when}  {one.get('policy')}")
    elif len(matches) == 1 and "text" in matches[0]:
        print(json_text(json.loads(matches[0]["text"]), None if as_json else 2))
    else:
        fail(f"{digest!r} does not name one policy. See `gateway audit policy`.", FINDING)


def _show_call(call: Record, records: list[Record]) -> None:
    from gateway.audit.report.views import IDENTITY, events

    heading(f"Call {call['id']}: {call['status']}")
    _print_fields({key: call.get(key) for key in IDENTITY})
    for record, event, new_fields in events(call, records):
        print()
        heading(f"{local(record.get('time'), '%Y-%m-%d %H:%M:%S')}  {event}")
        _print_fields({name: _readable(name, value) for name, value in new_fields.items()})
    if records[-1].get("verdict") == "allow" and call["status"] in _UNFINISHED:
        print()
        say(_UNFINISHED[call["status"]])


def _readable(name: str, value: Any) -> Any:
    if name == "policy_digest":
        return str(value)[:_SHORT_DIGEST]
    return local(value, "%Y-%m-%d %H:%M:%S") if name == "expires" and value else value


def _print_fields(fields: Record) -> None:
    from gateway.store.truncation import cut_to

    for name, value in fields.items():
        if name == "result" or (value is not None and value is not False):
            text = _laid_out(value)
            shown = cut_to(value, _LONGEST_SHOWN) if len(text) > _LONGEST_SHOWN else value
            say(_laid_out(shown), f"  {shorten(visible(name), 14):<15}")
            if shown != value:
                say("Shortened here. Add --json to get all that the log holds.", " " * 17)


def _laid_out(value: Any) -> str:
    """Indent a value's JSON, as far as that does not take too many lines."""
    if isinstance(value, str):
        return value
    line, indented = json_text(value), json_text(value, 2)
    if len(line) > 62 and indented.count("\n") < _MOST_LINES:
        return indented
    if len(line) > 62 and isinstance(value, dict) and len(value) < _MOST_LINES:
        members = (f"  {json_text(name)}: {json_text(item)}" for name, item in value.items())
        return "{\n" + ",\n".join(members) + "\n}"
    return line


def _show_session(store: Store, session: str, as_json: bool) -> None:
    from gateway.audit.calls import calls_with_records
    from gateway.audit.search import Filter
    from gateway.audit.stats import Tally

    tally, day, only = Tally(), None, Filter(session=session)
    for call, records in calls_with_records(store, only):
        first = records[0]
        if as_json:
            print_json(call | {"kind": "call"} if call else first)
            continue
        tally.add(call, records)
        if day is None:
            heading(f"Session {session}")
            named = next(
                (one for _, (one, *_) in calls_with_records(store, only) if "principal" in one),
                first,
            )
            _print_fields({name: named.get(name) for name in _OF_SESSION})
        if day != (day := local(first.get("time"), "%Y-%m-%d")):
            print()
            heading(day)
        when = local(first.get("time"), "%H:%M:%S")
        for number, (label, text) in enumerate(_call_steps(call) if call else _steps(first)):
            say(text, f"{'' if number else when:<8}  {label:<13}")
    if not as_json:
        totals = tally.totals()
        spent = [f"{row['spent']} from {row['budget']}" for row in totals["spend"]]
        spent += (f"${row['usd']} on {row['model']}" for row in totals["models"])
        print()
        say(f"{counted(totals['calls'], 'call')}." + f" Spent {', '.join(spent)}." * bool(spent))


def _call_steps(call: Record) -> list[tuple[str, str]]:
    grounds = [f"{call['status']}"]
    if call["rule"]:
        grounds.append(f"rule {call['rule']}")
    if approver := call.get("approver"):
        grounds.append(f"{'edited' if call.get('edited') else 'answered'} by {approver}")
    if call.get("asked_by"):
        grounds.append(f"left to {call['asked_by']} to ask")
    if call.get("withheld"):
        grounds.append("withheld from the model")
    seen = call.get("message") or call.get("result_start") or call.get("reason")
    if "result" in call:
        seen = call["result"] if isinstance(call["result"], str) else json_text(call["result"])
    return [
        ("Action", as_typed(call)),
        ("", f"{', '.join(grounds)} ({str(call['id'])[-8:]})"),
        *([("Observation", shorten(str(seen), 400))] if seen else []),
    ]


def _steps(record: Record) -> list[tuple[str, str]]:
    if record.get("kind") == "turn":
        state, text = record.get("state"), str(record.get("text"))
        labels = {"final": "Answer", "cut_short": "Cut short", "refused": "Refusal"}
        return [(labels.get(str(state), "Model says"), text)]
    if record.get("kind") == "session":
        return [("Host", _HOST_EVENTS.get(event := str(record.get("event")), event))]
    if record.get("kind") == "model":
        cost = "price unknown" if record.get("cost") is None else f"${record['cost']}"
        return [("Model", f"{record.get('model')}, {'at most ' * ('estimated' in record)}{cost}")]
    return []
