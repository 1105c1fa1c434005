"""A browser's sign-in cookie, and the defence of forms against cross-site requests (CSRF)."""

from __future__ import annotations

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.requests import Request

from gateway.runtime.runtime import Runtime
from gateway.server.errors import HttpError, bad_request
from gateway.store.keys import Keys
from gateway.store.tokens import Token

ROOT = "/inbox"
_MOST_FIELDS = 10_000


class Home(NamedTuple):
    """Where a sign-in's pages are, and so where the browser sends its cookie.

    A browser sends a cookie to every port of its host. Over plain HTTP, any other web server on
    this machine could collect it. So there, each sign-in has a path that can't be guessed.
    """

    prefix: str | None  # None under HTTPS, where links can be shared

    @classmethod
    def of(cls, keys: Keys, secret: str, *, secure: bool) -> Home:
        return cls(None if secure else keys.digest(f"place {secret}".encode())[:24])

    @property
    def path(self) -> str:
        return ROOT if self.prefix is None else f"{ROOT}/~{self.prefix}"

    @property
    def cookie(self) -> str:
        return "__Host-gateway" if self.prefix is None else f"gateway-{self.prefix}"

    @property
    def cookie_options(self) -> dict[str, Any]:
        # Lax, so that a link in a chat message opens the request. No GET changes anything.
        scope = {"path": "/", "secure": True} if self.prefix is None else {"path": self.path}
        return scope | {"httponly": True, "samesite": "lax"}


@dataclass(frozen=True)
class WebRequest:
    """One request by somebody who is signed in."""

    runtime: Runtime
    token: Token
    home: Home
    csrf: str
    id: str  # of the call that the address names, if any
    query: Mapping[str, str]
    form: Mapping[str, str] = field(default_factory=dict)

    def filters(self, names: Iterable[str]) -> dict[str, str]:
        """Return these fields of the query, without those that were left empty."""
        return {name: text for name in names if (text := self.query.get(name, "").strip())}


def csrf_token(keys: Keys, secret: str) -> str:
    return keys.digest(f"csrf {secret}".encode())


def read_form(request: Request, body: bytes, csrf: str | None = None) -> dict[str, str]:
    """Return a form's fields. Raises HttpError if another site or sign-in has sent the form."""
    # The middleware has checked `Origin`, but a proxy or an extension may strip that header.
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise HttpError(403, "wrong_origin", "That form was sent from another site.")
    try:
        fields = parse_qsl(body.decode(), True, errors="strict", max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise bad_request("That form can't be read. Load the page again.") from None
    # A browser sends each line break in a form as CR LF, whatever was typed.
    form = {name: value.replace("\r\n", "\n") for name, value in fields}
    if csrf and not hmac.compare_digest(form.get("csrf", "").encode(), csrf.encode()):
        raise HttpError(
            403, "forbidden", "That form is not from this sign-in. Load the page again."
        )
    return form
