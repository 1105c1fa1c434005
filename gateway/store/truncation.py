"""Keeps what is stored small: cuts long values, and stores a large argument only once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gateway.base.jsonvalue import dump, dump_text

LONGEST_FIELD = 64 * 1024  # bytes of JSON
CUT = "[cut: "  # begins each note that stands for something left out
SAME = f"{CUT}stored once]"

_FAIR_MEMBERS = 64  # this many members of an object or a list always get a share of its room
_LEAST_SHARE = 128
_NOTE = 40  # bytes for a note that says what was left out
_DEEPEST = 8  # deeper values are cut as text, because each level costs a pass over the value
_LONGEST_KEY = 80
_WORTH_SHARING = 256


def cut_fields(fields: Mapping[str, Any], digest: Callable[[bytes], str]) -> dict[str, Any]:
    """Cut a record's long fields. Its member `cut` gives the length and digest of each."""
    kept, notes = dict(fields), {}
    for name, value in fields.items():
        if len(whole := dump(value)) > LONGEST_FIELD:
            kept[name] = _cut(value, LONGEST_FIELD, 0)
            notes[name] = {"length": len(whole), "digest": digest(whole)}
    return kept | {"cut": fields.get("cut", {}) | notes} if notes else kept


def cut_to(value: Any, room: int) -> Any:
    """Return the value, cut as the log would cut it if it is over `room` bytes of JSON."""
    return _cut(value, room, 0) if len(dump(value)) > room else value


def share(arguments: Any, source: Any) -> tuple[Any, list[str]]:
    """Replace each large argument that `source` holds too. Also returns the names replaced."""
    if type(arguments) is not dict or type(source) is not dict:
        return arguments, []
    names = [
        name
        for name, value in arguments.items()
        if (type(value) in (dict, list) or (type(value) is str and len(value) > _WORTH_SHARING))
        and len(name) <= _LONGEST_KEY
        and len(whole := dump(value)) > _WORTH_SHARING
        and whole == dump(source.get(name))  # `==` alone takes 1 for true
    ][:_FAIR_MEMBERS]
    return arguments | dict.fromkeys(names, SAME) if names else arguments, names


def unshare(arguments: Any, source: Any, names: Iterable[str]) -> Any:
    """Undo `share`, as far as `source` still has the values."""
    if type(arguments) is not dict or type(source) is not dict:
        return arguments
    return arguments | {name: source[name] for name in names if name in source}


def restore_arguments(decision: dict[str, Any], previous: Mapping[str, Any]) -> None:
    """Put back what a decision shares with the call's previous decision, and `sent` with `args`."""
    same = decision.pop("same", {})
    for name, source in (("args", previous), ("sent", decision)):
        if name in same:
            decision[name] = unshare(decision[name], source.get("args"), same[name])
            # The previous decision may have been cut, or pruned.
            if "args" not in source or "args" in source.get("cut", ()):
                note = source.get("cut", {}).get("args", {})
                decision["cut"] = {name: note} | decision.get("cut", {})


def _cut(value: Any, room: int, depth: int) -> Any:
    """Fit a value that is too long into `room` bytes of JSON."""
    if type(value) not in (dict, list) or depth > _DEEPEST or room < 2 * _LEAST_SHARE:
        return _cut_text(value if type(value) is str else dump_text(value), room)
    keys = [_cut_key(key, n) for n, key in enumerate(value)] if type(value) is dict else None
    items = list(value.values()) if keys else value
    # Members are kept in order while each can have a least share. The smallest are served first,
    # so a padded member is cut and its neighbours stay whole.
    room -= _NOTE
    least, needed, sizes = max(room // _FAIR_MEMBERS - 2 * _LONGEST_KEY, _LEAST_SHARE), 0, []
    for number, item in enumerate(items):
        size, label = len(dump(item)), len(dump(keys[number])) + 2 if keys else 1
        if (needed := needed + min(size, least)) > room - label:
            break
        room -= label
        sizes.append(size)
    kept = items[: len(sizes)]
    for served, number in enumerate(sorted(range(len(kept)), key=sizes.__getitem__)):
        if sizes[number] > (fair := room // (len(kept) - served)):
            kept[number] = _cut(kept[number], fair, depth + 1)
        room -= min(sizes[number], fair)
    note = [f"{CUT}{len(items) - len(kept):,} more]"] if len(kept) < len(items) else []
    return dict(zip(keys, kept, strict=False)) | dict.fromkeys(note) if keys else kept + note


def _cut_key(key: str, number: int) -> str:
    return key if len(key) <= _LONGEST_KEY else f"{key[: _LONGEST_KEY // 2]}{CUT}key {number}]"


def _cut_text(text: str, room: int) -> str:
    """Keep both ends, so that padding in front does not hide what follows."""
    each = min(max(room - _NOTE, 0), len(text)) // 2
    while True:
        start, end = text[:each], text[len(text) - each :]
        cut = f"{start}{CUT}{len(text) - 2 * each:,} characters]{end}"
        if not each or len(dump(cut)) <= room:
            return cut
        each = each * 2 // 3
