"""The arguments of Claude Code's tools. A hook is sent calls, but never a definition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_TYPES = {"s": "string", "n": "number", "b": "boolean", "a": "array", "o": "object"}
# Each argument as name:type, in capitals if it is required.
_ARGUMENTS = {
    "Bash": "command:S description:s timeout:n run_in_background:b dangerouslyDisableSandbox:b",
    "Monitor": "description:s timeout_ms:n command:s ws:o",
    "Read": "file_path:S offset:n limit:n pages:s allow_large:b",
    "Write": "file_path:S content:S",
    "Edit": "file_path:S old_string:S new_string:S replace_all:b",
    "NotebookEdit": "notebook_path:S new_source:s cell_id:s cell_type:s edit_mode:s",
    "Glob": "pattern:S path:s",
    "Grep": "pattern:S path:s glob:s type:s output_mode:s -A:n -B:n -C:n context:n -n:b -i:b -o:b "
    "head_limit:n offset:n multiline:b",
    "WebFetch": "url:S prompt:s offset:n",
    "WebSearch": "query:S allowed_domains:a blocked_domains:a",
    "Skill": "skill:S args:s",
}
DESCRIBED = frozenset(_ARGUMENTS)
_PATHS = ("file_path", "notebook_path", "path")
# What JavaScript's `trim` removes, which is not quite what `str.strip` does.
_BLANKS = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_BLANKS += "".join(map(chr, range(0x2000, 0x200B)))


def as_it_is_read(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Claude Code trims a path before it opens it, and for some tools only after the hook."""
    paths = _PATHS if name in DESCRIBED else ()
    return {
        key: value.strip(_BLANKS) if key in paths and isinstance(value, str) else value
        for key, value in arguments.items()
    }


def schema_of(name: str, stated: Mapping[str, Any] | None) -> dict[str, Any]:
    """`stated` is the policy's `schema`, which may declare further arguments."""
    declared = [entry.split(":") for entry in _ARGUMENTS.get(name, "").split()]
    added = (stated or {}).get("properties")
    properties = {
        argument: {"type": part["type"]} if isinstance(part, dict) and "type" in part else {}
        for argument, part in (added.items() if isinstance(added, dict) else ())
    }
    properties |= {argument: {"type": _TYPES[kind.lower()]} for argument, kind in declared}
    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if not declared:
        return schema | {"additionalProperties": True}
    return schema | {"required": [argument for argument, kind in declared if kind.isupper()]}
