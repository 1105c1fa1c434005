"""Checkpoints: signed statements of the newest record in each hash chain."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from gateway.base.jsonvalue import dump, load
from gateway.store.database import Database, Snapshot
from gateway.store.keys import Keys, is_signature
from gateway.store.log import RECORD_VERSION, timestamp

Heads = dict[str, tuple[int, str]]  # each chain's newest record: its number and its hash


class Checkpoint(NamedTuple):
    kind: str  # "checkpoint", or "boundary" for the last records that were pruned
    key: str
    time: str
    heads: Heads
    fields: dict[str, Any]

    @classmethod
    def sign(cls, keys: Keys, kind: Literal["checkpoint", "boundary"], heads: Heads) -> Checkpoint:
        fields = {
            "v": RECORD_VERSION,
            "kind": kind,
            "key": keys.public_key,
            "time": timestamp(time.time()),
            "heads": {chain: {"seq": seq, "hash": hash} for chain, (seq, hash) in heads.items()},
        }
        return cls.of(fields | {"signature": keys.sign(_signed_bytes(fields))})

    @classmethod
    def of(cls, fields: Any) -> Checkpoint:
        """Build a checkpoint from parsed JSON. Raise ValueError if it has the wrong shape."""
        try:
            heads = {c: (int(h["seq"]), str(h["hash"])) for c, h in fields["heads"].items()}
            return cls(str(fields["kind"]), str(fields["key"]), str(fields["time"]), heads, fields)
        except (KeyError, TypeError, AttributeError, OverflowError):
            raise ValueError("not a checkpoint") from None

    @property
    def records(self) -> int:
        """The number of records ever written, which is also the position of the newest."""
        return sum(seq for seq, _ in self.heads.values())

    @property
    def line(self) -> bytes:
        return dump(self.fields) + b"\n"

    def is_signed(self) -> bool:
        signature = str(self.fields.get("signature"))
        return is_signature(self.key, signature, _signed_bytes(self.fields))


def parse_checkpoints(lines: Iterable[str | bytes]) -> Iterator[Checkpoint]:
    """Parse stored lines, and skip damaged ones.

    A crash can cut a line short. Someone who can damage a line could also remove it.
    """
    for line in lines:
        try:
            checkpoint = Checkpoint.of(load(line))
        except ValueError:
            continue
        yield checkpoint


def _signed_bytes(fields: dict[str, Any]) -> bytes:
    unsigned = {name: value for name, value in fields.items() if name != "signature"}
    return json.dumps(unsigned, sort_keys=True, separators=(",", ":")).encode()


def heads_between(database: Database, after: int, last: int) -> Heads:
    """Return each chain's newest record within this range of positions."""
    rows = database.rows(
        "SELECT chain, seq, hash FROM records WHERE position IN "
        "(SELECT max(position) FROM records WHERE position > ? AND position <= ? GROUP BY chain)",
        (after, last),
    )
    return {chain: (seq, hash) for chain, seq, hash in rows}


class Checkpoints(Protocol):
    """An append-only list, so a new checkpoint can't hide one that the log contradicts."""

    name: str
    if_missing: str  # advice for an operator who finds no checkpoints

    def exist(self) -> bool: ...

    def reading(self, snapshot: Snapshot) -> AbstractContextManager[Iterator[Checkpoint]]:
        """Give the checkpoints written so far, oldest first. Some may lie past `snapshot.last`."""

    def writing(self) -> AbstractContextManager[object]:
        """Lock out other writers. `newest`, `add` and `drop_before` need this lock."""

    def newest(self) -> Checkpoint | None: ...

    def add(self, checkpoint: Checkpoint) -> None: ...

    def drop_before(self, records: int) -> None:
        """Remove older checkpoints. Pruning calls this after it has verified the log."""
