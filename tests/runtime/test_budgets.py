"""Caps are exact."""

import asyncio
import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import yaml

from gateway import Gateway
from gateway.runtime.budgets import window
from gateway.workbench.dry import going_by
from tests.support import cli, policy, session_for

pytestmark = pytest.mark.both_stores


def pay(amount=0, account: str = "a"):
    return {"cost": amount}


def paying(budget, spend="args.amount", **top):
    entries = {"pay": {"effect": "write", "spend": {"money": spend}}}
    return Gateway(policy(entries, budgets={"money": budget}, **top), tools=[pay])


def statuses(session, *amounts, **others):
    return [session.call("pay", {"amount": amount, **others}).status for amount in amounts]


def test_decimals_are_exact():
    session = paying({"limit": 0.3, "per": "day"}).session()
    assert statuses(session, 0.1, 0.1, 0.1, 1e-300) == ["ok"] * 3 + ["over_budget"]
    computed = paying({"limit": 0.3, "per": "session"}, "args.amount * 0.1").session()
    assert statuses(computed, 3, 1) == ["ok", "over_budget"]


def test_the_model_is_told_what_is_left():
    session = paying({"limit": 100, "per": "day"}).session()
    session.call("pay", {"amount": 60.5})
    assert "39.5 of 100 left today" in session.call("pay", {"amount": 50}).content
    assert session.check("pay", {"amount": 50})[:2] == ("deny", "budgets.money")


@pytest.mark.parametrize("amount", [-1, "5", True, None, [1]])
def test_a_negative_or_non_numeric_amount_is_denied(amount):
    assert statuses(paying({"limit": 100, "per": "day"}).session(), amount) == ["denied"]


def test_a_session_budget_is_shared_with_children_and_survives_a_restart():
    budget = {"limit": 10, "per": "session"}
    session = paying(budget).session(id="s")
    assert statuses(session.child().child(), 6) == ["ok"]
    assert statuses(paying(budget).session(id="s"), 6, 4) == ["over_budget", "ok"]
    assert statuses(paying(budget).session(), 10) == ["ok"]


def test_a_budget_split_by_a_key_with_a_limit_from_an_expression():
    limit = "context.tier == 'gold' ? 20 : 10"
    gateway = paying({"limit": limit, "per": "day", "by": "args.account"})
    gold, plain = (gateway.session(context={"tier": tier}) for tier in ("gold", "plain"))
    assert statuses(gold, 15, 6, account="a") == ["ok", "over_budget"]
    assert statuses(plain, 10, 1, account="b") == ["ok", "over_budget"]
    assert statuses(gateway.session(), 1) == ["denied"]


def test_a_count_per_minute_is_a_rate_limit():
    now = [1_800_000_000.0]
    session = paying({"limit": 2, "per": "minute"}, 1).session()
    with going_by(lambda: now[0]):
        assert statuses(session, 0, 0, 0) == ["ok", "ok", "over_budget"]
        now[0] += 60
        assert statuses(session, 0) == ["ok"]


@pytest.mark.parametrize(
    ("per", "moment", "name", "ends"),
    [
        ("day", "2027-03-14T00:30-05:00", "2027-03-14", "2027-03-15T00:00-04:00"),
        ("hour", "2027-11-07T01:30-04:00", "2027-11-07 01:00-0400", "2027-11-07T01:00-05:00"),
        ("hour", "2027-11-07T01:30-05:00", "2027-11-07 01:00-0500", "2027-11-07T02:00-05:00"),
        ("month", "2027-12-31T23:59-05:00", "2027-12", "2028-01-01T00:00-05:00"),
    ],
)
def test_windows_follow_the_calendar_of_their_zone(per, moment, name, ends):
    moment, ends = (datetime.fromisoformat(text).timestamp() for text in (moment, ends))
    assert window(per, ZoneInfo("America/New_York"), moment) == (name, ends)


def test_an_actual_cost_replaces_the_reserve_and_an_overrun_blocks_what_follows():
    session = paying({"limit": 10, "per": "day"}, {"amount": 5, "actual": "result.cost"}).session()
    assert statuses(session, 1, 1, 1, 20, 0) == ["ok"] * 4 + ["over_budget"]
    assert json.loads(cli("budgets", "--json").stdout)["spent"] == "23"


def test_an_actual_cost_that_is_no_number_keeps_the_reserve():
    session = paying({"limit": 5, "per": "day"}, {"amount": 5, "actual": "result.cost"}).session()
    assert statuses(session, -5, 0) == ["ok", "over_budget"]


def test_a_call_that_one_budget_refuses_takes_nothing_from_another():
    budgets = {"a": {"limit": 5, "per": "day"}, "b": {"limit": 1, "per": "day"}}
    session = session_for(pay, {"spend": {"a": 2, "b": "args.amount"}}, budgets=budgets)
    assert statuses(session, 9, 9, 9, 0, 0, 0) == ["over_budget"] * 3 + ["ok", "ok", "over_budget"]


def test_the_limit_of_calls_is_for_one_user_turn():
    session = session_for(pay, limits={"calls": 2})
    assert statuses(session, 1, 2) + statuses(session.child(), 3) == ["ok", "ok", "denied"]
    session.new_turn()
    assert statuses(session, 1) == ["ok"]


def test_the_command_shows_limit_spent_and_held(tmp_path):
    started, release = threading.Event(), threading.Event()

    def slow(amount: int):
        if amount == 30:
            started.set()
            release.wait(60)

    budgets = {"money": {"limit": 100, "per": "day"}, "spare": {"limit": 7, "per": "month"}}
    entry = {"spend": {"money": "args.amount"}, "timeout": "60s"}
    session = session_for(slow, entry, budgets=budgets)
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(policy({}, budgets=budgets)))
    session.call("slow", {"amount": 5})
    with ThreadPoolExecutor() as pool:
        pool.submit(session.call, "slow", {"amount": 30})
        started.wait(60)
        lines = cli("budgets", tmp_path / "p.yaml").stdout.splitlines()
        release.set()
    assert [line.split()[1:6] for line in lines] == [
        ["BUDGET", "LIMIT", "SPENT", "HELD", "LEFT"],
        ["money", "100", "5", "30", "65"],
        ["spare", "7", "0", "0", "7"],
    ]


def race(gateway, calls, counts, driver):
    def spend(share):
        session = gateway.session()
        return [session.call("charge", {"amount": 0.07}).status for _ in range(share)]

    async def aspend(share):
        session = gateway.session()
        return [(await session.acall("charge", {"amount": 0.07})).status for _ in range(share)]

    async def tasks():
        return await asyncio.gather(*map(aspend, shares))

    shares = [len(range(start, calls, 8)) for start in range(8)]
    with ThreadPoolExecutor(8) as pool:
        statuses = asyncio.run(tasks()) if driver == "async" else pool.map(spend, shares)
        done = [status for share in statuses for status in share]
    counts.put((done.count("ok"), done.count("over_budget")))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.timeout(400)
@pytest.mark.slow
@pytest.mark.parametrize("driver", ["sync", "async"])
def test_processes_and_threads_race_for_one_budget(tmp_path, store_path, driver):
    each = 250 if str(store_path).startswith("postgresql://") else 1250
    affordable = 4 * each
    ledger = os.open(tmp_path / "ledger", os.O_CREAT | os.O_WRONLY | os.O_APPEND)

    def charge(amount: float):
        os.write(ledger, b"x")

    entries = {"charge": {"effect": "write", "spend": {"money": "args.amount"}}}
    budgets = {"money": {"limit": round(affordable * 0.07 + 0.05, 2), "per": "month"}}
    # Forked with the gateway open, as a web server's workers are.
    gateway = Gateway(policy(entries, budgets=budgets), tools=[charge])
    context = multiprocessing.get_context("fork")
    counts = context.Queue()
    racers = [context.Process(target=race, args=(gateway, each, counts, driver)) for _ in range(8)]
    for racer in racers:
        racer.start()
    totals = [
        sum(column) for column in zip(*(counts.get(timeout=390) for _ in racers), strict=True)
    ]
    for racer in racers:
        racer.join()
    os.close(ledger)
    assert (totals, (tmp_path / "ledger").stat().st_size) == ([affordable] * 2, affordable)
    assert cli("audit", "verify").returncode == 0
