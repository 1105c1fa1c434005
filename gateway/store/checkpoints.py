"""Signed statements of how far every chain had got, kept outside the database."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from gateway.base.errors import StoreError
from gateway.base.jsonvalue import dump, load
from gateway.store.keys import Keys, is_signature, sync_folder
from gateway.store.log import RECORD_VERSION, timestamp

Heads = dict[str, tuple[int, str]]  # each chain's newest record: its number and its hash

_LOCK_WAIT = 5.0
_TAIL = 1 << 16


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


class CheckpointFile:
    """Only ever added to, so that a later checkpoint can't bury one that the log contradicts."""

    def __init__(self, path: Path, lock: Path) -> None:
        self.path, self._lock = path, lock

    @contextlib.contextmanager
    def reading(self) -> Iterator[Iterator[Checkpoint]]:
        """Those written so far. A snapshot of the log that is taken afterwards holds them all."""
        with self._errors("read"):
            file = self.path.open("rb") if self.path.exists() else None
        if file is None:
            yield iter(())
        else:
            with file:
                yield _parsed(file, os.fstat(file.fileno()).st_size)

    def newest(self) -> Checkpoint | None:
        missing = contextlib.suppress(FileNotFoundError)
        with self._errors("read"), missing, self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for reach in (1024, _TAIL):
                start = file.seek(max(size - reach, 0))
                if found := list(_parsed(file, size - start)):
                    return found[-1]
        return None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """One process at a time, so that checkpoints are in order."""
        with self._errors("written"), self._lock.open("rb") as lock:
            until = time.monotonic() + _LOCK_WAIT
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > until:
                        raise
                    time.sleep(0.002)
            yield

    def add(self, checkpoint: Checkpoint) -> None:
        with open(self.path, "a+b", opener=_private) as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + checkpoint.line if torn else checkpoint.line)
            # Losing a later one costs a second's cover, but a log with none looks tampered with.
            if not size:
                self._sync(file)

    def drop_before(self, records: int) -> None:
        """For pruning, which has found the log to agree with them."""
        draft = self.path.with_name(f"{self.path.name}-new")
        with self.reading() as stored, open(draft, "wb", opener=_private) as file:
            file.writelines(one.line for one in stored if one.records >= records)
            self._sync(file)
        draft.replace(self.path)

    def _sync(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())
        sync_folder(self.path.parent)

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"The checkpoints {self.path} can't be {verb}: {error.strerror}."
            ) from None


def _parsed(file: IO[bytes], size: int) -> Iterator[Checkpoint]:
    while size > 0 and (line := file.readline(size)):
        size -= len(line)
        try:
            checkpoint = Checkpoint.of(load(line))
        except ValueError:
            continue  # cut short by a crash; whoever could spoil it could as well remove it
        yield checkpoint


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
