import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.audit.logs import (
    bodies,
    export,
    keep_checkpoint,
    opened,
    put_records,
    rechained,
    verdicts,
)
from tests.audit.shop import audit, listed, open_shop, sql, trade
from tests.support import ROOT, session_for

BOTH_PASS, BOTH_FAIL = (0, 0), (1, 1)


@pytest.fixture(scope="module", params=[1, 3], ids=["one chain", "three chains"])
def honest(request, tmp_path_factory):
    """A store, its records, its export and a checkpoint kept elsewhere."""
    folder = tmp_path_factory.mktemp("honest")
    store = folder / "log.db"
    trade(store)
    if request.param > 1:
        dealt = (
            json.dumps(json.loads(text) | {"chain": f"writer{number % request.param}"})
            for number, text in enumerate(bodies(store))
        )
        put_records(store, list(rechained(dealt)))
        (folder / "log.db.checkpoints").unlink()
        with opened(store):
            pass
    kept = keep_checkpoint(store, folder / "kept.json")
    assert len(json.loads(kept.read_text())["heads"]) == request.param
    return store, bodies(store), export(store, folder / "honest.jsonl"), kept


@st.composite
def changes(draw, texts):
    """A list of records that differs from `texts`."""
    place = st.integers(0, len(texts) - 1)
    changed, at = list(texts), draw(place)
    match draw(st.sampled_from(["edit", "delete", "move", "insert", "truncate"])):
        case "edit":
            record = json.loads(texts[at])
            name = draw(st.sampled_from([*sorted(record.keys() - {"seq", "prev"}), "new"]))
            record[name] = draw(st.text('ab<é"', min_size=1, max_size=4))
            changed[at] = json.dumps(record, separators=(",", ":"), ensure_ascii=False)
        case "delete":
            del changed[at : at + draw(st.integers(1, 3))]
        case "move":
            changed.insert(draw(place), changed.pop(at))
        case "insert":
            changed.insert(at, texts[draw(place)])
        case "truncate":
            del changed[at:]
    if draw(st.booleans()):
        changed = list(rechained(changed))
    # Chains are not ordered among themselves, and records past a checkpoint are only counted.
    assume(any(new[: len(old)] != old for old, new in _by_chain(texts, changed)))
    return changed


def _by_chain(*logs):
    for chain in {json.loads(text)["chain"] for text in logs[0]}:
        yield [[text for text in log if json.loads(text)["chain"] == chain] for log in logs]


def test_an_honest_log_passes_as_a_store_and_as_an_export(honest):
    store, _, exported, kept = honest
    for path in (store, exported):
        assert verdicts(path) == verdicts(path, "--checkpoint", kept) == BOTH_PASS


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_any_change_to_the_records_is_caught_by_both(honest, tmp_path, data):
    store, texts, _, kept = honest
    forged = shutil.copy(store, tmp_path / "forged.db")
    put_records(forged, data.draw(changes(texts)))
    shutil.copy(f"{store}.checkpoints", f"{forged}.checkpoints")
    assert verdicts(forged) == BOTH_FAIL
    assert verdicts(export(forged, tmp_path / "forged.jsonl")) == BOTH_FAIL
    # Even someone with the key, who signs the forgery, can't satisfy a checkpoint kept elsewhere.
    shutil.copy(f"{store}.key", f"{forged}.key")
    (tmp_path / "forged.db.checkpoints").unlink()
    with opened(forged):
        assert verdicts(forged, "--checkpoint", kept) == BOTH_FAIL


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data())
def test_any_changed_byte_of_an_exported_record_is_caught_by_both(honest, tmp_path, data):
    lines = honest[2].read_bytes().splitlines(keepends=True)
    number = data.draw(st.sampled_from([n for n, x in enumerate(lines) if b'"record":' in x]))
    line = bytearray(lines[number])
    line[data.draw(st.integers(0, len(line) - 2))] ^= data.draw(st.integers(1, 255))
    lines[number] = bytes(line)
    (tmp_path / "forged.jsonl").write_bytes(b"".join(lines))
    assert verdicts(tmp_path / "forged.jsonl") == BOTH_FAIL


def test_an_export_cut_anywhere_fails_against_a_kept_checkpoint(honest, tmp_path):
    *_, exported, kept = honest
    lines = exported.read_bytes().splitlines(keepends=True)
    for length in range(len(lines) - 1):  # the last line is only a checkpoint
        (tmp_path / "cut.jsonl").write_bytes(b"".join(lines[:length]))
        assert verdicts(tmp_path / "cut.jsonl", "--checkpoint", kept) == BOTH_FAIL


def test_files_saved_by_other_programs_still_verify(honest, tmp_path):
    *_, exported, kept = honest
    resaved, pretty = tmp_path / "resaved.jsonl", tmp_path / "pretty.json"
    resaved.write_bytes(b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    text = json.dumps(json.loads(kept.read_text()), indent=2, sort_keys=True)
    for encoding in ("utf-8-sig", "utf-16"):
        pretty.write_text(f"{text}\r\n{text}", encoding)
        assert verdicts(resaved, "--checkpoint", pretty) == BOTH_PASS


def test_a_removed_tail_is_named_and_stays_visible_as_work_goes_on(day, store_path, capsys):
    last = len(bodies(store_path))
    sql(store_path, "DELETE FROM records WHERE position > ?", (last - 3,))
    assert f"Records {last - 2} to {last} of chain" in audit("verify").stdout
    trade(store_path)
    assert "no longer matches" in capsys.readouterr().err
    assert verdicts(store_path) == BOTH_FAIL
    assert audit("checkpoint").exit_code == 1


def test_a_log_without_its_checkpoints_fails_unless_one_was_kept(day, store_path, tmp_path):
    kept = keep_checkpoint(store_path, tmp_path / "kept.json")
    copy = shutil.copy(store_path, tmp_path / "copy.db")
    assert verdicts(copy) == BOTH_FAIL
    assert "Put copy.db.checkpoints back" in audit("verify", "--store", copy).stdout
    assert verdicts(copy, "--checkpoint", kept) == BOTH_PASS


def test_a_log_signed_with_another_key_fails(day, store_path, tmp_path):
    kept, other = keep_checkpoint(store_path, tmp_path / "kept.json"), tmp_path / "other.db"
    trade(other)
    key = json.loads(kept.read_text())["key"]
    assert verdicts(other, "--key", key) == verdicts(other, "--checkpoint", kept) == BOTH_FAIL
    assert verdicts(store_path, "--key", key.upper()) == BOTH_PASS
    shutil.copy(other, store_path)
    shutil.copy(f"{other}.checkpoints", f"{store_path}.checkpoints")
    assert "does not match the store's key" in audit("verify").stdout


def test_a_checkpoint_cannot_be_moved_back_or_turned_into_a_boundary(day, store_path):
    file = store_path.with_name("gateway.db.checkpoints")
    newest = json.loads(file.read_text().splitlines()[-1])
    ((chain, seq, digest),) = sql(store_path, "SELECT chain, seq, hash FROM records WHERE seq = 5")
    sql(store_path, "DELETE FROM records WHERE seq > 5")
    file.write_text(json.dumps(newest | {"heads": {chain: {"seq": seq, "hash": digest}}}))
    assert verdicts(store_path) == BOTH_FAIL
    sql(store_path, "DELETE FROM records")
    file.write_text(json.dumps(newest))
    for boundary in (newest, newest | {"kind": "boundary"}):
        sql(store_path, "REPLACE INTO meta VALUES ('boundary', ?)", (json.dumps(boundary),))
        assert verdicts(store_path) == BOTH_FAIL


@pytest.mark.parametrize(
    "change",
    ["call = NULL", "call = CAST(call AS BLOB)", "body = CAST(body AS BLOB)", "chain = 'x'"],
)
def test_columns_that_would_hide_a_call_from_listings_are_caught(day, store_path, change):
    sql(store_path, f"UPDATE records SET {change} WHERE position = 2")
    assert audit("verify").stdout.startswith("FAILED. Record 2 ")


@pytest.mark.parametrize(
    "changes",
    [
        ["ALTER TABLE records RENAME TO real", "CREATE VIEW records AS SELECT * FROM real"],
        ["CREATE INDEX few ON records (call)"],
        ["CREATE TRIGGER quiet AFTER INSERT ON calls BEGIN DELETE FROM calls; END"],
    ],
)
def test_a_changed_table_is_caught(day, store_path, changes):
    sql(store_path, "ANALYZE")
    sql(store_path, "VACUUM")
    assert audit("verify").exit_code == 0
    for change in changes:
        sql(store_path, change)
    assert "is not as the gateway made it" in audit("verify").stdout


def test_a_call_whose_record_is_swallowed_does_not_run(store_path):
    ran = []

    def act():
        ran.append(1)

    session = session_for(act)
    sql(store_path, "CREATE TRIGGER t BEFORE INSERT ON records BEGIN SELECT RAISE(IGNORE); END")
    assert (session.call("act", {}).status, ran) == ("denied", [])


def test_an_added_record_cannot_restate_a_call_that_has_ended(day, store_path):
    before = listed()
    with opened(store_path) as store:
        for name in ("edited", "denied"):
            store.log.append("outcome", day[name].id, {"status": "error", "tool": "get_order"})
    assert listed() == before


def test_an_added_record_that_is_not_json_is_caught(day, store_path):
    texts = bodies(store_path)
    *_, text = rechained([*texts, texts[-1]])
    record, body = json.loads(text), f"{text}x"
    row = (
        record["seq"],
        record["chain"],
        record["call"],
        hashlib.sha256(body.encode()).hexdigest(),
    )
    sql(store_path, "INSERT INTO records VALUES (?1, ?2, ?1, ?3, ?4, ?5)", (*row, body))
    assert verdicts(store_path) == BOTH_FAIL


@pytest.mark.parametrize("depth", [149, 151, 199])
def test_a_deeply_nested_result_leaves_the_log_readable(depth):
    def nest():
        return json.loads("[" * depth + "7" + "]" * depth)

    assert session_for(nest).call("nest", {}).ok
    assert [call["status"] for call in listed("--text", "7")] == ["ok"]


def test_records_that_no_checkpoint_covers_are_counted(store_path, monkeypatch):
    monkeypatch.setattr("gateway.store.maintenance.Maintenance.schedule", lambda self: None)
    with open_shop() as gateway:
        audit("checkpoint")
        gateway.session().call("get_order", {"order_id": "A7"})
        assert json.loads(audit("verify", "--json").stdout)["uncovered"] == 2
        assert "2 records newer than any checkpoint" in audit("verify").stdout


def test_what_is_not_a_log_or_a_checkpoint_is_named(day, store_path, tmp_path):
    (tmp_path / "calls.csv").write_bytes(audit("export", "--format", "csv").stdout_bytes)
    assert "as JSON Lines" in audit("verify", tmp_path / "calls.csv").stdout
    result = audit("verify", tmp_path / "absent")
    assert (result.exit_code, "can't be read" in result.stderr) == (2, True)
    result = audit("verify", "--checkpoint", tmp_path / "calls.csv")
    assert (result.exit_code, "is not a checkpoint" in result.stderr) == (2, True)


def test_the_stand_alone_verifier_runs_without_the_gateway(honest, tmp_path):
    *_, exported, kept = honest
    script = shutil.copy(ROOT / "audit/verify.py", tmp_path)
    barred = (
        "import runpy, sys; sys.modules['gateway'] = None; "
        f"runpy.run_path({script!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", barred, exported, "--checkpoint", kept]
    assert subprocess.run(command, capture_output=True, check=True).stdout.startswith(b"OK.")
