"""The most that a request can cost, worked out from its body before it is sent."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from gateway.adapters.hosted import CLIENT_TOOLS, OWN_TOOLS, offered
from gateway.adapters.prices import PriceList, Tariff, unmeterable
from gateway.adapters.wire import Json, count, member, objects, text_of

StoredSize = Callable[[str], int | None]  # the tokens that a provider holds under an id, if known

_FRAME_TOKENS = 100  # a chat template's own words
_TOOL_PROMPT_TOKENS = 800  # what a provider adds to explain tools
_BUILT_IN_TOOL_TOKENS = 8_000  # the definition of a tool that is sent only by its name
_UNKNOWN_WINDOW = 1_050_000
# Providers scale a large image down or refuse it, so its tokens have a ceiling.
_IMAGE_TOKENS = {"image": 6_000} | dict.fromkeys(
    ("image_url", "input_image", "computer_screenshot"), 16_000
)
_DEARER_IMAGES = {
    re.compile("gpt-4o-mini"): 50_000,  # 8 tiles of 5,667, and 2,833
    re.compile(r"gpt-(5\.[6-9]|[6-9])"): 36_100,  # unscaled: 30,000 patches of 1.2
}
# Nothing in a request bounds what a hosted tool finds, or reasoning that another process saw.
# These are allowances.
_HOSTED_USES = 10
_HOSTED_RESULT_TOKENS = 15_000
_REASONING_TOKENS = 16_000
_FEES = {"web_search": "web_searches", "file_search": "storage_searches"}

_FILES = ("file", "input_file", "item_reference", "input_video", "video_url")
OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def output_limit(body: Json) -> int | None:
    """The request's own bound on a reply. Some servers take -1 to mean that there is none."""
    return max(count(body.get(key)) for key in OUTPUT_LIMITS) or None


def _size(root: Any) -> int:
    """A token stands for at least one byte, so bytes bound the tokens of any text."""
    return len(json.dumps(root, ensure_ascii=False).encode(errors="replace"))


class _Input:
    """What a request gives the model to read."""

    def __init__(self, body: Json, model: str) -> None:
        self.tokens = _FRAME_TOKENS + _size(body)
        self.unseen = False  # it refers to content of a size that only the provider knows
        self.audio = False
        self.compacts = bool(body.get("compaction"))
        self.compacts |= "compact" in str(body.get("context_management"))
        self.cache_lives: set[str] = set()
        self._model = model
        # Blocks are looked for only where the APIs put them: a call's arguments may imitate one.
        waiting = [body, *objects(body.get("input"))]
        while waiting:
            block = waiting.pop()
            self._note(block)
            for key in ("messages", "system", "tools", "content", "output", "source"):
                waiting += objects(block.get(key)) or objects([block.get(key)])

    def _note(self, block: Json) -> None:
        kind = text_of(block.get("type"))
        if cache := member(block, "cache_control"):
            self.cache_lives.add(text_of(cache.get("ttl")) or "5m")
        if kind in _IMAGE_TOKENS:
            dearer = (most for name, most in _DEARER_IMAGES.items() if name.search(self._model))
            self.tokens += next(dearer, _IMAGE_TOKENS[kind]) - _size(block)
        elif kind == "input_audio":
            self.audio = True
            self.unseen |= bool(block.get("file_id"))
        elif kind == "compaction_trigger":
            self.compacts = True
        elif kind == "document":
            self.unseen |= member(block, "source").get("type") not in ("text", "content")
        elif kind in _FILES or block.keys() == {"id"}:  # a reference need not say its type
            self.unseen = True


def _stored_reasoning(body: Json, earlier: StoredSize) -> int:
    """Reasoning is sent back as an id, and the provider reads it in full."""
    known = unknown = 0
    for item in objects(body.get("input")):
        if item.get("role") == "user":
            unknown = 0  # the reasoning of past turns is seldom read, and has no bound
        elif item.get("type") == "reasoning" and not item.get("encrypted_content"):
            size = earlier(text_of(item.get("id")))
            known += size or 0
            unknown += _REASONING_TOKENS * (size is None)
    return known + unknown


class WorstCase:
    def __init__(self, body: Json, model: str, prices: PriceList, earlier: StoredSize) -> None:
        self._body = body
        self._prices = prices
        self.tariff = prices.require(model)
        self._tools = offered(body)
        # A history may add the same tool many times.
        built_in = [*{str(t): t for t in self._tools if t.get("type") not in OWN_TOOLS}.values()]
        self._hosted = [t for t in built_in if not text_of(t["type"]).startswith(CLIENT_TOOLS)]
        if "web_search_options" in body:
            self._hosted.append({"type": "web_search", "max_uses": 1})
        if body.get("mcp_servers") and not self._hosted:
            self._hosted.append({"type": "mcp"})
        if any(tool["type"] == "image_generation" for tool in self._hosted):
            raise unmeterable("the `image_generation` tool")
        self._input = _Input(body, model)
        self._input.tokens += _TOOL_PROMPT_TOKENS * bool(self._tools)
        self._input.tokens += _BUILT_IN_TOOL_TOKENS * len(built_in)
        self._input.tokens += _stored_reasoning(body, earlier)
        previous = text_of(
            body.get("previous_response_id") or member(body, "thread").get("previous_message_id")
        )
        self._input.tokens += earlier(previous) or 0
        stored = body.get("conversation") or member(body, "prompt")
        if stored or (previous and earlier(previous) is None):
            self._input.unseen = True

    @property
    def advice(self) -> str:
        """How to make the worst case smaller."""
        if self._input.unseen:
            return "A file or stored conversation counts as a full context window."
        if self._hosted:
            return "Fewer `max_uses` or `max_tool_calls` for hosted tools would reserve less."
        return "A lower limit on output tokens, or a shorter history, would reserve less."

    def cost(self, output: int | None) -> Decimal:
        """Return the bound for a reply of at most `output` tokens. None means no limit."""
        total = self._on(self.tariff, output, self._body)
        fallbacks = self._body.get("fallbacks")
        if fallbacks == "default":
            total *= 2
        for other in objects(fallbacks):
            tariff = self._prices.require(text_of(other.get("model")))
            total += self._on(tariff, output_limit(other) or output, self._body | other)
        for tool in self._hosted:
            if text_of(tool["type"]).startswith("advisor"):
                tariff = self._prices.require(text_of(tool.get("model")))
                advice = output_limit(tool) or _HOSTED_RESULT_TOKENS
                read = self._input.tokens + (output or 0) + advice * self._uses(tool)
                total += self._uses(tool) * self._pass(tariff, read, advice, {})
        return total

    def _on(self, tariff: Tariff, output: int | None, body: Json) -> Decimal:
        window = tariff.window or _UNKNOWN_WINDOW
        reply = window if output is None else output
        # Predicted text that the model rejects is billed as output.
        predicted = _size(body["prediction"]) if body.get("prediction") else 0
        prompts = len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1
        replies = prompts * max(1, count(body.get("n")), count(body.get("best_of")))
        written = replies * (reply + predicted)
        read = max(window, self._input.tokens) if self._input.unseen else self._input.tokens

        total = Decimal(0)
        if self._input.compacts:
            total += self._pass(tariff, read, reply, body)
        # After each use of a hosted tool the model reads everything again, with the result.
        for tool in self._hosted:
            kind = text_of(tool["type"])
            fees = {fee: 1 for start, fee in _FEES.items() if kind.startswith(start)}
            found = count(tool.get("max_content_tokens")) or _HOSTED_RESULT_TOKENS
            if kind.startswith("tool_search"):
                found = 0  # tool search finds definitions, which are in the request
            for _ in range(self._uses(tool)):
                total += self._pass(tariff, read, 0, body) + tariff.cost(fees, {})
                read = min(read + found, max(read, window))
        return total + self._pass(tariff, read, written, body)

    def _uses(self, tool: Json) -> int:
        stated = count(tool.get("max_uses")) or count(self._body.get("max_tool_calls"))
        return min(stated or _HOSTED_USES, 100)

    def _pass(self, tariff: Tariff, read: int, written: int, body: Json) -> Decimal:
        """Price one pass of the model, with each token in its most expensive class."""
        lives = self._input.cache_lives
        classes: list[tuple[str, ...]] = [()]
        # Anthropic writes to its cache only when asked; others may do so unasked.
        if lives or "claude" not in tariff.listing.id:
            classes.append(("cache_write_tokens",))
        if "1h" in lives:
            classes.append(("cache_write_tokens", "cache_write_1h_tokens"))
        if self._input.audio:
            classes.append(("input_audio_tokens",))
        counts = {"input_tokens": read, "output_tokens": written}
        if body.get("audio"):
            counts["output_audio_tokens"] = written
        context = {key: text_of(body.get(key)) for key in ("speed", "inference_geo")}
        if "claude" in tariff.listing.id and not context["inference_geo"]:
            context["inference_geo"] = "us"  # which may be the workspace's default
        tier = text_of(body.get("service_tier")) or "auto"
        # With `auto`, a setting of the account picks the tier.
        tiers = ("default", "priority") if tier == "auto" else ("default", tier)
        return max(
            tariff.cost(counts | dict.fromkeys(names, read), context | {"service_tier": tier})
            for names in classes
            for tier in tiers
        )
