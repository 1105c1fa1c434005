"""Every route of the app, against every kind of caller."""

import time

import pytest

from gateway.server.web.auth import Home, csrf_token
from tests.server.office import ask_to_pay

AGENT, APPROVER, AUDITOR = {"agent"}, {"approver"}, {"auditor"}
PEOPLE = APPROVER | AUDITOR
ROLES = AGENT | PEOPLE

OPEN = {"GET /healthz", "GET /readyz", "GET /"}
SIGN_IN = "POST /inbox/sign-in"
BY_BEARER = {
    "POST /v1/calls": AGENT,
    "GET /v1/calls/{id}": AGENT,
    "POST /v1/check": AGENT,
    "GET /v1/tools": AGENT,
    "POST /v1/sessions": AGENT,
    "GET /v1/sessions/{session}": AGENT,
    "PUT /v1/sessions/{session}/context": AGENT,
    "POST /v1/sessions/{session}/trust": AGENT,
    "POST /v1/sessions/{session}/turns": AGENT,
    "POST /mcp": AGENT,
    "GET /mcp": AGENT,
    "DELETE /mcp": AGENT,
    "GET /v1/requests": APPROVER,
    "GET /v1/requests/{id}": APPROVER,
    "POST /v1/requests/{id}/answer": APPROVER,
    "GET /v1/grants": APPROVER,
    "DELETE /v1/grants/{id}": APPROVER,
    "GET /v1/budgets": PEOPLE,
    "GET /v1/log": AUDITOR,
    "GET /v1/log/{id}": AUDITOR,
    "GET /metrics": AUDITOR,
    "GET /v1/me": ROLES,
    "GET /openapi.json": ROLES,
}
BY_COOKIE = {
    f"{method} {home}{path}": roles
    for home in ("/inbox", "/inbox/~{prefix}")
    for method, path, roles in [
        ("GET", "", PEOPLE),
        ("GET", "/calls/{id}", PEOPLE),
        ("GET", "/calls/{id}/edit", APPROVER),
        ("POST", "/calls/{id}/answer", APPROVER),
        ("GET", "/next", APPROVER),
        ("GET", "/budgets", PEOPLE),
        ("GET", "/log", AUDITOR),
        ("GET", "/totals", AUDITOR),
        ("POST", "/sign-out", PEOPLE),
    ]
}


@pytest.fixture
def node(start):
    return start(url="https://gateway.example.com", failures=1e6)


def test_every_route_is_listed_here_and_in_the_openapi_document(node):
    served = {
        f"{method} {route.path}"
        for route in node.node.app.router.routes
        for method in route.methods - {"HEAD"}
    }
    assert served == OPEN | {SIGN_IN} | BY_BEARER.keys() | BY_COOKIE.keys()
    paths = node.client_as().get("/openapi.json").json()["paths"]
    described = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert {route.split()[1] for route in BY_BEARER.keys() - described} == {"/mcp"}


def test_the_open_routes_reveal_nothing(node):
    answers = {node.client().request(*route.split()).text for route in OPEN}
    assert answers == {'{"status":"ok"}', ""}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "state"),
    [
        *((role, state) for role in sorted(ROLES) for state in ("good", "revoked", "expired")),
        ("approver", "of another policy"),
        ("approver", "made up"),
        ("approver", "none"),
    ],
)
def test_who_may_use_each_route(node, start, office, role, state):
    tokens, keys, client = node.service.tokens, node.service.store.keys, node.client()
    id = ask_to_pay(node.client_as(principal="clerk"))
    if state == "of another policy":
        tokens = start({"version": 1, "name": "other", "tools": {}}).service.tokens
    may = ["sessions", "context", "trust", "turns"]
    lifetime = 0.001 if state == "expired" else None
    secret, token = tokens.create(role, "Ana", by="test", lifetime=lifetime, may=may)
    time.sleep(0.002)
    sign_ins = [tokens.sign_in(token, 600)[0] for _ in range(2)]
    if state == "revoked":
        tokens.revoke(token, by="test")
    elif state in ("made up", "none"):
        secret = "" if state == "none" else "gwt_" + "0" * 56
        sign_ins = [secret] * 2

    def status(route, *, bearer="", cookie=""):
        method, path = route.split()
        home = Home.of(keys, cookie, secure="{prefix}" not in path)
        headers = {"authorization": f"Bearer {bearer}"} if bearer else {}
        headers |= {"cookie": f"{home.cookie}={cookie}"} if cookie else {}
        path = path.format(id=id, session="own", prefix=home.prefix)
        body = f"csrf={csrf_token(keys, cookie)}" if route in BY_COOKIE else "{}"
        response = client.request(method, path, headers=headers, content=body)
        assert response.status_code < 500, route
        return response.status_code if response.status_code in (401, 403) else "let in"

    def expected(roles):
        return 401 if state != "good" else "let in" if role in roles else 403

    for route, roles in BY_BEARER.items():
        assert status(route, bearer=secret) == expected(roles), route
        assert status(route, bearer=sign_ins[0], cookie=sign_ins[0]) == 401, route
    for route, roles in BY_COOKIE.items():
        assert status(route, bearer=secret, cookie=secret) == 401, route
        assert status(route, cookie=sign_ins["{prefix}" in route]) == expected(roles), route
    signing_in = client.post(SIGN_IN.split()[1], data={"token": secret}).status_code
    assert signing_in == {"let in": 303}.get(expected(PEOPLE), expected(PEOPLE))
    assert [request.id for request in node.runtime.approvals.list()] == [id] and not office.done
