"""What a response cost, by the policy's prices or else those of genai-prices."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from gateway.adapters.wire import Json, Reply, Usage, arguments_object, digest, text_of
from gateway.base.errors import GatewayError
from gateway.base.text import shorten, visible
from gateway.core.identity import Identity
from gateway.runtime.messages import ModelUse

_DATE = re.compile(r"[-@](\d{8}|\d{4}-\d{2}-\d{2})$")
# Inference that is kept in one region costs more. genai-prices has that only for Bedrock.
_REGIONAL = Decimal("1.1")
# Regional endpoints, and the models that cost more there: from GPT-5.4 and Claude 4.5 on.
_REGIONAL_MODELS = {
    r"https://\w+\.api\.openai\.com/": r"gpt-(5\.[4-9]|[6-9])",
    r"https://([\w-]+-aiplatform|aiplatform\.\w+\.rep)\.googleapis\.com/": (
        r"claude-[a-z]+-(4[-.][5-9]|[5-9])"
    ),
}


class UnknownPrice(GatewayError):
    def __str__(self) -> str:
        name = visible(shorten(self.args[0], 200))
        key = name if re.fullmatch(r"[A-Za-z][\w.-]*", name) else json.dumps(name)
        return (
            f"A budget caps model spend, but the price of `{name}` is not known. State it in the "
            "policy, in US dollars per million tokens; for a free model, "
            f"`prices: {{{key}: {{input: 0, output: 0}}}}`."
        )


def unmeterable(what: str) -> GatewayError:
    return GatewayError(
        f"The cost of {what} can't be metered, and a budget caps model spend. "
        "Send it with a client that is not metered."
    )


@dataclass(frozen=True)
class Tariff:
    """One model's prices."""

    listing: Any  # a genai_prices ModelInfo
    listed: bool  # by genai-prices, not by the policy
    regional: bool = False

    @property
    def window(self) -> int | None:
        """The most tokens that the model can read, if known."""
        size: int | None = self.listing.context_window
        return size

    @property
    def free(self) -> bool:
        return not self.listed and not any(vars(self.listing.prices).values())

    def cost(self, counts: Mapping[str, int], context: Mapping[str, str]) -> Decimal:
        from genai_prices import Usage as Counts

        prices = self.listing.get_prices(datetime.now(UTC), dict(context))
        used = {"input_tokens": 0, "output_tokens": 0} | {k: n for k, n in counts.items() if n}
        try:
            total: Decimal = prices.calc_price(Counts(**used))["total_price"]
        except ValueError:
            # Providers don't say how much of the cached input was audio: give no discount.
            undivided = {key: n for key, n in used.items() if not key.startswith("cache_")}
            total = prices.calc_price(Counts(**undivided))["total_price"]
        if self.listed and (self.regional or context.get("inference_geo") == "us"):
            return total * _REGIONAL
        return total


@dataclass(frozen=True)
class PriceList:
    stated: Mapping[str, Any]  # the policy's `prices`
    url: str | None = None  # where the request goes: hosts price the same model differently

    def find(self, *names: str) -> Tariff | None:
        """Find the tariff of a model that has these names. The policy's prices come first."""
        from genai_prices.types import ClauseEquals, ModelInfo

        listing = next(filter(None, map(self._listing, names)), None)
        for name in (*names, *(_DATE.sub("", name) for name in names)):
            if name in self.stated:
                own = ModelInfo(
                    id=name,
                    match=ClauseEquals(name),
                    context_window=listing and listing.context_window,
                    prices=_model_price(self.stated[name]),
                )
                return Tariff(own, listed=False)
        if listing is None:
            return None
        regional = any(
            re.match(endpoint, self.url or "") and re.match(models, listing.id)
            for endpoint, models in _REGIONAL_MODELS.items()
        )
        return Tariff(listing, listed=True, regional=regional)

    def require(self, name: str) -> Tariff:
        if tariff := self.find(name):
            return tariff
        raise UnknownPrice(name)

    def require_usage(self, name: str) -> None:
        """Refuse a response with no usage, unless its model is free or has no price, as a fake."""
        if (tariff := self.find(name)) and not tariff.free:
            raise GatewayError(
                f"A budget caps model spend, but a response of `{visible(shorten(name, 200))}` "
                "reports no usage. Send requests through `session.meter(client)`, or have the "
                "model's client report usage, also when it streams."
            )

    def _listing(self, name: str) -> Any:
        from genai_prices.data_snapshot import get_snapshot

        # Look by the host, then by the name. OpenAI's embedding models need their provider named.
        for provider, url in ((None, self.url), (None, None), ("openai", None)):
            with contextlib.suppress(LookupError):
                listing = get_snapshot().find_provider_model(name[:200], None, provider, url)[1]
                # Some models are listed without a price, which does not make them free.
                if any(p is not None for p in vars(listing.get_prices(datetime.now(UTC))).values()):
                    return listing
        return None

    def use(
        self, response: Json, parts: Sequence[Usage], fingerprint: str, asked_for: str = ""
    ) -> ModelUse:
        """Return what the response used. `asked_for` is the name of the model in the request."""
        model = text_of(response.get("model")) or asked_for or "unknown"
        tokens: Counter[str] = Counter()
        cost = Decimal(0) if parts else None
        for part in parts:
            tokens.update(part.counts)
            names = (part.model or model, asked_for)
            # A second model that served a part is not priced as the one that was asked for.
            other = part.model not in (None, model) and self.find(names[0])
            tariff = other or self.find(*filter(None, names))
            if tariff and cost is not None:
                cost += tariff.cost(part.counts, part.context)
            else:
                cost = None
        return ModelUse(model, fingerprint, cost, dict(+tokens))


def _model_price(price: Any) -> Any:
    from genai_prices.types import ModelPrice

    return ModelPrice(
        input_mtok=price.input,
        output_mtok=price.output,
        cache_read_mtok=price.cache_read,
        cache_write_mtok=price.input if price.cache_write is None else price.cache_write,
        cache_write_1h_mtok=price.cache_write_1h,
    )


def fingerprint(who: Identity, reply: Reply, parts: Sequence[Usage]) -> str:
    """Name a response, whether it is on the wire, in an SDK's object or built from a stream.

    Local servers reuse ids, so the content and the usage count too. A cache may serve one response
    to several users, and each of them is charged.
    """
    turn = reply.turn
    # Streams and SDKs differ on what is left of a call that was cut off.
    calls = turn.calls if turn.state == "calls" else ()
    return digest(
        turn.id,
        turn.text,
        [(call.id, call.name, arguments_object(call.args)) for call in calls],
        [sum(p.counts.get(key, 0) for p in parts) for key in ("input_tokens", "output_tokens")],
        *who.user_fields().items(),
    )
