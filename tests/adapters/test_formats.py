import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.adapters import formats
from gateway.adapters.prices import fingerprint
from gateway.adapters.wire import plain
from gateway.core.identity import Identity
from gateway.core.types import Result
from tests.adapters.loopback import FORMATS, body_of, calls, events_of, history_fault, says

ORDER = ("get_order", {"order_id": "A7"})


def read(body):
    wire, data = formats.recognise(body)
    return wire.read(data)


def answered(body):
    wire, data = formats.recognise(body)
    reply = wire.read(data)
    results = [Result(call.id, "tool", "ok", "fine") for call in reply.turn.calls]
    return reply.echo + wire.answer(reply, results)


def assembled(format, events):
    assembler = formats.named(format).assembler()
    text = "".join(assembler.add(plain(event)) for event in events if event != "[DONE]")
    return assembler.response(), text


@pytest.mark.parametrize(
    ("stop", "state"),
    [
        ("tool_use", "calls"),
        ("pause_turn", "paused"),
        ("compaction", "paused"),
        ("end_turn", "final"),
        ("stop_sequence", "final"),
        ("max_tokens", "cut_short"),
        ("model_context_window_exceeded", "cut_short"),
        ("server_timeout", "cut_short"),
        (None, "cut_short"),
        ("refusal", "refused"),
        ("something_new", "refused"),
    ],
)
def test_anthropic_stop_reasons(stop, state):
    turn = read(body_of(calls(ORDER, fields={"stop_reason": stop}), "anthropic")).turn
    assert (turn.state, len(turn.calls)) == (state, 1)


@pytest.mark.parametrize(
    ("finish", "state"),
    [
        ("tool_calls", "calls"),
        ("stop", "calls"),
        ("length", "cut_short"),
        (None, "cut_short"),
        ("content_filter", "refused"),
        ("something_new", "refused"),
    ],
)
def test_chat_finish_reasons(finish, state):
    body = body_of(calls(ORDER), "openai")
    body["choices"][0]["finish_reason"] = finish
    assert read(body).turn.state == state


@pytest.mark.parametrize(
    ("status", "reason", "state"),
    [
        ("completed", None, "calls"),
        ("incomplete", "max_output_tokens", "cut_short"),
        ("incomplete", "steered", "cut_short"),
        ("incomplete", "content_filter", "refused"),
        ("in_progress", None, "cut_short"),
        ("failed", None, "refused"),
        ("cancelled", None, "refused"),
    ],
)
def test_responses_statuses(status, reason, state):
    fields = {"status": status, "incomplete_details": reason and {"reason": reason}}
    turn = read(body_of(calls(ORDER, fields=fields), "openai-responses")).turn
    assert (turn.state, turn.stop) == (state, reason or status)


def test_a_refusal_in_words_is_a_refusal():
    chat = body_of(says(""), "openai")
    chat["choices"][0]["message"]["refusal"] = "No."
    message = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    for body in (chat, body_of(says("", fields={"output": [message]}), "openai-responses")):
        assert (read(body).turn.state, read(body).turn.text) == ("refused", "No.")


def test_a_reply_that_broke_its_schema_is_dropped():
    reply = calls(ORDER, text="{", fields={"stop_reason": "schema_enforcement_failed"})
    assert answered(body_of(reply, "anthropic")) == []


def test_an_empty_anthropic_turn_is_not_echoed():
    empty = says("", fields={"content": [{"type": "text", "text": ""}]})
    assert answered(body_of(empty, "anthropic")) == []


def test_a_namespaced_call_is_not_the_plain_tool():
    message = body_of(calls(ORDER), "anthropic")
    message["content"][0]["toolset_name"] = "browser"
    response = body_of(calls(ORDER), "openai-responses")
    response["output"][0]["namespace"] = "browser"
    for body in (message, response):
        assert read(body).turn.calls[0].name == "browser.get_order"
    assert answered(message)[1]["content"][0]["toolset_name"] == "browser"


def test_custom_calls_get_their_own_kind_of_answer():
    item = {"type": "custom_tool_call", "call_id": "c1", "name": "sql", "input": "select 1"}
    assert answered(body_of(says("", fields={"output": [item]}), "openai-responses")) == [
        item,
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "fine"},
    ]


def test_chat_echo_keeps_what_compatible_servers_need_back():
    body = body_of(calls((*ORDER, "c1")), "openai")
    message = body["choices"][0]["message"]
    message["reasoning_content"] = "Hmm."
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "sig"}}
    assert answered(body)[0] == message


def test_broken_arguments_are_echoed_in_a_form_that_servers_accept():
    reply = read(body_of(calls(("refund", '{"amount": 9')), "openai"))
    assert reply.turn.calls[0].args == '{"amount": 9'
    echoed = reply.echo[0]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(echoed) == {"invalid_json": '{"amount": 9'}


def test_truncated_streamed_arguments_never_become_a_plausible_part():
    events = events_of(body_of(calls(("refund", '{"amount": 90')), "anthropic"), "anthropic")
    assert read(assembled("anthropic", events)[0]).turn.calls[0].args == '{"amount": 90'


def test_streamed_calls_that_share_an_index_stay_apart():
    events = events_of(body_of(calls(ORDER, ("add_note", {})), "openai"), "openai")
    for event in events[:-1]:
        for part in event["choices"][0]["delta"].get("tool_calls", ()):
            part["index"] = 0
    turn = read(assembled("openai", events)[0]).turn
    assert [(call.name, json.loads(call.args)) for call in turn.calls] == [ORDER, ("add_note", {})]


def test_a_stream_that_ends_early_is_never_a_turn_to_run(format):
    events = events_of(body_of(calls(ORDER, text="One moment."), format), format)
    ending = {"anthropic": 2, "openai": 2, "openai-responses": 1}[format]
    for kept in range(len(events) - ending + 1):
        assert read(assembled(format, events[:kept])[0]).turn.state == "cut_short"


@pytest.mark.parametrize("wrong", [None, "text", [], {}, {"choices": []}, {"error": "busy"}])
def test_what_is_not_a_response_is_named(wrong):
    with pytest.raises(TypeError, match="Expected a whole Anthropic message"):
        formats.recognise(wrong)


any_text = st.text(st.characters(), max_size=8) | st.sampled_from(["\ud800", "\0", "臺北"])
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=6,
)
any_id = st.sampled_from([None, "", " ", "a", "a", "b", 7, "\ud800", ["a"]])


@pytest.mark.slow
@given(st.sampled_from(FORMATS), st.lists(st.tuples(any_json, any_json, any_id), max_size=4))
def test_any_calls_give_a_history_that_can_be_sent(format, asked):
    body = body_of(calls(*asked), format)
    before = json.dumps(body)
    messages = answered(body)
    assert history_fault(messages) is None
    json.dumps(messages, ensure_ascii=False, allow_nan=False).encode()
    assert len(read(body).turn.calls) == len(asked)
    assert messages == answered(json.loads(before))
    assert json.dumps(body) == before


arguments = st.dictionaries(st.text(max_size=5), st.text(max_size=9) | st.none(), max_size=3)


@pytest.mark.slow
@given(
    st.sampled_from(FORMATS),
    st.text(max_size=30),
    st.lists(st.tuples(st.just("tool"), arguments), max_size=3),
)
def test_a_stream_reads_as_the_whole_response_does(format, text, asked):
    body = body_of(calls(*asked, text=text), format)
    events = events_of(body, format, {"stream_options": {"include_usage": True}})
    streamed, heard = assembled(format, events)
    wire = formats.named(format)
    assert heard == text
    assert read(streamed) == read(body)
    who = Identity("s", "s", None, frozenset(), {})
    marks = {fingerprint(who, read(b), wire.usage(plain(b))) for b in (body, streamed)}
    assert len(marks) == 1
