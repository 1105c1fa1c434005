"""What OpenAI's two formats share."""

from __future__ import annotations

import re

from pydantic import BaseModel

from gateway.adapters.wire import Json, Usage, count, member, text_of


def usage(response: Json, sent: str, received: str, **fees: int) -> list[Usage]:
    """Usage from the totals named `sent` and `received`, whose details are parts of them."""
    totals = member(response, "usage")
    if sent not in totals and received not in totals:
        return []
    inputs, outputs = member(totals, f"{sent}_details"), member(totals, f"{received}_details")
    input_tokens = count(totals.get(sent))
    # Some compatible servers count reasoning only in the grand total.
    output_tokens = max(
        count(totals.get(received)), count(totals.get("total_tokens")) - input_tokens
    )
    cached = min(count(inputs.get("cached_tokens")), input_tokens)
    counts = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read_tokens": cached,
        "cache_write_tokens": min(count(inputs.get("cache_write_tokens")), input_tokens - cached),
        "input_audio_tokens": min(count(inputs.get("audio_tokens")), input_tokens),
        "output_audio_tokens": min(count(outputs.get("audio_tokens")), output_tokens),
    }
    tier = text_of(response.get("service_tier"))
    return [Usage(counts | fees, None, {"service_tier": tier} if tier else {})]


def strict_schema(output: type[BaseModel]) -> Json:
    from openai import pydantic_function_tool

    schema = pydantic_function_tool(output)["function"]["parameters"]
    name = re.sub(r"[^A-Za-z0-9_-]", "_", output.__name__)[:64]
    return {"name": name, "schema": dict(schema), "strict": True}
