from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Gateway
from tests.examples.copies import edit
from tests.support import logged_calls

pytestmark = pytest.mark.slow


def refund(session, order_id, amount):
    session.call("get_order", {"order_id": order_id})
    return session.call("refund", {"order_id": order_id, "amount": amount})


def test_reads_run_confined(examples, open_example):
    edit(examples / "policies/shop.yaml", "timeout: 3s", "timeout: 60s")
    shop = open_example("shop")
    order = shop.call("get_order", {"order_id": "A7"}).value
    assert (order["city"], order["paid"], order["refunded"]) == ("臺北市", 180, 0)
    assert "桃園市" in shop.call("track_parcel", {"order_id": "A9"}).content
    assert "五個工作天" in shop.call("read_help", {"page": "shipping.md"}).content
    assert "no order Z1" in shop.call("get_order", {"order_id": "Z1"}).content
    assert "returns.md" in shop.call("read_help", {"page": "missing.md"}).content
    assert all(call["isolation"].startswith(("landlock", "nono")) for call in logged_calls())


def test_the_amount_decides_who_is_asked(open_example):
    shop = open_example("shop")
    assert shop.call("get_order", {"order_id": "B4"}).ok
    verdicts = {100: "allow", 100.01: "ask", 500: "ask", 501: "deny", 1001: "deny", 0: "deny"}
    for amount, verdict in verdicts.items():
        assert shop.check("refund", {"order_id": "B4", "amount": amount}).verdict == verdict


def test_refunds_add_up_to_what_was_paid_and_no_more(open_example):
    shop = open_example("shop")
    assert "Only $60.00" in refund(shop, "A123", 60.01).content
    assert shop.call("get_order", {"order_id": "A123"}).value["refunded"] == 0
    assert [refund(shop, "A123", amount).value["left"] for amount in (0.1, 0.2)] == [59.9, 59.7]
    later = open_example("shop")
    assert "Only $59.70" in refund(later, "A123", 60).content
    assert refund(later, "A123", 59.7).value["left"] == 0
    assert later.call("get_order", {"order_id": "A123"}).value["refunded"] == 60


def test_chats_at_once_cannot_refund_the_same_money(examples):
    with Gateway(examples / "policies/shop.yaml") as gateway, ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda amount: refund(gateway.session("support"), "A123", amount), (41, 42, 43, 44)
        )
        assert sorted(result.status for result in results) == ["error", "error", "error", "ok"]


@pytest.mark.parametrize(
    ("order_id", "amount", "status", "why"),
    [
        ("A8", 5, "denied", "Only delivered orders"),
        ("A7", 0.001, "error", "fraction of a cent"),
        ("Z1", 5, "denied", "Call `get_order` first"),
    ],
)
def test_a_refund_that_makes_no_sense_is_refused(open_example, order_id, amount, status, why):
    result = refund(open_example("shop"), order_id, amount)
    assert result.status == status and why in result.content


def test_vouchers_are_one_an_order_and_two_a_chat(open_example):
    shop = open_example("shop")
    results = [shop.call("give_voucher", {"order_id": id}) for id in ("A7", "A7", "A8", "A9")]
    assert [result.status for result in results] == ["ok", "error", "ok", "over_budget"]


def test_the_grant_holds_the_careless_tool(examples, open_example):
    (examples / "tools/data/shop/canary.md").write_text("canary-text")
    result = open_example("shop").call("read_help", {"page": "../canary.md"})
    assert "PermissionError" in result.content and "canary-text" not in result.content
