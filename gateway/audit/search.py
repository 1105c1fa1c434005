"""Finding records in a log of any length, with the help of its index of blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.audit.text_search import TextScan, like_pattern
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump_text, load
from gateway.store import blocks
from gateway.store.database import Snapshot
from gateway.store.dialect import Dialect
from gateway.store.truncation import restore_arguments

Record = dict[str, Any]
Progress = Callable[[int, int], object]  # takes the amount done and the total

_SHORTEST_ID = 4
_UNSEARCHED = {"v", "chain", "seq", "prev", "time", "kind", "owner"}


@dataclass(frozen=True)
class Filter:
    since: str | None = None  # times as records have them; a call's time is when it began
    until: str | None = None
    session: str | None = None
    principal: str | None = None
    tool: str | None = None
    status: str | None = None
    rule: str | None = None
    text: str | None = None  # in any value, in either case
    user: str | None = None
    tenant: str | None = None
    policy: str | None = None

    @functools.cached_property
    def exact(self) -> dict[str, str]:
        names = ("session", "user", "tenant", "policy", "principal", "tool", "status", "rule")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def admits(self, call: Record, records: Iterable[Record]) -> bool:
        """Return whether a call, or a record that belongs to no call, matches the filter."""
        if self.since and str(call.get("time")) < self.since:
            return False
        if self.until and str(call.get("time")) >= self.until:
            return False
        if not self.exact.items() <= call.items():
            return False
        if not self.text:
            return True
        text = self.text.lower()
        return any(
            _contains(value, text)
            for record in records
            for name, value in record.items()
            if name not in _UNSEARCHED and not name.endswith("_digest")
        )

    def may_match(self, outlines: str) -> bool:
        """Return whether a block with these outlines in the index may hold a match."""
        return self.exact.keys().isdisjoint(("principal", "tool", "status", "rule")) or any(
            self.principal in (None, principal)
            and self.tool in (None, tool)
            and (status is None or (self.status in (None, status) and self.rule in (None, rule)))
            for principal, tool, status, rule in _parse(outlines)
        )


def _contains(value: Any, text: str) -> bool:
    if type(value) is dict:
        return any(text in key.lower() or _contains(item, text) for key, item in value.items())
    if type(value) is list:
        return any(_contains(item, text) for item in value)
    return text in (value if type(value) is str else dump_text(value)).lower()


class Search:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._dialect = snapshot, snapshot.dialect
        self._find = snapshot.dialect.find.format
        # Other rows of the index describe pruned records, or records newer than the snapshot.
        first, last = blocks.first_whole(snapshot.first), blocks.last_final(snapshot.last)
        self._in_range = f"number BETWEEN {first} AND {last}"

    def candidates(
        self,
        only: Filter,
        newest_first: bool,
        others: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[list[Record]]:
        """Yield the records of each call that may match. `Filter.admits` has the last word."""
        sql, needles = _candidates_query(self._dialect, only, newest_first, others)
        first, last = self._snapshot.first, self._snapshot.last
        for number in self._blocks_for(only, newest_first):
            start, end = self._span(number)
            if progress:
                progress(last - end if newest_first else start - first, last - first + 1)
            for (text,) in self._snapshot.rows(sql, (start, end, *needles)):
                records = [_as_record(record) for _, record in sorted(_parse(f"[{text}]"))]
                if records[0].get("call") is None:
                    yield records
                elif whole := self._all_records(records, number):
                    yield _with_arguments(whole)

    def records_of(self, call: str) -> list[Record]:
        return _with_arguments([record for _, record in self.placed_records_of(call)])

    def placed_records_of(self, call: str) -> list[tuple[int, Record]]:
        """Return a call's records, each with its position."""
        absent = self._blocks_where(
            f"?1 NOT BETWEEN lowest_call AND highest_call OR {self._find('calls', '?2')} = 0",
            (call, call[-blocks.SHORT_ID :]),
        )
        return [
            found for number in self._blocks(absent) for found in self._records_in(number, call)
        ]

    def calls_ending(self, digits: str) -> list[str]:
        """Return up to ten ids of calls that end with these digits."""
        found: set[str] = set()
        if len(digits) >= _SHORTEST_ID:
            listed = self._find("calls || ','", "?")
            absent = self._blocks_where(f"{listed} = 0", (f"{digits[-blocks.SHORT_ID :]},",))
            sql = (
                "SELECT call FROM records WHERE position BETWEEN ? AND ? "
                "AND substr(call, length(call) + 1 - ?) = ?"
            )
            for number in self._blocks(absent):
                rows = self._snapshot.rows(sql, (*self._span(number), len(digits), digits))
                found.update(str(call) for (call,) in rows)
        return sorted(found)[:10]

    def sessions_ending(self, end: str) -> list[str]:
        """Return the session with this id, or else up to ten session ids with this ending."""
        needle = dump_text(end)[1:]
        sql = (
            f"SELECT DISTINCT {self._dialect.of_body('session')} FROM records WHERE position "
            f"BETWEEN ? AND ? AND {self._find('body', '?')} > 0 AND {self._dialect.is_json}"
        )
        found: set[str] = set()
        for number in self._blocks(
            self._blocks_where(f"{self._find('sessions', '?')} = 0", (needle,))
        ):
            rows = self._snapshot.rows(sql, (*self._span(number), needle))
            found.update(name for (name,) in rows if type(name) is str and name.endswith(end))
            if end in found:
                return [end]
        return sorted(found)[:10] if len(end) >= _SHORTEST_ID else []

    def changed(self, since: int) -> Iterator[list[Record]]:
        """Yield the records of each call that was decided or has ended after this position."""
        sql = (
            "SELECT call, min(position) FROM records WHERE position > ? AND position <= ? "
            f"AND {self._dialect.is_json} AND {self._dialect.of_body('kind')} "
            "IN ('decision', 'outcome') GROUP BY call ORDER BY max(position)"
        )
        for call, start in self._snapshot.rows(sql, (since, self._snapshot.last)):
            records = [record for _, record in self._records_in(blocks.number_of(start), call)]
            whole = records and _begins_call(records[0]) and _has_ended(records)
            if records := _with_arguments(records) if whole else self.records_of(str(call)):
                yield records

    def policies(self) -> dict[int, Record]:
        """Return the newest record that holds each policy's text, by position."""
        has = f"{self._find('body', '?')} > 0"
        sql = (
            "SELECT position, body FROM records "
            f"WHERE position <= ? AND call IS NULL AND {has} AND {has} ORDER BY 1"
        )
        rows = self._snapshot.rows(sql, (self._snapshot.last, '"kind":"policy"', '"text":'))
        found = ((at, _as_record(_parse(body))) for at, body in rows)
        newest = {str(record.get("policy_digest")): (at, record) for at, record in found}
        return dict(sorted(newest.values()))

    def _all_records(self, records: list[Record], number: int) -> list[Record] | None:
        """Return all of a call's records if the call begins in this block, or else None."""
        call = str(records[0]["call"])
        if _begins_call(records[0]):
            if not _has_ended(records):
                records += (record for _, record in self._records_in(number + 1, call))
            return records if _has_ended(records) else self.records_of(call)
        if not any(record.get("kind") == "decision" for record in records):
            return None
        # The call began in an earlier block, unless its first record was pruned.
        placed = self.placed_records_of(call)
        start = next((at for at, record in placed if record.get("kind") == "decision"), 0)
        return [record for _, record in placed] if blocks.number_of(start) == number else None

    def _records_in(self, number: int, call: str) -> list[tuple[int, Record]]:
        sql = "SELECT position, body FROM records WHERE position BETWEEN ? AND ? AND call = ?"
        rows = self._snapshot.rows(sql, (*self._span(number), call))
        return [(position, _as_record(_parse(body))) for position, body in rows]

    def _span(self, number: int) -> tuple[int, int]:
        """Return a block's first and last positions, as far as the snapshot reaches."""
        start, end = blocks.span(number)
        return start, min(end, self._snapshot.last)

    def _blocks_for(self, only: Filter, newest_first: bool) -> Iterator[int]:
        names = blocks.indexed_names(only.session, only.user, only.tenant)
        ruled_out = self._blocks_where(
            "latest < ? OR earliest >= ?" + f" OR {self._find('sessions', '?')} = 0" * len(names),
            (only.since, only.until, *map(dump_text, names)),
        )
        may_match, has_open = functools.cache(only.may_match), functools.cache(_has_open_call)
        scan = TextScan(self._snapshot, only.text, newest_first) if only.text else None
        try:
            for number in self._blocks(ruled_out, newest_first):
                outlines = self._outlines(number)
                if outlines is not None and not may_match(outlines):
                    continue
                # A call's text may be in the next block. An open call's text may be anywhere later.
                unsure = outlines is None or has_open(outlines)
                if scan is None or unsure or number in scan or number + 1 in scan:
                    yield number
        finally:
            if scan is not None:
                scan.close()

    def _outlines(self, number: int) -> str | None:
        sql = f"SELECT outlines FROM blocks WHERE number = ? AND {self._in_range}"
        for (outlines,) in self._snapshot.query(sql, (number,)):
            return str(outlines)
        return None

    def _blocks_where(self, where: str, parameters: tuple[str | None, ...]) -> set[int]:
        sql = f"SELECT number FROM blocks WHERE {self._in_range} AND ({where})"
        return {number for (number,) in self._snapshot.rows(sql, parameters)}

    def _blocks(self, ruled_out: set[int], newest_first: bool = False) -> Iterator[int]:
        """Yield the number of every block that has records and is not ruled out."""
        step, number = 1, blocks.number_of(self._snapshot.first)
        sql = "SELECT min(position) FROM records WHERE position >= ?"
        if newest_first:
            step, number = -1, blocks.number_of(self._snapshot.last)
            sql = "SELECT max(position) FROM records WHERE position <= ?"
        while True:
            while number in ruled_out:
                number += step
            ((position,),) = self._snapshot.rows(sql, (self._span(number)[newest_first],))
            if position is None or position > self._snapshot.last:
                return
            number = blocks.number_of(position)
            if number not in ruled_out:
                yield number
            number += step


def _candidates_query(
    dialect: Dialect, only: Filter, newest_first: bool, others: bool
) -> tuple[str, list[str]]:
    """Build a query for one row per call in a block, without calls that clearly don't match."""
    needles: list[str] = []
    in_block = "FROM records WHERE position BETWEEN ?1 AND ?2"
    rows, tests, ended = in_block + ("" if others else " AND call IS NOT NULL"), ["1 = 1"], "0"
    for name, value in only.exact.items():
        needles.append(f'"{name}":{dump_text(value)}')
        in_body, in_bodies = (
            f"{dialect.find.format(text, f'?{len(needles) + 2}')} > 0"
            for text in ("body", "bodies")
        )
        tests.append(f"({in_bodies} OR ended = 0)" if name in ("status", "rule") else in_bodies)
        if name in ("session", "user"):  # few calls match, so leave the rest out before joining
            rows += f" AND (call IS NULL OR call IN (SELECT call {in_block} AND {in_body}))"
    if only.text:
        needles.append(like_pattern(only.text))
        like = dialect.like.format("bodies").replace("?", f"?{len(needles) + 2}")
        tests.append(f"({like} OR ended = 0)")
    if only.status or only.rule or only.text:
        ends = blocks.ends_call(dialect, dialect.parsed)
        ended = f"max(CASE WHEN {dialect.is_json} THEN {ends} ELSE 0 END)"
    bodies = dialect.joined.format("'[' || position || ',' || body || ']'")
    sql = (
        f"SELECT bodies FROM (SELECT min(position) AS start, {ended} AS ended, {bodies} AS bodies "
        f"{rows} GROUP BY coalesce(call, CAST(position AS TEXT)) {dialect.once}) AS calls "
        f"WHERE {' AND '.join(tests)} ORDER BY start {'DESC' if newest_first else ''}"
    )
    return sql, needles


def _with_arguments(records: list[Record]) -> list[Record]:
    """Put back into a call's decisions the large arguments that are stored only once."""
    previous: Record = {}
    for record in records:
        if "args" in record:
            restore_arguments(record, previous)
            previous = record
    return records


def _has_open_call(outlines: str) -> bool:
    return any(status is None for _, _, status, _ in _parse(outlines))


def _begins_call(record: Record) -> bool:
    return record.get("kind") == "decision" and not record.get("continues")


def ends_call(record: Record) -> bool:
    return "duration_ms" in record or record.get("verdict") == "deny"


def _has_ended(records: Iterable[Record]) -> bool:
    return any(map(ends_call, records))


def _parse(text: str) -> Any:
    try:
        return load(text)
    except (ValueError, TypeError):
        raise _damaged() from None


def _as_record(record: Any) -> Record:
    if type(record) is not dict:
        raise _damaged()
    return record


def _damaged() -> StoreError:
    return StoreError("The log is damaged. Run `gateway audit verify`.")
