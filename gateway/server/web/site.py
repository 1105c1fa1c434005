"""What every page goes through: the sign-in, the role, the form's proof and the wait for news."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from gateway.base.errors import StoreError
from gateway.server.refusal import Refused, store_is_away
from gateway.server.service import Service
from gateway.server.web.pages import HEADERS, Page, message, redirect
from gateway.server.web.visitor import (
    ROOT,
    SIGN_IN_SECONDS,
    Home,
    Visit,
    check_sender,
    csrf_proof,
    read_form,
    same,
)
from gateway.store.tokens import Role

View = Callable[[Visit], Page | Response]  # runs on a thread, and may use the store
Endpoint = Callable[[Request], Awaitable[Response]]

_LARGEST_SIGN_IN = 8192
_SEARCHES_AT_ONCE = 2
_OWN_PAGE = re.compile(r"/(calls/[0-9a-f]+|budgets|log|totals)(\?[\w%=&.+*~-]{0,2000})?", re.ASCII)


class Site:
    def __init__(self, service: Service) -> None:
        self._service, self._keys = service, service.store.keys
        self._secure = service.url.startswith("https:")
        # A search of a long log keeps a core busy, and calls come first.
        self._searching = asyncio.Semaphore(_SEARCHES_AT_ONCE)

    def page(self, view: View, *roles: Role, slow: bool = False) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            visit = None
            try:
                visit = await self._visit(request)
                if visit is None:
                    return self._ask_to_sign_in(_wanted(request))
                if visit.token.role not in roles:
                    raise Refused(403, "forbidden", f"This page needs an {roles[0]}'s token.")
                if not slow:
                    return await self._serve(request, view, visit)
                with self._service.waiting.one(visit.holder):
                    async with self._searching:
                        return await self._serve(request, view, visit)
            except (Refused, StoreError) as error:
                return self._refusal(error, visit)

        return endpoint

    async def sign_in(self, request: Request) -> Response:
        service, wanted = self._service, ""
        try:
            check_sender(request)
            form = read_form(await _small_body(request))
            wanted = form["next"] if _OWN_PAGE.fullmatch(form.get("next", "")) else ""
            token = await service.authenticate(request, form.get("token", "").strip() or "none")
            if token.role == "agent" or token.parent:
                raise Refused(403, "forbidden", "That is not an approver's or an auditor's token.")
            secret, _ = await service.run(
                lambda: service.tokens.sign_in(token, SIGN_IN_SECONDS), token.id
            )
        except (Refused, StoreError) as error:
            return self._ask_to_sign_in(wanted, _as_refusal(error))
        # A node behind an HTTPS proxy can also be opened on its own machine, without the proxy.
        secure = self._secure and not request.headers.get("origin", "").startswith("http:")
        home = Home.of(self._keys, secret, secure=secure)
        response = redirect(home.path + wanted)
        response.set_cookie(home.cookie, secret, SIGN_IN_SECONDS, **home.cookie_options)
        return response

    def sign_out(self, visit: Visit) -> Response:
        self._service.tokens.sign_out(visit.token)
        response = redirect(ROOT)
        response.delete_cookie(visit.home.cookie, **visit.home.cookie_options)
        return response

    async def _visit(self, request: Request) -> Visit | None:
        """None for somebody who is not signed in."""
        home = Home(request.path_params.get("place"))
        secret = request.cookies.get(home.cookie)
        if not secret or home != Home.of(
            self._keys, secret, secure=self._secure and not home.place
        ):
            return None
        # A sign-in that has ended is no failed one: whoever had it must get the form.
        service, token = self._service, None
        if service.tokens.digest_if_genuine(secret):
            holder = service.admit(request, secret)
            token = await service.run(lambda: service.tokens.find(secret), holder)
        if token is None or token.parent is None:
            return None
        id, proof = request.path_params.get("id", ""), csrf_proof(self._keys, secret)
        return Visit(self._service.runtime, token, home, proof, id, request.query_params)

    async def _serve(self, request: Request, view: View, visit: Visit) -> Response:
        """With `X-Seen`, a page that is still that version is not sent: it waits, and says 204."""
        service, seen, body = self._service, request.headers.get("x-seen"), None

        def work() -> Response | float:
            page = view(visit if body is None else _with_form(visit, body))
            if not isinstance(page, Page):
                return page
            return page.patience if seen and seen == page.version else self._shown(page, visit)

        async with contextlib.AsyncExitStack() as stack:
            if request.method == "POST":
                check_sender(request)
                body = await stack.enter_async_context(service.body(request, visit.holder))
            watch = stack.enter_context(service.changes.watching(visit.id or None))
            outcome = await service.run(work, visit.holder)
            if isinstance(outcome, Response):
                return outcome
            if not service.stopping:
                stack.enter_context(service.waiting.one(visit.holder))
                await watch.wait(outcome)
        # The browser asks again, so whatever it learns next is behind a fresh check of its token.
        return Response(status_code=204, headers=HEADERS)

    def _shown(self, page: Page, visit: Visit | None) -> Response:
        engine = self._service.runtime
        if visit is None:
            return page.response(visit=None, home=ROOT)
        return page.response(visit=visit, home=visit.home.path, policy=engine.name)

    def _ask_to_sign_in(self, wanted: str, refusal: Refused | None = None) -> Response:
        context = {"next": wanted, "fault": refusal and refusal.message}
        response = self._shown(Page("sign_in", context, refusal.status if refusal else 401), None)
        response.headers.update(refusal.headers if refusal else {})
        return response

    def _refusal(self, error: Refused | StoreError, visit: Visit | None) -> Response:
        refusal = _as_refusal(error)
        response = self._shown(message(refusal.status, refusal.message), visit)
        response.headers.update(refusal.headers)
        return response


def _with_form(visit: Visit, body: bytes) -> Visit:
    form = read_form(body)
    if not same(form.get("csrf", ""), visit.csrf):
        raise Refused(403, "forbidden", "That form is not from this sign-in. Load the page again.")
    return dataclasses.replace(visit, form=form)


def _as_refusal(error: Refused | StoreError) -> Refused:
    return error if isinstance(error, Refused) else store_is_away()


def _wanted(request: Request) -> str:
    """The page to come back to after signing in."""
    home = Home(request.path_params.get("place"))
    path = request.scope["path"].removeprefix(home.path).removesuffix("/edit")
    query = request.scope["query_string"].decode("latin-1")
    wanted = path.removesuffix("/answer") + (f"?{query}" if query else "")
    return wanted if _OWN_PAGE.fullmatch(wanted) else ""


async def _small_body(request: Request) -> bytes:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _LARGEST_SIGN_IN:
            raise Refused(413, "too_large", "That is too long to be a token.")
    return body
