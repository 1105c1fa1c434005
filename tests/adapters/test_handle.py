import asyncio
import json

import pytest

from gateway import Gateway, GatewayError, LimitReached, Pending, Tool
from tests.adapters.asking import HELLO, USUAL_COST, ask
from tests.adapters.loopback import body_of, calls, history_fault, says

ORDER = ("get_order", {"order_id": "A7"})
NOTE = ("add_note", {"text": "hi"})


def test_a_hand_written_loop(shop, server, format):
    server.play(calls(ORDER, ("refund", {"amount": 5000}), ("nope", {}), NOTE), says("Done."))
    client, messages = server.client(format), list(HELLO)
    for _ in range(2):
        response = ask(client, format, messages, tools=shop.session.tools(format))
        messages += shop.session.handle(response)
    assert shop.ran == [("get_order", "A7"), ("add_note", "hi")]
    assert "臺北市" in json.dumps(server.requests[1], ensure_ascii=False)
    assert "Done." in json.dumps(messages[-1])
    assert shop.spent() == 2 * USUAL_COST[format]


def test_anthropic_results_are_one_message_that_flags_failures(shop):
    reply = calls((*ORDER, "a"), ("refund", {"amount": 5000}, "b"))
    _, results = shop.session.handle(body_of(reply, "anthropic"))
    flags = [(block["tool_use_id"], block.get("is_error")) for block in results["content"]]
    assert (results["role"], flags) == ("user", [("a", None), ("b", True)])


@pytest.mark.filterwarnings("error")
def test_the_whole_assistant_turn_is_echoed(shop, server):
    content = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "sig"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": None}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        {"type": "new_kind", "payload": {"a": 1}},
        {"type": "tool_use", "id": "t1", "name": "get_order", "input": {"order_id": "A7"}},
    ]
    server.play(calls(fields={"content": content}))
    echo, _ = shop.session.handle(ask(server.client(), "anthropic"))
    assert echo == {"role": "assistant", "content": content}


def test_a_turn_in_any_form_runs_and_is_charged_once(shop, server, format):
    server.play(calls(("add_note", {"text": "a"}, None), ("add_note", {"text": "b"}, None)))
    response = ask(server.client(format), format)
    dumped = response.model_dump(warnings=False)
    forms = [response, dumped, json.loads(json.dumps(dumped)), response.to_dict(warnings=False)]
    first, *others = [shop.session.handle(form) for form in forms]
    assert others == [first] * 3
    assert history_fault(first) is None
    assert shop.ran == [("add_note", "a"), ("add_note", "b")]
    assert shop.spent() == USUAL_COST[format]


def test_reused_ids_are_neither_replayed_nor_free(shop, format):
    for tokens in (100, 100):
        shop.session.handle(body_of(calls((*NOTE, "call_0"), usage=(tokens, 20)), format))
    assert len(shop.ran) == 2
    for text in ("One.", "Two."):
        shop.session.handle(body_of(says(text, fields={"id": "same"}), format))
    assert shop.spent() == 4 * USUAL_COST[format]


@pytest.mark.parametrize("ending", ["cut_short", "refused"])
def test_an_unfinished_turn_runs_nothing_yet_answers_every_call(shop, format, ending):
    messages = shop.session.handle(body_of(calls(NOTE, ending=ending), format))
    assert shop.ran == []
    assert len(messages) == 2 and history_fault(messages) is None


def test_hostile_arguments_get_an_answer_that_the_sdk_can_send(shop, server, format):
    deep = json.loads("[" * 400 + "]" * 400)
    asked = [("add_note", {"text": value}) for value in ("\ud800", float("nan"), deep)]
    server.play(calls(*asked), says("Sorry."))
    client = server.client(format)
    ask(client, format, HELLO + shop.session.handle(ask(client, format)))
    assert shop.ran == []
    assert len(server.requests) == 2


def test_the_step_limit_carries_the_answered_turn(open_shop, format):
    shop = open_shop(limits={"steps": 1})
    with pytest.raises(LimitReached) as raised:
        shop.session.handle(body_of(calls(ORDER), format))
    assert raised.value.limit == "steps"
    assert len(raised.value.messages) == 2 and history_fault(raised.value.messages) is None


def test_an_overrun_is_charged_and_stops_the_loop(shop, format):
    with pytest.raises(LimitReached) as raised:
        shop.session.handle(body_of(calls(ORDER, usage=(2_000_000, 0)), format))
    assert raised.value.limit == "budgets.model_usd"
    assert len(raised.value.messages) == 2 and history_fault(raised.value.messages) is None


def test_an_unknown_price_under_a_cap_gives_the_fix(open_shop):
    response = body_of(calls(NOTE), "openai", "qwen3:8b")
    shop = open_shop(cap=1)
    with pytest.raises(GatewayError, match=r'prices: \{"qwen3:8b": \{input: 0, output: 0\}\}'):
        shop.session.handle(response)
    assert shop.ran == []
    for shop in (open_shop(), open_shop(cap=1, prices={"qwen3:8b": {"input": 0, "output": 0}})):
        assert len(shop.session.handle(response)) == 2


def test_a_parked_turn_goes_on_when_handed_in_again(shop, open_shop, format):
    shop = open_shop(approver=None)
    response = body_of(calls(NOTE, ("refund", {"amount": 5})), format)
    with pytest.raises(Pending) as raised:
        shop.session.handle(response, wait=False)
    shop.gateway.approvals.approve(raised.value.ids[0])
    messages = asyncio.run(shop.session.ahandle(raised.value.response))
    assert shop.ran == [("add_note", "hi"), ("refund", 5)]
    assert history_fault(messages) is None


def test_definitions_keep_extra_keys_only_for_their_own_provider():
    schema = {"type": "object", "properties": {"q": {"type": "string"}}}
    cache = {"cache_control": {"type": "ephemeral"}}
    tool = Tool({"name": "find", "description": "Find.", "input_schema": schema, **cache}, dict)
    tools = {"find": {"effect": "read", "sandbox": "none"}}
    with Gateway({"version": 1, "name": "t", "tools": tools}, tools=[tool]) as gateway:
        offered = gateway.session().tools
        (anthropic,), (chat,) = offered("anthropic"), offered("openai")
        function = {"name": "find", "description": "Find.", "parameters": anthropic["input_schema"]}
        assert anthropic.items() >= cache.items()
        assert chat == {"type": "function", "function": function}
        assert offered("openai-responses") == [{"type": "function", "strict": False, **function}]
        with pytest.raises(ValueError, match="Did you mean `anthropic`"):
            offered("antropic")


def test_a_success_a_denial_an_unknown_tool_and_an_interrupt_get_four_results(shop, format):
    def interrupt():
        raise KeyboardInterrupt

    shop.on_note = interrupt
    asked = [("get_order", {"order_id": "A7"}), ("refund", {"amount": 5000}), ("nope", {})]
    with pytest.raises(KeyboardInterrupt) as stop:
        shop.session.handle(body_of(calls(*asked, ("add_note", {})), format))
    assert [result.status for result in stop.value.results] == ["ok", "denied", "denied", "unknown"]
    assert history_fault(stop.value.messages) is None


def test_a_metered_response_needs_no_price_in_another_gateway(server, open_shop):
    options = {"cap": 1, "prices": {"mine": {"input": 1, "output": 1}}}
    server.play(calls(ORDER, fields={"model": "/models/mine.gguf"}))
    response = ask(
        open_shop(**options).session.meter(server.client("openai")), "openai", model="mine"
    )
    other = open_shop(**options)
    other.session.handle(response)
    assert other.ran == [("get_order", "A7")]


def test_under_a_cap_a_priced_response_with_no_usage_runs_nothing(open_shop, server):
    server.play(calls(("add_note", {}), usage=None))
    response, shop = ask(server.client("openai"), "openai"), open_shop(cap=1)
    with pytest.raises(GatewayError, match="reports no usage"):
        shop.session.handle(response)
    assert shop.ran == []
    free = {"gpt-4o": {"input": 0, "output": 0}}
    for other in (open_shop(), open_shop(cap=1, prices=free)):
        other.session.handle(ask(server.client("openai"), "openai"))
        assert other.ran == [("add_note", "")]
