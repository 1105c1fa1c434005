"""A model client that reserves before each request and charges after it.

Every helper of both SDKs ends in one `send` of the client's HTTP client, once for each attempt,
so that is where the meter sits.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from gateway.adapters import versions
from gateway.adapters.billing import Account, Bill
from gateway.adapters.prices import unmeterable
from gateway.adapters.tap import apart, tapped
from gateway.runtime.threads import in_thread

if TYPE_CHECKING:
    from gateway.runtime.session import RuntimeSession

Client = TypeVar("Client")

_SDK_ERRORS = {"anthropic": "AnthropicError", "openai": "OpenAIError"}
_NEVER_SENT = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"}
)
# A proxy gave up, while the model behind it may have gone on.
_MAY_BE_BILLED = frozenset({502, 504, 520, 524})


def meter(conversation: RuntimeSession, client: Client) -> Client:
    """A copy of `client` that charges to this conversation, and no longer to any other."""
    return charging(Account(conversation), client)


def sdk_of(client: Any) -> str | None:
    """`anthropic` or `openai`, if `client` is a client of that SDK."""
    packages = (kind.__module__.partition(".")[0] for kind in client.__class__.__mro__)
    sdk = next((package for package in packages if package in _SDK_ERRORS), None)
    return sdk if hasattr(client, "with_options") else None


def account_of(client: Any) -> Account | None:
    """What a metered client charges to."""
    http = getattr(client, "_client", None)
    return http._account if isinstance(http, _Metered) else None


def is_async(client: Any) -> bool:
    return inspect.iscoroutinefunction(client._client.send)


def charging(account: Account, client: Client, **options: Any) -> Client:
    sdk = sdk_of(client)
    if sdk is None:
        raise TypeError(
            "Only a client of the anthropic or openai package can be metered, such as "
            f"`anthropic.Anthropic()`, but this is a {type(client).__name__}."
        )
    versions.require(sdk)
    if not hasattr(getattr(client, "_client", None), "send"):
        raise versions.misfit(sdk, "its HTTP client is not where it was")
    kind: Any = client.__class__
    copy = kind.copy(client, **options)
    http = copy._client._http if isinstance(copy._client, _Metered) else copy._client
    carrier = _carrier(sdk)
    request = functools.partial(kind.request, copy)

    def send(*arguments: Any, **keywords: Any) -> Any:
        with _unwrapping(carrier):
            return request(*arguments, **keywords)

    async def asend(*arguments: Any, **keywords: Any) -> Any:
        with _unwrapping(carrier):
            return await request(*arguments, **keywords)

    if is_async(copy):
        copy._client, copy.request = _AsyncMetered(http, account, sdk), asend
    else:
        copy._client, copy.request = _SyncMetered(http, account, sdk), send
    # A copy is metered afresh, since it may be given another HTTP client.
    copy.copy = copy.with_options = functools.partial(charging, account, copy)
    if sdk == "openai":
        if identity := getattr(copy, "_workload_identity_auth", None):
            identity._http_client = copy._client  # X.509 requests leave through its reference
        if account.conversation.models.capped:
            copy.websocket_base_url = _closed_address()
    result: Client = copy
    return result


@functools.cache
def _carrier(sdk: str) -> type[Exception]:
    """An SDK takes any error in `send` for a network fault and retries, unless it is its own."""
    return type("Refused", (getattr(sys.modules[sdk], _SDK_ERRORS[sdk]),), {})


@contextlib.contextmanager
def _unwrapping(carrier: type[Exception]) -> Iterator[None]:
    try:
        yield
    except carrier as error:
        raise error.args[0] from None


@functools.cache
def _closed_address() -> Any:
    """WebSockets bypass `send`, but each asks the client for this address first."""
    import httpx2

    class Closed(httpx2.URL):
        def __init__(self) -> None:
            pass

        @property
        def _uri_reference(self) -> Any:  # type: ignore[override]
            raise unmeterable("a WebSocket connection")

        def __repr__(self) -> str:
            return "<no WebSockets under a model budget>"

    return Closed()


class _Metered:
    """Stands in for an HTTP client, whose connections and settings it shares."""

    def __init__(self, http: Any, account: Account, sdk: str) -> None:
        self._http = http
        self._account = account
        self._sdk = sdk

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._http.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._http, name)

    def request(self, *_: Any, **__: Any) -> NoReturn:
        """No supported SDK sends this way, which would pass the meter."""
        raise _carrier(self._sdk)(versions.misfit(self._sdk, "it sends in a new way"))

    post = stream = request

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _carrier(self._sdk)(error) from None


class _SyncMetered(_Metered):
    def send(self, request: Any, **options: Any) -> Any:
        return self._exchange(functools.partial(self._http.send, **options), request)

    def _transport_for_url(self, url: Any) -> Any:
        send = self._http._transport_for_url(url).handle_request
        return SimpleNamespace(handle_request=functools.partial(self._exchange, send))

    def _exchange(self, send: Callable[[Any], Any], request: Any) -> Any:
        with self._refusing():
            if bill := self._account.bill(request):
                request = bill.reserve()
        if bill is None:
            return send(request)
        try:
            response = send(request)
            if _is_stream(response):
                return tapped(response, bill)
            if _is_document(response):
                with contextlib.closing(response):
                    response.read()
        except BaseException as error:
            _fail(bill, error)
            raise
        _conclude(bill, response)
        return response


class _AsyncMetered(_Metered):
    async def send(self, request: Any, **options: Any) -> Any:
        return await self._exchange(functools.partial(self._http.send, **options), request)

    def _transport_for_url(self, url: Any) -> Any:
        send = self._http._transport_for_url(url).handle_async_request
        return SimpleNamespace(handle_async_request=functools.partial(self._exchange, send))

    async def _exchange(self, send: Callable[[Any], Any], request: Any) -> Any:
        with self._refusing():
            bill = self._account.bill(request)
        if bill is None:
            return await send(request)
        try:
            with self._refusing():
                request = await in_thread(lambda _: bill.reserve())
        except BaseException:
            if bill.open:  # cancelled while the reservation was being made
                apart(bill.release)
            raise
        try:
            response = await send(request)
            if _is_stream(response):
                return tapped(response, bill)
            if _is_document(response):
                async with contextlib.aclosing(response):
                    await response.aread()
        except BaseException as error:
            await in_thread(functools.partial(_fail, bill, error))
            raise
        await in_thread(lambda _: _conclude(bill, response))
        return response


def _is_stream(response: Any) -> bool:
    return bool(response.is_success and "text/event-stream" in _content_type(response))


def _is_document(response: Any) -> bool:
    # Bedrock streams in a binary format, which is passed on unread.
    return bool(response.is_success and "eventstream" not in _content_type(response))


def _content_type(response: Any) -> str:
    return str(response.headers.get("content-type", "")).lower()


def _fail(bill: Bill, error: BaseException, *_: object) -> None:
    if any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__):
        bill.release()
    else:
        bill.forfeit()


def _conclude(bill: Bill, response: Any) -> None:
    if _is_document(response):
        with contextlib.suppress(ValueError, RecursionError):
            bill.settle(json.loads(response.content))
    elif response.is_success:
        bill.received(None)
    elif response.status_code not in _MAY_BE_BILLED:
        bill.release()
    bill.forfeit()
