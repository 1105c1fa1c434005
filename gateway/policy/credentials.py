"""Decides which of the values that `bind` fills in are credentials, and so must be masked.

A name can't prove that a value is harmless, but most credentials have no telling name or format.
So a bound text is a credential unless something shows that it is not.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gateway.base.masking import MIN_UNNAMED_SECRET_LENGTH, Masker
from gateway.base.secret_patterns import find_secrets
from gateway.core.identity import Identity
from gateway.policy.cel.compiler import Expression
from gateway.policy.compiled import ToolPolicy

_IDENTIFIER_WORDS = frozenset(
    {"id", "uuid", "number", "name", "username", "email", "phone"}
    | {"user", "customer", "account", "owner", "tenant", "org", "organization"}
)
# A word with one of these endings, such as `apikey` or `oauth`, suggests a credential.
_CREDENTIAL_ENDINGS = (
    *("key", "token", "secret", "password", "passwd", "passphrase", "passcode", "pwd", "cookie"),
    *("auth", "authorization", "authentication", "credential", "cred", "bearer", "jwt"),
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])")
_EMAIL = re.compile(r"[\w.+'-]{1,64}@(?:[\w-]+\.)+[A-Za-z]{2,}")


class _Leaf(NamedTuple):
    """One text or whole number inside a value, and what its field's name says of it."""

    text: str
    is_named_secret: bool
    is_plain: bool  # a number, a short text, an email address or an identifier
    is_likely_secret: bool = False  # not plain, and its name has a word such as `key`


def bound_credentials(tool: ToolPolicy, who: Identity, args: Mapping[str, Any]) -> set[str]:
    """Return the credentials in a call's bound arguments, and the parts that they were made of."""
    found: set[str] = set()
    for name, expression in tool.bind.items():
        if name in tool.entry.reveal:
            continue
        sources = _sources(expression, who, tool.masker)
        own_names = {who.user, who.tenant, *(one.text for one in sources if one.is_plain)}
        secret_sources = [one for one in sources if one.is_named_secret or not one.is_plain]
        is_made_plainly = bool(expression.reads) and not (secret_sources or expression.host_calls)
        for leaf in _leaves(name, args.get(name), tool.masker):
            parts = [source for source in secret_sources if source.text in leaf.text]
            if (
                leaf.is_named_secret
                or any(part.is_named_secret for part in parts)
                or any(part.is_likely_secret and part.text not in own_names for part in parts)
                or not (leaf.is_plain or is_made_plainly or leaf.text in own_names)
            ):
                found.update((leaf.text, *(part.text for part in parts), *_inner_parts(leaf.text)))
    return found


def source_credentials(tool: ToolPolicy, who: Identity) -> set[str]:
    """Return the possible credentials in the context that `bind` reads, for when binding fails."""
    sources = (one for bind in tool.bind.values() for one in _sources(bind, who, tool.masker))
    return {one.text for one in sources if one.is_named_secret or not one.is_plain}


def _sources(expression: Expression, who: Identity, masker: Masker) -> list[_Leaf]:
    fields = expression.reads.get("context", ())
    names = who.context if fields is None else fields
    return [leaf for name in names for leaf in _leaves(name, who.context.get(name), masker)]


def _leaves(name: str, value: Any, masker: Masker, in_secret: bool = False) -> Iterator[_Leaf]:
    in_secret = in_secret or masker.is_secret(name)
    if type(value) is dict:
        for key, item in value.items():
            yield from _leaves(key, item, masker, in_secret)
    elif type(value) is list:
        for item in value:
            yield from _leaves(name, item, masker, in_secret)
    elif type(value) is int:
        yield _Leaf(str(value), in_secret, True)
    elif type(value) is str and value:
        is_short = len(value) < MIN_UNNAMED_SECRET_LENGTH
        words = [word.lower().removesuffix("s") for word in _WORD.findall(name)] or [""]
        suggests_credential = any(word.endswith(_CREDENTIAL_ENDINGS) for word in words)
        is_identifier = _names_an_identifier(words) and not suggests_credential
        is_plain = is_short or is_identifier or bool(_EMAIL.fullmatch(value))
        yield _Leaf(value, in_secret, is_plain, suggests_credential and not is_plain)


def _names_an_identifier(words: list[str]) -> bool:
    # Whoever knows the id of a web session can act as its user.
    return words[-1] in _IDENTIFIER_WORDS and "session" not in words


def _inner_parts(text: str) -> Iterator[str]:
    """Yield what an error may repeat by itself, such as a header's token or a URL's password."""
    parts = [text[start:end] for start, end in find_secrets(text, (), frozenset(), False)]
    parts += [part.partition(":")[2] for part in parts]
    if text.startswith(("Bearer ", "Basic ", "Token ")):
        parts.append(text.partition(" ")[2])
    # A short or placeholder password, such as `postgres`, is also an ordinary word.
    return (p for p in parts if len(p) >= MIN_UNNAMED_SECRET_LENGTH and not _is_word(p))


def _is_word(text: str) -> bool:
    return len(text) < 12 and text.isalpha() and text.islower()
