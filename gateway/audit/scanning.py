"""Looking for text, which no index covers, on several cores at once."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor

from gateway.base.jsonvalue import dump_text
from gateway.store import blocks
from gateway.store.database import Snapshot

_BLOCKS_AT_ONCE = 64
_THREADS = min(os.cpu_count() or 1, 4)
_COMMON = '"0123456789eadcfb:,tisrnolpu_'  # in records, the commonest first
_SHORTEST = 5


def like_pattern(text: str) -> str:
    """Matches at least the bodies with this text. LIKE knows the cases of ASCII letters only."""
    spelt = dump_text(text[:200])[1:-1]
    return f"%{''.join(c if c.isascii() or c.lower() == c.upper() else '_' for c in spelt)}%"


def _from_rare(pattern: str) -> str:
    """A quicker first test: SQLite stops at each place where the first character fits."""
    lower = pattern.lower()
    starts = range(1, max(len(pattern) - _SHORTEST, 2))
    return f"%{pattern[max(starts, key=lambda at: (_COMMON + lower[at]).index(lower[at])) :]}"


class Scan:
    """Says which blocks may hold the text, reading ahead of whoever asks."""

    def __init__(self, snapshot: Snapshot, text: str, backwards: bool) -> None:
        self._snapshot, self._pattern = snapshot, like_pattern(text)
        self._step = -1 if backwards else 1
        self._pool = ThreadPoolExecutor(_THREADS)
        self._stretches: dict[int, Future[set[int]]] = {}

    def __contains__(self, number: int) -> bool:
        own = number // _BLOCKS_AT_ONCE
        for stretch in range(own, own + 2 * _THREADS * self._step, self._step):
            if stretch not in self._stretches:
                self._stretches[stretch] = self._pool.submit(self._read, stretch)
        return number in self._stretches[own].result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _read(self, stretch: int) -> set[int]:
        first = stretch * _BLOCKS_AT_ONCE
        span = blocks.span(first)[0], blocks.span(first + _BLOCKS_AT_ONCE - 1)[1]
        with self._snapshot.another() as snapshot:
            like = snapshot.dialect.like.format("body")
            rows = snapshot.rows(
                f"SELECT DISTINCT (position - 1) / {blocks.SIZE} FROM records "
                f"WHERE position BETWEEN ? AND ? AND {like} AND {like}",
                (*span, _from_rare(self._pattern), self._pattern),
            )
        return {number for (number,) in rows}
