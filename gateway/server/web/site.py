"""The web pages' routes, and what all pages share: sign-in, role, CSRF check and long poll."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.base.async_caller import AsyncCaller
from gateway.base.caller import Caller, Event
from gateway.base.errors import StoreError
from gateway.server.errors import HttpError, store_unavailable
from gateway.server.service import Service, Slot, read_body, require_role
from gateway.server.web import auth, inbox, reports
from gateway.server.web.auth import ROOT, Home, WebRequest
from gateway.server.web.pages import HEADERS, Page, redirect
from gateway.store.tokens import PEOPLE, Role

View = Callable[[WebRequest], Page | Response]  # it runs on a thread, and may use the store

_SIGN_IN_SECONDS = 12 * 3600
_LARGEST_SIGN_IN = 8192
_OWN_PAGE = re.compile(
    r"(/calls/[0-9a-f]+|/budgets|/log|/totals|)(\?[\w%=&.+*~-]{0,2000})?", re.ASCII
)


class Site:
    def __init__(self, service: Service) -> None:
        self._service, self._keys = service, service.store.keys
        self._secure = service.url.startswith("https:")

    def routes(self) -> list[Route]:
        pages: list[tuple[str, str, View, tuple[Role, ...]]] = [
            ("GET", "", inbox.list_requests, PEOPLE),
            ("GET", "/calls/{id}", inbox.show, PEOPLE),
            ("GET", "/calls/{id}/edit", inbox.edit, ("approver",)),
            ("POST", "/calls/{id}/answer", inbox.answer, ("approver",)),
            ("GET", "/next", inbox.next_request, ("approver",)),
            ("GET", "/budgets", reports.budgets, PEOPLE),
            ("GET", "/log", reports.log, ("auditor",)),
            ("GET", "/totals", reports.totals, ("auditor",)),
            ("POST", "/sign-out", self._sign_out, PEOPLE),
        ]
        return [
            Route("/", redirect(ROOT), methods=["GET"]),
            Route(f"{ROOT}/sign-in", self._sign_in, methods=["POST"]),
            *(
                Route(home + path, partial(self._page, view, roles), methods=[method])
                for home in (ROOT, ROOT + "/~{prefix}")
                for method, path, view, roles in pages
            ),
        ]

    async def _sign_in(self, request: Request) -> Response:
        service, wanted = self._service, ""
        try:
            body = await read_body(request, _LARGEST_SIGN_IN, service.limits.body_seconds)
            form = auth.read_form(request, body)
            wanted = _own_page(form.get("next", ""))
            with AsyncCaller() as caller:
                given = form.get("token", "").strip() or "none"
                token = await service.authenticate(request, PEOPLE, caller, given)
                with Slot(service, token, caller):
                    sign_in = partial(service.tokens.sign_in, token, _SIGN_IN_SECONDS)
                    secret, _ = await caller.offload(sign_in)
        except (HttpError, StoreError) as error:
            return self._error_page(error, "sign_in", None, wanted)
        # A node behind an HTTPS proxy can also be opened on its own machine, without the proxy.
        secure = self._secure and not request.headers.get("origin", "").startswith("http:")
        home = Home.of(self._keys, secret, secure=secure)
        response = redirect(home.path + wanted)
        response.set_cookie(home.cookie, secret, _SIGN_IN_SECONDS, **home.cookie_options)
        return response

    def _sign_out(self, web: WebRequest) -> Response:
        self._service.tokens.sign_out(web.token)
        response = redirect(ROOT)
        response.delete_cookie(web.home.cookie, **web.home.cookie_options)
        return response

    async def _page(self, view: View, roles: tuple[Role, ...], request: Request) -> Response:
        web = None
        try:
            with AsyncCaller() as caller:
                if (web := await self._signed_in(request, caller)) is None:
                    context = {"next": _page_after_sign_in(request)}
                    return Page("sign_in", context, 401).response(None)
                require_role(web.token, roles)
                with Slot(self._service, web.token, caller) as slot:
                    if request.method == "POST":
                        form = auth.read_form(request, await slot.read_body(request), web.csrf)
                        web = dataclasses.replace(web, form=form)
                    return await self._render(view, web, slot, request.headers.get("x-seen"))
        except (HttpError, StoreError) as error:
            return self._error_page(error, "message", web)

    async def _signed_in(self, request: Request, caller: Caller) -> WebRequest | None:
        """A sign-in that has ended does not count as a failed one, so its holder gets the form."""
        home = Home(request.path_params.get("prefix"))
        secret = request.cookies.get(home.cookie, "")
        if home != Home.of(self._keys, secret, secure=self._secure and not home.prefix):
            return None
        token = await self._service.find_token(secret, caller)
        if token is None or token.parent is None:
            return None
        id, csrf = request.path_params.get("id", ""), auth.csrf_token(self._keys, secret)
        return WebRequest(self._service.runtime, token, home, csrf, id, request.query_params)

    async def _render(self, view: View, web: WebRequest, slot: Slot, seen: str | None) -> Response:
        """If the browser has `seen` this version of the page, wait for a change and send 204."""

        def render() -> Response | float:
            page = view(web)
            if not isinstance(page, Page):
                return page
            return page.poll_seconds if seen and seen == page.version else page.response(web)

        def on_change(ids: set[str]) -> None:
            if not web.id or web.id in ids:
                changed.set()

        changed = Event()
        with self._service.store.watch.subscribe(on_change):
            outcome = await slot.caller.offload(render)
            if isinstance(outcome, Response):
                return outcome
            slot.start_waiting()
            if slot.error and not self._service.stopping:
                raise slot.error
            await slot.caller.wait(changed, outcome)
        # The browser asks again, so its token is checked again before it learns anything new.
        return Response(status_code=204, headers=HEADERS)

    def _error_page(
        self, error: Exception, template: str, web: WebRequest | None, wanted: str = ""
    ) -> Response:
        error = error if isinstance(error, HttpError) else store_unavailable()
        context = {"text" if template == "message" else "fault": error.message, "next": wanted}
        response = Page(template, context, error.status).response(web)
        response.headers.update(error.headers)
        return response


def _page_after_sign_in(request: Request) -> str:
    home = Home(request.path_params.get("prefix"))
    path = request.scope["path"].removeprefix(home.path).removesuffix("/edit")
    query = request.scope["query_string"].decode("latin-1")
    return _own_page(path.removesuffix("/answer") + (f"?{query}" if query else ""))


def _own_page(path: str) -> str:
    """A sign-in leads only to one of the inbox's own pages, and by default to the first."""
    return path if _OWN_PAGE.fullmatch(path) else ""
