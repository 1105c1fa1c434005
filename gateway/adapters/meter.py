"""A model client that reserves before each request and charges after it.

Every helper of both SDKs ends in one `send` of the client's HTTP client, once for each attempt,
so that is where the meter sits.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

from gateway.adapters import versions
from gateway.adapters.billing import Account, Bill
from gateway.adapters.prices import unmeterable
from gateway.adapters.tap import tapped
from gateway.base.caller import Caller, async_caller, run_blocking
from gateway.runtime.messages import Turn
from gateway.runtime.session import RuntimeSession

Client = TypeVar("Client")

_SDK_ERRORS = {"anthropic": "AnthropicError", "openai": "OpenAIError"}
_NEVER_SENT = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"}
)
# A proxy gave up, while the model behind it may have gone on.
_MAY_BE_BILLED = frozenset({502, 504, 520, 524})


def sdk_of(client: Any) -> str | None:
    """Return `anthropic` or `openai`, if `client` is a client of that SDK."""
    packages = (kind.__module__.partition(".")[0] for kind in client.__class__.__mro__)
    sdk = next((package for package in packages if package in _SDK_ERRORS), None)
    return sdk if hasattr(client, "with_options") else None


def account_of(client: Any) -> Account | None:
    """Return what a metered client charges to."""
    http = getattr(client, "_client", None)
    return http._account if isinstance(http, _Metered) else None


def is_async(client: Any) -> bool:
    return inspect.iscoroutinefunction(client._client.send)


def charging(account: Account, client: Client, **options: Any) -> Client:
    """Return a copy of `client` that charges to this account, and to no other."""
    sdk = sdk_of(client)
    if sdk is None:
        raise TypeError(
            "Only a client of the anthropic or openai package can be metered, such as "
            f"`anthropic.Anthropic()`, but this is a {type(client).__name__}."
        )
    versions.require(sdk)
    if not hasattr(getattr(client, "_client", None), "send"):
        raise versions.incompatible(sdk, "its HTTP client is not where it was")
    kind: Any = client.__class__
    metered = kind.copy(client, **options)
    http = metered._client._http if isinstance(metered._client, _Metered) else metered._client
    carrier = _carrier(sdk)
    request = functools.partial(kind.request, metered)

    def send(*arguments: Any, **keywords: Any) -> Any:
        with _unwrapping(carrier):
            return request(*arguments, **keywords)

    async def asend(*arguments: Any, **keywords: Any) -> Any:
        with _unwrapping(carrier):
            return await request(*arguments, **keywords)

    metered.request = asend if is_async(metered) else send
    metered._client = _Metered(http, account, sdk, is_async(metered))
    # A copy is metered afresh, since it may be given another HTTP client.
    metered.copy = metered.with_options = functools.partial(charging, account, metered)
    if sdk == "openai":
        if identity := getattr(metered, "_workload_identity_auth", None):
            identity._http_client = metered._client  # X.509 requests leave through its reference
        if account.session.models.capped:
            metered.websocket_base_url = _closed_address()
    result: Client = metered
    return result


@functools.cache
def _carrier(sdk: str) -> type[Exception]:
    """Make an error class of the SDK's own, since the SDK retries on any other error in `send`."""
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

    def __init__(self, http: Any, account: Account, sdk: str, is_async: bool) -> None:
        self._http, self._account, self._sdk = http, account, sdk
        self._drive = self._exchange_async if is_async else self._exchange_blocking
        self._handler_name = "handle_async_request" if is_async else "handle_request"
        self.send = functools.partial(self._drive, lambda *sent, **how: http.send(*sent, **how))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._http.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._http, name)

    def request(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse to send past the meter. No supported SDK uses this method."""
        raise _carrier(self._sdk)(versions.incompatible(self._sdk, "it sends in a new way"))

    post = stream = request

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise _carrier(self._sdk)(error) from None

    def _transport_for_url(self, url: Any) -> Any:
        send = getattr(self._http._transport_for_url(url), self._handler_name)
        return SimpleNamespace(**{self._handler_name: functools.partial(self._drive, send)})

    def _exchange_blocking(self, send: Callable[..., Any], request: Any, **options: Any) -> Any:
        return run_blocking(self._exchange(functools.partial(send, **options), request, Caller()))

    async def _exchange_async(self, send: Callable[..., Any], request: Any, **options: Any) -> Any:
        with async_caller() as caller:
            return await self._exchange(functools.partial(send, **options), request, caller)

    async def _exchange(self, send: Callable[[Any], Any], request: Any, caller: Caller) -> Any:
        offload = functools.partial(self._account.session.runtime.store.offload, caller)
        with self._refusing():
            if bill := self._account.bill(request):
                request = await offload(bill.reserve)
        if bill is None:
            return await send(request) if caller.is_async else send(request)
        if caller.cancelled:  # while the reservation was being made
            await offload(bill.release)
            caller.raise_if_interrupted()
        try:
            response = await send(request) if caller.is_async else send(request)
            if _is_stream(response):
                return tapped(response, bill)
            if _is_document(response) and caller.is_async:
                async with contextlib.aclosing(response):
                    await response.aread()
            elif _is_document(response):
                with contextlib.closing(response):
                    response.read()
        except BaseException as error:
            never_sent = any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__)
            await offload(bill.release if never_sent else bill.forfeit)
            raise
        await offload(functools.partial(_settle, bill, response))
        return response


def _is_stream(response: Any) -> bool:
    return bool(response.is_success and "text/event-stream" in _content_type(response))


def _is_document(response: Any) -> bool:
    # Bedrock streams in a binary format, which is passed on unread.
    return bool(response.is_success and "eventstream" not in _content_type(response))


def _content_type(response: Any) -> str:
    return str(response.headers.get("content-type", "")).lower()


def _settle(bill: Bill, response: Any) -> None:
    if _is_document(response):
        with contextlib.suppress(ValueError, RecursionError):
            bill.settle(json.loads(response.content))
    elif response.is_success:
        bill.received(None)
    elif response.status_code not in _MAY_BE_BILLED:
        bill.release()
    bill.forfeit()


class Metering:
    """Meters one request of a framework. The wire shows what the framework leaves out."""

    def __init__(self, session: RuntimeSession) -> None:
        self._session = session
        self.replies: list[Turn | None] = []

    def with_clients(self, original: Any, *names: str) -> Any:
        """Return a copy with these clients metered, or the original if some client can't be."""
        clients = {name: getattr(original, name, None) for name in names}
        if not all(sdk_of(one) and not _is_patched(one) for one in clients.values()):
            return original
        return copy_with(original, **{name: self._client(one) for name, one in clients.items()})

    def _client(self, client: Any) -> Any:
        own = account_of(client)
        payer = own.session if own else self._session
        # Frameworks ask for a model's longest reply by default, which few budgets could reserve.
        return charging(Account(payer, may_shorten=True, replies=self.replies), client)


def copy_with(original: Any, **attributes: Any) -> Any:
    """Return a changed copy, since the original may serve other sessions too."""
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


def _is_patched(part: Any) -> bool:
    """Whether a tracer or a mock has patched the client. A metered copy would lose the patch."""
    ours = ("copy", "with_options", "request") if account_of(part) else ()
    for name, value in list(vars(part).items()):
        if inspect.isfunction(getattr(type(part), name, None)) and name not in ours:
            return True
        is_resource = ".resources." in type(value).__module__ and not name.startswith("_")
        if is_resource and _is_patched(value):
            return True
    return False
