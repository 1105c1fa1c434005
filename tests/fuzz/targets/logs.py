"""Logs that come back in: exports, kept checkpoints, and stores that are replayed."""

import contextlib
import functools
import io
import json
import sqlite3

from audit import verify as stand_alone
from gateway import Gateway
from gateway.audit.entries import kept_checkpoints
from gateway.audit.search import Filter
from gateway.audit.verify import verify_export
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dump
from gateway.store import Store
from gateway.workbench.dry import HostInputs
from gateway.workbench.learn import learn
from gateway.workbench.replay import Replay
from gateway.workbench.replay_log import PolicyLog
from gateway.workbench.replay_setup import replay_setup
from tests.fuzz.scratch import folder, saved
from tests.fuzz.targets.arguments import JSON_PIECES
from tests.support import ROOT, echo, policy

SAMPLES = ROOT / "audit/v1"
EXPORT = (SAMPLES / "sample.jsonl").read_bytes().splitlines()
KEPT = json.loads((SAMPLES / "kept.json").read_bytes())
SETTINGS = policy({"echo": {"effect": "write", "rules": [{"deny": "args.a == 1"}]}})
TOOL = echo({"type": "object", "properties": {"a": {}, "b": {}}, "additionalProperties": True})


def _passes_alone(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return stand_alone.main(list(map(str, arguments))) == 0
        except SystemExit:
            return False


def exports(draw):
    """With a kept checkpoint, only the true records pass, and the two verifiers agree."""
    lines = list(EXPORT)
    for _ in range(draw.below(3)):
        at = draw.below(len(lines))
        match draw.below(5):
            case 0:
                lines[at] = draw.retyped(lines[at], JSON_PIECES)
            case 1:
                del lines[at]
            case 2:
                lines.insert(at, draw.pick([b"", b" ", b"\xef\xbb\xbf", draw.raw(8)]))
            case 3:
                lines.insert(at, dump(draw.altered(KEPT)))
            case 4:
                lines.insert(at, draw.pick(lines))
    path = saved(draw.pick([b"", b"\xef\xbb\xbf"]) + draw.pick([b"\n", b"\r\n"]).join(lines))
    verdict = verify_export(path, kept_checkpoints(SAMPLES / "kept.json"))
    if lines == EXPORT:
        assert verdict.fault is None
    if verdict.fault is None:
        assert _records(path.read_bytes().splitlines()) == _records(EXPORT)
        assert _passes_alone(path, "--checkpoint", SAMPLES / "kept.json")
    elif _passes_alone(path, "--checkpoint", SAMPLES / "kept.json"):
        # It asks less: a checkpoint may stand anywhere, and so may a byte-order mark.
        assert _records(path.read_bytes().splitlines()) == _records(EXPORT)


def _records(lines):
    return [line.removeprefix(b"\xef\xbb\xbf") for line in lines if b'"record":' in line]


def checkpoints(draw):
    """A kept checkpoint passes in any layout and encoding, and never once it says another thing."""
    fields = draw.altered(KEPT, most=1)
    text = json.dumps(fields, indent=draw.pick([None, 2]), sort_keys=draw.one_in(2))
    content = "\r\n".join([text] * (1 + draw.below(2))).encode(draw.pick(["utf-8", "utf-16"]))
    slipped = draw.retyped(content, JSON_PIECES, 1)
    path = saved(slipped)
    try:
        kept = kept_checkpoints(path)
        passes = verify_export(SAMPLES / "sample.jsonl", kept).fault is None
    except ValueError as error:
        assert "is not a checkpoint" in str(error)
        passes = False
    assert passes == _passes_alone(SAMPLES / "sample.jsonl", "--checkpoint", path)
    if slipped == content:
        assert passes == (fields == KEPT and fields["v"] is not True)
    if passes:
        assert all(one.heads == kept_checkpoints(SAMPLES / "kept.json")[0].heads for one in kept)


@functools.cache
def _policy_file():
    return saved(json.dumps(SETTINGS, indent=2).encode(), "replayed.yaml")


def stores(draw):
    """Any calls replay as they went, and can be learnt from. A damaged log is called damaged."""
    for old in folder().glob("replayed.db*"):
        if old.is_file():
            old.unlink()
    path = folder() / "replayed.db"
    with Gateway(_policy_file(), tools=[TOOL], store=path) as gateway:
        session = gateway.session()
        for _ in range(1 + draw.below(6)):
            arguments = draw.altered({"a": draw.value(2), "b": draw.value(2)})
            session.call("echo", draw.retyped(dump(arguments), JSON_PIECES, draw.below(2)))
    damaged = draw.one_in(3) and _damage(draw, path)
    inputs = HostInputs([TOOL], store=path)
    with contextlib.closing(Store(path, create=False)) as store, store.snapshot() as snapshot:
        try:
            past = PolicyLog(store, snapshot, "test")
        except GatewayError as error:
            assert damaged and "damaged" in str(error)
            return
        assert not damaged
        with replay_setup(_policy_file(), past, inputs) as setup:
            assert not [one for one in Replay(setup, Filter()).findings() if one.now]
        try:
            learn(_policy_file(), past, inputs, Filter(), 1)
        except GatewayError as error:
            assert "nothing to learn" in str(error)


def _damage(draw, path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        position, body = draw.pick(
            database.execute("SELECT position, body FROM records").fetchall()
        )
        altered = dump(draw.altered(json.loads(body))).decode()
        database.execute("UPDATE records SET body = ? WHERE position = ?", (altered, position))
    return altered != body
