"""The account of one model request: reserved before it is sent, settled once after."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from gateway.adapters import anthropic_messages, formats, hosted, openai_chat
from gateway.adapters.prices import PriceList, UnknownPrice, fingerprint, unmeterable
from gateway.adapters.wire import Json, Reply, Usage, member, plain, text_of
from gateway.adapters.worst_case import OUTPUT_LIMITS, WorstCase, output_limit
from gateway.base import diagnostics
from gateway.base.errors import LimitReached
from gateway.base.running import running_call
from gateway.runtime.messages import Turn
from gateway.runtime.model_spend import Reservation
from gateway.runtime.session import RuntimeSession
from gateway.store.log import new_id

_SHORTEST_REPLY = 256
_REMEMBERED = 10_000
# genai-prices lists no output limits, and a limit above the model's own is an error.
_LONG_REPLY, _SHORT_REPLY = 16_384, 4_096
_WRITES_LONG_REPLIES = re.compile(r"gpt-(4o(?!-2024-05)|4\.\d|[5-9])|o\d|claude")


class Recent(dict[Hashable, int]):
    """Keeps the newest entries. Any thread may change it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def add(self, key: Hashable, value: int = 0) -> None:
        with self._lock:
            self[key] = value
            if len(self) > _REMEMBERED:
                del self[next(iter(self))]

    def adjust(self, key: Hashable, change: int) -> int:
        """Change a count, which stays at zero or above. Returns the count as it was."""
        with self._lock:
            before = self.get(key, 0)
            self.add(key, max(before + change, 0))
            return before


# A cache may serve one response id to many users, so every key here names its policy and user.
_metered = Recent()  # ids of responses, for frameworks that report their usage again
_unclaimed = Recent()  # the token counts of those responses, for frameworks that report no id
_prepaid = Recent()  # ids of background responses, charged at their worst case before they ended
_sizes = Recent()  # in tokens, of stored responses and reasoning that a request may name by id


def _id_key(session: RuntimeSession, id: str | None) -> Hashable:
    runtime, who = session.runtime, session.identity
    return str(runtime.store.place), runtime.name, who.tenant, who.user, id


def _size_key(session: RuntimeSession, counts: Mapping[str, int]) -> Hashable:
    sizes = (counts.get("input_tokens", 0), counts.get("output_tokens", 0))
    return _id_key(session, session.identity.root), sizes


def is_sub_agent(session: RuntimeSession) -> bool:
    """Whether this code runs inside one of the session's own calls."""
    outer = running_call.get(None)
    return outer is not None and outer.session == session.identity.session


def was_metered(session: RuntimeSession, id: str | None, counts: Mapping[str, int]) -> bool:
    """LangChain drops a streamed response's id. Such a response is known by its size, once."""
    same_size = _unclaimed.adjust(_size_key(session, counts), -1) > 0
    return _id_key(session, id) in _metered if id else same_size


def charge_response(
    session: RuntimeSession, response: Json, reply: Reply | None, parts: Sequence[Usage]
) -> LimitReached | None:
    """Charge a response after the fact. Returns the error to raise if a budget is used up."""
    models, prices = session.models, PriceList(session.models.prices)
    mark = fingerprint(session.identity, reply, parts) if reply else new_id()
    if reply and _id_key(session, reply.turn.id) in _prepaid:
        return None
    use = prices.use(response, parts, mark)
    if use.cost is None and models.capped and not models.is_charged(mark):
        if parts:
            raise UnknownPrice(use.model)
        prices.require_usage(use.model)
        warning = (
            f"A response of `{use.model:.200}` has no `usage`, so it can't count towards the model "
            "budget. Send requests through `session.meter(client)`."
        )
        session.runtime.loader.warn_once([warning])
    return models.charge(use) if parts else None


@dataclass
class Account:
    """What one metered client charges to."""

    session: RuntimeSession
    may_shorten: bool = False  # the limit on output in requests is not the user's own
    cost: Decimal | None = Decimal(0)  # so far; None once some cost is not known
    # For a framework, which ends the user's turns itself: each reply, or None if it went unread.
    replies: list[Turn | None] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, cost: Decimal | None) -> None:
        with self._lock:
            self.cost = None if cost is None or self.cost is None else self.cost + cost

    def bill(self, request: Any) -> Bill | None:
        """Return a bill for an HTTP request, if the provider charges for the request."""
        method, path = request.method, request.url.path
        if route := formats.billed_route(method, path):
            return Bill(self, route, request)
        if not formats.is_free(method, path) and self.session.models.capped:
            raise unmeterable(f"`POST {path}`")
        return None


class Bill:
    def __init__(self, account: Account, route: formats.Route, request: Any) -> None:
        self.route = route
        self.hides_usage = False  # usage was asked for by the meter, not by the caller
        self._account, self._session = account, account.session
        self._models, self.store = account.session.models, account.session.runtime.store
        self._request = request
        self._prices = PriceList(self._models.prices, str(request.url.copy_with(query=None)))
        self._model = ""
        self._offers_tools = False
        self._reserved: Decimal | None = None
        self._reservations: list[Reservation] = []  # whoever pops the reservation settles it

    @property
    def open(self) -> bool:
        return bool(self._reservations)

    def reserve(self) -> Any:
        """Reserve the worst case. Returns the request to send, with a limit on its output."""
        request = self._request
        body = json.loads(request.content)
        hosted.check_request(self._session, body)
        # A server that holds the history holds the tools too.
        held = member(body, "thread").get("previous_message_id")
        self._offers_tools = bool(held or hosted.offered(body))
        hosted.note_history(
            self._session,
            body.get("messages") or body.get("input"),
            unseen=bool(held or body.get("previous_response_id")),
            is_side_request=not self._offers_tools,
        )
        self._model = text_of(body.get("model")) or formats.model_in(request.url.path) or "unknown"
        # A signature covers the body, so a signed request must go as it is.
        signed = request.headers.get("authorization", "").startswith("AWS4")
        changes: Json = {}
        options = member(body, "stream_options")
        silent = body.get("stream") and not options.get("include_usage")
        if silent and self.route.wire is openai_chat and not signed:
            changes["stream_options"] = {**options, "include_usage": True}
            self.hides_usage = True
        advice = ""
        if self._models.capped:
            worst = WorstCase(body, self._model, self._prices, self._stored_size)
            # Anthropic takes 0 to mean "only fill the cache"; elsewhere it may mean no limit.
            mute = self.route.wire is anthropic_messages and body.get("max_tokens") == 0
            limit = output_limit(body) if self.route.writes and not mute else 0
            thinks = member(body, "thinking").get("budget_tokens")  # the limit must exceed this
            unset = limit is None or (self._account.may_shorten and not thinks)
            if unset and self.route.limit_key and not signed and not worst.tariff.free:
                limit = self._affordable(worst, limit)
                keys = [name for name in OUTPUT_LIMITS if body.get(name) is not None]
                changes |= dict.fromkeys(keys or [self._limit_key(self.route.limit_key)], limit)
            self._reserved, advice = worst.cost(limit), worst.advice
        try:
            self._reservations.append(
                self._models.reserve(self._model, self._reserved or Decimal(0))
            )
        except LimitReached as error:
            raise LimitReached(f"{error} {advice}".strip(), error.limit) from None
        return _with_body(request, body | changes) if changes else request

    def _stored_size(self, id: str) -> int | None:
        return _sizes.get(_id_key(self._session, id))

    def _affordable(self, worst: WorstCase, wanted: int | None) -> int:
        if wanted is None:
            wanted = _LONG_REPLY if _WRITES_LONG_REPLIES.match(self._model) else _SHORT_REPLY
        left = self._models.left()
        while left is not None and wanted > _SHORTEST_REPLY and worst.cost(wanted) > left:
            wanted = max(wanted * 3 // 4, _SHORTEST_REPLY)
        return wanted

    def _limit_key(self, usual: str) -> str:
        # OpenAI's newer models refuse `max_tokens`, and other servers ignore its successor.
        at_openai = re.search(r"(openai|azure)\.com$", self._request.url.host)
        theirs = at_openai or re.match(r"gpt-\d|o\d", self._model)
        chat = self.route.wire is openai_chat and self.route.converses
        return "max_completion_tokens" if chat and theirs else usual

    def release(self) -> None:
        """Charge nothing, because the provider has certainly not billed the request."""
        for reservation in self._take():
            self._models.release(reservation)

    def forfeit(self) -> None:
        """Charge the worst case, because the real cost will never be known."""
        for reservation in self._take():
            self._account.add(self._reserved)
            self._models.settle(reservation, None)

    def break_off(self, response: Json) -> None:
        """Settle a stream that ended early, with only this part of a response."""
        try:
            self.received(replace(self.route.wire.read(response).turn, state="cut_short"))
        finally:
            self.forfeit()

    def received(self, turn: Turn | None) -> None:
        """Remember the reply, so that a framework does not charge it again."""
        if turn and turn.id:
            _metered.add(_id_key(self._session, turn.id))
        if self._account.replies is not None:
            self._account.replies.append(turn)

    def settle(self, response: Any) -> None:
        """Charge what a whole response used."""
        try:
            self._settle(plain(response))
        except Exception as error:
            message = "A model's response could not be priced: {error}"
            diagnostics.warning("response_not_priced", message, error=repr(error))
        finally:
            self.forfeit()

    def _settle(self, response: Json) -> None:
        wire, session = self.route.wire, self._session
        hosted.note_response(session, response)
        reply, parts = wire.read(response), wire.usage(response)
        mark = fingerprint(session.identity, reply, [] if self.hides_usage else parts)
        use = self._prices.use(response, parts, mark, self._model)
        for reservation in self._take():
            self._account.add(self._reserved if use.cost is None else use.cost)
            self._models.settle(reservation, use)
        self.received(reply.turn)
        # LangChain reads only a stream's last usage, in which some servers leave the input out.
        for counts in (use.tokens, {**use.tokens, "input_tokens": 0}):
            _unclaimed.adjust(_size_key(session, counts), 1)
        written = use.tokens.get("output_tokens", 0)
        if reply.turn.id and parts:
            _sizes.add(_id_key(session, reply.turn.id), use.tokens.get("input_tokens", 0) + written)
        elif reply.turn.id and response.get("background"):
            _prepaid.add(_id_key(session, reply.turn.id))
        for item in reply.echo:
            if item.get("type") == "reasoning" and parts:
                _sizes.add(_id_key(session, text_of(item.get("id"))), written)
        # A request that offers no tools, such as for a summary, ends no turn; nor does a sub-agent.
        final = self.route.converses and reply.turn.state == "final"
        ends_turn = final and self._offers_tools and self._account.replies is None
        if ends_turn and not is_sub_agent(session):
            session.new_turn()

    def _take(self) -> list[Reservation]:
        try:
            return [self._reservations.pop()]
        except IndexError:
            return []


def _with_body(request: Any, body: Json) -> Any:
    headers = request.headers.copy()
    headers.pop("content-length", None)
    return type(request)(
        request.method,
        request.url,
        headers=headers,
        content=json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(),
        extensions=request.extensions,
    )
