"""What a session remembers. Names, keys and words are stored as keyed digests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.base.jsonvalue import canonical
from gateway.store.database import Database
from gateway.store.keys import Keys
from gateway.store.log import new_id


class Notes:
    """The notes of one session and its children."""

    def __init__(self, database: Database, keys: Keys, policy: str, root: str) -> None:
        self._database, self._keys = database, keys
        self._owner = (policy, root)

    def sealed(self, name: str, key: Any) -> bytes | None:
        rows = self._database.rows(
            "SELECT sealed FROM facts WHERE policy = ? AND session = ? AND name = ? AND key = ? "
            "AND (expires IS NULL OR expires > ?)",
            (*self._owner, name, self._digest(key), self._database.now()),
        )
        return rows[0][0] if rows else None

    def opened(self, name: str, key: Any, sealed: bytes) -> Any:
        return self._keys.unseal(sealed, f"fact {name} {self._digest(key)}")

    def put(self, name: str, key: Any, value: Any, expires: float | None = None) -> None:
        digest = self._digest(key)
        self._database.change(
            "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (policy, session, name, key) "
            "DO UPDATE SET expires = excluded.expires, sealed = excluded.sealed",
            (*self._owner, name, digest, expires, self._keys.seal(value, f"fact {name} {digest}")),
        )

    def forget(self, name: str, key: Any) -> None:
        """Delete a fact, or all the facts of this name if `key` is None."""
        sql = "DELETE FROM facts WHERE policy = ? AND session = ? AND name = ?"
        if key is None:
            self._database.change(sql, (*self._owner, name))
        else:
            self._database.change(f"{sql} AND key = ?", (*self._owner, name, self._digest(key)))

    def add_text(self, source: str, text: str, words: Iterable[str] = ()) -> None:
        id = new_id()
        sealed = self._keys.seal([source, text], f"text {id}")
        self._database.change("INSERT INTO texts VALUES (?, ?, ?, ?)", (*self._owner, id, sealed))
        for word in words:
            row = (*self._owner, self._digest(word), id)
            self._database.change("INSERT INTO words VALUES (?, ?, ?, ?)", row)

    def count_texts(self, most: int) -> int:
        sql = "SELECT 1 FROM texts WHERE policy = ? AND session = ? LIMIT ?"
        return len(self._database.rows(sql, (*self._owner, most)))

    def texts_with(self, word: str, most: int) -> Iterator[str]:
        """Yield the newest texts that were added with this word."""
        rows = self._database.rows(
            "SELECT text FROM words WHERE policy = ? AND session = ? AND word = ? "
            "ORDER BY text DESC LIMIT ?",
            (*self._owner, self._digest(word), most),
        )
        for (id,) in rows:
            yield from (text for _, text in self._texts("id = ?", id))

    def earliest_texts(self, most: int) -> Iterator[tuple[str, str]]:
        return self._texts("1 = 1 ORDER BY id LIMIT ?", most)

    def _texts(self, where: str, parameter: object) -> Iterator[tuple[str, str]]:
        sql = f"SELECT id, sealed FROM texts WHERE policy = ? AND session = ? AND {where}"
        for id, sealed in self._database.rows(sql, (*self._owner, parameter)):
            yield tuple(self._keys.unseal(sealed, f"text {id}"))

    def _digest(self, value: Any) -> str:
        return self._keys.digest(canonical([*self._owner, value]))
