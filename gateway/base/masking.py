"""Keeping secrets out of records and messages.

Each pattern takes as little as it can, since whatever it takes is hidden from a reviewer too.
"""

from __future__ import annotations

import base64
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, quote_plus

from gateway.base import sparing
from gateway.base.sparing import Span

MASK = "[masked]"

# Shorter values would match ordinary words all over the log.
_SHORTEST_SECRET = 4
# Each known secret costs a pass over every text, and the fields themselves are masked anyway.
_MOST_LEARNT = 256
_MOST_WRITTEN = 256  # names that are looked for in text too, each at a cost for each character
_MOST_PLAIN = 4096
_LONGEST_NAME = 100
_VALUES = ("value", "Value")
_NEVER_SECRET = frozenset({float, bool, type(None)})  # but for their field's name

# Patterns are listed by the text that they start with, which is quick to look for.
_SECRET_WORDS = {
    "pass": "(?:word|wd|phrase|code)s?",
    "secret": "(?:[_ -]?key)?s?",
    "token": "",
    "credential": "s?",
    "authorization": "",
    "cookie": "s?",
    "cv": "[vc]",
    "card": "[_ -]?number",
    **dict.fromkeys(("api", "access", "private", "signing", "encryption", "master"), "[_ -]?keys?"),
}
_SUFFIX = r"(?:[_-]?(?:\d|value|hash|confirm(?:ation)?))?"
_ANY_WORD = "|".join(start + rest for start, rest in _SECRET_WORDS.items())
_SECRET_NAME = re.compile(rf"(?:{_ANY_WORD}){_SUFFIX}$")
_NAME_ENDS = r"""(?=[\\"'=: \t])"""
_WRITTEN_NAMES = [
    (start, re.compile(start + rest + _SUFFIX + _NAME_ENDS))
    for start, rest in _SECRET_WORDS.items()
]
_WORD = r"""[^\s"'`&;,|<>(){}\[\]\\]"""
_PAIR = rf"[\w.-]++={_WORD}*+"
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
        rf"=(?![$=])(?P<value>{_WORD}++)",  # a query, a variable or an option
        r":[ \t]++(?:(?:Bearer|Basic|Token) )?+"  # a header, cookies, or YAML
        rf"(?P<value>(?:{_PAIR}; (?={_PAIR}))++{_WORD}++|{_WORD}{{6,}}+)",
        # A settings file. Code looks the same, but its names seldom have digits or capitals.
        rf"[ \t]++=[ \t]++(?![a-z_.]++(?!{_WORD}))(?P<value>{_WORD}{{6,}}+)(?=[\r\n]|\\[rn]|\Z)",
    )
)
_OPTION = re.compile(r"(?<![\w-])--(?!no-)[\w-]++\Z")
_AFTER_OPTION = re.compile(rf"""[ \t]++['"]?+(?![-$/~.]|\w++://)(?P<value>{_WORD}++)""")
_BRACKET_OR_TEXT = re.compile(r"""[{}\[\]]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""")
_GAP = r"(?:\s|\\+[nr])"
# The whole match is masked, or the group `value` if there is one.
_FORMATS = {
    "sk-": r"(?:(?<![^\W_]sk-)|(?<=\\[nt]sk-))[\w-]{20,}",  # Anthropic, OpenAI
    **dict.fromkeys(("sk_", "rk_"), r"(?:live|test)_\w{16,}"),  # Stripe
    "whsec_": r"\w{20,}",
    "gwt_": "[0-9a-f]{40,}",  # the service's own
    **dict.fromkeys(("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), r"\w{30,}"),
    "glpat-": r"[\w-]{20,}",
    "xox": r"[abeprs]-[\w-]{10,}",  # Slack
    "xapp-": r"\d-[\w-]{20,}",
    "hooks.slack.com/": r"services/(?P<value>[\w/]{20,})",
    **dict.fromkeys(("AKIA", "ASIA"), "[A-Z0-9]{16}"),  # AWS
    "AIza": r"[\w-]{35}",  # Google
    "ya29.": r"[\w-]{20,}",
    **dict.fromkeys(("hf_", "npm_"), "[A-Za-z0-9]{30,}"),
    "pypi-": r"[\w-]{50,}",
    "SG.": r"[\w-]{20,}+\.[\w-]{30,}",  # SendGrid
    "eyJ": r"(?:(?<![\w-]eyJ)|(?<=\\[nt]eyJ))[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",  # JSON web tokens
    "Bearer ": r"[\w.~+/-]{16,}=*",
    "Basic ": r"[A-Za-z0-9+/]{14,}+={1,2}",
    "-----BEGIN ": r"[A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    rf"(?:{_GAP}*+(?:[A-Za-z0-9+/=]{{16,}}+|(?:Proc-Type|DEK-Info|Version): [\w,.-]++))*+"
    rf"(?:(?:{_GAP}*+[A-Za-z0-9+/=]++){{0,2}}+{_GAP}*+-----END [A-Z ]{{0,40}}-----)?",
    "://": r"(?P<value>[^\s:/@]{0,256}+:[^\s/@]{1,256}+)@",  # a password in a URL
}
_NEVER_ESCAPED = re.compile(r"[\w.~-]+", re.ASCII)
_ANY_FORMAT = re.compile("|".join(map(re.escape, _FORMATS)))
# Up to one length and from another, one search for them all is quicker than one for each.
_SHORT, _LONG = 60, 20_000

_granted: tuple[str, ...] = ()  # the spellings of every secret that this process has been given


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-40:].lower()))


class Masker:
    """Masks known secret values and, for records, credential formats and secret fields too."""

    __slots__ = ("_plain", "_sparing", "_spellings", "_twin", "_written_names", "names")

    def __init__(self, secrets: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        global _granted
        self._spellings = tuple(_spellings_of(secrets))
        self._plain: set[str] = set()  # names of fields that need no second look
        self.names = self._written_names = frozenset(names)
        self._sparing = False
        self._twin: Masker | None = None
        if self._spellings and not set(self._spellings) <= set(_granted):
            _granted = tuple({*_granted, *self._spellings})

    def knowing(self, arguments: Any) -> Masker:
        """A masker that also hides the values of these secret fields wherever they turn up."""
        found: list[str] = []
        self._collect(arguments, found, False)
        return self._hiding(found) if found else self

    def knowing_all(self, calls: Iterable[tuple[Masker, Any]]) -> Masker:
        """Likewise for many arguments, each with the masker that says which fields are secret."""
        secrets: set[str] = set()
        for masker, arguments in calls:
            found: list[str] = []
            masker._collect(arguments, found, False)
            secrets.update(found)
        return self._hiding(secrets) if secrets else self

    def _hiding(self, secrets: Iterable[str]) -> Masker:
        masker = self.naming(())
        masker._spellings = tuple({*self._spellings, *_spellings_of(secrets)})
        return masker

    def naming(self, names: Iterable[str]) -> Masker:
        """A masker for which these fields are secret too."""
        masker = Masker(names=self.names.union(names))
        masker._spellings = self._spellings
        masker._written_names = self._written_names
        if names and len(masker.names) <= _MOST_WRITTEN:
            masker._written_names |= {name for name in masker.names if len(name) < _LONGEST_NAME}
        return masker

    def for_model(self, value: Any) -> Any:
        """The value without the known secrets. Everything else is the model's to read."""
        if not self._spellings:
            return value
        if isinstance(value, str):
            spans = _places_of(self._spellings, value)
            return _covered(value, spans) if spans else value
        if isinstance(value, dict):
            masked: dict[Any, Any] = {}
            for key, item in value.items():
                masked[_unused(self.for_model(key), masked)] = self.for_model(item)
            return masked
        if isinstance(value, list):
            return [self.for_model(item) for item in value]
        return MASK if type(value) is int and str(value) in self._spellings else value

    def for_record(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._masked(value, self._spellings)
        if kind is dict:
            if not self._plain.issuperset(value):
                return self._fields(value)
            masked = value.copy()
            for key, item in value.items():
                if type(item) is str:
                    masked[key] = self._masked(item, self._spellings)
                elif type(item) not in _NEVER_SECRET:
                    masked[key] = self.for_record(item)
            return masked
        if kind is list:
            return self._items(value)
        return self.for_model(value) if self._spellings else value

    def for_arguments(self, value: Any) -> Any:
        """Like `for_record`, for what a model wrote, which may pass a command off as a secret."""
        if self._twin is None:
            twin = self.naming(())
            twin._sparing, twin._plain = True, self._plain
            self._twin = twin
        return self._twin.for_record(value)

    def for_policy(self, value: Any) -> Any:
        """Like `for_record`, but a tool named `reset_password` keeps its settings."""
        if type(value) is list:
            nested = any(type(item) in (dict, list) for item in value)
            return list(map(self.for_policy, value)) if nested else self._items(value)
        if type(value) is not dict:
            return self.for_record(value)
        plain = {key: item for key, item in value.items() if type(item) not in (dict, list)}
        masked = self._fields(plain)
        return {
            self.text(key): masked.get(key, MASK) if key in plain else self.for_policy(item)
            for key, item in value.items()
        }

    def text(self, text: str) -> str:
        return self._masked(text, self._spellings)

    def message(self, text: str) -> str:
        """For text that belongs to no one policy: without the secrets of any."""
        return self._masked(text, _granted)

    def _masked(self, text: str, spellings: Sequence[str]) -> str:
        # All is found before anything is replaced, or one mask could break up another's match.
        spans = _places_of(spellings, text) if spellings else []
        assigns = ":" in text or "=" in text
        if assigns or len(text) >= 15:
            for start in _format_starts_in(text):
                for found in _format(start).finditer(text):
                    span = found.span(found.lastindex or 0)
                    in_url = self._sparing and start == "://"
                    spans += sparing.in_url(text, *span) if in_url else (span,)
        if (assigns or "--" in text) and (named := self._named_values(text)):
            spans += sparing.in_values(text, named) if self._sparing else named
        return _covered(text, spans) if spans else text

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = {}
        for key, item in fields.items():
            shown, secret = self.text(key), self.is_secret(key)
            has_room = len(self._plain) < _MOST_PLAIN
            if key in _VALUES:
                secret |= self._is_labelled(fields)
            elif shown == key and not secret and len(key) < _LONGEST_NAME and has_room:
                self._plain.add(key)
            shown = _unused(shown, masked)
            masked[shown] = MASK if secret and item is not None else self.for_record(item)
        return masked

    def _items(self, items: list[Any]) -> list[Any]:
        masked, after_option = [], False
        for item in items:
            shown = self.for_record(item)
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
        """As in {"name": "Authorization", "value": …}."""
        labels = (fields.get(label) for label in ("name", "key", "Name", "Key"))
        return any(type(label) is str and self.is_secret(label) for label in labels)

    def _named_values(self, text: str) -> list[Span]:
        """What follows a secret's name, as in `password=…` and in JSON text."""
        # Unlike `lower`, this keeps every character in its place.
        lower = text.encode("ascii", "replace").lower().decode()
        ends: list[int] = []
        for word, pattern in _WRITTEN_NAMES:
            if word in lower:
                ends += (name.end() for name in pattern.finditer(lower))
        for word, pattern in _own_patterns(self._written_names):
            if word in text:
                ends += (name.end() for name in pattern.finditer(text))
        spans: list[Span] = []
        for name_end in sorted(ends):
            if spans and name_end < spans[-1][1]:
                continue
            for form in _AFTER_NAME:
                if found := form.match(text, name_end):
                    start, end = found.span("value")
                    spans.append((start, end if end > start else _end_of_brackets(text, start)))
                    break
            else:
                found = _AFTER_OPTION.match(text, name_end)
                if found and _OPTION.search(text, max(name_end - _LONGEST_NAME, 0), name_end):
                    spans.append(found.span("value"))
        return spans

    def is_secret(self, name: str) -> bool:
        return name in self.names or is_secret_name(name)

    def _collect(self, value: Any, found: list[str], secret: bool) -> None:
        kind = type(value)
        if kind is dict:
            plain = self._plain
            for key, item in value.items():
                if secret or (
                    key not in plain
                    and (self.is_secret(key) or (key in _VALUES and self._is_labelled(value)))
                ):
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


def _unused(key: str, taken: dict[str, Any]) -> str:
    """Two keys may be masked alike, and neither's value may be lost."""
    while key in taken:
        key = f"{key} {len(taken)}"
    return key


def _spellings_of(secrets: Iterable[str]) -> set[str]:
    """As a secret looks in JSON, in an exception's text, in a URL and in base64."""
    spellings = set()
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            data = secret.encode(errors="backslashreplace")
            spellings |= {secret, *_in_base64(data)}
            if not _NEVER_ESCAPED.fullmatch(secret):
                once = {secret, secret.strip(), repr(data)[2:-1], *_escaped(secret)}
                spellings |= once.union(*map(_escaped, once))
                spellings |= {quote(data), quote(data, safe=""), quote_plus(data)}
    return {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}


def _in_base64(data: bytes) -> Iterator[str]:
    """The characters that depend on nothing else, for each offset at which it may be encoded."""
    for offset in range(3 if len(data) >= 2 * _SHORTEST_SECRET else 1):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        yield encoded[offset + bool(offset) : (offset + len(data)) * 8 // 6]


def _escaped(text: str) -> set[str]:
    in_json = (json.dumps(text, ensure_ascii=only_ascii) for only_ascii in (True, False))
    # Whether `repr` escapes a quote depends on the text around it.
    return {repr(f'{text}"')[1:-2], *(quoted[1:-1] for quoted in (repr(text), *in_json))}


def _places_of(spellings: Iterable[str], text: str) -> list[Span]:
    spans = []
    for spelling in spellings:
        if spelling in text:  # far quicker than `find`, and seldom true
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                spans.append((start, end := start + len(spelling)))
    return spans


def _covered(text: str, spans: list[Span]) -> str:
    """One mask for each run of overlapping spans."""
    kept: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            kept += (text[done:start], MASK)
        done = max(done, end)
    return "".join((*kept, text[done:]))


def _format_starts_in(text: str) -> Sequence[str]:
    if len(text) <= _SHORT and not _ANY_FORMAT.search(text):
        return ()
    if len(text) < _LONG:
        return [start for start in _FORMATS if start in text]
    found = _all_format_starts().Match(text.encode("ascii", "replace")) or ()
    return [start for place, start in enumerate(_FORMATS) if place in found]


@functools.cache
def _all_format_starts() -> Any:
    import re2  # type: ignore[import-untyped]

    starts = re2.Set.SearchSet()
    for start in _FORMATS:
        starts.Add(re2.escape(start))
    starts.Compile()
    return starts


# It has a lock, which another thread may hold at a fork.
os.register_at_fork(after_in_child=_all_format_starts.cache_clear)


@functools.cache
def _format(start: str) -> re.Pattern[str]:
    return re.compile(re.escape(start) + _FORMATS[start], re.ASCII)


@functools.lru_cache(maxsize=256)
def _own_patterns(names: frozenset[str]) -> list[tuple[str, re.Pattern[str]]]:
    spelt = {name: re.escape(name) for name in names | {json.dumps(name)[1:-1] for name in names}}
    return [(name, re.compile(rf"{one}(?<!\w{one}){_NAME_ENDS}")) for name, one in spelt.items()]


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET_OR_TEXT.finditer(text, start):
        depth += (found[0] in "{[") - (found[0] in "}]")
        if not depth:
            return found.end()
    return len(text)
