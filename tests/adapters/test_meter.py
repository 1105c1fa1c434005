import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anthropic
import httpx
import httpx2
import openai
import pytest

from gateway import GatewayError, LimitReached
from tests.adapters.asking import HELLO, USUAL_COST, ask, body, final_of, resource
from tests.adapters.loopback import HANG_UP, Raw, body_of, calls, events_of, fails, frame, says

API_ERRORS = (anthropic.APIError, openai.APIError)
LOCAL = "http://127.0.0.1:9"
ORDER = ("get_order", {"order_id": "A7"})


def stream_helper(client, format):
    with resource(client, format).stream(**body(format)) as stream:
        return final_of(stream)


def streaming_response(client, format):
    with resource(client, format).with_streaming_response.create(**body(format)) as response:
        return response.parse()


def beta(client, format):
    return resource(client if format == "openai" else client.beta, format).create(**body(format))


ROUTES = {
    "create": ask,
    "parse": lambda client, format: resource(client, format).parse(**body(format)),
    "stream=True": lambda client, format: list(ask(client, format, stream=True)),
    "stream()": stream_helper,
    "beta": beta,
    "raw": lambda client, format: ask(client.with_raw_response, format).parse(),
    "streaming response": streaming_response,
    "with_options": lambda client, format: ask(client.with_options(timeout=9).copy(), format),
    "another http client": lambda c, format: ask(c.copy(http_client=httpx2.Client()), format),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_is_charged_and_capped(open_shop, server, format, route):
    shop, client = open_shop(cap=1), server.client(format)
    ROUTES[route](shop.session.meter(client), format)
    assert shop.spent() == USUAL_COST[format]

    shop = open_shop(cap="0.0001")
    with pytest.raises(LimitReached) as raised:
        ROUTES[route](shop.session.meter(client), format)
    assert type(raised.value) is LimitReached and raised.value.limit == "budgets.model_usd"
    assert (len(server.requests), shop.spent()) == (1, 0)


def test_async_routes_are_charged_and_capped(open_shop, server, format):
    shop, poor = open_shop(cap=1), open_shop(cap="0.0001")

    async def main():
        async with server.client(format, is_async=True) as original:
            client = shop.session.meter(original)
            await ask(client.with_options(timeout=9), format)
            assert [event async for event in await ask(client, format, stream=True)]
            async with resource(client, format).stream(**body(format)) as stream:
                await final_of(stream)
            with pytest.raises(LimitReached):
                await ask(poor.session.meter(original), format)

    asyncio.run(main())
    assert (len(server.requests), shop.spent()) == (3, 3 * USUAL_COST[format])


def test_the_client_is_the_same_kind_and_the_original_is_untouched(shop, server, format):
    original = server.client(format, default_headers={"x-team": "blue"})
    metered = shop.session.meter(original)
    assert type(metered) is type(original)
    ask(original, format)
    assert shop.spent() == 0
    ask(metered, format)
    assert server.headers[-1]["x-team"] == "blue"


def test_nothing_is_charged_twice(shop, server, format):
    server.play(calls(ORDER, text="Looking."))
    client = shop.session.meter(shop.session.meter(server.client(format)))
    shop.session.handle(ask(client, format))
    shop.session.handle(stream_helper(client, format))
    assert shop.spent() == 2 * USUAL_COST[format]


def test_the_latest_session_to_meter_a_client_pays(shop, server):
    other = shop.gateway.session()
    ask(other.meter(shop.session.meter(server.client())), "anthropic")
    assert (shop.spent(), shop.spent(other)) == (0, USUAL_COST["anthropic"])


def test_parallel_requests_never_pass_the_cap(open_shop, server):
    shop = open_shop(cap="0.026")  # five replies of 1,000 tokens, and a little input
    server.play(says("Hi.", usage=(10, 1000)))
    client = shop.session.meter(server.client())

    def attempt(_):
        with contextlib.suppress(LimitReached):
            ask(client, "anthropic", max_tokens=1000)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(16)))
    attempt(None)
    assert (len(server.requests), shop.spent()) == (5, 5 * Decimal("0.00501"))


def test_a_request_that_was_turned_away_costs_nothing(shop, server, format):
    server.play(fails(429, retry_after_ms=1), says("Hi."), fails(400))
    client = shop.session.meter(server.client(format))
    ask(client, format)
    with pytest.raises(API_ERRORS):
        ask(client, format)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        with pytest.raises(API_ERRORS):
            ask(client.with_options(base_url=url, max_retries=0), format)
    assert shop.spent() == USUAL_COST[format]


@pytest.mark.parametrize("step", [HANG_UP, fails(504), says("Hi.", usage=None), Raw("<html>")])
def test_the_worst_case_stays_when_usage_is_never_known(shop, server, format, step):
    server.play(step)
    with contextlib.suppress(*API_ERRORS, ValueError):
        ask(shop.session.meter(server.client(format, max_retries=0)), format)
    assert USUAL_COST[format] < shop.spent() < Decimal("0.01")


def test_a_stream_that_breaks_off_or_is_dropped_keeps_its_worst_case(shop, server, format):
    server.play(says("A long answer.", keep_events=3), says("A long answer."))
    client = shop.session.meter(server.client(format))
    list(ask(client, format, stream=True))
    worst = shop.spent()
    ask(client, format, stream=True).close()
    assert USUAL_COST[format] < worst == shop.spent() / 2


def test_a_cancelled_request_is_settled(shop, server):
    arrived, finish = threading.Event(), threading.Event()
    server.play(lambda _: (arrived.set(), finish.wait(60), HANG_UP)[-1])

    async def main():
        client = shop.session.meter(server.client(is_async=True))
        task = asyncio.create_task(ask(client, "anthropic"))
        await asyncio.to_thread(arrived.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    finish.set()
    assert USUAL_COST["anthropic"] < shop.spent() < Decimal("0.01")


@pytest.mark.slow
def test_compressed_streams_are_read(shop, server, format):
    server.play(says("臺北市", gzip=True))
    assert "臺北市" in str(stream_helper(shop.session.meter(server.client(format)), format))
    assert shop.spent() == USUAL_COST[format]


def test_the_usage_chunk_reaches_only_those_who_asked(shop, server):
    client = shop.session.meter(server.client("openai"))
    assert all(chunk.choices for chunk in ask(client, "openai", stream=True))
    *_, last = ask(client, "openai", stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens == 100
    assert shop.spent() == 2 * USUAL_COST["openai"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_caller_that_stops_at_the_finish_pays_only_the_real_cost(shop, line_end):
    asked = {"stream_options": {"include_usage": True}}
    events = events_of(body_of(says("臺北市 is sunny."), "openai"), "openai", asked)
    sent = "".join(map(frame, events)).replace("\n", line_end).encode()

    def byte_by_byte(_):
        pieces = (bytes([byte]) for byte in sent)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=pieces)

    http = httpx2.Client(transport=httpx2.MockTransport(byte_by_byte), trust_env=False)
    client = shop.session.meter(openai.OpenAI(api_key="k", base_url=LOCAL, http_client=http))
    text = ""
    with ask(client, "openai", stream=True) as stream:
        for chunk in stream:
            if chunk.choices[0].finish_reason:
                break
            text += chunk.choices[0].delta.content or ""
    assert (text, shop.spent()) == ("臺北市 is sunny.", USUAL_COST["openai"])


def test_openai_with_the_older_http_library(shop, server):
    client = shop.session.meter(server.client("openai", http_client=httpx.Client()))
    ask(client, "openai")
    list(ask(client, "openai", stream=True))
    assert shop.spent() == 2 * USUAL_COST["openai"]


def test_a_missing_output_limit_is_set_only_under_a_cap(open_shop, server):
    def sent(model, **policy):
        client = open_shop(**policy).session.meter(server.client("openai"))
        client.chat.completions.create(model=model, messages=HELLO)
        return {key: n for key, n in server.requests[-1].items() if key.startswith("max_")}

    assert sent("gpt-4o") == {}
    assert sent("gpt-4o", cap=1) == {"max_completion_tokens": 16_384}
    assert 256 < sent("gpt-4o", cap="0.05")["max_completion_tokens"] < 5000
    assert sent("own", cap=1, prices={"own": {"input": 1, "output": 1}}) == {"max_tokens": 4096}
    assert sent("own", cap=1, prices={"own": {"input": 0, "output": 0}}) == {}


def test_an_unknown_price_stops_the_request_with_the_fix(shop, server, format):
    with pytest.raises(GatewayError, match=r"prices: \{own: \{input: 0, output: 0\}\}"):
        ask(shop.session.meter(server.client(format)), format, model="own")
    assert server.requests == []


def test_a_server_that_renames_the_model_is_priced_by_the_request(open_shop, server):
    shop = open_shop(cap=1, prices={"own": {"input": 1, "output": 5}})
    server.play(calls(ORDER, fields={"model": "weights.gguf"}))
    shop.session.handle(ask(shop.session.meter(server.client("openai")), "openai", model="own"))
    assert (len(shop.ran), shop.spent()) == (1, Decimal("0.0002"))


@pytest.mark.slow
def test_routes_that_cannot_be_metered_are_refused_under_a_cap(shop, open_shop, server):
    server.play(Raw({"input_tokens": 5}))
    claude, gpt = (shop.session.meter(server.client(sdk)) for sdk in ("anthropic", "openai"))
    for request in (
        lambda: claude.messages.batches.create(requests=[]),
        lambda: gpt.images.generate(prompt="A cat"),
        lambda: gpt.post("/brand/new", cast_to=object, body={}),
        lambda: gpt.copy().responses.connect()._prepare_url(),
        lambda: gpt.realtime.connect(model="gpt-realtime")._prepare_url(),
    ):
        with pytest.raises(GatewayError, match="can't be metered"):
            request()
    assert server.requests == []
    assert claude.messages.count_tokens(model="any", messages=HELLO).input_tokens == 5
    open_shop().session.meter(gpt).images.generate(prompt="A cat")
    assert shop.spent() == 0


def test_embeddings_are_charged(shop, server):
    usage = {"prompt_tokens": 1000, "total_tokens": 1000}
    server.play(Raw({"data": [{"embedding": [0.5]}], "usage": usage}))
    client = shop.session.meter(server.client("openai"))
    client.embeddings.create(model="text-embedding-3-small", input="Hello")
    assert shop.spent() == Decimal("0.00002")


def test_a_final_answer_ends_the_turn_but_a_side_request_does_not(open_shop, server, format):
    shop = open_shop(limits={"steps": 2})
    client, tools = shop.session.meter(server.client(format)), shop.session.tools(format)
    server.play(calls(ORDER), says("Done."), calls(ORDER), says("A summary."), calls(ORDER))
    shop.session.handle(ask(client, format, tools=tools))
    ask(client, format, tools=tools)
    shop.session.handle(ask(client, format, tools=tools))
    ask(client, format)
    with pytest.raises(LimitReached):
        shop.session.handle(ask(client, format, tools=tools))


def test_only_sdk_clients_can_be_metered(shop):
    with pytest.raises(TypeError, match="anthropic or openai"):
        shop.session.meter(object())


def test_a_request_that_only_fills_the_cache_goes_as_it_is(shop, server):
    ask(shop.session.meter(server.client()), "anthropic", max_tokens=0)
    assert server.requests[0]["max_tokens"] == 0


def test_a_background_response_is_charged_once_at_its_worst_case(shop, server):
    done = body_of(calls(ORDER, fields={"background": True}), "openai-responses")
    server.play(Raw(done | {"status": "queued", "usage": None, "output": []}), Raw(done))
    client = shop.session.meter(server.client("openai"))
    queued = ask(client, "openai-responses", background=True)
    worst = shop.spent()
    shop.session.handle(client.responses.retrieve(queued.id))
    assert len(shop.ran) == 1 and shop.spent() == worst > USUAL_COST["openai"]


def test_the_tool_runner_is_metered_though_the_server_holds_its_history(shop, server):
    @anthropic.beta_tool
    def get_order(order_id: str) -> str:
        """Look an order up."""
        return "shipped"

    server.play(calls(ORDER), says("Done."))
    client = shop.session.meter(server.client())
    client.beta.messages.tool_runner(**body("anthropic"), tools=[get_order]).until_done()
    assert shop.spent() == 2 * USUAL_COST["anthropic"]


def mock_http(format):
    """Answers in this process, whatever the address."""

    def answer(request):
        if request.url.path.endswith("/token"):
            token = {"access_token": "t", "token_type": "Bearer", "expires_in": 3600}
            return httpx2.Response(200, json=token)
        return httpx2.Response(200, json=body_of(says("Hi."), format))

    return httpx2.Client(transport=httpx2.MockTransport(answer), trust_env=False)


X509 = {"type": "x509", "identity_provider_id": "p", "service_account_id": "s"}


@pytest.mark.parametrize(
    ("format", "kind", "options"),
    [
        (
            "openai",
            openai.AzureOpenAI,
            {"azure_endpoint": LOCAL, "api_key": "k", "api_version": "1"},
        ),
        (
            "openai",
            openai.OpenAI,
            {"workload_identity": X509, "base_url": "https://127.0.0.1:9/v1"},
        ),
        (
            "anthropic",
            anthropic.AnthropicVertex,
            {"base_url": LOCAL, "region": "r", "project_id": "p", "access_token": "t"},
        ),
    ],
)
def test_other_kinds_of_client(shop, format, kind, options):
    original = kind(http_client=mock_http(format), **options)
    ask(shop.session.meter(original).with_options(timeout=9), format)
    ask(original, format)
    assert shop.spent() == USUAL_COST[format]


def test_text_beyond_the_listed_window_is_reserved_in_full(server, open_shop):
    client = open_shop(cap=1).session.meter(server.client())
    with pytest.raises(LimitReached):
        ask(client, "anthropic", [{"role": "user", "content": "a " * 600_000}])
    assert server.requests == []


def test_a_summary_of_a_history_with_calls_does_not_end_the_turn(server, open_shop):
    session = open_shop(limits={"steps": 2}).session
    client = session.meter(server.client())
    history = [*HELLO, *session.handle(body_of(calls(("add_note", {"text": "a"})), "anthropic"))]
    ask(client, "anthropic", history)
    with pytest.raises(LimitReached, match="2 steps"):
        session.handle(body_of(calls(("add_note", {"text": "b"})), "anthropic"))
