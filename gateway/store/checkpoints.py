"""Signed statements of how far every chain had got."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from gateway.base.jsonvalue import dump
from gateway.store.database import Database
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
        """Raises ValueError if this has not the shape of a checkpoint."""
        try:
            heads = {c: (int(h["seq"]), str(h["hash"])) for c, h in fields["heads"].items()}
            return cls(str(fields["kind"]), str(fields["key"]), str(fields["time"]), heads, fields)
        except (KeyError, TypeError, AttributeError, OverflowError):
            raise ValueError("not a checkpoint") from None

    @property
    def records(self) -> int:
        """How many had ever been written. In a store, that is the position of the last."""
        return sum(seq for seq, _ in self.heads.values())

    @property
    def line(self) -> bytes:
        return dump(self.fields) + b"\n"

    def is_signed(self) -> bool:
        signature = str(self.fields.get("signature"))
        return is_signature(self.key, signature, _signed_bytes(self.fields))


def _signed_bytes(fields: dict[str, Any]) -> bytes:
    unsigned = {name: value for name, value in fields.items() if name != "signature"}
    return json.dumps(unsigned, sort_keys=True, separators=(",", ":")).encode()


def heads_between(database: Database, after: int, last: int) -> Heads:
    """Each chain's newest record among those at these positions."""
    rows = database.rows(
        "SELECT chain, seq, hash FROM records WHERE position IN "
        "(SELECT max(position) FROM records WHERE position > ? AND position <= ? GROUP BY chain)",
        (after, last),
    )
    return {chain: (seq, hash) for chain, seq, hash in rows}


class Checkpoints(Protocol):
    """Only ever added to, so that a later checkpoint can't bury one that the log contradicts."""

    name: str
    if_missing: str  # what to do about it

    def exist(self) -> bool: ...

    def reading(self) -> AbstractContextManager[Iterator[Checkpoint]]:
        """Those written so far. A snapshot of the log that is taken afterwards holds them all."""

    def writing(self) -> AbstractContextManager[object]:
        """Round each of the next three. One process at a time, so that they are in order."""

    def newest(self) -> Checkpoint | None: ...

    def add(self, checkpoint: Checkpoint) -> None: ...

    def drop_before(self, records: int) -> None:
        """For pruning, which has found the log to agree with them."""
