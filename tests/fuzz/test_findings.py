"""Inputs that were once misread, and that the seeded inputs may not reach."""

import contextlib
import json
import sqlite3

import pytest

from gateway import Gateway, PolicyError, Tool
from gateway.base.errors import GatewayError, StoreError
from gateway.base.jsonvalue import parse_file
from gateway.base.masking import MASK, Masker
from gateway.mcp import protocol
from gateway.store import Store
from gateway.workbench.evaluate_cases import read_cases
from gateway.workbench.replay_log import PolicyLog
from tests.fuzz.entry_points import load, send
from tests.support import echo, session_for


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_keys_that_are_masked_alike_keep_their_values():
    masker = Masker(["first secret", "second secret"])
    value = {f"{MASK} 2": 1, "first secret": 2, "second secret": 3}
    for masked in (masker.for_model(value), masker.for_record(value)):
        assert list(masked.values()) in ([1, 2, 3], [1, MASK, MASK])
        assert "secret" not in str(masked)


def test_a_message_with_half_a_pair_and_an_infinity_is_passed_on_as_json():
    message = protocol.decode(rb'["\ud800", 1e999]')
    assert protocol.encode(message) == rb'["\ud800", "Infinity"]'


def test_a_record_that_was_altered_is_not_replayed(tmp_path):
    path = tmp_path / "log.db"
    settings = {"version": 1, "name": "a", "tools": {"echo": {"effect": "read", "sandbox": "none"}}}
    with Gateway(settings, tools=[echo({})], store=path) as gateway:
        gateway.session().call("echo", {})
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE records SET body = replace(body, '\"args\"', '\"x\"')")
    store = Store(path, create=False)
    refused = pytest.raises(StoreError, match="damaged")
    with contextlib.closing(store), store.snapshot() as snapshot, refused:
        PolicyLog(store, snapshot, "a")


def test_a_schema_that_is_no_object_is_refused():
    with pytest.raises(TypeError, match="`input_schema` must be a JSON object"):
        Tool({"name": "a", "input_schema": True}, print)


@pytest.mark.parametrize(
    ("field", "why"),
    [
        (
            {"type": "String"},
            r'(?s)"String" is not one of .*properties/x/type.*Did you mean `string`',
        ),
        ({"maximum": "5"}, '"5" is not of type .number.'),
        ({"pattern": "(?=a)("}, "regex"),
    ],
)
def test_a_faulty_schema_is_quoted(field, why):
    with pytest.raises(PolicyError, match=why):
        session_for(echo({"properties": {"x": field}}))


@pytest.mark.parametrize(
    ("items", "status"),
    [
        ([1, True, "1"], "ok"),
        ([1, 1.0], "invalid"),
        ([{"a": 1, "b": 2}, {"b": 2, "a": 1}], "invalid"),
    ],
)
def test_items_are_the_same_when_json_says_so(items, status):
    assert send({"uniqueItems": True}, items).startswith(status)


def test_a_pattern_that_is_given_up_on_is_not_a_mismatch():
    schema = {"not": {"pattern": r"^(a+)+\1$"}}
    assert "takes too long" in send(schema, "a" * 100 + "b")
    assert send(schema, "b").startswith("ok")


@pytest.mark.parametrize(
    "rule",
    [
        "args.x.contains(args.y)",
        "args.x.indexOf(args.y, size(args.y)) == 1",
        "args.x.replace(args.y, args.x.replace(args.y, args.y)) == 'aabcc'",
        "args.x.split(args.y).join(args.y) == args.x",
        "matches(args.x, args.y)",
        "[1, 2].exists(n, [args.y].all(y, n == 2 && args.x.contains(y)))",
    ],
)
def test_a_rule_with_a_bound_on_its_cost_gives_its_plain_answer(rule):
    assert send({}, "abc", f"!({rule})", y="b").startswith("ok")


def test_a_question_with_no_wording_is_refused(tmp_path):
    (path := tmp_path / "questions.yaml").write_text("questions: [{ask: a, answer: [[]]}]")
    with pytest.raises(GatewayError, match="lists no wording"):
        read_cases(path, [])


@pytest.mark.parametrize("text", ["a: &x {b: &x 1}\nc: *x", "a: &x 1\n&x b: 2\nc: *x"])
def test_an_anchor_that_is_set_twice_is_refused(text):
    assert "`&x` is here and on line 4. Rename one." in load(text)


@pytest.mark.parametrize("text", ["'[key]': 1", "tools: {'[key]': {effect: read, '[key]': 1}}"])
def test_a_key_may_be_spelt_like_the_model_librarys_mark(text):
    assert "Unknown key `[key]`" in load(text)


def test_a_test_may_have_any_name():
    assert load("tests: [{name: '“Big”\u00a0👨\u200d🔧', call: a, expect: deny}]") == "loads"


def test_a_wrong_space_after_a_key_is_named():
    assert "no-break" in load("tools:\n  a:\n    effect:\u00a0read\n    timeout: 1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file_is_read_as_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text(json.dumps(["é"], ensure_ascii=False), encoding)
    assert parse_file(path) == ["é"]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "empty"),
        (b"// a\n[]", "comments"),
        (b"[1,\n]", "comma"),
        (b"```json\n[]\n```", "backticks"),
        (b'["\xe9"]', "Save it as UTF-8"),
    ],
)
def test_a_slip_in_a_json_file_is_named(tmp_path, content, why):
    (path := tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ValueError, match=why):
        parse_file(path)
