"""A tea shop's support tools, on sample data. Their policy is policies/shop.yaml.

`track_parcel` and `read_help` each have a flaw on purpose, for the gateway to contain.
"""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from gateway import ToolError

DATA = Path(__file__).parent / "data" / "shop"
LEDGER = Path(__file__).parent / "state" / "shop" / "ledger.db"
VOUCHER_DOLLARS = 10

OrderId = Annotated[str, Field(description="The order's id, such as A7.", max_length=20)]


def get_order(order_id: OrderId) -> dict[str, Any]:
    """Look up an order: its item, its status, and the dollars paid and refunded."""
    order, refunded = _look_up("orders.json", order_id), 0
    if LEDGER.exists() and LEDGER.stat().st_size:
        with closing(sqlite3.connect(f"{LEDGER.as_uri()}?mode=ro", uri=True)) as ledger:
            refunded = _cents_given(ledger, order_id, "refund")
    return {"order_id": order_id, **order, "refunded": refunded / 100}


def track_parcel(order_id: OrderId) -> str:
    """Ask the carrier where an order's parcel is."""
    # The flaw: it waits for ever on a carrier that does not answer (null in the sample data).
    while (answer := _look_up("parcels.json", order_id)) is None:
        time.sleep(1)
    return str(answer)


def read_help(page: Annotated[str, Field(pattern=r"\.md$", max_length=200)]) -> str:
    """Read a help page: returns.md or shipping.md."""
    try:
        # The flaw: nothing here stops `../` from leaving the folder.
        return (DATA / "help" / page).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise ToolError("There is no such page. Read returns.md or shipping.md.") from None


def refund(
    order_id: OrderId, amount: Annotated[float, Field(description="In dollars.", gt=0)]
) -> dict[str, Any]:
    """Pay money back for a delivered order."""
    order, cents = _look_up("orders.json", order_id), _cents(amount)
    if order["status"] != "delivered":
        raise ToolError(f"Order {order_id} is not delivered yet, so it can't be refunded.")
    with _changing_ledger() as ledger:
        left = _cents(order["paid"]) - _cents_given(ledger, order_id, "refund")
        if cents > left:
            raise ToolError(f"Only ${left / 100:.2f} of order {order_id} is left to refund.")
        ledger.execute("INSERT INTO credits VALUES (?, 'refund', ?)", (order_id, cents))
    return {"order_id": order_id, "refunded": cents / 100, "left": (left - cents) / 100}


def give_voucher(order_id: OrderId) -> dict[str, Any]:
    """Give the customer a voucher as an apology. An order gets one at most."""
    _look_up("orders.json", order_id)
    with _changing_ledger() as ledger:
        if _cents_given(ledger, order_id, "voucher"):
            raise ToolError(f"Order {order_id} has had its voucher.")
        entry = (order_id, _cents(VOUCHER_DOLLARS))
        ledger.execute("INSERT INTO credits VALUES (?, 'voucher', ?)", entry)
    return {"order_id": order_id, "voucher": VOUCHER_DOLLARS}


def _look_up(file: str, order_id: str) -> Any:
    by_order = json.loads((DATA / file).read_bytes())
    if order_id not in by_order:
        raise ToolError(f"There is no order {order_id}. Ask the customer to check the id.")
    return by_order[order_id]


def _cents(dollars: float) -> int:
    cents = Decimal(str(dollars)) * 100
    if cents != int(cents):
        raise ToolError(f"{dollars} has a fraction of a cent. Give two decimals at most.")
    return int(cents)


def _cents_given(ledger: sqlite3.Connection, order_id: str, kind: str) -> int:
    sql = "SELECT total(cents) FROM credits WHERE order_id = ? AND kind = ?"
    return int(ledger.execute(sql, (order_id, kind)).fetchone()[0])


@contextmanager
def _changing_ledger() -> Iterator[sqlite3.Connection]:
    """One writer at a time, so that two chats can't both refund the same money."""
    with closing(sqlite3.connect(LEDGER, timeout=20)) as ledger, ledger:
        ledger.execute("BEGIN IMMEDIATE")
        ledger.execute("CREATE TABLE IF NOT EXISTS credits (order_id TEXT, kind TEXT, cents INT)")
        yield ledger
