"""Checking that a log is as it was written. audit/verify.py does the same without this package."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from gateway.audit import entries
from gateway.audit.entries import Entry, Row, Tampered
from gateway.audit.search import Progress
from gateway.base.errors import StoreError
from gateway.store import Store, blocks
from gateway.store.checkpoints import Checkpoint, Heads
from gateway.store.database import Snapshot
from gateway.store.keys import load_keys
from gateway.store.log import NO_PREVIOUS, RECORD_VERSION

_HEADER = re.compile(
    rb'\{"v":(\d{1,9}),"chain":"([^"\\]++)","seq":(\d{1,18}),"prev":"(.{64})","time":"[^"]*+",'
    rb'"kind":"[^"]*+","call":(?:null|"([^"\\]*+)")[,}]'
)
_START = (0, NO_PREVIOUS.encode())
_VERSION = b"%d" % RECORD_VERSION
_JSON_BATCH = 64 * blocks.SIZE


@dataclass
class Verification:
    records: int = 0  # how many were found in order, before any fault
    heads: Heads = field(default_factory=dict)
    fault: str | None = None
    pruned: int = 0
    uncovered: int = 0  # records that are newer than every checkpoint
    signed_at: str | None = None  # the time of the newest checkpoint
    key: str | None = None  # the public key that signed it
    key_from: str | None = None  # what vouches for that key, other than the log itself
    kept_covers: int | None = None  # how many records the checkpoints kept elsewhere cover


def verify(
    store: Store,
    kept: Sequence[Checkpoint] = (),
    key: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Verify a store. `kept` are checkpoints from elsewhere, and `key` is the expected key."""
    verifier = _Verifier(kept, key)
    with contextlib.suppress(StoreError):  # an auditor has no key, and needs none
        verifier.keys.append((load_keys(store.place, create=False).public_key, "the store's key"))
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        layout = pool.submit(_layout_fault, store, stop)
        try:
            with entries.stored(store, progress) as stream:
                result = verifier.run(stream, store.checkpoints.if_missing)
            result.fault = result.fault or layout.result()
        finally:
            stop.set()
    return result


def verify_export(
    path: Path,
    kept: Sequence[Checkpoint] = (),
    key: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    with path.open("rb") as file:
        return _Verifier(kept, key).run(entries.exported(file, progress), "Export the log again")


class _Verifier:
    def __init__(self, kept: Sequence[Checkpoint], key: str | None) -> None:
        self.keys = [(key, "--key")] if key else []
        self.keys += [(checkpoint.key, "the kept checkpoint") for checkpoint in kept]
        self._kept = kept
        self._result = Verification()
        self._heads: dict[bytes, tuple[int, bytes]] = {}
        self._confirmed: dict[bytes, int] = {}  # how far a checkpoint has vouched for each chain
        self._expected: dict[int, list[tuple[bytes, bytes, Checkpoint]]] = {}  # by record number
        self._kept_heads: dict[bytes, int] = {}
        self._boundary: dict[bytes, int] = {}

    def run(self, stream: Iterable[Entry], if_unsigned: str) -> Verification:
        result = self._result
        try:
            for checkpoint in self._kept:
                self._expect(checkpoint)
            self._check_stream(stream)
            self._check_end(if_unsigned)
        except Tampered as error:
            result.fault = str(error)
        result.heads = {_text(c): (seq, _text(hash)) for c, (seq, hash) in self._heads.items()}
        result.records = sum(seq for seq, _ in self._heads.values()) - result.pruned
        return result

    def _check_stream(self, stream: Iterable[Entry]) -> None:
        heads, expected, header, position = self._heads, self._expected, _HEADER.match, 0
        for entry in stream:
            if isinstance(entry, Checkpoint):
                self._check_checkpoint(entry)
                position = entry.records
                continue
            position += 1
            digest, found = sha256(entry[1]).hexdigest().encode(), header(entry[1])
            if digest != entry[0] or found is None:
                why = "was altered: its hash does not match" if found else "is not a record"
                raise self._record_fault(entry, position, why)
            version, chain, number, follows, call = found.groups()
            seq, (before, previous) = int(number), heads.get(chain, _START)
            if version != _VERSION:
                why = f"has format version {int(version)}, which this release can't check"
                raise self._record_fault(entry, position, why)
            if seq != before + 1:
                raise Tampered(
                    f"Record {before + 1} of chain {_text(chain)} is missing or out of order: "
                    f"record {seq} is in its place."
                )
            if follows != previous:
                why = "does not follow the record before it: one of the two was replaced"
                raise self._record_fault(entry, position, why)
            if len(entry) > 2 and entry[2:] != (position, chain, seq, call):
                raise self._record_fault(
                    entry, position, "was altered: its columns differ from its body"
                )
            heads[chain] = (seq, digest)
            if seq in expected:
                self._check_kept(chain)

    def _record_fault(self, row: Row, position: int, why: str) -> Tampered:
        if found := _HEADER.match(row[1]):
            # The number in the record may be what was changed, so count instead.
            seq = self._heads.get(found[2], _START)[0] + 1
            if found[2] in self._heads or not self._heads:
                about = f" (call {_text(found[5])})" if found[5] else ""
                return Tampered(f"Record {seq} of chain {_text(found[2])}{about} {why}.")
        return Tampered(f"Record {position} of the log {why}.")

    def _check_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._check_signature(checkpoint)
        stated = {c.encode(): (seq, hash.encode()) for c, (seq, hash) in checkpoint.heads.items()}
        if checkpoint.kind == "boundary" and not self._heads:
            self._heads.update(stated)
            self._boundary = {chain: seq for chain, (seq, _) in stated.items()}
            self._result.pruned = checkpoint.records
            for chain in stated:
                self._check_kept(chain)
        for chain in sorted(stated.keys() | self._heads.keys()):
            self._compare(chain, stated.get(chain, _START), checkpoint)
        if checkpoint.kind != "boundary":
            self._result.signed_at = checkpoint.time

    def _expect(self, checkpoint: Checkpoint) -> None:
        self._check_signature(checkpoint, kept=True)
        for chain, (seq, hash) in checkpoint.heads.items():
            self._expected.setdefault(seq, []).append((chain.encode(), hash.encode(), checkpoint))

    def _check_kept(self, chain: bytes) -> None:
        """Compare this chain's newest record with the kept checkpoints that name that record."""
        seq = self._heads[chain][0]
        for named, hash, checkpoint in self._expected.get(seq, ()):
            if named == chain:
                self._compare(chain, (seq, hash), checkpoint, kept=True)
                self._kept_heads[chain] = seq

    def _compare(
        self, chain: bytes, stated: tuple[int, bytes], checkpoint: Checkpoint, *, kept: bool = False
    ) -> None:
        seq, name = stated[0], _text(chain)
        which = f"the {'kept ' * kept}checkpoint of {checkpoint.time[:19].replace('T', ' ')} UTC"
        have = self._heads.get(chain, _START)
        if have[0] < seq:
            verb = "is" if have[0] + 1 == seq else "are"
            raise Tampered(
                f"{_span(have[0] + 1, seq)} of chain {name} {verb} missing, though {which} "
                "covers that far."
            )
        if have != stated:
            # Checkpoints beside the log prove nothing against someone who has the key.
            known = (self._kept_heads if kept else self._confirmed).get(chain, 0)
            first = min(max(known, self._boundary.get(chain, 0)) + 1, have[0])
            raise Tampered(
                f"{_span(first, have[0])} of chain {name} cannot be trusted: the history differs "
                f"from {which}, so it was rewritten."
            )
        self._confirmed[chain] = max(seq, self._confirmed.get(chain, 0))

    def _check_signature(self, checkpoint: Checkpoint, *, kept: bool = False) -> None:
        time = checkpoint.time[:19].replace("T", " ")
        what = f"The {'kept ' * kept}{checkpoint.kind} of {time} UTC"
        if checkpoint.fields.get("v") != RECORD_VERSION:
            raise Tampered(f"{what} has a format version that this release can't check.")
        if not checkpoint.is_signed():
            raise Tampered(f"{what} was altered: its signature does not match.")
        result = self._result
        if result.key is None:
            result.key, result.key_from = checkpoint.key, self.keys[0][1] if self.keys else None
        for key, source in (
            *self.keys[:2],
            *self.keys[-1:],
            (result.key, "the checkpoint before"),
        ):
            if key != checkpoint.key:
                raise Tampered(
                    f"{what} was signed with a key that does not match {source}. The log was "
                    "replaced, or this is another store's."
                )

    def _check_end(self, if_unsigned: str) -> None:
        result = self._result
        for seq, waiting in sorted(self._expected.items()):
            for chain, hash, checkpoint in waiting:
                if self._heads.get(chain, _START)[0] < seq:
                    self._compare(chain, (seq, hash), checkpoint, kept=True)
        if result.signed_at is None and not self._kept:
            raise Tampered(
                "The log has no checkpoint, though every log starts with one, so its end may have "
                f"been removed. {if_unsigned}, or pass --checkpoint."
            )
        heads = self._heads.items()
        result.uncovered = sum(seq - self._confirmed.get(chain, 0) for chain, (seq, _) in heads)
        if self._kept:
            kept = self._kept_heads.items()
            result.kept_covers = sum(seq - self._boundary.get(chain, 0) for chain, seq in kept)


def _layout_fault(store: Store, stop: threading.Event) -> str | None:
    """Check the schema and the index, which no hash covers but listings rely on."""
    with store.snapshot() as snapshot:
        return (
            _schema_fault(snapshot) or _json_fault(snapshot, stop) or _index_fault(snapshot, stop)
        )


def _schema_fault(snapshot: Snapshot) -> str | None:
    """Report a changed schema. A view, an index or a trigger could falsify any answer."""
    if part := snapshot.altered():
        return (
            f"The store's {part} is not as the gateway made it, so listings may mislead "
            "and new records may be lost. Undo that change, or restore the store from a backup."
        )
    return None


def _json_fault(snapshot: Snapshot, stop: threading.Event) -> str | None:
    sql = (
        f"SELECT max(position), min(CASE WHEN NOT {snapshot.dialect.is_json} THEN position END) "
        "FROM (SELECT position, body FROM records WHERE position > ? "
        f"ORDER BY 1 LIMIT {_JSON_BATCH}) AS batch"
    )
    done = 0
    while done is not None and done < snapshot.last and not stop.is_set():
        ((done, bad),) = snapshot.query(sql, (done,))
        if bad is not None:
            return f"Record {bad} of the log is not JSON, so the gateway did not write it."
    return None


def _index_fault(snapshot: Snapshot, stop: threading.Event) -> str | None:
    columns = ", ".join(blocks.Block._fields)  # by name, as a search reads them
    # The log may have grown, so each row is compared with the end of the log at the same moment.
    sql = f"SELECT (SELECT max(position) FROM records), {columns} FROM blocks WHERE number = ?"
    numbers = "SELECT DISTINCT number FROM blocks WHERE number >= ? ORDER BY number"
    for (number,) in snapshot.query(numbers, (blocks.first_whole(snapshot.first),)):
        if stop.is_set():
            break
        start, end = blocks.span(number)
        snapshot.needed_from = start
        if any(
            number > blocks.last_final(last or 0) or tuple(row) != blocks.describe(snapshot, number)
            for last, *row in snapshot.query(sql, (number,))
        ):
            return (
                f"The index of records {start} to {end} was altered, so listings may leave "
                "calls out. The records are intact: empty the table `blocks` to rebuild it."
            )
    return None


def _span(first: int, last: int) -> str:
    return f"Record {last}" if first == last else f"Records {first} to {last}"


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
