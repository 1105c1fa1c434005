"""A reader that waits for its consumer holds no transaction, and is never misled by writers."""

import contextlib
import itertools
import threading
import time

import pytest

from gateway.audit import entries, verify
from gateway.audit.calls import calls
from gateway.audit.prune import prune
from gateway.store import Store, blocks
from gateway.store.database import BATCH, LogPruned
from gateway.store.log import new_id
from tests.audit.logs import opened, verdicts
from tests.audit.shop import sql

pytestmark = pytest.mark.both_stores

CALLS = 2 * BATCH + 10


def add_calls(store, count=CALLS):
    with store.transaction():
        for _ in range(count):
            fields = {"tool": "look", "verdict": "deny", "status": "denied"}
            store.log.append("decision", new_id(), fields)
    store.maintenance.run()


@pytest.fixture
def store():
    with opened() as store:
        add_calls(store)
        yield store


def exported_records(store):
    with entries.stored(store) as stream:
        yield from (entry for entry in stream if type(entry) is tuple)


def has_open_transaction(path):
    if isinstance(path, str):
        name = "application_name = 'tool-gateway'"
        return bool(
            sql(path, f"SELECT 1 FROM pg_stat_activity WHERE {name} AND state ~ 'in trans'")
        )
    ((_, written, copied),) = sql(path, "PRAGMA wal_checkpoint")
    return copied < written


@pytest.mark.parametrize("read", [exported_records, calls])
def test_a_paused_reader_holds_no_transaction_and_sees_no_later_record(store, store_path, read):
    with contextlib.closing(read(store)) as reader:
        next(reader)
        add_calls(store, BATCH)
        assert not has_open_transaction(store_path)
        assert 1 + len(list(reader)) == CALLS


@pytest.mark.parametrize("read", [exported_records, calls])
def test_pruning_ahead_of_a_reader_is_a_clear_error(store, read):
    with contextlib.closing(read(store)) as reader:
        next(reader)
        prune(store, time.time() + 60, "tester")
        with pytest.raises(LogPruned, match="pruned while it was being read"):
            list(reader)


def test_pruning_behind_an_export_leaves_the_export_whole(store, tmp_path):
    with entries.stored(store) as stream:
        lines = entries.as_lines(stream)
        start = list(itertools.islice(lines, CALLS - 2))
        assert prune(store, time.time() + 60, "tester").records == CALLS
        (tmp_path / "log.jsonl").write_bytes(b"".join([*start, *lines]))
    assert verdicts(tmp_path / "log.jsonl") == (0, 0)
    assert verify.verify_export(tmp_path / "log.jsonl").uncovered == 0


def test_a_checkpoint_signed_as_verification_starts_is_no_alarm(store, monkeypatch):
    reading = store.checkpoints.reading

    def after_more_calls(snapshot):
        add_calls(store, 3)
        return reading(snapshot)

    monkeypatch.setattr(store.checkpoints, "reading", after_more_calls)
    result = verify.verify(store)
    assert (result.fault, result.records) == (None, CALLS + 3)


def test_blocks_indexed_during_verification_are_no_alarm(store):
    with store.snapshot() as snapshot:
        add_calls(store, 2 * blocks.SIZE)
        assert verify._index_fault(snapshot, threading.Event()) is None


@pytest.mark.one_store("sqlite")
def test_the_write_ahead_log_shrinks_after_it_has_grown(store_path):
    log = store_path.with_name(f"{store_path.name}-wal")
    with contextlib.closing(Store()) as store:
        with store.transaction():  # the log cuts a long field, so this takes many records
            for _ in range(800):
                store.log.append("note", None, {"text": "x" * 55_000})
        assert log.stat().st_size > 40_000_000
        for _ in range(3):
            store.log.append("note", None, {})
        # It keeps room for the 4,000 pages that are written between two checkpoints.
        assert log.stat().st_size <= 17_000_000
