"""Searching records for text. No index covers text, so several threads scan the log."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor

from gateway.base.jsonvalue import dump_text
from gateway.store import blocks
from gateway.store.database import Snapshot

_BLOCKS_AT_ONCE = 64
_THREADS = min(os.cpu_count() or 1, 4)
_COMMON = '"0123456789eadcfb:,tisrnolpu_'  # characters in records, the commonest first
_SHORTEST = 5


def like_pattern(text: str) -> str:
    """Return a LIKE pattern that matches every body with this text, and perhaps others.

    LIKE ignores case only for ASCII letters, so other letters become wildcards.
    """
    spelt = dump_text(text[:200])[1:-1]
    return f"%{''.join(c if c.isascii() or c.lower() == c.upper() else '_' for c in spelt)}%"


def _rare_suffix(pattern: str) -> str:
    """Return the end of the pattern, from its rarest character, as a quick first test.

    SQLite tries a match wherever the first character fits, so a rare character is faster.
    """
    lower = pattern.lower()
    starts = range(1, max(len(pattern) - _SHORTEST, 2))
    return f"%{pattern[max(starts, key=lambda at: (_COMMON + lower[at]).index(lower[at])) :]}"


class TextScan:
    """The set of blocks that may hold the text. Threads scan ahead of the blocks asked about."""

    def __init__(self, snapshot: Snapshot, text: str, backwards: bool) -> None:
        self._snapshot, self._pattern = snapshot, like_pattern(text)
        self._step = -1 if backwards else 1
        self._pool = ThreadPoolExecutor(_THREADS)
        self._batches: dict[int, Future[set[int]]] = {}

    def __contains__(self, number: int) -> bool:
        own = number // _BLOCKS_AT_ONCE
        for batch in range(own, own + 2 * _THREADS * self._step, self._step):
            if batch not in self._batches:
                self._batches[batch] = self._pool.submit(self._read, batch)
        return number in self._batches[own].result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _read(self, batch: int) -> set[int]:
        first = batch * _BLOCKS_AT_ONCE
        span = blocks.span(first)[0], blocks.span(first + _BLOCKS_AT_ONCE - 1)[1]
        with self._snapshot.another() as snapshot:
            like = snapshot.dialect.like.format("body")
            rows = snapshot.rows(
                f"SELECT DISTINCT (position - 1) / {blocks.SIZE} FROM records "
                f"WHERE position BETWEEN ? AND ? AND {like} AND {like}",
                (*span, _rare_suffix(self._pattern), self._pattern),
            )
        return {number for (number,) in rows}
