"""A session's facts, history, taint and trusted values: read by rules, and written after calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from gateway.base.jsonvalue import canonical, load
from gateway.core.types import StoredCall
from gateway.policy import trust
from gateway.policy.evaluate import FactChange
from gateway.policy.memory import Key
from gateway.store import Store
from gateway.store.memory import Notes

USER = "the user's own words"

# The gateway's own notes. A fact's name is printable, so no fact can have one of these names.
_TAINT, _HISTORY, _FINDING = "\ttaint", "\thistory", "\tfinding"
_CHANGED, _DISTRUSTED, _RECEIVED = "\tchanged", "\tplanted", "\thad"
_UNKNOWNS = "\tunknowns"
# These bound the cost of a decision, however long the session. Past a bound, less is trusted.
_TEXTS_SEARCHED = 64
_TEXTS_TRACED = 500
_TRACED_LENGTH = 100_000
_SHORTEST_TRACED = 3
_MOST_DISTRUSTED = 10_000


def counts_at_stake(store: Store, call: StoredCall) -> Sequence[Key]:
    sealed = load(call.at_stake).get("counts")
    return store.keys.unseal(bytes.fromhex(sealed), f"counts {call.id}") if sealed else ()


class SessionMemory:
    """Made anew for each evaluation. It notes what it read, to tell later if that has changed."""

    def __init__(
        self, store: Store, policy: str, root: str, running: Sequence[StoredCall] = ()
    ) -> None:
        """The `running` calls have not ended, so each counts as one that ended `unknown`."""
        self._running = running
        self._store, self._policy, self._root = store, policy, root
        self._made = store.true_time()

    @cached_property
    def _notes(self) -> Notes:
        return Notes(self._store.database, self._store.keys, self._policy, self._root)

    @cached_property
    def _read(self) -> dict[str, tuple[str, Key, bytes | None, tuple[Any, ...]]]:
        return {}

    def fact(self, name: str, key: Key) -> tuple[Any, ...]:
        label = repr((name, key))
        if label not in self._read:
            sealed = self._notes.sealed(name, list(key))
            value = (self._notes.opened(name, list(key), sealed),) if sealed else ()
            self._read[label] = (name, key, sealed, value)
        return self._read[label][3]

    def history(self, tool: str, argument_and_value: Key) -> int:
        return int(sum(self.fact(_HISTORY, (tool, *argument_and_value))))

    def unknowns(self, tool: str, argument_and_value: Key) -> int:
        count = int(sum(self.fact(_UNKNOWNS, (tool, *argument_and_value))))
        for call in self._running:
            if call.tool == tool:
                counts = counts_at_stake(self._store, call)
                count += canonical(list(argument_and_value)) in map(canonical, counts)
        return count

    def now(self) -> float:
        return self._store.now()

    def tainted(self) -> bool:
        return bool(self.fact(_TAINT, ()))

    def trusted(self, value: Any) -> bool:
        return all(
            any(map(self._is_trusted, trust.spellings(scalar))) for scalar in trust.scalars(value)
        )

    def is_unchanged(self) -> bool:
        return all(
            self._notes.sealed(name, list(key)) == sealed
            for name, key, sealed, _ in self._read.values()
        )

    def provenance(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        """Return, for each argument that is not trusted, where its value first appeared."""
        texts = list(self._notes.earliest_texts(_TEXTS_TRACED))
        found = {}
        for name, value in arguments.items():
            doubts = (one for one in trust.scalars(value) if not self.trusted(one))
            leaves = trust.leaves(list(islice(doubts, 20)))
            doubtful = [leaf for leaf in leaves if len(leaf) >= _SHORTEST_TRACED]
            sources = (
                source
                for source, text in texts
                if source != USER and any(leaf in text for leaf in doubtful)
            )
            if source := next(sources, None):
                found[name] = source
        return found

    def _is_trusted(self, leaf: str) -> bool:
        if self._notes.sealed(_FINDING, [leaf]):
            return True
        longest = max(trust.words(leaf), key=len, default="")
        texts = self._notes.texts_with(longest, _TEXTS_SEARCHED) if longest else ()
        return any(trust.has_run(text, leaf) for text in texts)

    # The remaining methods write, and need a transaction.

    def taint(self) -> None:
        if not self._notes.sealed(_TAINT, []):
            self._notes.put(_TAINT, [], True)

    def trust(self, text: str) -> None:
        self._notes.add_text(USER, text, trust.words(text))

    def trust_findings(self, findings: Iterable[str]) -> None:
        if self._notes.sealed(_DISTRUSTED, []):
            return
        for finding in findings:
            if not self._notes.sealed(_DISTRUSTED, [trust.gist(finding)]):
                self._notes.put(_FINDING, [finding], True)

    def distrust(self, given: Collection[str]) -> None:
        """Note values that a tainted session has written. No trusted tool can vouch for them."""
        if not self._notes.sealed(_TAINT, []):
            return
        if len(given) > _MOST_DISTRUSTED:
            self._notes.put(_DISTRUSTED, [], True)
            return
        for one in given:
            self._notes.put(_DISTRUSTED, [trust.gist(one)], True)

    def note_call(self, id: str) -> bool:
        """Return false if this call has been applied to the session's memory already."""
        if self._notes.sealed(_RECEIVED, [id]):
            return False
        self._notes.put(_RECEIVED, [id], True)
        return True

    def add_untrusted_text(self, source: str, text: str) -> None:
        if self._notes.count_texts(_TEXTS_TRACED) < _TEXTS_TRACED:  # no later text is ever read
            self._notes.add_text(source, text[:_TRACED_LENGTH])

    def count(self, tool: str, argument_and_value: Key, *, succeeded: bool) -> None:
        name, key = _HISTORY if succeeded else _UNKNOWNS, [tool, *argument_and_value]
        sealed = self._notes.sealed(name, key)
        self._notes.put(name, key, 1 + (self._notes.opened(name, key, sealed) if sealed else 0))

    def observe(self, fact: FactChange) -> None:
        """Keep what a read saw, unless a write that may have changed it has ended meanwhile."""
        for stamp in ([fact.name], [fact.name, *(fact.key or ())]):
            sealed = self._notes.sealed(_CHANGED, stamp)
            if sealed and self._notes.opened(_CHANGED, stamp, sealed) > self._made:
                return
        self._set(fact)

    def change(self, fact: FactChange) -> None:
        if not fact.once:
            ended = self._store.database.fresh_time()
            self._notes.put(_CHANGED, [fact.name, *(fact.key or ())], ended)
        self._set(fact)

    def _set(self, fact: FactChange) -> None:
        key = None if fact.key is None else list(fact.key)
        if fact.once and (key is None or self._notes.sealed(fact.name, key)):
            return
        if not fact.value:
            self._notes.forget(fact.name, key)
        else:
            expires = self.now() + fact.max_age if fact.max_age else None
            self._notes.put(fact.name, key, fact.value[0], expires)
