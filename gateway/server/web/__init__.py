"""The web inbox and log viewer. No page depends on which node served the one before."""

from __future__ import annotations

from typing import TYPE_CHECKING

from starlette.responses import RedirectResponse
from starlette.routing import Route

from gateway.server.web import answering, budgets, log
from gateway.server.web.inbox import Inbox
from gateway.server.web.site import Site
from gateway.server.web.visitor import ROOT

if TYPE_CHECKING:
    from gateway.server.service import Service


def routes(service: Service) -> list[Route]:
    site, inbox = Site(service), Inbox(service.runtime)
    pages = [
        ("", "GET", site.page(inbox.page, "approver", "auditor")),
        ("/calls/{id}", "GET", site.page(answering.show, "approver", "auditor")),
        ("/calls/{id}/edit", "GET", site.page(answering.edit, "approver")),
        ("/calls/{id}/answer", "POST", site.page(answering.answer, "approver")),
        ("/next", "GET", site.page(inbox.next, "approver")),
        ("/budgets", "GET", site.page(budgets.page, "approver", "auditor")),
        ("/log", "GET", site.page(log.search, "auditor", slow=True)),
        ("/totals", "GET", site.page(log.totals, "auditor", slow=True)),
        ("/sign-out", "POST", site.page(site.sign_out, "approver", "auditor")),
    ]
    return [
        Route("/", RedirectResponse(ROOT, 303), methods=["GET"], name="home"),
        Route(f"{ROOT}/sign-in", site.sign_in, methods=["POST"]),
        *(
            Route(home + path, endpoint, methods=[method])
            for home in (ROOT, ROOT + "/~{place}")
            for path, method, endpoint in pages
        ),
    ]
