"""A log as one stream of records and checkpoints, from a store or from an export."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from gateway.audit.search import Progress
from gateway.base.jsonvalue import load
from gateway.store import Store
from gateway.store.checkpoints import Checkpoint, Heads
from gateway.store.database import Snapshot

# A stated hash and a body. From a store, also the columns: position, chain, number and call.
Row = tuple[Any, ...]
Entry = Row | Checkpoint

_OPENING, _MIDDLE = b'{"hash":"', b'","record":'
_HASH_END = len(_OPENING) + 64
_BODY_START = _HASH_END + len(_MIDDLE)
_REPORT_EVERY = 4096
# Checking a signature costs as much as checking 20 records. So a checkpoint that agrees with the
# log is skipped, unless it is the last or this many records would pass without a checkpoint.
_CHECKPOINT_GAP = 200
_MOST_BYTES = 1 << 26


class Tampered(Exception):
    """The log is not as it was written. The message says where."""


@contextlib.contextmanager
def stored(store: Store, progress: Progress | None = None) -> Iterator[Iterator[Entry]]:
    """Give the store's records and checkpoints as one stream."""
    with store.snapshot() as snapshot, store.checkpoints.reading(snapshot) as checkpoints:
        snapshot.extend()  # or a checkpoint signed a moment ago would cover records past the end
        yield _merged(snapshot, checkpoints, progress)


def boundary_of(snapshot: Snapshot) -> Checkpoint | None:
    """Return the signed boundary that the latest pruning left, if there is one."""
    for (text,) in snapshot.rows("SELECT value FROM meta WHERE name = 'boundary'"):
        try:
            return Checkpoint.of(load(text))
        except (ValueError, TypeError):
            raise Tampered("The boundary that pruning left is damaged.") from None
    return None


def _merged(
    snapshot: Snapshot, checkpoints: Iterator[Checkpoint], progress: Progress | None
) -> Iterator[Entry]:
    """Yield the records, and each checkpoint straight after the last record that it covers."""
    heads: dict[bytes, tuple[Any, bytes]] = {}
    pruned = 0
    if boundary := boundary_of(snapshot):
        yield boundary
        heads, pruned = _as_stored(boundary.heads), boundary.records
    count = given_at = pruned
    pending = ((one.records, one) for one in checkpoints if one.records >= pruned)
    due, checkpoint = next(pending, (0, None))
    rows = snapshot.records()
    while True:
        while checkpoint is not None and due <= count:
            reached = checkpoint
            due, checkpoint = next(pending, (0, None))
            matters = checkpoint is None or due - given_at > _CHECKPOINT_GAP
            if matters or _as_stored(reached.heads) != heads:
                given_at = count
                yield reached
        if (row := next(rows, None)) is None:
            break
        yield row
        heads[row[3]] = (row[4], row[0])
        count += 1
        if progress and not count % _REPORT_EVERY:
            progress(count - pruned, snapshot.last - pruned)
    if checkpoint is not None:
        yield checkpoint  # it covers records that are gone


def _as_stored(heads: Heads) -> dict[bytes, tuple[Any, bytes]]:
    return {chain.encode(): (seq, hash.encode()) for chain, (seq, hash) in heads.items()}


def as_lines(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield the lines of an export."""
    for entry in entries:
        if isinstance(entry, Checkpoint):
            yield entry.line
        else:
            yield b"%s%s%s%s}\n" % (_OPENING, entry[0], _MIDDLE, entry[1])


def exported(file: IO[bytes], progress: Progress | None = None) -> Iterator[Entry]:
    """Parse the lines of an export."""
    size, done = os.fstat(file.fileno()).st_size, 0
    for number, line in enumerate(iter(partial(file.readline, _MOST_BYTES), b""), 1):
        if len(line) == _MOST_BYTES and not line.endswith(b"\n"):
            if not line.startswith(_OPENING):  # a record is as long as its policy allowed
                raise Tampered(
                    f"Line {number} is no record, and is over the limit of {_MOST_BYTES:,} "
                    "bytes. Export the log again."
                )
            line += file.readline()
        done += len(line)
        line = (line.removeprefix(codecs.BOM_UTF8) if number == 1 else line).rstrip(b"\r\n")
        if line.startswith(_OPENING) and line.startswith(_MIDDLE, _HASH_END) and line[-1:] == b"}":
            yield line[len(_OPENING) : _HASH_END], line[_BODY_START:-1]
        elif line:
            try:
                checkpoint = Checkpoint.of(load(line))
            except ValueError:
                hint = (
                    " Is this the output of `gateway audit export`, as JSON Lines in UTF-8? "
                    "A store is named with --store."
                )
                raise Tampered(
                    f"Line {number} is neither a record nor a checkpoint.{hint * (number == 1)}"
                ) from None
            yield checkpoint
        if progress and size and not number % _REPORT_EVERY:
            progress(done, size)


def kept_checkpoints(path: Path) -> list[Checkpoint]:
    """Read the checkpoints in a file that was kept elsewhere, in any JSON layout."""
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES:,} bytes. Split it.")
    found: list[Checkpoint] = []
    decoder, at = json.JSONDecoder(), 0
    try:
        text = data.decode(json.detect_encoding(data)).strip()
        while not found or at < len(text):
            fields, at = decoder.raw_decode(text, at)
            found.append(Checkpoint.of(fields))
            while text[at : at + 1].isspace():
                at += 1
    except (ValueError, RecursionError):
        raise ValueError(
            f"{path} is not a checkpoint. Make one with `gateway audit checkpoint > FILE`."
        ) from None
    return found
