"""No record grows with what it is given, and readers say what was cut."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway import Answer, Gateway
from gateway.base.jsonvalue import dump
from gateway.store.truncation import CUT, LONGEST_FIELD, cut_fields
from tests.audit.logs import bodies, export, opened, verdicts
from tests.audit.shop import audit, listed, sql
from tests.audit.test_kit import check_schemas
from tests.support import ROOT, policy, records, session_for

LONG = "lorem " * 50_000


def save(text: str, path: str, mode: str = "w"):
    return "saved"


def cut(value):
    return cut_fields({"args": value}, lambda _: "digest")["args"]


_LEAVES = st.builds(lambda text, times: text * times, st.text(max_size=3), st.integers(0, 30_000))
_VALUES = st.recursive(
    _LEAVES | st.sampled_from([None, 2**4000]),
    lambda inner: (
        st.dictionaries(_LEAVES, inner, max_size=4)
        | st.lists(inner, max_size=4)
        | st.builds(lambda one, n: [one] * n, _LEAVES.map(lambda x: x[:99]), st.integers(0, 3000))
    ),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=60)
@given(_VALUES)
@example({f"{n}{chr(0) * 99}": chr(0) * 999 for n in range(999)})
@example(json.loads("[" * 100 + json.dumps(LONG) + "]" * 100))
def test_any_value_fits_and_one_that_fits_is_unchanged(value):
    assert len(dump(cut(value))) <= LONGEST_FIELD
    assert (cut(value) == value) == (len(dump(value)) <= LONGEST_FIELD)


def test_padding_hides_neither_a_neighbour_nor_the_end_of_a_text():
    kept = cut({"pad": f"{LONG}; rm x", "mail": {"pad": [LONG] * 3, "to": "eve"}, "n": "y" * 9000})
    assert kept["pad"].endswith("; rm x") and CUT in kept["pad"]
    assert (kept["mail"]["to"], kept["n"]) == ("eve", "y" * 9000)


def test_made_up_arguments_do_not_push_out_a_declared_one():
    made_up = {f"a{number}": "x" * 999 for number in range(999)}
    session_for(save).call("save", made_up | {"path": "p" * 800})
    assert records("decision")[0]["args"]["path"] == "p" * 800


def test_a_secret_is_masked_before_it_is_cut(store_path):
    token = "ghp_" + "Zq7" * 12
    session_for(save).call("absent", {"text": f"{token} {'x' * 20} " * 40_000})
    assert "Zq7" not in bodies(store_path)[-1]


@pytest.mark.both_stores
def test_every_kind_of_record_is_bounded(store_path, tmp_path):
    with Gateway(policy({"save": {"effect": "irreversible"}}), tools=[save]) as gateway:
        session, args = gateway.session(), {"text": LONG, "path": "a"}
        session.call("absent", args, call_id=LONG)
        session.call("save", {LONG: LONG})
        waiting = session.call("save", args, wait=False)
        gateway.approvals.approve(waiting.id, by=LONG, grant="session")
        assert session.resume(waiting.id).ok
    assert max(len(body.encode()) for body in bodies(store_path)) < LONGEST_FIELD + 9000
    cuts = {(record["kind"], name) for record in records() for name in record.get("cut", ())}
    assert cuts >= {("decision", "args"), ("answer", "by"), ("grant", "by")}
    assert records("decision")[0]["cut"]["args"]["length"] == len(dump(args))
    check_schemas(export(store_path, tmp_path / "log"), ROOT / "audit/v1")
    assert verdicts(store_path) == (0, 0)


def test_a_stored_refusal_is_bounded(store_path):
    rule = {"require": 'fact("file", args.text) == 1'}
    entry = {"rules": [rule], "remember": [{"fact": "file", "key": "args.path"}]}
    session = session_for(save, entry)
    for number, args in enumerate(({"text": LONG, "path": "a"}, {LONG: 1}, {"text": [LONG]})):
        assert not session.call("save", args, call_id=str(number)).ok
    assert sql(store_path, "SELECT count(*), max(length(sealed)) < 20000 FROM results") == [(3, 1)]


@pytest.mark.both_stores
def test_a_large_argument_is_stored_once_and_read_back_everywhere(store_path):
    args, sizes = {"text": "once " * 2000, "path": "a"}, []

    def approver(request):
        sizes.extend(sql(store_path, "SELECT length(sealed) FROM requests")[0])
        return Answer(True, args=request.args | {"path": "b"})

    assert session_for(save, {"effect": "irreversible"}, approver=approver).call("save", args).ok
    assert "".join(bodies(store_path)).count(args["text"]) == 1
    assert sizes[0] < 1.5 * len(args["text"])
    story = json.loads(audit("show", listed()[0]["id"], "--json").stdout)
    assert story["args"] == args | {"path": "b", "mode": "w"}
    assert story["records"][0]["sent"] == args and "cut" not in story
    assert len(listed("--text", "once once")) == 1


def test_readers_say_that_a_value_was_cut(tmp_path):
    session = session_for(save, {"effect": "irreversible"}, approver=lambda _: True)
    id = session.call("save", {"text": LONG, "path": "a"}).id
    assert "[cut in the log] save(" in audit("list").stdout
    assert listed()[0]["cut"]["args"]["length"] > len(LONG)
    assert audit("report", "-o", tmp_path / "report").exit_code == 0
    for shown in (audit("show", id).stdout, (tmp_path / "report").read_text()):
        assert "The log holds only part of `args`, which had 300," in shown


@pytest.mark.parametrize("text", [LONG, list(range(50_000))], ids=["text", "list"])
def test_show_shortens_a_long_argument_and_keeps_its_neighbours(text):
    id = session_for(save).call("save", {"text": text, "path": "notes.txt"}).id
    shown = audit("show", id).stdout
    assert len(shown) < 12_000 and shown.count("\n") < 60
    assert "notes.txt" in shown and "--json" in shown
    assert len(audit("show", id, "--json").stdout) > 30_000


def test_arguments_that_were_refused_unread_are_marked_as_cut(store_path, tmp_path):
    session = session_for(save)
    for args in ({"text": "y" * 9_000_000}, "{" + LONG, "{short"):
        assert session.call("save", args).status == "invalid"
    assert ["cut" in record for record in records("decision")] == [True, True, False]
    assert audit("list").stdout.count("[cut in the log]") == 2
    check_schemas(export(store_path, tmp_path / "log"), ROOT / "audit/v1")


def test_a_replay_doubts_only_the_verdicts_that_need_a_cut_value():
    from tests.workbench.test_replay import replay

    session = session_for(save, {"effect": "irreversible"}, approver=lambda _: True)
    for text in (LONG, "whole " * 99):
        session.call("save", {"text": text, "path": "a"})

    def doubts(rule):
        entry = {"effect": "irreversible", "rules": [{"deny": rule}]}
        return repr(replay(policy({"save": entry}), tools=[save])).count("cut in the log")

    assert doubts("args.text.contains('x')") == 1
    assert doubts("args.path == 'b'") == 0


def test_a_session_keeps_no_more_untrusted_texts_than_are_ever_read(store_path, monkeypatch):
    monkeypatch.setattr("gateway.runtime.memory._TEXTS_TRACED", 3)
    session = session_for(save, {"rules": [{"deny": "trusted(args.path)"}]})
    assert all(session.call("save", {"text": "", "path": str(n)}).ok for n in range(5))
    with opened() as store:
        assert store.database.rows("SELECT count(*) FROM texts") == [(3,)]
