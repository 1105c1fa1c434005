import json

from tests.docs.hooks import instead


def _samples(reader):
    return (reader.folder / "audit/v1/sample.jsonl").read_text(encoding="utf-8").split("\n")


def _members(text):
    return list(json.loads(text.strip().replace(",…", "}")))


@instead('"chain":')
def a_record_begins_so(reader):
    shown = _members(reader.example.text)
    records = [json.loads(line)["record"] for line in _samples(reader) if '"record":' in line]
    assert records and all(list(record)[: len(shown)] == shown for record in records)


@instead('"kind":"checkpoint"')
def a_checkpoint_has_these_members(reader):
    kept = (reader.folder / "audit/v1/kept.json").read_text(encoding="utf-8")
    assert sorted(_members(reader.example.text)) == sorted(_members(kept))
