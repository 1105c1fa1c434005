from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import GatewayError
from gateway.adapters import formats
from gateway.adapters.prices import PriceList
from gateway.adapters.worst_case import WorstCase
from gateway.policy.model import Price

M = 1_000_000


def cost(format, model, usage, stated=None, url=None, **fields):
    response = {"model": model, "usage": usage, **fields}
    parts = formats.named(format).usage(response)
    return PriceList(stated or {}, url).use(response, parts, "").cost


def worst(model="claude-opus-5", output=1000, earlier=None, **body):
    body = {"messages": [{"role": "user", "content": "Hi"}], **body}
    return WorstCase(body, model, PriceList({}), (earlier or {}).get).cost(output)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_each_anthropic_token_class_is_priced_once():
    usage = {
        "input_tokens": M,
        "output_tokens": M,
        "cache_read_input_tokens": M,
        "cache_creation_input_tokens": 2 * M,
        "cache_creation": {"ephemeral_5m_input_tokens": M, "ephemeral_1h_input_tokens": M},
        "server_tool_use": {"web_search_requests": 3},
    }
    assert cost("anthropic", "claude-opus-5", usage) == Decimal("46.78")  # 5+25+.5+6.25+10+.03


def test_openai_details_are_parts_of_the_totals():
    usage = {
        "prompt_tokens": 2 * M,
        "completion_tokens": M,
        "prompt_tokens_details": {"cached_tokens": M},
        "completion_tokens_details": {"reasoning_tokens": M // 2},
    }
    assert cost("openai", "gpt-4o", usage) == Decimal("13.75")


def test_speed_region_and_tier_change_the_price():
    usage = {"input_tokens": M, "output_tokens": 0}
    assert cost("anthropic", "claude-opus-5", usage | {"speed": "fast"}) == 10
    assert cost("anthropic", "claude-opus-5", usage | {"inference_geo": "us"}) == Decimal("5.5")
    listed = PriceList({}).require("gpt-5").cost({"input_tokens": M}, {"service_tier": "priority"})
    assert cost("openai-responses", "gpt-5", usage, service_tier="priority") == listed


def test_compaction_and_advisors_are_added_at_their_own_prices():
    rounds = [
        {"type": "compaction", "input_tokens": M, "output_tokens": 0},
        {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": M},
        {"type": "message", "input_tokens": 0, "output_tokens": M},
    ]
    usage = {"input_tokens": 0, "output_tokens": M, "iterations": rounds}
    assert cost("anthropic", "claude-haiku-4-5", usage) == 1 + 5 + 5


def test_the_policy_price_wins_and_covers_dated_names():
    stated = {"gpt-4o": Price(input=1, output=2)}
    usage = {"prompt_tokens": M, "completion_tokens": M}
    assert cost("openai", "gpt-4o-2024-08-06", usage, stated) == 3


def test_an_unknown_model_has_no_price_rather_than_none_to_pay():
    assert cost("openai", "my-model", {"prompt_tokens": 5}) is None


def test_audio_with_cached_input_is_priced():
    details = {"cached_tokens": M, "audio_tokens": M}
    usage = {"prompt_tokens": M, "completion_tokens": 0, "prompt_tokens_details": details}
    assert cost("openai", "gpt-audio", usage) == 32


@pytest.mark.parametrize("nonsense", [-5, "many", None, float("nan"), float("inf"), [1]])
def test_nonsense_in_usage_never_refunds(nonsense):
    usage = {"prompt_tokens": nonsense, "completion_tokens": M}
    assert cost("openai", "gpt-4o", usage) == 10


@given(
    model=st.sampled_from(["claude-opus-5", "claude-sonnet-4-5", "claude-haiku-4-5"]),
    text=st.text(max_size=50),
    times=st.integers(1, 800),
    limit=st.integers(1, 64_000),
    life=st.sampled_from([None, "5m", "1h"]),
    speed=st.sampled_from(["standard", "fast"]),
)
def test_the_worst_case_covers_a_token_for_every_byte(model, text, times, limit, life, speed):
    block = {"type": "text", "text": text * times}
    size = len(block["text"].encode())
    usage = {"input_tokens": size, "output_tokens": limit, "speed": speed}
    if life:
        block["cache_control"] = {"type": "ephemeral", "ttl": life}
        usage |= {
            "input_tokens": 0,
            "cache_creation_input_tokens": size,
            "cache_creation": {f"ephemeral_{life}_input_tokens": size},
        }
    assert worst(model, limit, messages=user(block), speed=speed) >= cost("anthropic", model, usage)


def test_an_ordinary_request_leaves_a_dollar_usable():
    history = user({"type": "text", "text": "word " * 4000})
    assert worst(messages=history, output=4096, tools=[{"name": "t"}]) < Decimal("0.25")


def test_every_choice_and_prediction_counts():
    assert worst("gpt-4o", n=8) > 8 * Decimal("0.01")
    predicted = {"type": "content", "content": "x" * 10_000}
    assert worst("gpt-4o", prediction=predicted) > Decimal("0.11")


def test_without_a_limit_the_whole_window_may_be_written():
    assert worst("gpt-4o", output=None) >= Decimal("1.28")


def test_an_image_counts_by_its_ceiling_not_its_bytes():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 3 * M}}
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    for block in (image, linked):
        assert Decimal("0.05") < worst(messages=user(block)) < Decimal("0.1")


def test_arguments_that_imitate_an_image_count_as_text():
    call = {"type": "tool_use", "input": {"content": [{"type": "image", "data": "A" * 100_000}]}}
    assert worst(messages=user(call)) > Decimal("0.5")


def test_content_that_only_the_provider_has_counts_as_a_full_window():
    document = {"type": "document", "source": {"type": "file", "file_id": "f"}}
    assert worst(messages=user(document)) >= 5
    assert worst("gpt-4o", previous_response_id="r1") >= Decimal("0.32")
    assert worst("gpt-4o", previous_response_id="r1", earlier={"r1": 500}) < Decimal("0.03")


def test_hosted_tools_count_their_fees_and_rereading():
    def search(uses):
        tool = {"type": "web_search_20250305", "name": "web_search", "max_uses": uses}
        return worst("claude-sonnet-4-5", tools=[tool])

    assert worst("claude-sonnet-4-5") + Decimal("0.05") < search(1) < search(3) < 1


def test_fallbacks_and_advisors_count_at_their_own_prices():
    alone = worst("claude-haiku-4-5")
    assert worst("claude-haiku-4-5", fallbacks=[{"model": "claude-opus-5"}]) > 6 * alone
    advisor = {"type": "advisor_20260301", "model": "claude-opus-5", "max_uses": 1}
    assert worst("claude-haiku-4-5", tools=[advisor | {"max_tokens": 8000}]) > Decimal("0.2")


def test_a_tool_whose_cost_is_never_reported_is_refused():
    with pytest.raises(GatewayError, match="image_generation"):
        worst("gpt-5", tools=[{"type": "image_generation"}])


def test_reasoning_sent_back_by_id_counts_at_its_real_size():
    sent = [{"type": "reasoning", "id": "rs_1", "summary": []}]
    seen = worst("gpt-4o", input=sent, earlier={"rs_1": 100_000})
    assert worst("gpt-4o") + Decimal("0.04") < worst("gpt-4o", input=sent) < seen
    assert seen > Decimal("0.25")


@pytest.mark.parametrize(
    "host, model, factor",
    [
        ("eu.api.openai.com", "gpt-5.4-mini", "1.1"),
        ("us.api.openai.com", "gpt-6.1-sol", "1.1"),
        ("eu.api.openai.com", "gpt-5.2", "1"),
        ("eu.api.openai.com", "gpt-4o", "1"),
        ("api.openai.com", "gpt-5.5", "1"),
        ("us-east5-aiplatform.googleapis.com", "claude-sonnet-4-5@20250929", "1.1"),
        ("aiplatform.eu.rep.googleapis.com", "claude-opus-5", "1.1"),
        ("us-east5-aiplatform.googleapis.com", "claude-sonnet-4@20250514", "1"),
        ("aiplatform.googleapis.com", "claude-opus-5", "1"),
    ],
)
def test_a_regional_endpoint_costs_a_tenth_more_for_newer_models(host, model, factor):
    def price(url, stated=None):
        return PriceList(stated or {}, url).require(model).cost({"input_tokens": 1000}, {})

    assert price(f"https://{host}/v1/x") == price(None) * Decimal(factor)
    assert price(f"https://{host}/v1/x", {model: Price(input=1, output=1)}) == Decimal("0.001")


def test_a_workspace_may_keep_inference_in_the_us_unasked():
    assert worst() > worst(inference_geo="global") * Decimal("1.09")


@pytest.mark.parametrize("model", ["gpt-5.6-sol", "gpt-6-astra"])
def test_an_image_that_is_not_scaled_down_is_covered(model):
    largest = {"input_tokens": 36_001, "input_tokens_details": {"cache_write_tokens": 36_001}}
    image = user({"type": "input_image", "image_url": "https://example.com/a.png"})
    reserved = worst(model, 0, input=image, service_tier="default")
    assert reserved >= cost("openai-responses", model, largest)


@pytest.mark.parametrize(
    "item", [{"id": "msg_1"}, *user({"type": "input_audio", "file_id": "file_1"})]
)
def test_whatever_is_named_by_id_counts_as_a_full_window(item):
    assert worst("gpt-4o", input=[item]) >= Decimal("0.32")


def test_compaction_asked_for_in_the_input_is_a_further_pass():
    assert worst("gpt-4o", input=[{"type": "compaction_trigger"}]) > 2 * worst("gpt-4o")
