"""Keeping secrets out of records and messages."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

MASK = "[masked]"

# Shorter values would match ordinary words all over the log.
_SHORTEST_SECRET = 4
_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|secret|token|credentials?|authorization|cookie|cvv|cvc"
    r"|(?:api|access|secret|private|signing)[_-]?key|card[_-]?number)"
)
_SECRET_NAME = re.compile(rf"(?:^|[^a-z]){_SECRET_WORD}$")
_SECRET_IN_JSON_TEXT = re.compile(rf'(?i)({_SECRET_WORD}"\s*:\s*")(?:[^"\\]|\\.)*+')
_CREDENTIAL = re.compile(
    r"s(?<!\ws)k-[\w-]{20,}"  # Anthropic, OpenAI
    r"|sk_(?:live|test)_\w{16,}|rk_(?:live|test)_\w{16,}|whsec_\w{20,}"  # Stripe
    r"|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abeprs]-[\w-]{10,}"  # Slack
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}"  # AWS, Google
    r"|hf_[A-Za-z0-9]{30,}|npm_[A-Za-z0-9]{30,}|pypi-[\w-]{50,}"
    r"|e(?<![\w-]e)yJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"  # JSON web tokens
    r"|Bearer [\w.~+/-]{16,}=*|Basic [A-Za-z0-9+/]{14,}={1,2}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
    r"|://[^\s:/@]{0,256}+:[^\s/@]{1,256}+@",  # a password in a URL
    re.ASCII,
)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(words))


class Masker:
    """Masks known secret values and, for records, credential formats and secret fields too."""

    __slots__ = ("_secrets", "_spellings", "names")

    def __init__(self, secrets: Iterable[str] = (), names: Collection[str] = ()) -> None:
        self._secrets = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}
        escaped = {json.dumps(secret, ensure_ascii=False)[1:-1] for secret in self._secrets}
        # Longest first, so that a secret which contains another goes whole.
        self._spellings = sorted(self._secrets | escaped, key=len, reverse=True)
        self.names = names

    def knowing(self, arguments: Any) -> Masker:
        """A masker that also hides the values of these secret fields wherever they turn up."""
        found: list[str] = []
        self._collect(arguments, found, False)
        return Masker([*self._secrets, *found], self.names) if found else self

    def for_model(self, value: Any) -> Any:
        """The value without the known secrets. Everything else is the model's to read."""
        if not self._spellings:
            return value
        if isinstance(value, str):
            return self._without_known(value)
        if isinstance(value, dict):
            return {self._without_known(key): self.for_model(item) for key, item in value.items()}
        return [self.for_model(item) for item in value] if isinstance(value, list) else value

    def for_record(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self.text(value)
        if kind is dict:
            return {
                self.text(key): MASK
                if item is not None and self._is_secret(key)
                else self.for_record(item)
                for key, item in value.items()
            }
        return [self.for_record(item) for item in value] if kind is list else value

    def text(self, text: str) -> str:
        if self._spellings:
            text = self._without_known(text)
        if len(text) < 10:
            return text
        if '"' in text:
            text = _SECRET_IN_JSON_TEXT.sub(rf"\1{MASK}", text)
        return _CREDENTIAL.sub(_masked_credential, text)

    def _without_known(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return text

    def _is_secret(self, name: str) -> bool:
        return name in self.names or (len(name) < 100 and is_secret_name(name))

    def _collect(self, value: Any, found: list[str], secret: bool) -> None:
        kind = type(value)
        if kind is dict:
            for key, item in value.items():
                if type(item) in (dict, list):
                    self._collect(item, found, secret or self._is_secret(key))
                elif secret or self._is_secret(key):
                    self._collect(item, found, True)
        elif kind is list:
            for item in value:
                self._collect(item, found, secret)
        # Each known secret costs a pass over every text, and the fields themselves are masked.
        elif secret and kind in (str, int) and len(found) < 32:
            found.append(str(value))


def _masked_credential(match: re.Match[str]) -> str:
    return f"://{MASK}@" if match[0].startswith("://") else MASK
