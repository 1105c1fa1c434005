"""Keeps secrets out of records, messages and results."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from gateway.base.secret_patterns import (
    MAX_NAME_LENGTH,
    SECRET_NAME,
    Span,
    find_secrets,
    find_spellings,
    spellings_of,
)

MASK = "[masked]"
# A shorter value is a setting such as "true" or "8080", unless its name says otherwise.
MIN_UNNAMED_SECRET_LENGTH = 8

# Each known secret costs a pass over every text. Secret fields are masked beyond this limit too.
_MAX_COLLECTED_SECRETS = 256
_MAX_NAMES_IN_TEXT = 256  # each of these names also costs a pass over every text
_MAX_ORDINARY_KEYS = 4096
_VALUE_KEYS = ("value", "Value")
_NEVER_SECRET = frozenset({float, bool, type(None)})  # unless the field has a secret name


def is_secret_name(name: str) -> bool:
    return _is_secret_ending(name[-40:])


@functools.lru_cache(maxsize=1024)
def _is_secret_ending(ending: str) -> bool:
    return bool(SECRET_NAME.search(ending.lower()))


class Masker:
    """Masks the secrets that it was given. In records it also masks credentials and secret fields.

    `names` are the fields that are secret in addition to those with a name such as `password`.
    """

    __slots__ = ("__weakref__", "_names_in_text", "_ordinary_keys", "_spellings", "names")

    def __init__(self, secrets: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        self._spellings = tuple(spellings_of(secrets))
        self._ordinary_keys: set[str] = set()  # a cache of keys that neither name nor hold a secret
        self.names = self._names_in_text = frozenset(names)

    @classmethod
    def union(cls, maskers: Iterable[Masker]) -> Masker:
        """Return a masker for the secret values of all these maskers, without their field names."""
        union = cls()
        union._spellings = tuple({text for masker in maskers for text in masker._spellings})
        return union

    def knowing(self, arguments: Any) -> Masker:
        """Return a masker that also hides the values of these arguments' secret fields anywhere."""
        found: list[str] = []
        self._collect(arguments, found, False)
        return self.with_secrets(found) if found else self

    def knowing_all(self, calls: Iterable[tuple[Masker, Any]]) -> Masker:
        """Like `knowing`, for many calls. Each call's masker says which fields are secret."""
        secrets: set[str] = set()
        for masker, arguments in calls:
            found: list[str] = []
            masker._collect(arguments, found, False)
            secrets.update(found)
        return self.with_secrets(secrets) if secrets else self

    def naming(self, names: Iterable[str]) -> Masker:
        """Return a masker for which these fields are secret too."""
        masker = Masker(names=self.names.union(names))
        masker._spellings = self._spellings
        masker._names_in_text = self._names_in_text
        if names and len(masker.names) <= _MAX_NAMES_IN_TEXT:
            masker._names_in_text |= {name for name in masker.names if len(name) < MAX_NAME_LENGTH}
        return masker

    def for_model(self, value: Any) -> Any:
        """Mask only the known secret values. The model may read everything else."""
        if not self._spellings:
            return value
        if isinstance(value, str):
            spans = find_spellings(value, self._spellings)
            return _replace_spans(value, spans) if spans else value
        if isinstance(value, dict):
            masked: dict[Any, Any] = {}
            for key, item in value.items():
                masked[_unused(self.for_model(key), masked)] = self.for_model(item)
            return masked
        if isinstance(value, list):
            return [self.for_model(item) for item in value]
        return MASK if type(value) is int and str(value) in self._spellings else value

    def for_record(self, value: Any, narrow: bool = False) -> Any:
        """Mask known secrets, credential formats and secret fields.

        With `narrow`, a mask in text stops where a shell command or a host name could start.
        """
        kind = type(value)
        if kind is dict:
            if not self._ordinary_keys.issuperset(value):
                return self._fields(value, narrow)
            masked, spellings = value.copy(), self._spellings
            for key, item in value.items():
                kind = type(item)
                if kind is str:
                    if spans := find_secrets(item, spellings, self._names_in_text, narrow):
                        masked[key] = _replace_spans(item, spans)
                elif kind not in _NEVER_SECRET and (spellings or kind is not int):
                    masked[key] = self.for_record(item, narrow)
            return masked
        if kind is str:
            return self.text(value, narrow)
        if kind is list:
            return self._items(value, narrow)
        return self.for_model(value)

    def for_arguments(self, value: Any) -> Any:
        """Like `for_record`, for what a model wrote. A model may disguise a command as a secret."""
        return self.for_record(value, True)

    def for_policy(self, value: Any) -> Any:
        """Like `for_record`, but a tool named `reset_password` keeps its settings."""
        if type(value) is list:
            nested = any(type(item) in (dict, list) for item in value)
            return list(map(self.for_policy, value)) if nested else self.for_record(value)
        if type(value) is not dict:
            return self.for_record(value)
        plain = {key: item for key, item in value.items() if type(item) not in (dict, list)}
        masked = self.for_record(plain)
        return {
            self.text(key): masked.get(key, MASK) if key in plain else self.for_policy(item)
            for key, item in value.items()
        }

    def text(self, text: str, narrow: bool = False) -> str:
        # Find every span before replacing any, or one mask could break up another match.
        spans = find_secrets(text, self._spellings, self._names_in_text, narrow)
        return _replace_spans(text, spans) if spans else text

    def is_secret(self, name: str) -> bool:
        return name in self.names or is_secret_name(name)

    def with_secrets(self, secrets: Iterable[str]) -> Masker:
        """Return a masker that also hides these values anywhere."""
        masker = self.naming(())
        masker._spellings = tuple({*self._spellings, *spellings_of(secrets)})
        return masker

    def _fields(self, fields: dict[str, Any], narrow: bool) -> dict[str, Any]:
        masked: dict[str, Any] = {}
        for key, item in fields.items():
            shown, secret = self.text(key, narrow), self.is_secret(key)
            has_room = len(self._ordinary_keys) < _MAX_ORDINARY_KEYS
            if key in _VALUE_KEYS:
                secret |= self._is_labelled(fields)
            elif not secret and len(key) < MAX_NAME_LENGTH and has_room and self.text(key) == key:
                self._ordinary_keys.add(key)
            shown = _unused(shown, masked)
            masked[shown] = MASK if secret and item is not None else self.for_record(item, narrow)
        return masked

    def _items(self, items: list[Any], narrow: bool) -> list[Any]:
        masked, after_option = [], False
        for item in items:
            shown = self.for_record(item, narrow)
            if type(item) is list and len(item) == 2 and self._is_label(item[0]):
                shown[1] = MASK  # as in [["Authorization", …]]
            elif after_option:
                shown = MASK  # as in a command's ["--password", …]
            masked.append(shown)
            after_option = type(item) is str and item[:2] == "--" and self._is_label(item)
        return masked

    def _is_label(self, item: Any) -> bool:
        is_word = type(item) is str and " " not in item and "=" not in item
        return is_word and self.is_secret(item)

    def _is_labelled(self, fields: dict[str, Any]) -> bool:
        """Return whether the object is a pair such as {"name": "Authorization", "value": …}."""
        labels = (fields.get(label) for label in ("name", "key", "Name", "Key"))
        return any(type(label) is str and self.is_secret(label) for label in labels)

    def _collect(self, value: Any, found: list[str], secret: bool) -> None:
        """Add the values of secret fields to `found`. `secret` is true inside such a field."""
        kind = type(value)
        if kind is dict:
            ordinary = self._ordinary_keys
            for key, item in value.items():
                if secret or (
                    key not in ordinary
                    and (self.is_secret(key) or (key in _VALUE_KEYS and self._is_labelled(value)))
                ):
                    self._collect(item, found, True)
                elif type(item) is dict or type(item) is list:
                    self._collect(item, found, False)
        elif kind is list:
            for item in value:
                self._collect(item, found, secret)
        elif secret and kind in (str, int) and len(found) < _MAX_COLLECTED_SECRETS:
            found.append(text := str(value))
            if text.startswith(("Bearer ", "Basic ", "Token ")):
                found.append(text.partition(" ")[2])


def _unused(key: str, taken: dict[str, Any]) -> str:
    """Make a key unique. Two keys may look the same once masked, and both values must be kept."""
    while key in taken:
        key = f"{key} {len(taken)}"
    return key


def _replace_spans(text: str, spans: list[Span]) -> str:
    """Replace each run of overlapping spans with one mask."""
    kept: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            kept += (text[done:start], MASK)
        done = max(done, end)
    return "".join((*kept, text[done:]))
