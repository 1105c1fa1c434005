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
from gateway.audit.layout import layout_fault
from gateway.audit.search import Progress
from gateway.base.errors import StoreError
from gateway.store import Store
from gateway.store.checkpoints import Checkpoint, Heads
from gateway.store.keys import load_keys
from gateway.store.log import NO_PREVIOUS, RECORD_VERSION

_HEADER = re.compile(
    rb'\{"v":(\d{1,9}),"chain":"([^"\\]++)","seq":(\d{1,18}),"prev":"(.{64})","time":"[^"]*+",'
    rb'"kind":"[^"]*+","call":(?:null|"([^"\\]*+)")[,}]'
)
_START = (0, NO_PREVIOUS.encode())
_VERSION = b"%d" % RECORD_VERSION


@dataclass
class Verdict:
    records: int = 0  # found in order, before any fault
    heads: Heads = field(default_factory=dict)
    fault: str | None = None
    pruned: int = 0
    uncovered: int = 0  # newer than every checkpoint
    signed_at: str | None = None  # the time of the newest checkpoint
    key: str | None = None  # the public key that signed it
    key_from: str | None = None  # what vouches for that key, other than the log itself
    kept_covers: int | None = None  # how many records the checkpoints kept elsewhere cover


def verify(
    store: Store,
    kept: Sequence[Checkpoint] = (),
    key: str | None = None,
    progress: Progress | None = None,
) -> Verdict:
    verifier = _Verifier(kept, key)
    with contextlib.suppress(StoreError):  # an auditor has no key, and needs none
        verifier.keys.append((load_keys(store.place, create=False).public_key, "the store's key"))
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        layout = pool.submit(layout_fault, store, stop)
        try:
            with entries.stored(store, progress) as stream:
                verdict = verifier.judge(stream, store.checkpoints.if_missing)
            verdict.fault = verdict.fault or layout.result()
        finally:
            stop.set()
    return verdict


def verify_export(
    path: Path,
    kept: Sequence[Checkpoint] = (),
    key: str | None = None,
    progress: Progress | None = None,
) -> Verdict:
    with path.open("rb") as file:
        return _Verifier(kept, key).judge(entries.exported(file, progress), "Export the log again")


class _Verifier:
    def __init__(self, kept: Sequence[Checkpoint], key: str | None) -> None:
        self.keys = [(key, "--key")] if key else []
        self.keys += [(checkpoint.key, "the kept checkpoint") for checkpoint in kept]
        self._kept = kept
        self._verdict = Verdict()
        self._heads: dict[bytes, tuple[int, bytes]] = {}
        self._confirmed: dict[bytes, int] = {}  # how far a checkpoint has vouched for each chain
        self._awaited: dict[int, list[tuple[bytes, bytes, Checkpoint]]] = {}  # by number
        self._kept_heads: dict[bytes, int] = {}
        self._boundary: dict[bytes, int] = {}

    def judge(self, stream: Iterable[Entry], if_unsigned: str) -> Verdict:
        verdict = self._verdict
        try:
            for checkpoint in self._kept:
                self._await(checkpoint)
            self._follow(stream)
            self._conclude(if_unsigned)
        except Tampered as error:
            verdict.fault = str(error)
        verdict.heads = {_text(c): (seq, _text(hash)) for c, (seq, hash) in self._heads.items()}
        verdict.records = sum(seq for seq, _ in self._heads.values()) - verdict.pruned
        return verdict

    def _follow(self, stream: Iterable[Entry]) -> None:
        heads, awaited, header, position = self._heads, self._awaited, _HEADER.match, 0
        for entry in stream:
            if isinstance(entry, Checkpoint):
                self._take(entry)
                position = entry.records
                continue
            position += 1
            digest, found = sha256(entry[1]).hexdigest().encode(), header(entry[1])
            if digest != entry[0] or found is None:
                why = "was altered: its hash does not match" if found else "is not a record"
                raise self._bad(entry, position, why)
            version, chain, number, follows, call = found.groups()
            seq, (before, previous) = int(number), heads.get(chain, _START)
            if version != _VERSION:
                why = f"has format version {int(version)}, which this release can't check"
                raise self._bad(entry, position, why)
            if seq != before + 1:
                raise Tampered(
                    f"Record {before + 1} of chain {_text(chain)} is missing or out of order: "
                    f"record {seq} is in its place."
                )
            if follows != previous:
                why = "does not follow the record before it: one of the two was replaced"
                raise self._bad(entry, position, why)
            if len(entry) > 2 and entry[2:] != (position, chain, seq, call):
                raise self._bad(entry, position, "was altered: its columns differ from its body")
            heads[chain] = (seq, digest)
            if seq in awaited:
                self._meet(chain)

    def _bad(self, row: Row, position: int, why: str) -> Tampered:
        if found := _HEADER.match(row[1]):
            # Its own number may be the very thing that was changed.
            seq = self._heads.get(found[2], _START)[0] + 1
            if found[2] in self._heads or not self._heads:
                about = f" (call {_text(found[5])})" if found[5] else ""
                return Tampered(f"Record {seq} of chain {_text(found[2])}{about} {why}.")
        return Tampered(f"Record {position} of the log {why}.")

    def _take(self, checkpoint: Checkpoint) -> None:
        self._check_signature(checkpoint)
        stated = {c.encode(): (seq, hash.encode()) for c, (seq, hash) in checkpoint.heads.items()}
        if checkpoint.kind == "boundary" and not self._heads:
            self._heads.update(stated)
            self._boundary = {chain: seq for chain, (seq, _) in stated.items()}
            self._verdict.pruned = checkpoint.records
            for chain in stated:
                self._meet(chain)
        for chain in sorted(stated.keys() | self._heads.keys()):
            self._compare(chain, stated.get(chain, _START), checkpoint)
        if checkpoint.kind != "boundary":
            self._verdict.signed_at = checkpoint.time

    def _await(self, checkpoint: Checkpoint) -> None:
        self._check_signature(checkpoint, kept=True)
        for chain, (seq, hash) in checkpoint.heads.items():
            self._awaited.setdefault(seq, []).append((chain.encode(), hash.encode(), checkpoint))

    def _meet(self, chain: bytes) -> None:
        """Hold this chain's head to the kept checkpoints that name it."""
        seq = self._heads[chain][0]
        for named, hash, checkpoint in self._awaited.get(seq, ()):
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
        verdict = self._verdict
        if verdict.key is None:
            verdict.key, verdict.key_from = checkpoint.key, self.keys[0][1] if self.keys else None
        for key, source in (
            *self.keys[:2],
            *self.keys[-1:],
            (verdict.key, "the checkpoint before"),
        ):
            if key != checkpoint.key:
                raise Tampered(
                    f"{what} was signed with a key that does not match {source}. The log was "
                    "replaced, or this is another store's."
                )

    def _conclude(self, if_unsigned: str) -> None:
        verdict = self._verdict
        for seq, waiting in sorted(self._awaited.items()):
            for chain, hash, checkpoint in waiting:
                if self._heads.get(chain, _START)[0] < seq:
                    self._compare(chain, (seq, hash), checkpoint, kept=True)
        if verdict.signed_at is None and not self._kept:
            raise Tampered(
                "The log has no checkpoint, though every log starts with one, so its end may have "
                f"been removed. {if_unsigned}, or pass --checkpoint."
            )
        heads = self._heads.items()
        verdict.uncovered = sum(seq - self._confirmed.get(chain, 0) for chain, (seq, _) in heads)
        if self._kept:
            kept = self._kept_heads.items()
            verdict.kept_covers = sum(seq - self._boundary.get(chain, 0) for chain, seq in kept)


def _span(first: int, last: int) -> str:
    return f"Record {last}" if first == last else f"Records {first} to {last}"


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
