import json
import threading
from datetime import datetime
from typing import get_args

import pytest

from gateway import StoreError
from gateway.cli.audit import options
from gateway.core.refusals import Status
from tests.audit.logs import opened
from tests.audit.shop import POLICY, audit, listed, open_shop, sql
from tests.support import eventually, records

pytestmark = pytest.mark.both_stores


def test_list_gives_one_object_a_call_oldest_first(day):
    calls = listed()
    assert [call["id"] for call in calls[:5]] == [result.id for result in day.values()]
    assert [call["status"] for call in calls] == ["ok", "ok", "denied", "ok", "unknown", "error"]
    assert all(call.keys() >= {"id", "time", "session", "tool", "args", "rule"} for call in calls)
    assert [call["status"] for call in listed("--last", 2)] == ["unknown", "error"]


def test_list_names_a_misspelt_status(day):
    result = audit("list", "--status", "denyed")
    assert result.exit_code == 2
    assert "Did you mean `denied`?" in result.stderr


def test_show_tells_who_allowed_what(day):
    story = audit("show", day["edited"].id[-8:]).stdout
    steps = ["Put to a person", '"amount": 300', "supervisor", '"amount": 150', "refunded"]
    places = [story.index(step) for step in steps]
    assert places == sorted(places)
    told = json.loads(audit("show", day["repaired"].id, "--json").stdout)
    assert (told["sent"]["amount"], told["args"]["amount"], told["rule"]) == ("25", 25, "small")
    assert audit("show", "ffffffff").exit_code == 1


def test_verify_names_the_first_bad_record(day, store_path):
    assert audit("verify").exit_code == 0
    sql(store_path, "UPDATE records SET body = replace(body, 'A7', 'B7')")
    result = audit("verify")
    assert result.exit_code == 1
    assert "Record 2 of chain" in result.stdout


@pytest.mark.parametrize(
    ("filters", "statuses"),
    [
        ("--session noon", "unknown error"),
        ("--session ning --tool refund --status ok", "ok ok"),
        ("--principal support --rule too-large", "denied"),
        ("--text ZOË", "ok"),
        ("--text supervisor", "ok"),
        ("--text verdict", ""),
        ("--since 1h --until now --session noon", "unknown error"),
        ("--since yesterday --until 2999-01-01T00:00Z --status error", "error"),
        ("--until 400d", ""),
    ],
)
def test_list_filters(day, filters, statuses):
    assert [call["status"] for call in listed(*filters.split())] == statuses.split()


@pytest.mark.parametrize("when", ["5", "1,5h", "01/02/2027", "2027-13-01", "25:00", ""])
def test_a_time_that_is_unclear_is_refused(day, when):
    result = audit("list", "--since", when)
    assert (result.exit_code, "is not a time" in result.stderr) == (2, True)


def test_times_are_local_and_a_day_is_whole():
    midnight = datetime(2027, 1, 31).timestamp()
    assert options.moment("2027-01-31", "") == options.moment(" 2027-01-31 00:00 ", "") == midnight
    assert options.moment("2027-01-31", "", end_of_day=True) == datetime(2027, 2, 1).timestamp()
    assert datetime.fromtimestamp(options.moment("9:30", "")).strftime("%H:%M") == "09:30"


def test_every_status_can_be_asked_for():
    assert set(options.STATUSES) == {*get_args(Status), "running"}


def test_show_reads_a_session_in_order(day):
    story = audit("show", "noon").stdout
    steps = ['refund(order_id="lost"', "the line dropped", "No such order.", "Answer", "Done."]
    places = [story.index(step) for step in steps]
    assert places == sorted(places)
    assert "2 calls. Spent 5 from refunds, $0.00012 on claude-haiku-4-5." in story
    kinds = [json.loads(x)["kind"] for x in audit("show", "noon", "--json").stdout.splitlines()]
    assert [kind for kind in kinds if kind != "model"] == ["call", "call", "turn"]


def test_stats_add_up(day):
    totals = json.loads(audit("stats", "--json").stdout)
    assert totals["statuses"] == {"ok": 3, "denied": 1, "unknown": 1, "error": 1}
    assert [(row["rule"], row["calls"]) for row in totals["refusals"]] == [("too-large", 1)]
    assert totals["prompts"] == [{"rule": "large", "tool": "refund", "asked": 1}]
    assert totals["approvals"] == [
        {"person": "supervisor", "approved": 1, "edited": 1, "rejected": 0}
    ]
    assert totals["spend"] == [{"budget": "refunds", "policy": "test", "spent": "180"}]
    assert [(row["replies"], row["usd"]) for row in totals["models"]] == [(2, "0.00012")]
    assert {row["tool"]: row["calls"] for row in totals["slowest"]} == {"get_order": 2, "refund": 3}


def test_the_policy_that_decided_is_kept_once(day, store_path):
    open_shop().close()
    assert ["text" in record for record in records("policy")] == [True, False]
    assert json.loads(audit("policy", listed()[0]["policy_digest"][:12]).stdout) == POLICY
    assert len(audit("policy").stdout.splitlines()) == 1


def test_a_call_that_started_and_never_ended_is_unknown():
    with opened() as store:
        fields = {"tool": "pay", "verdict": "allow", "owner": store.liveness.own_name()}
        store.log.append("decision", "abcdef", fields)
        assert listed()[0]["status"] == "running"
    assert [call["id"] for call in eventually(lambda: listed("--status", "unknown"))] == ["abcdef"]
    assert "before any outcome was recorded" in audit("show", "abcdef").stdout


def test_an_outcome_that_the_store_refused_is_written_without_another_call():
    failures, written = [StoreError("Full.")] * 2, threading.Event()

    def write():
        if failures:
            raise failures.pop()
        written.set()

    with opened() as store:
        store.write_eventually(write)
        assert written.wait(60)
