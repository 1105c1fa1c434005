"""Logs to tamper with, and the two verifiers."""

import contextlib
import hashlib
import importlib.util
import io
import json
import sqlite3
import tempfile
from pathlib import Path

from gateway.store import Store
from tests.audit.shop import audit, sql
from tests.support import ROOT

_spec = importlib.util.spec_from_file_location("stand_alone", ROOT / "audit/verify.py")
stand_alone = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(stand_alone)


def opened(path=None, **options):
    return contextlib.closing(Store(path, **options))


def verdicts(path, *options):
    """The exit statuses of both verifiers, for a store or an export."""
    if isinstance(path, str):  # PostgreSQL, of which the stand-alone verifier takes an export
        with tempfile.TemporaryDirectory() as folder:
            exported = export(path, Path(folder, "log.jsonl"))
            ours = audit("verify", "--store", path, *options)
            return ours.exit_code, verdicts(exported, *options)[1]
    ours = audit("verify", *(["--store"] if path.suffix == ".db" else []), path, *options)
    with contextlib.redirect_stdout(io.StringIO()):
        return ours.exit_code, stand_alone.main([str(path), *map(str, options)])


def export(store, to):
    to.write_bytes(audit("export", "--store", store).stdout_bytes)
    return to


def keep_checkpoint(store, to):
    to.write_text(audit("checkpoint", "--store", store).stdout)
    return to


def bodies(store):
    return [body for (body,) in sql(store, "SELECT body FROM records ORDER BY position")]


def rechained(texts):
    """The same records with every number and hash worked out afresh, as a forger would."""
    heads = {}
    for text in texts:
        record = json.loads(text)
        seq, previous = heads.get(record["chain"], (0, "0" * 64))
        record |= {"seq": seq + 1, "prev": previous}
        text = json.dumps(record, separators=(",", ":"), ensure_ascii=False)
        heads[record["chain"]] = (seq + 1, hashlib.sha256(text.encode()).hexdigest())
        yield text


def put_records(store, texts):
    """Replace the log. Every column is made to agree with its body."""
    with contextlib.closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute("DELETE FROM records")
        for position, text in enumerate(texts, 1):
            record, digest = json.loads(text), hashlib.sha256(text.encode()).hexdigest()
            row = (position, record["chain"], record["seq"], record["call"], digest, text)
            connection.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", row)
