"""One policy's records in the log, with the contexts and texts that are sealed beside them."""

from __future__ import annotations

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from typing import Any

from gateway.audit.search import Record, Search
from gateway.base.errors import GatewayError, StoreError
from gateway.base.jsonvalue import load
from gateway.base.text import suggest
from gateway.store import Store
from gateway.store.database import Snapshot
from gateway.store.keys import Keys
from gateway.store.log import first_id_at, time_of, timestamp
from gateway.store.sessions import StoredSession
from gateway.store.truncation import restore_arguments

_DATA_FLOW = re.compile(r"\btrusted *\(|session\.tainted")


def seconds_of(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


class PolicyLog:
    """Reads one snapshot of a store in any format, so agents may carry on meanwhile."""

    def __init__(self, store: Store, snapshot: Snapshot, name: str) -> None:
        self.name, self.place, self._snapshot = name, store.place, snapshot
        self.fields: dict[str, dict[str, Any]] = defaultdict(dict)  # a schema for each tool
        self.revisited: set[str] = set()  # the calls that have a `repeat` or `late` record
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
        """Yield the records of every policy, since an outcome does not name its policy."""
        asked: dict[str, Record] = {}  # the latest decision on each call that waits
        for stated, body, *_ in self._snapshot.records():
            try:
                record = load(body)
                whole = isinstance(record["time"], str) and isinstance(record["kind"], str)
                whole &= sha256(body).hexdigest().encode() == stated
            except (ValueError, TypeError, KeyError):
                whole = False
            if not whole:
                raise StoreError("The log is damaged. Run `gateway audit verify`.")
            if record["kind"] in ("decision", "outcome"):
                restore_arguments(record, asked.pop(record["call"], {}))
                if record.get("verdict") == "ask":
                    asked[record["call"]] = record
            yield record

    def records_and_texts(self) -> Iterator[Record]:
        """Also yield what sessions were told, in order, as records of the kind `text`."""
        return heapq.merge(self._texts(), self.records(), key=lambda record: record["time"])

    def stated(self, decision: Record, key: str) -> list[Any]:
        """Return what a decision's policy had under this key: for its tool, then by default."""
        policy = self.policies.get(decision["policy_digest"], {})
        owners = (policy.get("tools", {}).get(decision["tool"]), policy.get("defaults"))
        return [owner[key] for owner in owners if isinstance(owner, dict) and key in owner]

    def session(self, id: str) -> StoredSession | None:
        """Return a session with its latest context, but without its user and tenant."""
        sql = "SELECT root, principal, scopes, context FROM sessions WHERE policy = ? AND id = ?"
        for root, principal, scopes, sealed in self._snapshot.rows(sql, (self.name, id)):
            label = f"session {self.name} {id}"
            context = self._keys.unseal(sealed, label) if self._keys else None
            return StoredSession(root, principal, frozenset(load(scopes)), context)
        return None

    def may_be_partial(self, root: str) -> bool:
        """Whether some of this session's records may have been pruned."""
        if self.pruned_before is None:
            return False
        made_here = re.fullmatch("[0-9a-f]{21}", root)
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
            time = timestamp(time_of(id))
            yield {"kind": "text", "time": time, "root": root, "source": source, "text": text}

    def _survey(self) -> None:
        names: Counter[str] = Counter()
        for record in self.records():
            kind = record["kind"]
            if self._snapshot.first > 1 and self.pruned_before is None:
                self.pruned_before = seconds_of(record["time"])
            if kind in ("repeat", "late"):
                self.revisited.add(record["call"])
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
    """Declare the value's fields, because rules treat a declared field that is null as absent."""
    if isinstance(value, dict):
        schema["additionalProperties"] = True
        for name, member in value.items():
            _note_fields(schema.setdefault("properties", {}).setdefault(name, {}), member)
    elif isinstance(value, list):
        for member in value:
            if isinstance(member, dict | list):
                _note_fields(schema.setdefault("items", {}), member)
