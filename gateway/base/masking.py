"""Keeping secrets out of records and messages.

Each pattern takes as little as it can, since whatever it takes is hidden from a reviewer too.
"""

from __future__ import annotations

import base64
import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "[masked]"

# Shorter values would match ordinary words all over the log.
_SHORTEST_SECRET = 4
# Each known secret costs a pass over every text, and the fields themselves are masked anyway.
_MOST_LEARNT = 256
_MOST_PLAIN = 4096

_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?|cv[vc]"
    r"|(?:api|access|secret|private|signing|encryption|master)[_ -]?keys?|card[_ -]?number)"
    r"(?:[_-]?(?:\d|value|hash|confirm(?:ation)?))?"
)
_STEMS = ("pass", "secret", "token", "credential", "authorization", "cookie", "cv", "key", "card")
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_WORD = r"""[^\s"'`&;,|<>(){}\[\]\\]"""
# What follows a secret's name, by how it is written. The group `value` is masked.
_AFTER_NAME = tuple(
    re.compile(pattern)
    for pattern in (
        r'"\s*+:\s*+"(?P<value>(?:[^"\\]|\\.)++)(?="|\Z)',  # JSON
        r'\\"\s*+:\s*+\\"(?P<value>(?:[^"\\]|\\[^"\\]|\\\\\\?.)++)',  # JSON inside JSON
        r"""': b?(?P<quote>['"])(?P<value>(?:(?!(?P=quote))[^\\\n]|\\.)++)""",  # Python
        r"""["']\s*+:\s*+(?P<value>-?\d[\d.]*+|(?=[{\[])(?!\[masked))""",  # a number, or more
        r"""[ \t]*+[=:][ \t]*+b?(?P<quote>['"])"""  # in quotes, unless a shell would run part of it
        r"""(?P<value>(?:[^'"`$\n;&|]|[$;&|](?![ (]))++)(?P=quote)""",
        rf"=(?!\$)(?P<value>{_WORD}++)",  # a query, a variable or an option
        rf":[ \t]++(?:(?:Bearer|Basic|Token) )?+(?P<value>{_WORD}{{6,}}+)",  # a header, or YAML
    )
)
_BRACKET_OR_TEXT = re.compile(r"""[{}\[\]]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""")
_GAP = r"(?:\s|\\+[nr])"
_CREDENTIAL = re.compile(
    r"s(?<![^\W_]s)k-[\w-]{20,}|s(?<=\\[nt]s)k-[\w-]{20,}"  # Anthropic, OpenAI
    r"|sk_(?:live|test)_\w{16,}|rk_(?:live|test)_\w{16,}|whsec_\w{20,}"  # Stripe
    r"|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{20,}|/(?<=hooks\.slack\.com/)services/[\w/]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}"  # AWS, Google
    r"|hf_[A-Za-z0-9]{30,}|npm_[A-Za-z0-9]{30,}|pypi-[\w-]{50,}|SG\.[\w-]{20,}+\.[\w-]{30,}"
    r"|e(?<![\w-]e)yJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"  # JSON web tokens
    r"|Bearer [\w.~+/-]{16,}=*|Basic [A-Za-z0-9+/]{14,}={1,2}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    rf"(?:{_GAP}*+(?:[A-Za-z0-9+/=]{{16,}}+|(?:Proc-Type|DEK-Info|Version): [\w,.-]++))*+"
    rf"(?:(?:{_GAP}*+[A-Za-z0-9+/=]++){{0,2}}+{_GAP}*+-----END [A-Z ]{{0,40}}-----)?"
    r"|://[^\s:/@]{0,256}+:[^\s/@]{1,256}+@",  # a password in a URL
    re.ASCII,
)

_granted: tuple[str, ...] = ()  # the spellings of every secret that this process has been given


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-40:]))


class Masker:
    """Masks known secret values and, for records, credential formats and secret fields too."""

    __slots__ = ("_plain", "_spellings", "names")

    def __init__(self, secrets: Iterable[str] = (), names: Collection[str] = ()) -> None:
        global _granted
        self._spellings = _longest_first(_spellings_of(secrets))
        self._plain: set[str] = set()  # names of fields that need no second look
        self.names = names
        if not set(self._spellings) <= set(_granted):
            _granted = _longest_first({*_granted, *self._spellings})

    def knowing(self, arguments: Any, by: Masker | None = None) -> Masker:
        """A masker that also hides the values of these secret fields wherever they turn up.

        Which fields are secret is for this masker to say, or else for the one given as `by`.
        """
        found: list[str] = []
        (by or self)._collect(arguments, found, False)
        if not found:
            return self
        masker = Masker(names=self.names)
        masker._spellings = _longest_first({*self._spellings, *_spellings_of(found)})
        return masker

    def for_model(self, value: Any) -> Any:
        """The value without the known secrets. Everything else is the model's to read."""
        if not self._spellings:
            return value
        if isinstance(value, str):
            return _without(self._spellings, value)
        if isinstance(value, dict):
            return {self.for_model(key): self.for_model(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.for_model(item) for item in value]
        return MASK if type(value) is int and str(value) in self._spellings else value

    def for_record(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self.text(value)
        if kind is dict:
            if not self._plain.issuperset(value):
                return self._fields(value)
            return {key: self.for_record(item) for key, item in value.items()}
        if kind is list:
            return self._items(value)
        return self.for_model(value) if self._spellings else value

    def text(self, text: str) -> str:
        if self._spellings:
            text = _without(self._spellings, text)
        if len(text) < 7:
            return text
        if ":" in text or "=" in text:
            text = self._without_named(_CREDENTIAL.sub(_masked_credential, text))
        elif len(text) >= 15:
            text = _CREDENTIAL.sub(_masked_credential, text)
        return text

    def message(self, text: str) -> str:
        """For text that belongs to no one policy: without the secrets of any."""
        return self.text(_without(_granted, text))

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = {}
        for key, item in fields.items():
            shown, secret = self.text(key), self._is_secret(key)
            if key in ("value", "Value"):  # as in {"name": "Authorization", "value": …}
                labels = (fields.get(label) for label in ("name", "key", "Name", "Key"))
                secret |= any(type(label) is str and self._is_secret(label) for label in labels)
            elif shown == key and not secret and len(key) < 100 and len(self._plain) < _MOST_PLAIN:
                self._plain.add(key)
            if shown in masked:
                shown = f"{shown} {len(masked)}"
            masked[shown] = MASK if secret and item is not None else self.for_record(item)
        return masked

    def _items(self, items: list[Any]) -> list[Any]:
        masked = [self.for_record(item) for item in items]
        # As in ["Authorization", …], and in a command's ["--password", …].
        for place, label in enumerate(items[:-1], 1):
            labels = type(label) is str and (len(items) == 2 or label.startswith("--"))
            if labels and " " not in label and self._is_secret(label):
                masked[place] = MASK
        return masked

    def _without_named(self, text: str) -> str:
        """Masks what follows a secret's name, as in `password=…` and in JSON text."""
        lower = text.lower()
        for stem in _STEMS:
            if stem in lower:
                break
        else:
            if not any(name in text for name in self.names):
                return text
        kept: list[str] = []
        done = 0
        for name in _names_pattern(frozenset(self.names)).finditer(text):
            if name.start() < done:
                continue
            for form in _AFTER_NAME:
                if found := form.match(text, name.end()):
                    start, end = found.span("value")
                    kept += (text[done:start], MASK)
                    done = end if end > start else _end_of_brackets(text, start)
                    break
        return "".join((*kept, text[done:]))

    def _is_secret(self, name: str) -> bool:
        return name in self.names or is_secret_name(name)

    def _collect(self, value: Any, found: list[str], secret: bool) -> None:
        kind = type(value)
        if kind is dict:
            plain = self._plain
            for key, item in value.items():
                if secret or (key not in plain and self._is_secret(key)):
                    self._collect(item, found, True)
                elif type(item) is dict or type(item) is list:
                    self._collect(item, found, False)
        elif kind is list:
            for item in value:
                self._collect(item, found, secret)
        elif secret and kind in (str, int) and len(found) < _MOST_LEARNT:
            found.append(text := str(value))
            if text.startswith(("Bearer ", "Basic ", "Token ")):
                found.append(text.partition(" ")[2])


def _spellings_of(secrets: Iterable[str]) -> set[str]:
    """As a secret looks in JSON, in an exception's text, in a URL and in base64."""
    spellings = set()
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            data = secret.encode(errors="backslashreplace")
            spellings |= {secret, secret.strip(), repr(secret)[1:-1], repr(data)[2:-1]}
            spellings |= {json.dumps(secret, ensure_ascii=form)[1:-1] for form in (True, False)}
            spellings |= {quote(data), quote(data, safe=""), quote_plus(data)}
            spellings.add(base64.b64encode(data).decode().rstrip("="))
    return {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}


def _longest_first(spellings: Iterable[str]) -> tuple[str, ...]:
    # So that a secret which contains another goes whole.
    return tuple(sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))


def _without(spellings: Iterable[str], text: str) -> str:
    for spelling in spellings:
        text = text.replace(spelling, MASK)
    return text


@functools.lru_cache(maxsize=256)
def _names_pattern(names: frozenset[str]) -> re.Pattern[str]:
    own = "".join(rf"|\b{re.escape(name)}" for name in _longest_first(names))
    return re.compile(rf"""(?:(?i:{_SECRET_WORD}){own})(?=[\\"'=: \t])""")


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET_OR_TEXT.finditer(text, start):
        depth += (found[0] in "{[") - (found[0] in "}]")
        if not depth:
            return found.end()
    return len(text)


def _masked_credential(match: re.Match[str]) -> str:
    return f"://{MASK}@" if match[0].startswith("://") else MASK
