"""Checking that each record is as it was written, and follows the one before it in its chain."""

from __future__ import annotations

from dataclasses import dataclass, field

from gateway.base.jsonvalue import load
from gateway.store import Store
from gateway.store.log import NO_PREVIOUS, RECORD_VERSION, record_hash


@dataclass
class Verdict:
    records: int = 0  # found good, before any fault
    heads: dict[str, tuple[int, str]] = field(default_factory=dict)  # each chain's number and hash
    fault: str | None = None


def verify(store: Store) -> Verdict:
    verdict = Verdict()
    rows = store.database.stream(
        "SELECT CAST(chain AS TEXT), seq, CAST(call AS TEXT), CAST(hash AS TEXT), "
        "CAST(body AS TEXT) FROM records ORDER BY position"
    )
    for row in rows:
        chain, call, stated = (
            text and text.decode(errors="replace") for text in row[:1] + row[2:4]
        )
        seq, body = row[1], row[4]
        before, previous = verdict.heads.get(chain, (0, NO_PREVIOUS))
        if why := _fault(body, stated, (chain, seq, call), before, previous):
            about = f" (call {call})" if call else ""
            verdict.fault = f"Record {seq} of chain {chain}{about} {why}."
            break
        verdict.heads[chain] = (seq, stated)
        verdict.records += 1
    return verdict


def _fault(
    body: bytes, stated: str, columns: tuple[object, ...], before: int, previous: str
) -> str | None:
    if record_hash(body) != stated:
        return "was altered: its hash does not match"
    try:
        record = load(body)
        named = (record["chain"], record["seq"], record["call"])
        version, follows = int(record["v"]), record["prev"]
    except (ValueError, KeyError, TypeError):
        return "is not a record"
    if version > RECORD_VERSION:
        return f"has format version {version}, which this release can't check"
    if named != columns:
        return "was altered: its columns differ from its body"
    if record["seq"] != before + 1:
        return f"follows record {before}: records were removed, added or reordered"
    if follows != previous:
        return "does not follow the record before it, which was replaced"
    return None
