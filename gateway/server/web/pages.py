"""Renders pages. No text from outside can become markup."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any

import jinja2
from markupsafe import Markup
from starlette.responses import HTMLResponse, RedirectResponse, Response

from gateway.approval.prompt import layout
from gateway.audit.report import views
from gateway.base.jsonvalue import dump
from gateway.base.units import amount_text
from gateway.server.web import values
from gateway.server.web.auth import ROOT, WebRequest
from gateway.store.log import timestamp

_PACKAGE = "gateway.server.web"
_STYLE = views.asset("page.css") + views.asset("web.css", _PACKAGE)
_SCRIPT = views.asset("live.js", _PACKAGE)

HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; script-src {views.source_hash(_SCRIPT)}; "
        f"style-src {views.source_hash(_STYLE)}; img-src data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "cache-control": "no-store",
    # Under `no-referrer`, a browser would send our own forms with `Origin: null`.
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


@dataclass
class Page:
    template: str
    context: dict[str, Any] = field(default_factory=dict)
    status: int = 200
    live: Any = None  # JSON that changes whenever the page would. None: the page never updates.
    poll_seconds: float = 20.0  # how long a long poll waits if no request changes

    @property
    def version(self) -> str:
        return "" if self.live is None else hashlib.sha256(dump(self.live)).hexdigest()[:24]

    def response(self, web: WebRequest | None) -> Response:
        template = _templates().get_template(f"{self.template}.html")
        home = web.home.path if web else ROOT
        text = template.render(self.context, version=self.version, web=web, home=home)
        return HTMLResponse(text, self.status, HEADERS)


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303, HEADERS)


def _make_visible(value: Any) -> Any:
    """Jinja applies this to all that a template prints, before it escapes the HTML."""
    return values.with_escapes(value) if type(value) is str else value


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        finalize=_make_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"style": Markup(_STYLE), "script": Markup(_SCRIPT), "values": values}
    environment.filters |= {
        "amount": amount_text,
        "duration": layout.duration,
        "group": views.group_of,
        "moment": views.moment,
        "name": layout.argument_name,
        "timestamp": timestamp,
    }
    return environment
