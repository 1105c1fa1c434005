"""Arguments as a person reads and edits them, with the same escapes as the terminal's prompt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gateway.approval.prompt import layout
from gateway.approval.request import Request
from gateway.base import jsonvalue
from gateway.base.errors import ApprovalError
from gateway.base.text import json_text, shorten, visible

_SHORT = 80
_LONG_TEXT = 200
_MOST_INDENTED = 100_000  # indenting can make a value many times longer
_PREVIEW = 160


class Shown(NamedTuple):
    text: str
    remark: str
    hides: bool  # whether it holds characters that would not show by themselves


class Field(NamedTuple):
    """One argument in the form that edits it."""

    key: str
    name: str
    text: str
    is_json: bool


def with_escapes(text: str) -> str:
    return layout.escaped(text, keep="\n")


def whole(value: Any) -> Shown:
    """Show all of a value, so that two different values never look alike."""
    plain = jsonvalue.dump_text(value)
    hides = any(visible(char) != char for char in set(plain))
    if isinstance(value, str) and "\n" in value:
        lines, remarks = layout.spelled_out(value)
        return Shown("\n".join(lines), f"text, {remarks}", hides)
    is_long = isinstance(value, str) and len(value) > _LONG_TEXT
    return Shown(_as_json(value), f"{len(value):,} characters" if is_long else "", hides)


def diff(text: str) -> tuple[str, Iterator[tuple[str, str]]]:
    """Return a remark on the diff, and each of its lines with a CSS class."""
    lines, remarks = layout.spelled_out(text, margin=1)
    return remarks, (({"+": "added", "-": "removed"}.get(line[:1], ""), line) for line in lines)


def preview(args: Mapping[str, Any]) -> str:
    """Return one line for the list of requests. Nobody can approve from that list."""
    text = ""
    for name, value in args.items():
        start = value[:_PREVIEW] if isinstance(value, str | list) else value
        text += f"{name[:_PREVIEW]}={jsonvalue.dump_text(start)[:_PREVIEW]}  "
        if len(text) > _PREVIEW:
            break
    return visible(shorten(text.strip(), _PREVIEW))


def differs(request: Request, name: str) -> bool:
    """Whether an earlier approver has changed this argument."""
    if request.original is None:
        return False
    before, now = (
        jsonvalue.canonical([args[name]] if name in args else [])
        for args in (request.original, request.args)
    )
    return before != now


def fields(request: Request) -> Iterator[Field]:
    """Yield the form's fields. Text is edited as JSON if a form would change or hide any of it."""
    for number, (name, value) in enumerate(request.args.items()):
        if name not in request.bound:
            is_plain = isinstance(value, str) and with_escapes(value) == value
            yield Field(str(number), name, value if is_plain else _as_json(value), not is_plain)


def edited(request: Request, form: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments from a submitted form that was made from `fields`."""
    args = {}
    for field in fields(request):
        if (text := form.get(f"value-{field.key}")) is None:
            raise ApprovalError(f"The form has no value for `{field.name}`. Load it again.")
        if f"omit-{field.key}" not in form:
            args[field.name] = _parsed(text, f"`{field.name}`") if field.is_json else text
    more = _parsed(form.get("more", "").strip() or "{}", "What you added")
    if not isinstance(more, dict):
        raise ApprovalError('Add arguments as a JSON object, such as {"note": "urgent"}.')
    if twice := args.keys() & more.keys():
        raise ApprovalError(f"`{min(twice)}` is given twice. Leave the first one out.")
    return args | more


def _parsed(text: str, what: str) -> Any:
    try:
        return jsonvalue.parse(text)
    except jsonvalue.BadJson as error:
        raise ApprovalError(f"{what} must be JSON, with any text in quotes: {error}.") from None


def _as_json(value: Any) -> str:
    text = json_text(value)
    return json_text(value, indent=2) if _SHORT < len(text) < _MOST_INDENTED else text
