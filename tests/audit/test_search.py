"""The index never changes an answer. Blocks are tiny here, so that calls cross them."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.audit.calls import calls, summary
from gateway.audit.search import Filter, Search
from gateway.store import blocks
from gateway.store.log import new_id
from tests.audit.logs import bodies, opened
from tests.audit.shop import audit, listed, open_shop, sql

pytestmark = pytest.mark.both_stores

WORDS = ["Zoë", "ZOË", 'say "hi"', "50%", "a_b", "back\\slash", "two\nlines", "plain"]
CHOICES = {
    "session": ["s1", 's"2', "sé3"],
    "principal": ["ann", "bob"],
    "tool": ["read", "pay", "rare"],
    "status": ["ok", "error", "denied", "unknown", "expired"],
    "rule": ["small", "large", "failed"],
    "text": [*WORDS, "nowhere"],
}


@pytest.fixture(scope="module", autouse=True)
def tiny_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SIZE", 4)
        patch.setattr("gateway.audit.text_search._BLOCKS_AT_ONCE", 16)
        yield


def life(chance):
    """The records of one call."""
    base = {name: chance.choice(CHOICES[name]) for name in ("session", "principal", "tool")}
    base |= {"args": {"duration_ms": chance.choice(WORDS)}, "rule": "small", "owner": "gone"}
    continues = {}
    if chance.random() < 0.3:
        yield "decision", base | {"verdict": "ask", "rule": "large", "expires": "2000"}
        if chance.random() < 0.3:
            return
        yield "answer", {"approved": True, "by": "carol"}
        continues = {"continues": True}
    if chance.random() < 0.2:
        yield "decision", base | continues | {"verdict": "deny", "status": "denied"}
        return
    yield "decision", base | continues | {"verdict": "allow"}
    if chance.random() < 0.15:  # given up for dead, perhaps wrongly
        yield "outcome", {"status": "unknown"}
    if chance.random() < 0.85:
        ending = chance.choice([{"status": "ok"}, {"status": "error", "rule": "failed"}])
        yield "outcome", ending | {"duration_ms": 1, "result": [chance.choice(WORDS)]}


def fill(path):
    chance, waiting, live = random.Random(6), 80, []
    with opened(path) as store, store.transaction():
        while waiting or live:
            if waiting and (not live or chance.random() < 0.3):
                waiting -= 1
                live.append((new_id(), life(chance)))
            id, steps = call = chance.choice(live)
            if step := next(steps, None):
                store.log.append(step[0], id, step[1])
            else:
                live.remove(call)
    assert sql(path, "SELECT count(*) FROM blocks")[0][0] > 30


@pytest.fixture(scope="module")
def log(tmp_path_factory, tiny_blocks):
    """A store, and each call's records as a plain reading of it finds them."""
    path, stories = tmp_path_factory.mktemp("log") / "log.db", {}
    fill(path)
    for record in map(json.loads, bodies(path)):
        stories.setdefault(record["call"], []).append(record)
    with opened(path) as store:
        yield store, stories


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data())
def test_a_filter_finds_what_a_plain_reading_finds(log, data):
    store, stories = log
    times = [records[0]["time"] for records in stories.values()]
    choices = CHOICES | {"since": times, "until": times}
    names = data.draw(st.lists(st.sampled_from(list(choices)), max_size=3, unique=True))
    only = Filter(**{name: data.draw(st.sampled_from(choices[name])) for name in names})
    told = [(summary(store, records), records) for records in stories.values()]
    expected = [call for call, records in told if only.admits(call, records)]
    assert list(calls(store, only)) == expected
    assert list(calls(store, only, newest_first=True)) == expected[::-1]


def test_every_call_is_found_by_its_id(log):
    store, stories = log
    with store.snapshot() as snapshot:
        for id, records in stories.items():
            assert Search(snapshot).records_of(id) == records
            assert Search(snapshot).calls_ending(id[-7:]) == [id]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE blocks SET outlines = '[]' WHERE number = 9",
        "UPDATE blocks SET sessions = '[]' WHERE number = 9",
        "UPDATE blocks SET calls = '' WHERE number = 9",
        "UPDATE blocks SET latest = '2000' WHERE number = 9",
        "UPDATE blocks SET lowest_call = 'z' WHERE number = 9",
        "INSERT INTO blocks VALUES (999, '', '', '', '', '[]', '[]', '')",
    ],
)
def test_an_altered_index_is_caught_and_a_missing_one_changes_nothing(store_path, change):
    fill(store_path)
    honest = listed("--tool", "pay")
    assert audit("verify").exit_code == 0
    sql(store_path, change)
    assert "FAILED. The index" in audit("verify").stdout
    sql(store_path, "DELETE FROM blocks")
    assert audit("verify").exit_code == 0
    assert listed("--tool", "pay") == honest


def test_pruning_loses_no_call_that_was_decided_afterwards(store_path):
    fill(store_path)
    records = [json.loads(body) for body in bodies(store_path)]
    for cut in (37, 64, 101):
        assert audit("prune", "--before", records[cut]["time"], "--yes").exit_code == 0
        left = [json.loads(body) for body in bodies(store_path)]
        decided = dict.fromkeys(r["call"] for r in left if r["kind"] == "decision")
        assert sorted(call["id"] for call in listed()) == sorted(decided)
        assert audit("verify").exit_code == 0


@pytest.mark.both_stores
def test_calls_are_found_by_user_tenant_and_policy(store_path, tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.store.blocks.SIZE", 4)
    owners = [("ana", "acme"), ("bo", "acme"), ("ana", 'glo"bex'), (None, None)]
    with open_shop() as gateway:
        ids = [
            gateway.session(user=user, tenant=tenant)
            .call("refund", {"order_id": "A", "amount": 101})
            .id
            for user, tenant in owners
        ]
    assert sql(store_path, "SELECT 1 FROM blocks")

    def found(*options):
        return [ids.index(call["id"]) for call in listed(*options)]

    assert (found("--user", "ana"), found("--tenant", "acme")) == ([0, 2], [0, 1])
    assert found("--user", "ana", "--tenant", 'glo"bex', "--policy", "test") == [2]
    assert found("--user", "acme") == found("--policy", "other") == []
    story = json.loads(audit("show", ids[1], "--json").stdout)
    assert [one["user"] for one in story["records"]] == ["bo"] * 4
    assert "acme/bo" in audit("list").stdout
    assert ",bo,acme," in audit("export", "--format", "csv", "--user", "bo").stdout
    assert "1 call in" in audit("stats", "--user", "bo").stdout
    assert "2 calls" in audit("report", "-o", tmp_path / "report", "--tenant", "acme").stdout
    assert audit("verify").exit_code == 0
