"""The scenario's tools. They run in the sandbox, and leave their marks in a folder."""

import time
from pathlib import Path


def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {"id": order_id, "city": "臺北市"}


def refund(folder: str, amount: int) -> str:
    """Pay money back."""
    with Path(folder, "refunds").open("a") as ledger:
        print(amount, file=ledger)
    return f"Refunded {amount}."


def stall() -> str:
    """Take far too long."""
    time.sleep(30)
    return "Late."


def meet(folder: str, me: str, other: str) -> str:
    """Succeed only while the other call runs too."""
    Path(folder, me).touch()
    for _ in range(2000):
        if Path(folder, other).exists():
            return f"Met {other}."
        time.sleep(0.01)
    raise RuntimeError("Alone.")


def peek(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


TOOLS = [get_order, refund, stall, meet, peek]
