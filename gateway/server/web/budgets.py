"""How much of each of the policy's budgets is left."""

from __future__ import annotations

from gateway.api.balances import balances
from gateway.server.web.pages import Page
from gateway.server.web.visitor import Visit

PAGE = 60


def page(visit: Visit) -> Page:
    rows = balances(visit.runtime.store, visit.runtime.current_policy().file)
    # There can be one for each session or customer, and those must not bury the shared ones.
    rows.sort(key=lambda row: (bool(row["session"] or row["by"]), -_share_used(row)))
    text = visit.query.get("from", "")
    start = int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0
    listed = [row | {"share": _share_used(row)} for row in rows[start : start + PAGE]]
    more = start + PAGE if start + PAGE < len(rows) else None
    return Page("budgets", {"rows": listed, "start": start, "more": more})


def _share_used(row: dict[str, str]) -> float:
    if row["limit"] is None:
        return 0.0
    return 1 - float(row["left"]) / limit if (limit := float(row["limit"])) else 1.0
