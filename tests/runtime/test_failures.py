"""The failure table: what is retried, what is charged, and what the model is told."""

import asyncio
import http.server
import json
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests

from gateway import Gateway, ToolError, Transient, current_call
from tests.support import cli, logged_calls, policy, records, session_for, stored_bytes

pytestmark = pytest.mark.both_stores

BUDGET = {"budgets": {"money": {"limit": 100, "per": "day"}}}


def spent():
    return sum(
        int(json.loads(line)["spent"]) for line in cli("budgets", "--json").stdout.splitlines()
    )


def charged():
    return int(records("outcome")[-1]["spend"]["money"])


class CardError(Exception):
    __module__ = "stripe._error"


class GraphBubbleUp(Exception):
    __module__ = "langgraph.errors"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "error", "status", "attempts", "charge"),
    [
        ({"effect": "read"}, ConnectionError("reset"), "error", 3, 10),
        ({"effect": "write", "idempotent": True}, ConnectionError(), "error", 3, 10),
        ({"effect": "write"}, ConnectionError(), "unknown", 1, 10),
        ({"effect": "write"}, Transient(), "unknown", 1, 10),
        ({"effect": "write"}, Transient(nothing_changed=True), "error", 3, 0),
        ({"effect": "write"}, ToolError("No such order."), "error", 1, 0),
        ({"effect": "write"}, KeyError("x"), "unknown", 1, 10),
        ({"effect": "write"}, SystemExit(3), "unknown", 1, 10),
        ({"effect": "read"}, KeyError("x"), "error", 1, 10),
        ({"effect": "read", "attempts": 1}, TimeoutError(), "error", 1, 10),
        ({"effect": "read", "errors": {"KeyError": "transient"}}, KeyError(), "error", 3, 10),
        (
            {"effect": "write", "errors": {"stripe.CardError": "nothing_changed"}},
            CardError("declined"),
            "error",
            1,
            0,
        ),
    ],
)
@pytest.mark.parametrize("sandboxed", [False, True])
def test_the_table(call, tmp_path, sandboxed, entry, error, status, attempts, charge):
    tally = tmp_path / "tally"

    def act():
        with tally.open("a") as file:
            print(current_call().idempotency_key, current_call().attempt, file=file)
        raise error

    entry = entry | {"spend": {"money": 10}}
    if sandboxed:
        entry["sandbox"] = {"write": [str(tmp_path)]}
    result = call(session_for(act, entry, **BUDGET), "act")
    assert (result.status, charged()) == (status, charge)
    assert tally.read_text().splitlines() == [f"{result.id} {n + 1}" for n in range(attempts)]
    assert "Traceback" not in result.content
    if isinstance(error, ToolError):
        assert result.content == "No such order."
    else:
        assert type(error).__name__ in result.content


def test_the_model_hears_nothing_of_a_retry_that_worked(call):
    faults = [ConnectionError(), Transient()]

    def fetch():
        if faults:
            raise faults.pop()
        return "fine"

    assert call(session_for(fetch), "fetch").content == "fine"
    assert len(logged_calls()[0]["attempts"]) == 3


def test_spend_is_not_released_if_an_earlier_attempt_may_have_worked():
    faults = [ToolError("Already paid."), ConnectionError()]

    def pay():
        raise faults.pop()

    entry = {"effect": "write", "idempotent": True, "spend": {"money": 10}}
    assert session_for(pay, entry, **BUDGET).call("pay").status == "error"
    assert spent() == 10


def test_arguments_that_an_attempt_changed_are_not_run_again():
    seen = []

    def drain(items: list[int]):
        seen.append(items.pop())
        raise ConnectionError

    assert session_for(drain).call("drain", {"items": [1, 2]}).status == "error"
    assert seen == [2]


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hits.append(time.monotonic())
            status, _, wait = self.path.split("/")[1].partition("-")
            self.send_response(int(status))
            if wait:
                self.send_header("Retry-After", wait)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    hits = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", hits
        listening.shutdown()


CLIENTS = {
    "urllib": lambda url: urllib.request.urlopen(url),
    "requests": lambda url: requests.get(url).raise_for_status(),
    "httpx": lambda url: httpx.get(url).raise_for_status(),
    "httpx2": lambda url: httpx2.get(url).raise_for_status(),
    "anthropic": lambda url: anthropic.Anthropic(
        base_url=url, api_key="x", max_retries=0
    ).models.list(),
    "openai": lambda url: openai.OpenAI(base_url=url, api_key="x", max_retries=0).models.list(),
}


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients_errors_are_recognised(server, client):
    url, hits = server

    def fetch(address: str):
        CLIENTS[client](address)

    session = session_for(fetch, {"attempts": 2})
    for path, expected in {"503": 2, "429-0": 2, "429-3600": 1, "403": 1, "404": 1}.items():
        hits.clear()
        assert session.call("fetch", {"address": f"{url}/{path}"}).status == "error"
        assert len(hits) == expected, path
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = session.call("fetch", {"address": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    assert "after 2 attempts" in result.content


@pytest.mark.slow
def test_retry_after_is_honoured(server):
    url, hits = server

    def fetch():
        urllib.request.urlopen(f"{url}/429-2")

    session_for(fetch, {"attempts": 2}).call("fetch")
    assert hits[1] - hits[0] >= 2


@pytest.mark.parametrize(("effect", "status"), [("read", "timeout"), ("write", "unknown")])
def test_a_hung_tool_in_the_host_is_left_and_never_reported_as_stopped(call, effect, status):
    release = threading.Event()

    def hang():
        release.wait(30)

    result = call(session_for(hang, {"effect": effect, "timeout": "50ms"}), "hang")
    release.set()
    assert (result.status, "may still be running" in result.content) == (status, True)
    assert logged_calls()[0]["isolation"] == "none"


@pytest.mark.slow
def test_an_async_tool_in_the_host_is_cancelled_at_its_deadline(call):
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    assert call(session_for(hang, {"timeout": "500ms"}), "hang").status == "timeout"
    assert cancelled.wait(10)


def test_an_async_tool_runs_on_its_callers_loop():
    async def where():
        return id(asyncio.get_running_loop())

    async def main():
        assert (await session_for(where).acall("where")).value == id(asyncio.get_running_loop())

    asyncio.run(main())


@pytest.mark.parametrize("sandboxed", [False, True])
def test_cancelling_an_async_call_settles_it(tmp_path, sandboxed):
    started = tmp_path / "started"

    async def pay():
        started.touch()
        await asyncio.sleep(30)

    entry = {"effect": "write", "spend": {"money": 10}}
    if sandboxed:
        entry["sandbox"] = {"write": [str(tmp_path)]}
    session = session_for(pay, entry, **BUDGET)

    async def main():
        running, queued = (asyncio.create_task(session.acall("pay")) for _ in range(2))
        while not started.exists():
            await asyncio.sleep(0.01)
        for task in (queued, running):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    first, second = logged_calls()
    assert (first["status"], second["status"], spent()) == ("unknown", "denied", 10)
    assert ("was stopped" in first["message"]) is sandboxed


@pytest.mark.parametrize("signal", [GraphBubbleUp(), asyncio.CancelledError(), KeyboardInterrupt()])
def test_a_frameworks_own_signal_passes_through_untouched(signal):
    signals = [signal]

    def ask():
        if signals:
            raise signals.pop()
        return "resumed"

    session = session_for(ask)
    with pytest.raises(type(signal)) as caught:
        session.call("ask", call_id="c1")
    assert caught.value is signal
    assert session.call("ask", call_id="c1").value == "resumed"
    assert [one["status"] for one in logged_calls()] == ["error", "ok"]


@pytest.mark.parametrize(("effect", "status"), [("read", "error"), ("write", "unknown")])
def test_a_result_that_cannot_be_returned(effect, status):
    def leak():
        return {"lock": threading.Lock()}

    result = session_for(leak, {"effect": effect}).call("leak")
    assert (result.status, "no JSON form" in result.content) == (status, True)


def test_results_keep_what_json_libraries_lose():
    def odd():
        return [float("nan"), 2**100, "臺北市"]

    assert session_for(odd).call("odd").content == f'["NaN",{2**100},"臺北市"]'


def test_a_long_result_is_bounded_for_the_model_and_whole_for_the_host():
    def flood():
        return "x" * 150_000

    result = session_for(flood).call("flood")
    assert (len(result.content), len(result.value)) == (100_000, 150_000)
    assert "150,000 characters" in result.content


def test_a_failed_test_that_cannot_tell_is_not_success():
    def send():
        return {"status": 1}

    result = session_for(send, {"effect": "write", "failed": "!result.ok"}).call("send")
    assert (result.status, "it needs `ok`" in result.content) == ("unknown", True)


@pytest.mark.slow
def test_a_tool_that_keeps_failing_trips_a_breaker_that_recovers():
    outcomes, runs = [], []

    def flaky():
        runs.append(1)
        if outcomes:
            raise outcomes.pop()

    session = session_for(flaky, {"breaker": {"failures": 2, "cooldown": "1s"}})
    outcomes += [ToolError("no")] * 3
    assert [session.call("flaky").status for _ in range(4)] == ["error"] * 3 + ["ok"]
    outcomes += [OSError()] * 2
    assert [session.call("flaky").rule for _ in range(3)] == [None, None, "breaker"]
    assert len(runs) == 6
    time.sleep(1.05)
    assert [session.call("flaky").status for _ in range(2)] == ["ok", "ok"]


def test_closing_the_gateway_records_the_calls_that_it_ends(tmp_path):
    def slow():
        (tmp_path / "started").touch()
        time.sleep(30)

    entry = {"effect": "write", "sandbox": {"write": [str(tmp_path)]}}
    with ThreadPoolExecutor() as pool:
        with Gateway(policy({"slow": entry}), tools=[slow]) as gateway:
            result = pool.submit(gateway.session().call, "slow")
            while not (tmp_path / "started").exists():
                time.sleep(0.01)
        assert result.result().status == records("outcome")[0]["status"] == "unknown"


def test_a_tool_may_call_back_into_its_own_session():
    def nest(depth: int):
        return depth and session.call("nest", {"depth": depth - 1}).value + 1

    session = session_for(nest, {"effect": "write"})
    assert session.call("nest", {"depth": 2}).value == 2


def test_granted_secrets_are_masked_for_the_model_and_the_log(monkeypatch, store_path):
    secret = "s3cr3t-value-0123"
    monkeypatch.setenv("PAYMENTS_KEY", secret)

    def show(fail: bool):
        import os

        print(os.environ["PAYMENTS_KEY"])
        if fail:
            raise ValueError(os.environ["PAYMENTS_KEY"])
        return {"key": f"<{os.environ['PAYMENTS_KEY']}>"}

    session = session_for(show, {"sandbox": {"env": ["PAYMENTS_KEY"]}})
    assert session.call("show", {"fail": False}, call_id="a").value == {"key": "<[masked]>"}
    assert session.call("show", {"fail": True}).content.endswith("ValueError: [masked].")
    assert not any(secret.encode() in part for part in stored_bytes(store_path))
