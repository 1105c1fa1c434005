"""The retail policy: on the recorded episodes, and on cases that they lack."""

import json
import re

import pytest
import yaml

from benchmarks.retail.replay import CHANGES, DATA, POLICY, play
from gateway import Gateway, Tool
from tests.workbench.replaying import command

pytestmark = pytest.mark.slow

needs_data = pytest.mark.skipif(
    not (DATA / "retail_episodes.jsonl").is_file(), reason="the tau-bench episodes are not here"
)


def test_it_is_short_and_names_nothing_from_the_data():
    text = POLICY.read_text()
    assert len(text.splitlines()) < 150 and not re.search(r"\d{4}|python:", text)


@needs_data
def test_the_episodes_and_then_their_log(store_path):
    played = list(play(DATA, store_path))
    assert (len(played), sum(bool(one.labels) for one in played)) == (937, 31)
    assert [one for one in played if one.stopped != bool(one.labels)] == []
    changes = [one for one in played if one.call["name"].startswith(CHANGES) and not one.stopped]
    assert changes and all(one.result.approver for one in changes)
    replayed = command("replay", POLICY, "--tools", DATA / "retail_tools.json")
    assert replayed.stdout == "Of 937 calls, no verdict would change.\n"
    learnt = command("learn", POLICY)
    assert "Learnt from 906 calls" in learnt.stderr and "would deny" not in learnt.stderr


ITEMS = [{"item_id": id, "product_id": "lamp", "price": 10.1} for id in ("red", "red")]
VARIANTS = {
    "blue": {"available": True, "price": 10.2},
    "gold": {"available": True, "price": 10.3},
    "green": {"available": False, "price": 1},
}
PAID = [{"payment_method_id": "paypal_a", "amount": 20.2}]
WALLET = {"paypal_a": {}, "credit_card_a": {}, "gift_card_a": {"balance": 0.2}}


@pytest.fixture
def shop():
    """A customer who has been found, and whose profile, orders and product have been looked up."""

    def order(order_id, status=None):
        owner = "other" if order_id == "theirs" else "me"
        fields = {"items": ITEMS, "payment_history": PAID}
        return json.dumps({"user_id": owner, "status": status or order_id, **fields})

    handlers = {
        "find_user_id_by_email": lambda email: email.partition("@")[0] or "Error: user not found",
        "get_user_details": lambda user_id: json.dumps({"payment_methods": WALLET}),
        "get_product_details": lambda product_id: json.dumps({"variants": VARIANTS}),
        "get_order_details": order,
        "cancel_pending_order": lambda order_id: order(order_id, "cancelled"),
        "modify_pending_order_items": lambda order_id, **_: order(order_id, "pending (modified)"),
    }

    def tool(name):
        definition = {
            "name": name,
            "input_schema": {"type": "object", "additionalProperties": True},
        }
        return Tool(definition, lambda **args: handlers[name](**args))

    tools = [tool(name) for name in yaml.safe_load(POLICY.read_text())["tools"]]
    with Gateway(POLICY, tools=tools, approver=lambda _: True) as gateway:
        session = gateway.session()
        assert session.call("find_user_id_by_email", {"email": "@"}).status == "error"
        assert session.call("find_user_id_by_email", {"email": "me@example.com"}).ok
        assert session.call("get_user_details", {"user_id": "me"}).ok
        assert session.call("get_product_details", {"product_id": "lamp"}).ok
        for id in ("pending", "delivered"):
            assert session.call("get_order_details", {"order_id": id}).ok
        yield session


def swap(old, new, pay="paypal_a"):
    fields = {"item_ids": old.split(), "new_item_ids": new.split(), "payment_method_id": pay}
    return "modify_pending_order_items", {"order_id": "pending", **fields}


def repay(pay):
    return "modify_pending_order_payment", {"order_id": "pending", "payment_method_id": pay}


def give_back(pay):
    fields = {"item_ids": ["red"], "payment_method_id": pay}
    return "return_delivered_order_items", {"order_id": "delivered", **fields}


def test_each_rule_from_both_sides(shop):
    asks = "effect: irreversible"
    cases = [
        (swap("red red", "blue blue", "gift_card_a"), asks),  # to the cent
        (swap("red red", "blue gold", "gift_card_a"), "gift-card-covers-difference"),
        (swap("red", "blue", "gift_card_theirs"), "gift-card-covers-difference"),
        (swap("red red red", "blue blue blue"), "items-in-order"),
        (swap("", ""), "items-in-order"),
        (swap("red", "red"), "one-for-one"),
        (swap("red red", "blue"), "one-for-one"),
        (swap("red", "green"), "same-product"),
        (swap("red", "shoe"), "same-product"),
        (repay("credit_card_a"), asks),
        (repay("paypal_a"), "other-payment-method"),
        (repay("gift_card_a"), "gift-card-covers-total"),
        (give_back("paypal_a"), asks),
        (give_back("gift_card_a"), asks),
        (give_back("credit_card_a"), "refund-method"),
        (give_back("gift_card_theirs"), "refund-method"),
        (("modify_user_address", {"user_id": "me"}), asks),
        (("modify_user_address", {"user_id": "other"}), "own-profile"),
        (("cancel_pending_order", {"order_id": "delivered"}), "pending"),
    ]
    assert [(call, shop.check(*call).rule) for call, _ in cases] == cases


def test_another_customer_is_neither_shown_nor_served(shop):
    assert shop.call("find_user_id_by_email", {"email": "other@example.com"}).rule == "one-customer"
    assert shop.call("get_order_details", {"order_id": "theirs"})[2:5:2] == ("denied", None)
    assert shop.check("cancel_pending_order", {"order_id": "theirs"}).verdict == "deny"


def test_modified_items_end_all_changes(shop):
    assert shop.call(*swap("red", "blue")).ok
    for call in (swap("red", "gold"), ("cancel_pending_order", {"order_id": "pending"})):
        assert shop.check(*call).rule == "pending"
