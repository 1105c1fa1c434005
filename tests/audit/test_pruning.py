import json
import time

import pytest

from gateway import Gateway, SessionError
from tests.audit.logs import bodies, export, keep_checkpoint, opened, stand_alone, verdicts
from tests.audit.shop import POLICY, audit, get_order, listed, open_shop, refund, sql, trade
from tests.support import policy, records, reply

pytestmark = pytest.mark.both_stores


def prune(before="now"):
    result = audit("prune", "--before", before, "--yes")
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def payments():
    return []


@pytest.fixture
def paying(payments):
    def pay(amount: int):
        payments.append(amount)
        if amount == 13:
            raise ConnectionError
        return f"receipt for {amount}"

    entry = {"effect": "irreversible", "rules": [{"allow": "args.amount < 100"}]}
    with Gateway(policy({"pay": entry}), tools=[pay], approver=lambda _: False) as gateway:
        yield gateway


def test_a_pruned_log_verifies_and_goes_on(day, store_path, tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.audit.prune._BATCH", 4)
    early, written = keep_checkpoint(store_path, tmp_path / "early.json"), len(bodies(store_path))
    later = trade(store_path)
    late = keep_checkpoint(store_path, tmp_path / "late.json")
    assert f"Removed {written} records" in prune(records()[written]["time"])
    assert listed()[0]["id"] == later["read"].id
    for path in (store_path, export(store_path, tmp_path / "log.jsonl")):
        assert verdicts(path, "--checkpoint", early, "--checkpoint", late) == (0, 0)
    prune()
    assert "confirms only the key" in audit("verify", "--checkpoint", early).stdout
    trade(store_path)
    assert verdicts(store_path) == (0, 0)
    assert json.loads(audit("policy", listed()[0]["policy_digest"]).stdout)["name"] == "test"


@pytest.mark.parametrize(
    "removal",
    [
        "DELETE FROM records WHERE position = (SELECT min(position) FROM records)",
        "DELETE FROM meta WHERE name = 'boundary'",
        "UPDATE meta SET value = '{}' WHERE name = 'boundary'",
    ],
)
def test_removing_more_than_the_boundary_says_is_caught(day, store_path, removal):
    prune(records()[5]["time"])
    sql(store_path, removal)
    assert verdicts(store_path) == (1, 1)


@pytest.mark.one_store("sqlite")
def test_a_boundary_is_reported_and_is_no_stand_in_for_a_checkpoint(day, store_path, capsys):
    written = len(bodies(store_path))
    prune()
    assert stand_alone.main([str(store_path)]) == 0
    assert f"{written} older records were pruned" in capsys.readouterr().out
    sql(store_path, "DELETE FROM records")
    store_path.with_name("gateway.db.checkpoints").unlink()
    assert verdicts(store_path) == (1, 1)


def test_a_policys_text_is_kept_whatever_the_table_of_policies_says(day, store_path):
    digest = listed()[0]["policy_digest"]
    sql(store_path, "DELETE FROM policies")
    prune()
    assert json.loads(audit("policy", digest).stdout)["name"] == "test"


def test_nothing_is_pruned_unasked_or_from_an_altered_log(day, store_path):
    before = bodies(store_path)
    assert f"remove {len(before)} records" in audit("prune", "--before", "now").stderr
    assert "future" in audit("prune", "--before", "2999-01-01", "--yes").stderr
    assert "Removed 0 records" in prune("7y")
    sql(store_path, "UPDATE records SET hash = 'x' WHERE position = 3")
    assert audit("prune", "--before", "now", "--yes").exit_code == 1
    assert bodies(store_path) == before


@pytest.mark.one_store("sqlite")
def test_pruned_text_leaves_the_stores_files(store_path):
    with open_shop() as gateway:
        gateway.session().call("get_order", {"order_id": "forget-this-order"})
        prune()
        files = [path for path in store_path.parent.iterdir() if path.is_file()]
        assert not any(b"forget-this-order" in path.read_bytes() for path in files)


def test_at_most_once_outlives_pruning(paying, payments):
    session, turn = paying.session(id="chat"), reply(("pay", {"amount": 5}))
    assert "receipt for 5" in str(session.handle(turn))
    assert session.call("pay", {"amount": 13}).status == "unknown"
    assert "1 result," in prune()
    assert "0 results," in prune()
    again = str(paying.session().handle(turn))
    assert "no longer kept" in again and "receipt" not in again
    assert session.call("pay", {"amount": 5}).status == "rejected"
    assert paying.session().call("pay", {"amount": 13}).status == "rejected"
    assert payments == [5, 13]


def test_stored_results_lapse_without_pruning(paying, payments, monkeypatch):
    turn = reply(("pay", {"amount": 5}))
    paying.session().handle(turn)
    for days, expected in ((30, "receipt for 5"), (0, "no longer kept")):
        monkeypatch.setattr("gateway.store.retention.RESULTS_ARE_KEPT", days * 86400)
        Gateway(policy({})).close()
        assert expected in str(paying.session().handle(turn))
    assert payments == [5]


def test_a_waiting_call_keeps_its_records_and_an_abandoned_one_never_runs(store_path):
    with Gateway(POLICY, tools=[get_order, refund]) as gateway:
        session = gateway.session()
        abandoned, waiting = (
            session.call("refund", {"order_id": "A7", "amount": amount}, wait=False).id
            for amount in (200, 300)
        )
        gateway.approvals.approve(abandoned)
        sql(
            store_path, "UPDATE requests SET expires = ? WHERE id = ?", (time.time() - 1, abandoned)
        )
        assert "1 request " in prune()
        assert [(call["id"], call["status"]) for call in listed()] == [(waiting, "pending")]
        assert session.resume(abandoned).status == "expired"
        gateway.approvals.approve(waiting)
        assert session.resume(waiting).ok


def test_an_idle_sessions_context_goes_and_must_be_given_again():
    with open_shop() as gateway:
        gateway.session("support", id="old", context={"vip": 1}).call("get_order", {})
        gateway.session("support", id="unused", context={"vip": 2})
        assert "1 session" in prune()
        with pytest.raises(SessionError, match="context"):
            gateway.session("support", id="old")
        with pytest.raises(SessionError, match="principal"):
            gateway.session(id="old", context={})
        gateway.session("support", id="old", context={"vip": 3})
    with opened() as store:
        assert store.sessions.find("test", "unused").context == {"vip": 2}
