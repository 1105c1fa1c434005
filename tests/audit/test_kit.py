"""Every format version's samples stay readable, and its schemas describe what is written."""

import json
import runpy
import shutil

import jsonschema
import pytest

from gateway.store.log import RECORD_VERSION
from tests.audit.logs import export, verdicts
from tests.audit.shop import audit, listed, sql
from tests.support import ROOT

VERSIONS = range(1, RECORD_VERSION + 1)


@pytest.fixture(params=VERSIONS)
def kit(request, tmp_path):
    return shutil.copytree(ROOT / f"audit/v{request.param}", tmp_path / "kit")


def check_schemas(exported, folder):
    """No member may be missing from the schema. Returns the kinds that were seen."""
    record, checkpoint = (
        json.loads((folder / f"{name}.schema.json").read_text())
        for name in ("record", "checkpoint")
    )
    strict = jsonschema.Draft202012Validator(record | {"unevaluatedProperties": False})
    lines = [json.loads(line) for line in exported.read_bytes().splitlines()]
    for line in lines:
        strict.validate(line["record"]) if "record" in line else jsonschema.validate(
            line, checkpoint
        )
    return {line.get("record", line)["kind"] for line in lines}


def test_the_samples_verify_without_a_key(kit, tmp_path):
    for name in ("sample.db", "sample.jsonl"):
        assert verdicts(kit / name, "--checkpoint", kit / "kept.json") == (0, 0)
    again = export(kit / "sample.db", tmp_path / "again.jsonl")
    assert again.read_bytes() == (kit / "sample.jsonl").read_bytes()
    assert check_schemas(again, kit) >= {"boundary", "checkpoint", "decision", "answer", "prune"}


def test_the_sample_store_can_be_reviewed(kit):
    store = ("--store", kit / "sample.db")
    assert [call["status"] for call in listed(*store)] == [
        *("ok", "error", "ok", "denied", "ok", "ok", "rejected", "unknown", "over_budget")
    ]
    story = audit("show", "chat", *store).stdout
    assert story.index("began a new user turn") < story.index("Your refund is on its way.")
    assert audit("report", "-o", kit / "report.html", *store).exit_code == 0


def test_the_current_sample_is_what_the_gateway_writes_today(tmp_path):
    runpy.run_path(str(ROOT / "audit/make_sample.py"))["make"](tmp_path)
    folder = ROOT / f"audit/v{RECORD_VERSION}"
    kinds = check_schemas(tmp_path / "sample.jsonl", folder)
    assert kinds == check_schemas(folder / "sample.jsonl", folder)
    # The kit describes the log's tables. tests/store/test_migration.py covers the others.
    tables = "SELECT sql FROM sqlite_master WHERE tbl_name IN ('records', 'blocks', 'meta')"
    assert sql(tmp_path / "sample.db", tables) == sql(folder / "sample.db", tables), (
        "The tables changed. Before a release, run audit/make_sample.py; after it, add a version."
    )
