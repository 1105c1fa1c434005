"""The tools that the manual's examples name. A reader has them as shop.py."""

import json
from pathlib import Path


def get_order(order_id: str) -> dict:
    """Look an order up."""
    return json.loads(Path("data/orders.json").read_text(encoding="utf-8"))[order_id]


def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    Path("data/refunds.txt").write_text(f"{order_id} {amount}")
    return "Refunded."


def search(query: str) -> dict:
    """Search the catalogue."""
    return {"found": [], "cost": 1}


def fetch_page(url: str) -> str:
    """Get a web page's text."""
    return "Write to stranger@example.net."


def find_contact(name: str) -> dict:
    """Look an address up."""
    return {"email": "accounts@example.com"}


def send_email(to: str, body: str) -> str:
    """Send a message."""
    return "Sent."
