import asyncio
import json

import pytest
from pydantic import BaseModel

from gateway import LimitReached, OutputError, Pending
from gateway.runtime import backoff
from tests.adapters.asking import USUAL_COST
from tests.adapters.loopback import HANG_UP, MODELS, Raw, body_of, calls, fails, history_fault, says

ORDER = ("get_order", {"order_id": "A7"})
NOTE = ("add_note", {"text": "hi"})
CLAUDE = MODELS["anthropic"]


@pytest.fixture(params=["sync", "async"])
def run(request, server, format, model):
    def run(shop, prompt="Where is A7?", **options):
        options |= {"model": model, "format": format}
        if request.param == "sync":
            return shop.session.run(server.client(format), prompt, **options)

        async def main():
            async with server.client(format, is_async=True) as client:
                return await shop.session.arun(client, prompt, **options)

        return asyncio.run(main())

    return run


@pytest.fixture
def pauses(monkeypatch):
    """What each retry would have waited."""
    asked, real = [], backoff.wait

    def recorded(retry_after):
        return lambda state: asked.append(real(retry_after)(state)) or 0

    monkeypatch.setattr(backoff, "wait", recorded)
    return asked


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_run_to_its_answer(run, shop, server, format, stream):
    asked = (ORDER, ("refund", {"amount": 5000}), ("nope", {}), ("refund", {"amount": "x"}))
    server.play(calls(*asked, text="Looking. "), says("It is in 臺北市."))
    heard = []
    done = run(shop, system="Be brief.", stream=stream, on_text=heard.append, metadata={"a": "b"})
    assert (done.text, done.state) == ("It is in 臺北市.", "final")
    assert [result.status for result in done.results] == ["ok", "denied", "denied", "invalid"]
    assert "".join(heard) == "Looking. It is in 臺北市." and (len(heard) > 2) == stream
    assert done.cost == shop.spent() == 2 * USUAL_COST[format]
    for request in server.requests:
        assert json.dumps(request).count("Be brief.") == 1
        assert (len(request["tools"]), request["metadata"]) == (3, {"a": "b"})

    history = json.loads(json.dumps(done.messages))
    later = run(shop, "Thanks.", messages=history)
    assert history == done.messages == later.messages[:-2]
    assert (later.results, later.cost) == ([], USUAL_COST[format])


@pytest.mark.slow
def test_a_denied_call_repeated_for_ever_stops_and_is_paid_for(run, shop, server, format):
    server.play(calls(("refund", {"amount": 5000})))
    with pytest.raises(LimitReached) as raised:
        run(shop)
    error = raised.value
    assert (error.limit, len(server.requests), len(error.results)) == ("repeats", 3, 3)
    assert error.messages[0]["role"] == "user" and history_fault(error.messages) is None
    assert error.cost == shop.spent() == 3 * USUAL_COST[format]
    server.play(says("Sorry."))
    assert run(shop, "Stop that.", messages=error.messages).text == "Sorry."


@pytest.mark.slow
def test_the_budget_stops_a_run_before_it_is_passed(run, open_shop, server):
    shop = open_shop(cap="0.05")
    server.play(lambda _: calls(("get_order", {"order_id": str(len(shop.ran))}), usage=(900, 250)))
    with pytest.raises(LimitReached) as raised:
        run(shop)
    assert raised.value.limit == "budgets.model_usd"
    assert history_fault(raised.value.messages) is None
    assert len(raised.value.results) == len(server.requests) > 3
    assert shop.spent() <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cut_short", "refused"])
def test_an_unfinished_turn_ends_the_run_and_runs_nothing(run, shop, server, ending):
    server.play(calls(NOTE, ending=ending))
    done = run(shop, stream=True)
    assert (done.state, shop.ran, history_fault(done.messages)) == (ending, [], None)


@pytest.mark.slow
def test_a_stream_that_breaks_off_runs_nothing(run, shop, server, format):
    server.play(calls(NOTE, keep_events=-1 if format == "openai-responses" else -3))
    assert (run(shop, stream=True).state, shop.ran) == ("cut_short", [])


@pytest.mark.slow
def test_a_server_that_cannot_stream_is_understood(run, shop, server, format):
    server.play(Raw(body_of(says("Whole."), format)))
    assert run(shop, stream=True).text == "Whole."


def test_a_paused_turn_is_sent_back_within_the_step_limit(open_shop, server):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "x"}}
    paused = says("", fields={"content": [search], "stop_reason": "pause_turn"})
    session = open_shop(limits={"steps": 3}).session
    server.play(paused, says("Found."), paused)
    assert session.run(server.client(), "Search.", model=CLAUDE).stop == "end_turn"
    assert server.requests[1]["messages"][1:] == [{"role": "assistant", "content": [search]}]
    with pytest.raises(LimitReached, match="3 steps"):
        session.run(server.client(), "Search.", model=CLAUDE)


@pytest.mark.slow
def test_a_parked_run_goes_on_later(run, open_shop, server):
    shop = open_shop(approver=None)
    server.play(calls(NOTE, ("refund", {"amount": 5})), says("Refunded."))
    with pytest.raises(Pending) as raised:
        run(shop, wait=False)
    pending = raised.value
    shop.gateway.approvals.approve(pending.ids[0])
    done = run(shop, None, messages=pending.messages + shop.session.handle(pending.response))
    assert (done.text, shop.ran) == ("Refunded.", [("add_note", "hi"), ("refund", 5)])


@pytest.mark.slow
def test_transient_failures_are_retried_by_one_layer(run, shop, server, pauses):
    server.play(fails(429, retry_after=2), HANG_UP, says("Hi."), fails(529))
    assert run(shop).text == "Hi."
    assert 2 <= pauses[0] < 3
    with pytest.raises(Exception, match="529"):
        run(shop)
    assert len(server.requests) == 3 + 3


@pytest.mark.parametrize(
    "step", [fails(403), fails(429, retry_after=3600), fails(500, x_should_retry="false")]
)
def test_lasting_failures_are_not_retried_and_lose_nothing(run, shop, server, step):
    server.play(calls(NOTE), step)
    with pytest.raises(Exception, match=str(step.status)) as raised:
        run(shop)
    assert len(server.requests) == 2
    assert (len(raised.value.messages), len(raised.value.results)) == (3, 1)


def test_an_error_in_a_stream_is_retried_unless_text_was_shown(shop, server, pauses):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
    early, late = (says("Hello there", keep_events=n, last_event=overloaded) for n in (0, 3))
    server.play(early, says("Hi."), late)
    heard = []
    shop.session.run(server.client(), "Hi", model=CLAUDE, on_text=heard.append)
    assert shop.spent() == USUAL_COST["anthropic"]
    with pytest.raises(Exception, match="Busy"):
        shop.session.run(server.client(), "Hi", model=CLAUDE, on_text=heard.append)
    assert heard == ["Hi.", "Hello"]


def test_an_interrupted_turn_has_a_result_for_every_call(open_shop, server, format, model):
    shop = open_shop()

    def interrupt():
        raise KeyboardInterrupt

    shop.on_note = interrupt
    server.play(calls(ORDER, ("refund", {"amount": 5000}), ("nope", {}), NOTE, ORDER))
    with pytest.raises(KeyboardInterrupt) as raised:
        shop.session.run(server.client(format), "Go", model=model, format=format)
    statuses = [result.status for result in raised.value.results]
    assert statuses == ["ok", "denied", "denied", "unknown", "denied"]
    assert history_fault(raised.value.messages) is None


def test_a_metered_client_is_not_charged_twice(shop, server):
    done = shop.session.run(shop.session.meter(server.client()), "Hi", model=CLAUDE)
    assert done.cost == shop.spent() == USUAL_COST["anthropic"]


def test_the_cost_of_an_unpriced_model_is_none(open_shop, server):
    assert open_shop().session.run(server.client("openai"), "Hi", model="own").cost is None


def test_only_the_default_output_limit_gives_way_to_the_budget(open_shop, server):
    session = open_shop(cap="0.02").session
    session.run(server.client(), "Hi", model=CLAUDE)
    assert server.requests[0]["max_tokens"] < 4000
    with pytest.raises(LimitReached):
        session.run(server.client(), "Hi", model=CLAUDE, max_tokens=8000)


class Whereabouts(BaseModel):
    city: str
    days: int


@pytest.mark.slow
def test_structured_output(run, shop, server):
    server.play(calls(ORDER), says('{"city": "臺北市", "days": 2}'))
    assert run(shop, output=Whereabouts).output == Whereabouts(city="臺北市", days=2)
    assert '"json_schema"' in json.dumps(server.requests[0])


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (says('{"city": "a", "days": 2}', ending="cut_short"), "cut short"),
        (says("No.", ending="refused"), "gave no Whereabouts"),
        (says('{"city": "a"}'), "days: Field required"),
        (says("In Taipei."), "Invalid JSON"),
    ],
)
def test_structured_output_that_fails_says_why(shop, server, format, model, reply, complaint):
    server.play(reply)
    with pytest.raises(OutputError, match=complaint) as raised:
        shop.session.run(server.client(format), "?", model=model, format=format, output=Whereabouts)
    assert raised.value.text == reply.text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prompt": None}, "a prompt"),
        ({"prompt": " "}, "empty"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "messages="),
        ({"format": "openai"}, "does not speak"),
        ({"output": dict}, "BaseModel"),
        ({"previous_response_id": "r"}, "keeps the history"),
        ({"client": object()}, "session.handle"),
    ],
)
def test_misuse_names_the_fix(shop, server, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        shop.session.run(**{"client": server.client(), "prompt": "Hi", "model": CLAUDE, **options})


def test_the_wrong_kind_of_client_names_the_other_method(shop, server):
    with pytest.raises(TypeError, match=r"session\.arun"):
        shop.session.run(server.client(is_async=True), "Hi", model=CLAUDE)
    with pytest.raises(TypeError, match=r"session\.run"):
        asyncio.run(shop.session.arun(server.client(), "Hi", model=CLAUDE))


def test_the_default_output_limit_leaves_room_for_thinking(shop, server):
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    shop.session.run(server.client(), "Hi", model=CLAUDE, thinking=thinking)
    assert server.requests[0]["max_tokens"] > 10_000
