"""Who gets in, and what a page from elsewhere can't do."""

import re

import pytest

from tests.server.harness import client_for
from tests.web.office import hidden_fields, open_office

PUBLIC = "https://gateway.example.com"


def sign_in(office, token, headers=None, **fields):
    with client_for(office.url) as client:
        return client.post("/inbox/sign-in", data={"token": token, **fields}, headers=headers)


def test_only_a_persons_token_signs_in(office):
    revoked, lead = office.node.token("approver"), office.person()
    office.node.revoke(revoked)
    stand_in = next(iter(lead.client.cookies.values()))
    for token, status in [("", 401), ("é\0", 401), (revoked, 401), ("x" * 9000, 413)]:
        assert sign_in(office, token).status_code == status
    for token in (office.node.token("agent"), stand_in):
        answer = sign_in(office, token)
        assert answer.status_code == 403 and token not in answer.text and not answer.cookies
    assert sign_in(office, f" {lead.token}\r\n").status_code == 303


def test_nothing_shows_without_a_sign_in(office):
    id, lead = office.ask(), office.person()
    with client_for(office.url, lead.token) as stranger:
        for home in ("/inbox", lead.home):
            for path in ("", "/log", "/totals", "/budgets", "/next", f"/calls/{id}/edit"):
                page = stranger.get(home + path, params={"token": lead.token})
                assert page.status_code == 401 and "shop" not in page.text
            assert stranger.post(f"{home}/calls/{id}/answer", data=lead.form(id)).status_code == 401
        assert hidden_fields(stranger.get(f"/inbox/calls/{id}").text) == {"next": f"/calls/{id}"}
        assert stranger.get("/").headers["location"] == "/inbox"


@pytest.mark.slow
@pytest.mark.parametrize("wanted", ["//example.com", "/../x", "/log?\r\nx: y", "https://a.example"])
def test_signing_in_leads_only_to_its_own_pages(office, wanted):
    answer = sign_in(office, office.node.token("auditor"), next=wanted)
    assert re.fullmatch(r"/inbox/~[0-9a-f]{24}", answer.headers["location"])


def test_over_https_the_cookie_is_bound_to_the_host_and_any_node_serves_it():
    with open_office(url=PUBLIC) as office, open_office(url=PUBLIC) as other:
        id, token = office.ask(), office.node.token("approver")
        answer = sign_in(office, token, {"origin": PUBLIC}, next=f"/calls/{id}")
        cookie, *attributes = answer.headers["set-cookie"].split("; ")
        assert cookie.startswith("__Host-gateway=") and token not in cookie
        assert {"HttpOnly", "Path=/", "SameSite=lax", "Secure"} < set(attributes)
        headers = {"cookie": cookie, "origin": PUBLIC}
        page = office.node.client().get(answer.headers["location"], headers=headers)
        form = hidden_fields(page.text) | {"action": "approve"}
        other.node.client().post(f"/inbox/calls/{id}/answer", data=form, headers=headers)
        assert office.finish(id).status == "ok"
        raw = {"cookie": f"__Host-gateway={token}"}
        assert office.node.client().get("/inbox", headers=raw).status_code == 401


def test_a_sign_in_ends_with_its_token_or_on_request(office):
    lead, controller = office.person(), office.person("controller")
    kept = dict(lead.client.cookies)
    lead.client.post(f"{lead.home}/sign-out", data=hidden_fields(lead.get().text))
    assert not lead.client.cookies
    lead.client.cookies.update(kept)
    office.node.revoke(controller.token)
    assert lead.get().status_code == controller.get().status_code == 401


def test_others_failures_do_not_hide_the_form_from_somebody_whose_sign_in_has_ended():
    with open_office(failures=0.001) as office:
        lead = office.person()
        office.node.revoke(lead.token)
        assert [sign_in(office, "wrong").status_code for _ in range(22)][-1] == 429
        assert 'name="token"' in lead.get().text
        assert sign_in(office, office.node.token("approver")).status_code == 303


def test_forms_from_elsewhere_are_refused(office):
    id, lead, controller = office.ask(), office.person(), office.person("controller")
    for csrf in ("", "é", controller.form(id)["csrf"]):
        assert lead.answer(id, csrf=csrf).status_code == 403
    assert lead.client.post(f"{lead.home}/sign-out").status_code == 403
    for headers, status in [
        ({"origin": "https://example.com"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"host": "rebound.example.com"}, 421),
    ]:
        assert lead.answer(id, headers=headers).status_code == status
        assert sign_in(office, lead.token, headers).status_code == status
    assert lead.get(f"/calls/{id}/answer", params=lead.form(id)).status_code == 405
    assert lead.client.post(f"{lead.home}/calls/{id}/answer", content=b"a=%ff").status_code == 400
    assert office.approvals.is_open(id)
    assert lead.answer(id, headers={"origin": office.url}).status_code == 303


def test_every_page_forbids_framing_caching_and_foreign_code(office):
    lead = office.person()
    for page in (lead.get(), lead.get("/log"), lead.get("/calls/0"), lead.client.get("/inbox")):
        rules = page.headers["content-security-policy"]
        assert "default-src 'none'" in rules and "frame-ancestors 'none'" in rules
        assert "unsafe" not in rules and "form-action 'self'" in rules
        assert page.headers["cache-control"] == "no-store"
        assert page.headers["x-content-type-options"] == "nosniff"
