"""The few things that SQLite and PostgreSQL spell differently."""

from __future__ import annotations

from typing import NamedTuple


class Dialect(NamedTuple):
    """Pieces of SQL. Those with braces are filled in with `format`."""

    is_json: str  # whether `body` can be parsed
    parsed: str  # `body`, as `member` and `outline` take it
    member: str  # {0} parsed, {1} the member's name: its text
    outline: str  # {0} parsed: its principal, tool, status and rule, as the text of a JSON array
    joined: str  # an aggregate: texts with commas between
    as_array: str  # an aggregate: the text of a JSON array
    find: str  # {1} within {0}: its place, or 0
    like: str  # {0} against a pattern, with ASCII letters in either case
    once: str  # ends a subquery that must not be merged into the query around it
    raw_records: str  # every record's hash, body, position, chain, number and call; text as bytes

    def of_body(self, name: str) -> str:
        return self.member.format(self.parsed, name)


SQLITE = Dialect(
    is_json="json_valid(body)",
    parsed="body",
    member="json_extract({}, '$.{}')",
    outline="json_extract({}, '$.principal', '$.tool', '$.status', '$.rule')",
    joined="group_concat({})",
    as_array="json_group_array({})",
    find="instr({}, {})",
    like="{} LIKE ?",
    once="LIMIT -1",
    # A search can't see into a value of the wrong type, so such a value counts as altered.
    raw_records="CAST(hash AS BLOB), "
    "CAST(CASE typeof(body) WHEN 'text' THEN body ELSE '' END AS BLOB), position, "
    "CAST(chain AS BLOB), seq, CAST(CASE typeof(call) WHEN 'blob' THEN '?' ELSE call END AS BLOB)",
)

POSTGRESQL = Dialect(
    is_json="true",  # or else parsing it fails the whole query
    # jsonb can't hold NUL. Escaped backslashes are replaced first, as text may only look like NUL.
    parsed=r"CAST(replace(replace(body, '\\', '\u005c'), '\u0000', '\ufffd') AS jsonb)",
    member="({} ->> '{}')",
    outline="CAST(jsonb_build_array("
    "{0} -> 'principal', {0} -> 'tool', {0} -> 'status', {0} -> 'rule') AS text)",
    joined="string_agg({}, ',')",
    as_array="coalesce(CAST(json_agg({}) AS text), '[]')",
    find="strpos({}, {})",
    like="{} ILIKE ? ESCAPE ''",
    once="OFFSET 0",
    raw_records="convert_to(hash, 'UTF8'), convert_to(body, 'UTF8'), position, "
    "convert_to(chain, 'UTF8'), seq, convert_to(call, 'UTF8')",
)
