"""What a store holds of one policy's past: its records, and what was sealed beside them."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple

from gateway.audit.search import Record, Search
from gateway.base.errors import GatewayError, StoreError
from gateway.base.jsonvalue import load
from gateway.base.text import suggest
from gateway.store import Store
from gateway.store.database import Snapshot
from gateway.store.keys import Keys
from gateway.store.log import first_id_at, is_id, timestamp

_DATA_FLOW = re.compile(r"\btrusted *\(|session\.tainted")


class PastSession(NamedTuple):
    root: str
    principal: str | None
    scopes: frozenset[str]
    context: dict[str, Any] | None  # the latest; None if it was pruned or can't be opened


def seconds_of(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


class Past:
    """It only reads, and from one snapshot, so agents may carry on meanwhile."""

    def __init__(self, store: Store, snapshot: Snapshot, name: str) -> None:
        self.name, self.place, self._snapshot = name, store.place, snapshot
        self.fields: dict[str, dict[str, Any]] = defaultdict(dict)  # each tool's, as a schema has
        self.shared: set[str] = set()  # calls whose results were handed out again
        self.context_set: dict[str, str] = {}  # when each session last got another context
        self.pruned_before: float | None = None
        self._survey()
        stated = (one for one in Search(snapshot).policies().values() if one["policy"] == name)
        texts = {record["policy_digest"]: record["text"] for record in stated}
        self.policies = {digest: load(text) for digest, text in texts.items()}
        # The policies under which the user's words were kept.
        self.kept_words = {digest for digest, text in texts.items() if _DATA_FLOW.search(text)}
        self._keys: Keys | None = None
        self.key_trouble = ""
        try:
            self._keys = store.keys
        except StoreError:
            self.key_trouble = "the store's key can't be read"

    def records(self) -> Iterator[Record]:
        """Those of every policy, since an outcome does not name its own."""
        for stated, body, *_ in self._snapshot.records():
            try:
                record = load(body)
                whole = isinstance(record["time"], str) and isinstance(record["kind"], str)
                whole &= sha256(body).hexdigest().encode() == stated
            except (ValueError, TypeError, KeyError):
                whole = False
            if not whole:
                raise StoreError("The log is damaged. Run `gateway audit verify`.")
            yield record

    def records_and_texts(self) -> Iterator[Record]:
        """With what sessions were told, each text in its place as a record of the kind `text`."""
        return heapq.merge(self._texts(), self.records(), key=lambda record: record["time"])

    def session(self, id: str) -> PastSession | None:
        sql = "SELECT root, principal, scopes, context FROM sessions WHERE policy = ? AND id = ?"
        for root, principal, scopes, sealed in self._snapshot.rows(sql, (self.name, id)):
            label = f"session {self.name} {id}"
            context = self._keys.unseal(sealed, label) if self._keys else None
            return PastSession(root, principal, frozenset(load(scopes)), context)
        return None

    def may_be_partial(self, root: str) -> bool:
        """Whether some of this session's records may have been pruned."""
        if self.pruned_before is None:
            return False
        made_here = is_id(root) and not root.strip("0123456789abcdef")
        return not made_here or root < first_id_at(self.pruned_before)

    def _texts(self) -> Iterator[Record]:
        if self._keys is None:
            return
        keys = "SELECT session, id FROM texts WHERE policy = ? ORDER BY id"
        sql = "SELECT sealed FROM texts WHERE policy = ? AND session = ? AND id = ?"
        for root, id in self._snapshot.rows(keys, (self.name,)):
            if not (found := self._snapshot.rows(sql, (self.name, root, id))):
                raise StoreError("A text was removed while the log was being read. Try again.")
            source, text = self._keys.unseal(found[0][0], f"text {id}")
            time = timestamp(int(id[:13], 16) / 1e6)
            yield {"kind": "text", "time": time, "root": root, "source": source, "text": text}

    def _survey(self) -> None:
        names: Counter[str] = Counter()
        for record in self.records():
            kind = record["kind"]
            if self._snapshot.first > 1 and self.pruned_before is None:
                self.pruned_before = seconds_of(record["time"])
            if kind == "repeat":
                self.shared.add(record["call"])
            elif kind == "decision":
                names[record["policy"]] += 1
                if record["policy"] == self.name and isinstance(record["args"], dict):
                    _note_fields(self.fields[record["tool"]], record["args"])
            elif record.get("event") == "context" and record["policy"] == self.name:
                self.context_set[record["session"]] = record["time"]
        if self.name not in names:
            fix = f"{suggest(self.name, names)} Name it with --logged-as." if names else ""
            raise GatewayError(f"The log has no calls under the name `{self.name}`. {fix}".strip())


def _note_fields(schema: dict[str, Any], value: Any) -> None:
    """Names only: rules treat a null as absent where the field is declared."""
    if isinstance(value, dict):
        schema["additionalProperties"] = True
        for name, member in value.items():
            _note_fields(schema.setdefault("properties", {}).setdefault(name, {}), member)
    elif isinstance(value, list):
        for member in value:
            if isinstance(member, dict | list):
                _note_fields(schema.setdefault("items", {}), member)
