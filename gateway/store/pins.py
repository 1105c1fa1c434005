"""The definitions of MCP servers' tools, as accepted and as now offered."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.base.jsonvalue import canonical

if TYPE_CHECKING:
    from gateway.store import Store

# A model reads a server's instructions as it does a tool's description, so they are pinned too.
INSTRUCTIONS = "(instructions)"
_WHERE = "WHERE policy = ? AND source = ? AND tool = ?"


class Change(NamedTuple):
    policy: str
    source: str
    tool: str
    accepted: str  # canonical JSON
    offered: str

    @property
    def id(self) -> str:
        """A digest of this exact change, so that accepting it can't accept a later change."""
        return hashlib.sha256(canonical(list(self))).hexdigest()[:16]

    def for_record(self) -> dict[str, Any]:
        return {"policy": self.policy, "source": self.source, "tool": self.tool, "change": self.id}


class Pins:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def compare(self, policy: str, source: str, definitions: Mapping[str, Any]) -> list[Change]:
        """Pin the definitions that are new, and return those that differ from their pins."""
        changes = []
        with self._store.transaction(("pins", policy)):
            sql = "SELECT tool, accepted, offered FROM pins WHERE policy = ? AND source = ?"
            known = {tool: rest for tool, *rest in self._database.rows(sql, (policy, source))}
            for tool, definition in definitions.items():
                key, text = (policy, source, tool), canonical(definition).decode()
                if tool not in known:
                    known[tool] = [self._first_pin(policy, tool, text), None]
                    sql = "INSERT INTO pins VALUES (?, ?, ?, ?, ?)"
                    self._database.change(sql, (*key, *known[tool]))
                accepted, offered = known[tool]
                if text == accepted:
                    if offered is not None:
                        self._database.change(f"UPDATE pins SET offered = NULL {_WHERE}", key)
                    continue
                changes.append(Change(*key, accepted, text))
                if text != offered:
                    self._database.change(f"UPDATE pins SET offered = ? {_WHERE}", (text, *key))
                    self._store.log.append(
                        "pin", None, changes[-1].for_record() | {"state": "held"}
                    )
        return changes

    def _first_pin(self, policy: str, tool: str, text: str) -> str:
        """Return the definition to pin when a server offers a tool for the first time.

        A policy lists tools by name. A server that takes a name over from another server gets the
        other's pin, so a different definition counts as a change.
        """
        sql = "SELECT accepted FROM pins WHERE policy = ? AND tool = ? ORDER BY source"
        others: list[str] = [row[0] for row in self._database.rows(sql, (policy, tool))]
        return others[0] if others and text not in others and tool != INSTRUCTIONS else text

    def held(self, policy: str | None = None) -> list[Change]:
        rows = self._database.rows(
            "SELECT policy, source, tool, accepted, offered FROM pins "
            "WHERE offered IS NOT NULL AND policy = coalesce(?, policy) ORDER BY 1, 2, 3",
            (policy,),
        )
        return [Change(*row) for row in rows]

    def is_accepted(self, change: Change) -> bool:
        sql = f"SELECT 1 FROM pins {_WHERE} AND accepted = ?"
        return bool(self._database.rows(sql, (*change[:3], change.offered)))

    def accept(self, change: Change, by: str) -> bool:
        """Accept a change. Return False if the server has since offered another definition."""
        with self._store.transaction(("pins", change.policy)):
            sql = f"UPDATE pins SET accepted = offered, offered = NULL {_WHERE} AND offered = ?"
            if not self._database.changed(sql, (*change[:3], change.offered)):
                return False
            self._store.log.append(
                "pin", None, change.for_record() | {"state": "accepted", "by": by}
            )
        self._database.sync()
        return True
