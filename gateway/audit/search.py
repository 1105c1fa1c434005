"""Finding records in a log of any length, with the help of its index of blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.audit.scanning import Scan, like_pattern
from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump_text, load
from gateway.store import blocks
from gateway.store.database import Snapshot
from gateway.store.dialect import Dialect

Record = dict[str, Any]
Progress = Callable[[int, int], object]  # told how much is done, and of how much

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

    @functools.cached_property
    def exact(self) -> dict[str, str]:
        names = ("session", "principal", "tool", "status", "rule")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def admits(self, call: Record, records: Iterable[Record]) -> bool:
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

    def fits(self, outlines: str) -> bool:
        """Whether a block with these outlines may hold a match."""
        return self.exact.keys() <= {"session"} or any(
            self.principal in (None, principal)
            and self.tool in (None, tool)
            and (status is None or (self.status in (None, status) and self.rule in (None, rule)))
            for principal, tool, status, rule in _loaded(outlines)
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
        self._first_whole = blocks.first_whole(snapshot.first)

    def stories(
        self,
        only: Filter,
        newest_first: bool,
        others: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[list[Record]]:
        """The records of each call that may match, and of more besides: `Filter.admits` decides."""
        sql, needles = _stories_query(self._dialect, only, newest_first, others)
        first, last = self._snapshot.first, self._snapshot.last
        for number in self._blocks_for(only, newest_first):
            start, end = blocks.span(number)
            if progress:
                progress(last - end if newest_first else start - first, last - first + 1)
            for (text,) in self._snapshot.stream(sql, (start, end, *needles)):
                records = [_checked(record) for _, record in sorted(_loaded(f"[{text}]"))]
                if records[0].get("call") is None:
                    yield records
                elif whole := self._completed(records, number):
                    yield whole

    def records_of(self, call: str) -> list[Record]:
        return [record for _, record in self.placed_records_of(call)]

    def placed_records_of(self, call: str) -> list[tuple[int, Record]]:
        """With their positions."""
        absent = self._indexed(
            f"?1 NOT BETWEEN lowest_call AND highest_call OR {self._find('calls', '?2')} = 0",
            (call, call[-blocks.SHORT_ID :]),
        )
        return [found for number in self._blocks(absent) for found in self._in(number, call)]

    def calls_ending(self, digits: str) -> list[str]:
        """The calls with this id, or whose ids end with these digits. Ten at most."""
        found: set[str] = set()
        if len(digits) >= _SHORTEST_ID:
            listed = self._find("calls || ','", "?")
            absent = self._indexed(f"{listed} = 0", (f"{digits[-blocks.SHORT_ID :]},",))
            sql = (
                "SELECT call FROM records WHERE position BETWEEN ? AND ? "
                "AND substr(call, length(call) + 1 - ?) = ?"
            )
            for number in self._blocks(absent):
                rows = self._snapshot.rows(sql, (*blocks.span(number), len(digits), digits))
                found.update(str(call) for (call,) in rows)
        return sorted(found)[:10]

    def sessions_ending(self, end: str) -> list[str]:
        """The session with this id or else, ten at most, those whose ids end like this."""
        needle = dump_text(end)[1:]
        sql = (
            f"SELECT DISTINCT {self._dialect.of_body('session')} FROM records WHERE position "
            f"BETWEEN ? AND ? AND {self._find('body', '?')} > 0 AND {self._dialect.is_json}"
        )
        found: set[str] = set()
        for number in self._blocks(self._indexed(f"{self._find('sessions', '?')} = 0", (needle,))):
            rows = self._snapshot.rows(sql, (*blocks.span(number), needle))
            found.update(name for (name,) in rows if type(name) is str and name.endswith(end))
            if end in found:
                return [end]
        return sorted(found)[:10] if len(end) >= _SHORTEST_ID else []

    def changed(self, since: int) -> Iterator[list[Record]]:
        """The records of each call that was decided or has ended after this position."""
        sql = (
            "SELECT call, min(position) FROM records WHERE position > ? "
            f"AND {self._dialect.is_json} AND {self._dialect.of_body('kind')} "
            "IN ('decision', 'outcome') GROUP BY call ORDER BY max(position)"
        )
        for call, start in self._snapshot.rows(sql, (since,)):
            records = [record for _, record in self._in(blocks.number_of(start), call)]
            whole = records and _begins(records[0]) and _has_ended(records)
            if records := records if whole else self.records_of(str(call)):
                yield records

    def policies(self) -> dict[int, Record]:
        """The newest record that holds each policy's text, by position."""
        has = f"{self._find('body', '?')} > 0"
        sql = (
            f"SELECT position, body FROM records WHERE call IS NULL AND {has} AND {has} ORDER BY 1"
        )
        rows = self._snapshot.stream(sql, ('"kind":"policy"', '"text":'))
        found = ((at, _checked(_loaded(body))) for at, body in rows)
        newest = {str(record.get("policy_digest")): (at, record) for at, record in found}
        return dict(sorted(newest.values()))

    def _completed(self, records: list[Record], number: int) -> list[Record] | None:
        """All of a call's records, if it begins in this block."""
        call = str(records[0]["call"])
        if _begins(records[0]):
            if not _has_ended(records):
                records += (record for _, record in self._in(number + 1, call))
            return records if _has_ended(records) else self.records_of(call)
        if not any(record.get("kind") == "decision" for record in records):
            return None
        # It began earlier, unless its beginning was pruned.
        placed = self.placed_records_of(call)
        start = next((at for at, record in placed if record.get("kind") == "decision"), 0)
        return [record for _, record in placed] if blocks.number_of(start) == number else None

    def _in(self, number: int, call: str) -> list[tuple[int, Record]]:
        sql = "SELECT position, body FROM records WHERE position BETWEEN ? AND ? AND call = ?"
        rows = self._snapshot.rows(sql, (*blocks.span(number), call))
        return [(position, _checked(_loaded(body))) for position, body in rows]

    def _blocks_for(self, only: Filter, newest_first: bool) -> Iterator[int]:
        session = only.session and dump_text(only.session)
        ruled_out = self._indexed(
            f"latest < ? OR earliest >= ? OR {self._find('sessions', '?')} = 0",
            (only.since, only.until, session),
        )
        fits, has_open = functools.cache(only.fits), functools.cache(_has_open_call)
        scan = Scan(self._snapshot, only.text, newest_first) if only.text else None
        try:
            for number in self._blocks(ruled_out, newest_first):
                outlines = self._outlines(number)
                if outlines is not None and not fits(outlines):
                    continue
                # A call's text may be in the next block or, if it was still open then, further on.
                unsure = outlines is None or has_open(outlines)
                if scan is None or unsure or number in scan or number + 1 in scan:
                    yield number
        finally:
            if scan is not None:
                scan.close()

    def _outlines(self, number: int) -> str | None:
        sql = "SELECT outlines FROM blocks WHERE number = ? AND number >= ?"
        for (outlines,) in self._snapshot.rows(sql, (number, self._first_whole)):
            return str(outlines)
        return None

    def _indexed(self, where: str, parameters: tuple[str | None, ...]) -> set[int]:
        sql = f"SELECT number FROM blocks WHERE number >= {self._first_whole} AND ({where})"
        return {number for (number,) in self._snapshot.stream(sql, parameters)}

    def _blocks(self, ruled_out: set[int], newest_first: bool = False) -> Iterator[int]:
        """Every block that has records and is not ruled out."""
        step, number = 1, blocks.number_of(self._snapshot.first)
        sql = "SELECT min(position) FROM records WHERE position >= ?"
        if newest_first:
            step, number = -1, blocks.number_of(self._snapshot.last)
            sql = "SELECT max(position) FROM records WHERE position <= ?"
        while True:
            while number in ruled_out:
                number += step
            ((position,),) = self._snapshot.rows(sql, (blocks.span(number)[newest_first],))
            if position is None:
                return
            number = blocks.number_of(position)
            if number not in ruled_out:
                yield number
            number += step


def _stories_query(
    dialect: Dialect, only: Filter, newest_first: bool, others: bool
) -> tuple[str, list[str]]:
    """One row for each call in a block. The database passes over those that plainly don't match."""
    needles, tests, ended = [], ["1 = 1"], "0"
    found = f"{dialect.find.format('story', '?')} > 0"
    for name, value in only.exact.items():
        needles.append(f'"{name}":{dump_text(value)}')
        tests.append(f"({found} OR ended = 0)" if name in ("status", "rule") else found)
    if only.text:
        needles.append(like_pattern(only.text))
        tests.append(f"({dialect.like.format('story')} OR ended = 0)")
    if only.status or only.rule or only.text:
        ends = blocks.ends_call(dialect, dialect.parsed)
        ended = f"max(CASE WHEN {dialect.is_json} THEN {ends} ELSE 0 END)"
    story = dialect.joined.format("'[' || position || ',' || body || ']'")
    sql = (
        f"SELECT story FROM (SELECT min(position) AS start, {ended} AS ended, {story} AS story "
        f"FROM records WHERE position BETWEEN ? AND ? {'' if others else 'AND call IS NOT NULL'} "
        f"GROUP BY coalesce(call, CAST(position AS TEXT)) {dialect.once}) AS stories "
        f"WHERE {' AND '.join(tests)} ORDER BY start {'DESC' if newest_first else ''}"
    )
    return sql, needles


def _has_open_call(outlines: str) -> bool:
    return any(status is None for _, _, status, _ in _loaded(outlines))


def _begins(record: Record) -> bool:
    return record.get("kind") == "decision" and not record.get("continues")


def ends_call(record: Record) -> bool:
    return "duration_ms" in record or record.get("verdict") == "deny"


def _has_ended(records: Iterable[Record]) -> bool:
    return any(map(ends_call, records))


def _loaded(text: str) -> Any:
    try:
        return load(text)
    except (ValueError, TypeError):
        raise _damaged() from None


def _checked(record: Any) -> Record:
    if type(record) is not dict:
        raise _damaged()
    return record


def _damaged() -> StoreError:
    return StoreError("The log is damaged. Run `gateway audit verify`.")
