import contextlib
import json
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.base.errors import StoreError
from gateway.server import limits
from gateway.server.errors import HttpError
from gateway.server.middleware import check_names, public_url
from tests.server.harness import raw, reply_on
from tests.server.mcp_client import begun
from tests.server.office import answer, ask_to_pay, call, refusal
from tests.support import eventually


def is_told_to_wait(response, code):
    return refusal(response) == (429, code) and int(response.headers["retry-after"]) >= 1


def is_dropped(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


@pytest.mark.parametrize("path", ["/v1/calls", "/mcp"])
def test_a_large_body_is_refused_whether_or_not_it_says_so(start, path):
    node = start(body=1000)
    secret = node.token()
    with raw(node.url, f"POST {path}\ncontent-length: 1001", secret) as connection:
        assert reply_on(connection)[0] == 413
    assert refusal(node.client(secret).post(path, content=iter([b" " * 600] * 2))) == (
        413,
        "too_large",
    )
    exact = b'{"tool": "look"}'.ljust(1000)
    assert node.client(secret).post("/v1/calls", content=exact).status_code == 200


@pytest.mark.parametrize("way", ["api", "mcp"])
def test_large_bodies_take_up_room_until_their_calls_end(start, office, way):
    node, text = start(body=100_000, bodies=2), "a" * 90_000
    secret = node.token()
    if way == "api":
        body = json.dumps({"tool": "slow_note", "args": {"text": text}})
        sending = raw(node.url, "POST /v1/calls", secret, body.encode())
    else:
        wanted = {"name": "slow_note", "arguments": {"text": text}}
        sending = begun(node, secret, "stateless", "tools/call", **wanted)
    with sending:
        eventually(lambda: office.started)
    eventually(lambda: not node.node.server_state.connections)
    assert is_told_to_wait(call(node.client(secret), "look", {"text": text}), "queue_full")
    assert call(node.client(secret), "look").status_code == 200
    assert call(node.client_as(), "look", {"text": text}).status_code == 200
    office.gate.set()
    eventually(lambda: not node.service.quotas["agent"].bodies.taken)


@pytest.mark.parametrize("path", ["/v1/calls", "/mcp"])
def test_a_revoked_token_takes_up_no_room_with_half_a_body(node, path):
    node.revoke(secret := node.token())
    with raw(node.url, f"POST {path}\ncontent-length: 99999", secret) as connection:
        assert reply_on(connection)[0] == 401
    assert node.service.count_running() == 0


def test_a_request_that_is_held_back_past_its_tokens_revocation_is_refused(node, monkeypatch):
    monkeypatch.setattr("gateway.server.service._SLOW_BODY_SECONDS", 0)
    secret, body = node.token(), b'{"tool": "look"}'
    with raw(node.url, f"POST /v1/calls\ncontent-length: {len(body)}", secret) as connection:
        eventually(node.service.count_running)
        node.revoke(secret)
        connection.sendall(body)
        assert reply_on(connection)[0] == 401


@pytest.mark.slow
def test_slow_or_endless_requests_are_cut_off(start):
    node = start(body_seconds=0.1, head_seconds=1)
    with (
        raw(node.url, "") as silent,
        raw(node.url, "") as halfway,
        raw(node.url, "POST /v1/calls\ncontent-length: 9", node.token()) as slow,
    ):
        halfway.sendall(b"GET /healthz HTTP/1.1\r\nx: ")
        assert reply_on(slow)[0] == 408
        assert is_dropped(silent) and is_dropped(halfway)
    assert node.service.count_running() == 0


def test_headers_are_bounded_in_size(node):
    with raw(node.url, "") as endless:
        endless.sendall(b"GET /healthz HTTP/1.1\r\nx: " + b"x" * 65_536)
        assert reply_on(endless)[0] == 431


def test_idle_connections_make_way_and_busy_ones_are_bounded(start):
    node = start(connections=2, head_seconds=100)
    busy = ("POST /v1/calls\ncontent-length: 9", node.token())
    with raw(node.url, *busy), raw(node.url, "") as idle:
        eventually(lambda: len(node.node.server_state.connections) == 2)
        eventually(node.service.count_running)
        assert node.client().get("/healthz").status_code == 200
        assert is_dropped(idle)
        with raw(node.url, *busy):
            eventually(lambda: node.service.count_running() == 2)
            with raw(node.url, "") as third:
                assert is_dropped(third)


def test_a_connection_may_queue_only_a_few_requests(start):
    with raw(start(head_seconds=100).url, "") as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 200)
        assert is_dropped(connection)


def test_each_token_has_its_own_rate(start, office):
    node = start(rate=0.001, burst_seconds=3500)
    agent = node.client_as(principal="clerk")
    responses = [call(agent, "note", {"text": "a"}) for _ in range(4)]
    assert is_told_to_wait(responses[3], "rate_limited") and len(office.done) == 3
    assert is_told_to_wait(agent.post("/mcp", json={}), "rate_limited")
    assert call(node.client_as(), "look").status_code == 200


@given(st.lists(st.floats(0, 2), max_size=60), st.integers(1, 5))
def test_a_limiter_keeps_to_its_rate_and_its_word(gaps, rate):
    now, let_in = 0.0, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "time", type("Clock", (), {"monotonic": lambda: now}))
        limiter = limits.RateLimiter(rate, 2, "requests")
        for gap in gaps:
            now += gap
            try:
                limiter.take("key")
            except HttpError as refused:
                now += int(refused.headers["retry-after"]) + 1e-9
                limiter.take("key")
            let_in.append(now)
    for first, then in enumerate(let_in):
        assert len(let_in) - first <= (now - then + 2) * rate + 1e-6


def test_failed_sign_ins_are_limited_and_lock_nobody_out(start, monkeypatch):
    node = start(failures=0.001)
    secret = node.token()
    wrong = node.client(secret[:-1] + ("0" if secret[-1] != "0" else "1"))
    with monkeypatch.context() as patch:
        patch.setattr(node.service.tokens, "find", None)  # the store is not asked
        responses = [wrong.get("/v1/me") for _ in range(22)]
    assert responses[0].headers["www-authenticate"] == "Bearer"
    assert is_told_to_wait(responses[-1], "rate_limited")
    assert node.client(secret).get("/v1/me").status_code == 200


def test_one_token_cannot_take_every_running_place(start, office):
    node = start(running=4)
    greedy, other = (node.client_as(may=["sessions"]) for _ in range(2))

    def write(client, text):
        session = client.post("/v1/sessions").json()["id"]
        started = pool.submit(call, client, "slow_note", {"text": text}, session=session)
        eventually(lambda: text in office.started)
        return started

    with ThreadPoolExecutor() as pool:
        slow = [write(greedy, text) for text in "ab"]
        eventually(lambda: node.service.count_running() == 2)
        assert is_told_to_wait(call(greedy, "look"), "queue_full")
        assert call(other, "look").status_code == 200
        slow += [write(other, text) for text in "cd"]
        eventually(lambda: node.service.count_running() == 4)
        assert is_told_to_wait(call(node.client_as(), "look"), "queue_full")
        assert node.client().get("/readyz").status_code == 200
        assert node.client_as("approver").get("/v1/requests").status_code == 200
        assert node.client_as("auditor").get("/v1/log").status_code == 200
        office.gate.set()
    assert [one.result().json()["status"] for one in slow] == ["ok"] * 4


def test_long_polls_are_bounded_and_end_with_their_clients(start):
    node = start(waiting=2)
    agent = node.client(secret := node.token(principal="clerk"))
    id = ask_to_pay(agent)
    with raw(node.url, f"GET /v1/calls/{id}?wait=120", secret):
        eventually(lambda: node.service.count_waiting())
        assert is_told_to_wait(agent.get(f"/v1/calls/{id}?wait=60"), "queue_full")
        ask_to_pay(agent, 6, wait=120)  # it has been made, so it is not refused
    eventually(lambda: not node.service.count_waiting())


@pytest.mark.both_stores
def test_an_agent_cannot_bury_the_approvers(start):
    node = start(pending=2)
    agent = node.client_as(principal="clerk")
    first, _ = ask_to_pay(agent, 1, key="first"), ask_to_pay(agent, 2)
    assert is_told_to_wait(call(agent, "pay", {"amount": 3}, key="third"), "queue_full")
    assert ask_to_pay(agent, 1, key="first") == first
    assert call(agent, "look").status_code == 200
    ask_to_pay(node.client_as(principal="clerk"), 4)
    answer(node.client_as("approver"), first, False)
    ask_to_pay(agent, 3, key="third")


@pytest.mark.slow
def test_a_thousand_waiting_approvals_hold_no_thread_and_ask_the_store_nothing(start, monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    monkeypatch.setattr("gateway.runtime.approval_wait._LONGEST_REST", 1000)
    node = start(rate=1e6)
    service, secret = node.service, node.token(principal="clerk")
    announced, looks, is_open = set(), [], service.store.requests.is_open
    threads_before = threading.active_count()
    with contextlib.ExitStack() as stack:
        polls = []
        stack.enter_context(service.store.watch.subscribe(announced.update))
        for amount in range(1, 1001):
            body = b'{"tool": "pay", "args": {"amount": %d}}' % amount
            polls.append(
                stack.enter_context(raw(node.url, "POST /v1/calls?wait=120", secret, body))
            )
            if amount % 20 == 0:
                eventually(lambda: service.count_waiting() == len(polls))
        assert threading.active_count() < threads_before + 60

        eventually(lambda: len(announced) == 1000)
        other = node.client_as(principal="clerk")
        other.get("/v1/me")
        eventually(lambda: not service.count_running())

        monkeypatch.setattr(
            service.store.requests, "is_open", lambda id: looks.append(id) or is_open(id)
        )
        for _ in range(50):
            assert call(other, "note", {"text": "a"}).json()["status"] == "ok"
        (id,) = (one.id for one in node.runtime.approvals.list() if one.args["amount"] == 500)
        answer(node.client_as("approver"), id)
        assert reply_on(polls[499])[1]["value"] == "paid 500"
        assert (service.count_waiting(), set(looks)) == (999, {id})


def test_nothing_runs_while_the_store_unavailable(node, office, store_path, capfd):
    agent, anybody = node.client_as(principal="clerk"), node.client()
    id = ask_to_pay(agent)
    answer(node.client_as("approver"), id)
    assert anybody.get("/readyz").json() == {"status": "ok"}
    away = store_path.rename(store_path.with_name("away"))
    eventually(lambda: anybody.get("/readyz").status_code == 503)
    for response in (call(agent, "note", {"text": "a"}, key="k"), agent.get(f"/v1/calls/{id}")):
        assert refusal(response) == (503, "store_unavailable") and response.headers["retry-after"]
        assert str(store_path) not in response.text
    assert anybody.get("/healthz").status_code == 200 and not office.done
    assert str(store_path) in capfd.readouterr().err
    away.rename(store_path)
    assert call(agent, "note", {"text": "a"}, key="k").json()["status"] == "ok"
    assert agent.get(f"/v1/calls/{id}").json()["status"] == "ok"
    eventually(lambda: anybody.get("/readyz").status_code == 200)


@pytest.mark.parametrize(("error", "status"), [(StoreError, 503), (KeyError, 500)])
def test_a_fault_in_checking_a_token_lets_nobody_in(node, monkeypatch, capfd, error, status):
    def fail(secret):
        raise error(secret)

    agent = node.client(secret := node.token())
    monkeypatch.setattr(node.service.tokens, "find", fail)
    response = call(agent, "look")
    assert response.status_code == status
    assert secret not in response.text + capfd.readouterr().err


def test_other_sites_are_turned_away(start):
    agent = start(url="https://gateway.example.com").client_as()
    statuses = [
        agent.get(path, headers=headers).status_code
        for path, headers in [
            ("/v1/me", {"host": "gateway.example.com", "origin": "https://gateway.example.com"}),
            ("/v1/me", {"host": "evil.example"}),
            ("/v1/me", {"origin": "https://evil.example"}),
            ("/readyz", {"host": "load-balancer"}),
        ]
    ]
    assert statuses == [200, 421, 403, 200]


def test_the_rules_for_names():
    url = public_url(" HTTPS://Gateway.example.com:443/ ")

    def admits(host, origin=None):
        with contextlib.suppress(HttpError):
            check_names(url, "192.0.2.1", host, origin)
            return True

    good = ["gateway.example.com", "GATEWAY.example.com:443", "localhost:1", "[::1]:8", "192.0.2.1"]
    bad = [
        "",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "a@localhost",
        "192.0.2.2",
        "::1",
    ]
    assert [host for host in good + bad if admits(host)] == good
    good = ["https://gateway.example.com", "http://localhost:1"]
    bad = ["null", "http://gateway.example.com", "http://localhost:2", "http://localhost:1.example"]
    assert [origin for origin in good + bad if admits("localhost:1", origin)] == good
    assert not admits("gateway.example.com", "http://gateway.example.com")
    for text in ("gateway.example.com", "https://a.example/gateway", "https://u:p@a.example"):
        with pytest.raises(ValueError):
            public_url(text)
