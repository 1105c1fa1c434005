"""Who is at the browser: the cookie that says so, and the proof that a form is their own."""

from __future__ import annotations

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.requests import Request

from gateway.runtime.runtime import Runtime
from gateway.server.refusal import Refused
from gateway.store.keys import Keys
from gateway.store.tokens import Token

ROOT = "/inbox"
SIGN_IN_SECONDS = 12 * 3600

_MOST_FIELDS = 10_000


class Home(NamedTuple):
    """Where a sign-in's pages are, and so where the browser sends its cookie.

    A cookie goes to every port of its host, so over plain HTTP any other program on this machine
    that serves a page could collect it. There, each sign-in has a path that can't be guessed.
    """

    place: str | None  # None under HTTPS, where links can be shared

    @classmethod
    def of(cls, keys: Keys, secret: str, *, secure: bool) -> Home:
        return cls(None if secure else keys.digest(f"place {secret}".encode())[:24])

    @property
    def path(self) -> str:
        return ROOT if self.place is None else f"{ROOT}/~{self.place}"

    @property
    def cookie(self) -> str:
        return "__Host-gateway" if self.place is None else f"gateway-{self.place}"

    @property
    def cookie_options(self) -> dict[str, Any]:
        # Lax, so that a link in a chat message opens the request. No GET changes anything.
        scope = {"path": "/", "secure": True} if self.place is None else {"path": self.path}
        return scope | {"httponly": True, "samesite": "lax"}


@dataclass(frozen=True)
class Visit:
    """One request by somebody who is signed in."""

    engine: Runtime
    token: Token
    home: Home
    csrf: str
    id: str  # of the call that the address names, if any
    query: Mapping[str, str]
    form: Mapping[str, str] = field(default_factory=dict)

    @property
    def holder(self) -> str:
        """What its limits go by: all of a token's sign-ins share them."""
        return self.token.parent or self.token.id


def csrf_proof(keys: Keys, secret: str) -> str:
    return keys.digest(f"csrf {secret}".encode())


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def check_sender(request: Request) -> None:
    """The door has checked `Origin`. This is for a proxy or an extension that strips it."""
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise Refused(403, "wrong_origin", "That form was sent from another site.")


def read_form(body: bytes) -> dict[str, str]:
    try:
        fields = parse_qsl(body.decode(), True, errors="strict", max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise Refused(400, "bad_request", "That form can't be read. Load the page again.") from None
    # A browser sends each line break in a form as CR LF, whatever was typed.
    return {name: value.replace("\r\n", "\n") for name, value in fields}
