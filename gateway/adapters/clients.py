"""Model clients for the command line, and their errors in one line each."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from gateway.adapters.formats import FORMATS, NotAReply
from gateway.adapters.meter import sdk_of
from gateway.adapters.wire import member, text_of
from gateway.base.errors import GatewayError, needs_extra
from gateway.base.text import shorten, suggest

DEFAULT_MODELS = {"anthropic": "claude-sonnet-5", "openai": "gpt-5.4-mini"}
_PROVIDERS_OWN = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com"}
_NO_KEY = "none"  # the SDKs insist on a key, though a local server needs none


@dataclass(frozen=True)
class Connection:
    client: Any
    format: str
    model: str


def connect(provider: str | None, model: str | None, base_url: str | None) -> Connection:
    """Raises GatewayError, with the fix, if the options or the environment give no client."""
    if provider is None and model is None and base_url:
        raise GatewayError("Name the server's model with --model.")
    format = provider or _likely_provider(model)
    if format not in FORMATS:
        raise GatewayError(
            f"`{format}` is not a provider. {suggest(format, FORMATS)} "
            "For Ollama or llama.cpp, use `openai` with --base-url."
        )
    sdk = format.partition("-")[0]
    url = base_url or os.environ.get(f"{sdk.upper()}_BASE_URL") or None
    if url and not _is_web_address(url):
        raise GatewayError("The base URL must look like http://127.0.0.1:8080/v1.")
    key = os.environ.get(_key_name(sdk), "").strip() or None
    if url and not _is_keys_server(sdk, url):
        key = _NO_KEY
    if key and not (key.isascii() and key.isprintable()):
        raise GatewayError(f"{_key_name(sdk)} holds characters that no key has. Copy it again.")
    client = _anthropic(key, url) if sdk == "anthropic" else _openai(key, url)
    if client is None:
        raise GatewayError(f"Set {_key_name(sdk)}, or give a local server with --base-url.")
    return Connection(client, format, model or DEFAULT_MODELS[sdk])


def _likely_provider(model: str | None) -> str:
    if model:
        return "anthropic" if model.lower().startswith("claude") else "openai"
    only_openai = os.environ.get("OPENAI_API_KEY") and not os.environ.get("ANTHROPIC_API_KEY")
    return "openai" if only_openai else "anthropic"


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _is_keys_server(sdk: str, url: str) -> bool:
    """A key goes only to the server in the BASE_URL variable, or else to its provider."""
    home = os.environ.get(f"{sdk.upper()}_BASE_URL") or _PROVIDERS_OWN[sdk]
    return _is_web_address(home) and _origin(home) == _origin(url)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _key_name(sdk: str) -> str:
    return f"{sdk.upper()}_API_KEY"


def _anthropic(key: str | None, url: str | None) -> Any:
    import anthropic

    if url:
        url = url.rstrip("/").removesuffix("/v1")  # this SDK adds /v1 itself
        key = key or (None if os.environ.get("ANTHROPIC_AUTH_TOKEN") else _NO_KEY)
    try:
        client = anthropic.Anthropic(api_key=key, base_url=url)
    except anthropic.AnthropicError as error:
        raise GatewayError(str(error)) from None
    return client if client.api_key or client.auth_token or client.credentials else None


def _openai(key: str | None, url: str | None) -> Any:
    if not key and not url:
        return None
    try:
        import openai
    except ImportError:
        raise GatewayError(f"This provider {needs_extra('openai')}.") from None
    return openai.OpenAI(api_key=key or _NO_KEY, base_url=url)


def explain(error: Exception, client: Any) -> str | None:
    """Describe a failed model request in one line. Returns None for any other error."""
    sdk = str(sdk_of(client))
    server = client.base_url.copy_with(username=None, password=None, query=None)
    if isinstance(error, NotAReply):
        return f"{server} sent {error.found}, not a model's reply. Check --base-url and --provider."
    if type(error).__module__.partition(".")[0] not in (sdk, "httpx2", "json"):
        return None
    status = getattr(error, "status_code", None)
    if status in (401, 403) and client.api_key == _NO_KEY:
        return (
            f"{server} needs a key (HTTP {status}), and none was sent. Set {_key_name(sdk)} to its "
            f"key, and {sdk.upper()}_BASE_URL to its URL."
        )
    if status in (401, 403):
        # The server's own message may quote the key.
        return f"{server} refused the key (HTTP {status}). Check {_key_name(sdk)}."
    if "Timeout" in type(error).__name__:
        return f"{server} did not answer in time."
    if "Connection" in type(error).__name__:
        return f"Can't reach {server}. Check that the server is running, and --base-url."
    body = getattr(error, "body", None)
    said = member(body, "error").get("message") or (isinstance(body, dict) and body.get("message"))
    detail = shorten(" ".join((text_of(said) or str(error)).split()), 300)
    if status in (None, 200):
        return f"The reply from {server} broke off: {detail}"
    hint = " Check --model and --base-url, which for `openai` ends in /v1." if status == 404 else ""
    return f"{server} answered HTTP {status}: {detail}{hint}"
