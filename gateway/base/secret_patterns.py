"""Finds the places in a text that hold secrets: by value, by format and by the name before them.

Each pattern matches as little as it can, because masked text is hidden from a reviewer too.
"""

from __future__ import annotations

import base64
import bisect
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Span = tuple[int, int]

MAX_NAME_LENGTH = 100
# Shorter values would match ordinary words all over the log.
_MIN_SECRET_LENGTH = 4

# Each pattern is listed under its fixed prefix, because a plain search for a prefix is quick.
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
SECRET_NAME = re.compile(rf"(?:{_ANY_WORD}){_SUFFIX}$")
_NAME_ENDS = r"""(?=[\\"'=: \t])"""
_NAMES_IN_TEXT = [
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
_NEXT_BYTE = "(?:%[89ab][0-9a-f])"
_PERCENT_ESCAPE = re.compile(  # one character, in UTF-8
    rf"%(?:[cd][0-9a-f]{_NEXT_BYTE}|e[0-9a-f]{_NEXT_BYTE}{{2}}|f[0-4]{_NEXT_BYTE}{{3}}|[0-7][0-9a-f])",
    re.ASCII | re.IGNORECASE,
)
_MAX_DECODINGS = 3  # a URL inside another URL is encoded again
_ANY_FORMAT = re.compile("|".join(map(re.escape, _FORMATS)))
_MIN_FORMAT_LENGTH = 15  # of every format that has no `:` in it
# For very short and very long texts, one search for all prefixes is quicker than one for each.
_SHORT, _LONG = 60, 20_000

# The rest are for narrowing a mask, so that a model can't hide a command or a host under it.
_BLANK = re.compile(r"\s|\$\{?IFS")
# Where a shell would end a value: an operator, a line's end, or a quote that is no apostrophe.
_VALUE_END = re.compile(r"""[\n\r;&|<>`]|\$\(|(?<![\w\\])['"]|(?<!\\)['"](?!\w)""")
_COOKIES = re.compile(r"(?:[\w.-]++=[\w.%+/=:-]*+(?:; |\Z))++")
_LITERAL = re.compile(
    r"""[\s,:{}\[\]]*+(?:true|false|null|True|False|None|(-?\d[\d.]*+)"""
    r"""|b?"((?:[^"\\]|\\.)*+)"?|b?'((?:[^'\\]|\\.)*+)'?)"""
)
# The text before `?`, `#` or a backslash is the host, even if an `@` follows.
_HOST = re.compile(r"[^:?#\\]*+(?::\d*+)?[?#\\]")


def find_secrets(
    text: str, spellings: Sequence[str], names: frozenset[str], narrow: bool
) -> list[Span]:
    """Return the spans of known secrets, credential formats and values that follow a secret name.

    `names` are secret in addition to the usual names. `narrow` is for text that a model wrote.
    """
    spans = find_spellings(text, spellings) if spellings else []
    assigns = ":" in text or "=" in text
    if assigns or len(text) >= _MIN_FORMAT_LENGTH:
        for prefix in _format_prefixes_in(text):
            for found in _format(prefix).finditer(text):
                span = found.span(found.lastindex or 0)
                spans += _narrow_url(text, *span) if narrow and prefix == "://" else (span,)
    if (assigns or "--" in text) and (named := _named_values(text, names)):
        spans += _narrow_values(text, named) if narrow else named
    return spans


def spellings_of(secrets: Iterable[str]) -> set[str]:
    """Return each secret as it looks in plain text, JSON, an exception, a form and base64."""
    spellings = set()
    for secret in secrets:
        if len(secret) >= _MIN_SECRET_LENGTH:
            data = secret.encode(errors="backslashreplace")
            spellings |= {secret, *_in_base64(data)}
            if not _NEVER_ESCAPED.fullmatch(secret):
                once = {secret, secret.strip(), repr(data)[2:-1], *_escaped(secret)}
                spellings |= once.union(*map(_escaped, once))
                spellings |= {secret.replace(" ", "+"), *_misread_in_url(secret)}
    return {spelling for spelling in spellings if len(spelling) >= _MIN_SECRET_LENGTH}


def _misread_in_url(secret: str) -> Iterator[str]:
    """Yield what decoding a URL makes of a secret whose own characters look like an escape."""
    if _PERCENT_ESCAPE.match(after_percent := f"%{secret}"):
        yield _percent_decoded(after_percent)
    for _ in range(_MAX_DECODINGS if "%" in secret else 0):
        yield (secret := _percent_decoded(secret))
        # An escape that is not UTF-8 stays as it is, but a library may write it in capitals.
        yield re.sub("%[0-9a-fA-F]{2}", lambda escape: escape[0].upper(), secret)


def _in_base64(data: bytes) -> Iterator[str]:
    """Yield, for each alignment, the base64 characters that depend only on `data`."""
    for offset in range(3 if len(data) >= 2 * _MIN_SECRET_LENGTH else 1):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        yield encoded[offset + bool(offset) : (offset + len(data)) * 8 // 6]


def _escaped(text: str) -> set[str]:
    in_json = (json.dumps(text, ensure_ascii=only_ascii) for only_ascii in (True, False))
    # Whether `repr` escapes a quote depends on the text around it.
    return {repr(f'{text}"')[1:-2], *(quoted[1:-1] for quoted in (repr(text), *in_json))}


def find_spellings(text: str, spellings: Sequence[str]) -> list[Span]:
    """Return the spans of these spellings, whichever of their characters are percent-encoded."""
    spans = _find_exactly(text, spellings)
    if "%" in text and _PERCENT_ESCAPE.search(text):
        spans += _find_encoded(text, {one.replace("+", " ") for one in spellings}, _MAX_DECODINGS)
    return spans


def _find_encoded(text: str, spellings: set[str], decodings: int) -> list[Span]:
    """Search the decoded text. Each URL library encodes other characters, so no list would do.

    A `+` may stand for a space or for itself, so both `spellings` and the search use a space.
    """
    if not decodings or (decoded := _percent_decoded(text)) == text:
        return []
    spans = _find_exactly(decoded.replace("+", " "), spellings)
    spans += _find_encoded(decoded, spellings, decodings - 1)
    return _before_decoding(text, spans) if spans else spans


def _percent_decoded(text: str) -> str:
    """Replace each escape with exactly one character."""
    return _PERCENT_ESCAPE.sub(lambda escape: _character_of(escape[0]), text)


@functools.lru_cache(maxsize=1024)
def _character_of(escape: str) -> str:
    return bytes.fromhex(escape.replace("%", "")).decode(errors="replace")[0]


def _before_decoding(text: str, spans: list[Span]) -> list[Span]:
    """Translate spans in the decoded text to spans in `text`."""
    places: list[int] = []  # of each escape's character in the decoded text
    shifts = [0]  # how many characters the escapes before that place have lost
    for escape in _PERCENT_ESCAPE.finditer(text):
        places.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)

    def original(place: int) -> int:
        return place + shifts[bisect.bisect_left(places, place)]

    return [(original(start), original(end)) for start, end in spans]


def _find_exactly(text: str, spellings: Iterable[str]) -> list[Span]:
    spans = []
    for spelling in spellings:
        if spelling in text:  # far quicker than `find`, and seldom true
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                spans.append((start, end := start + len(spelling)))
    return spans


def _named_values(text: str, names: frozenset[str]) -> list[Span]:
    """Find the values that follow a secret's name, as in `password=…` and in JSON text."""
    # Unlike `lower`, this keeps every character in its place.
    lower = text.encode("ascii", "replace").lower().decode()
    ends: list[int] = []
    for word, pattern in _NAMES_IN_TEXT:
        if word in lower:
            ends += (name.end() for name in pattern.finditer(lower))
    for word, pattern in _name_patterns(names):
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
            if found and _OPTION.search(text, max(name_end - MAX_NAME_LENGTH, 0), name_end):
                spans.append(found.span("value"))
    return spans


def _format_prefixes_in(text: str) -> Sequence[str]:
    if len(text) <= _SHORT and not _ANY_FORMAT.search(text):
        return ()
    if len(text) < _LONG:
        return [start for start in _FORMATS if start in text]
    found = _prefix_set().Match(text.encode("ascii", "replace")) or ()
    return [start for place, start in enumerate(_FORMATS) if place in found]


@functools.cache
def _prefix_set() -> Any:
    import re2  # type: ignore[import-untyped]

    starts = re2.Set.SearchSet()
    for start in _FORMATS:
        starts.Add(re2.escape(start))
    starts.Compile()
    return starts


# An RE2 set has a lock, which another thread may hold when the process forks.
os.register_at_fork(after_in_child=_prefix_set.cache_clear)


@functools.cache
def _format(start: str) -> re.Pattern[str]:
    return re.compile(re.escape(start) + _FORMATS[start], re.ASCII)


@functools.lru_cache(maxsize=256)
def _name_patterns(names: frozenset[str]) -> list[tuple[str, re.Pattern[str]]]:
    spelt = {name: re.escape(name) for name in names | {json.dumps(name)[1:-1] for name in names}}
    return [(name, re.compile(rf"{one}(?<!\w{one}){_NAME_ENDS}")) for name, one in spelt.items()]


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for found in _BRACKET_OR_TEXT.finditer(text, start):
        depth += (found[0] in "{[") - (found[0] in "}]")
        if not depth:
            return found.end()
    return len(text)


def _narrow_values(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Yield the parts of these named values that can't be a shell command."""
    for start, end in spans:
        if text[start] not in "{[" or text[start - 1] in "'\"":
            yield from _before_command(text, start, end)
            continue
        while found := _LITERAL.match(text, start, end):
            if found.lastindex:
                yield from _before_command(text, *found.span(found.lastindex))
            start = found.end()


def _narrow_url(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield the part of a URL's user and password that can't be a host or a shell command."""
    host = _HOST.match(text, start, end)
    return _before_command(text, host.end() if host else start, end)


def _before_command(text: str, start: int, end: int) -> Iterator[Span]:
    # One word is masked whole, since a random password may have any sign in it.
    if _BLANK.search(text, start, end) and not _COOKIES.fullmatch(text, start, end):
        value_end = _VALUE_END.search(text, start, end)
        end = value_end.start() if value_end else end
    if end > start:
        yield start, end
