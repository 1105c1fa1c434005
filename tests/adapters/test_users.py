"""A cache serves two users the same response, with the same ids."""

import pytest

from gateway import LimitReached, Pending
from tests.adapters.asking import USUAL_COST, ask
from tests.adapters.loopback import body_of, calls, says

SAME = {"id": "the_same"}


@pytest.fixture(params=[("bob", "acme"), ("ann", "other")])
def users(request, shop):
    owners = [("ann", "acme"), request.param]
    return [shop.gateway.session(user=user, tenant=tenant) for user, tenant in owners]


def test_each_user_runs_the_calls_and_pays_once(shop, users, format):
    response = body_of(calls(("add_note", {"text": "hi"})), format)
    for session in users * 2:
        session.handle(response)
    assert shop.ran == [("add_note", "hi")] * 2
    assert [shop.spent(session) for session in users] == [USUAL_COST[format]] * 2


def test_one_users_approval_does_not_run_the_others_call(shop, users):
    response, ids = body_of(calls(("refund", {"amount": 5})), "anthropic"), []
    for session in users:
        with pytest.raises(Pending) as stop:
            session.handle(response, wait=False)
        ids += stop.value.ids
    shop.gateway.approvals.approve(ids[0])
    with pytest.raises(Pending):
        users[1].handle(response, wait=False)
    users[0].handle(response, wait=False)
    assert shop.ran == [("refund", 5)]


def test_a_background_response_is_prepaid_only_for_its_user(shop, users, server):
    format = "openai-responses"
    server.play(says("", usage=None, fields=SAME | {"background": True, "status": "queued"}))
    ask(users[0].meter(server.client(format)), format, background=True)
    prepaid = shop.spent(users[0])
    for session in users:
        session.handle(body_of(says("Done.", fields=SAME), format))
    assert [shop.spent(session) for session in users] == [prepaid, USUAL_COST[format]]


def test_the_size_of_a_stored_response_is_known_only_to_its_user(open_shop, server):
    shop, format = open_shop(cap="0.1"), "openai-responses"
    ann, bob = (shop.gateway.session(user=user).meter(server.client(format)) for user in "ab")
    server.play(says("One.", fields=SAME), says("Two."))
    ask(ann, format)
    ask(ann, format, previous_response_id=SAME["id"])
    with pytest.raises(LimitReached, match="full context window"):
        ask(bob, format, previous_response_id=SAME["id"])
