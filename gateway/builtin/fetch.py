"""The built-in tool fetch_url."""

import http.client
import io
import urllib.error
import urllib.parse
import urllib.request
from typing import Annotated

from pydantic import Field

from gateway.base.errors import ToolError
from gateway.builtin.disk import MAX_OUTPUT
from gateway.policy.library.inputs import quoted
from gateway.policy.library.urls import Url, parse_url

_MAX_REDIRECTS = 5
_MAX_START = 10_000_000
_SOCKET_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_TEXT_ENDINGS = ("json", "xml", "javascript", "yaml", "toml", "x-sh", "octet-stream")


def fetch_url(
    url: Annotated[str, Field(min_length=1, max_length=8192)],
    start: Annotated[int, Field(ge=0, le=_MAX_START)] = 0,
) -> str:
    """Get the text at an http or https URL. If it is cut short, the last line says how to go on.

    Args:
        url: The full URL.
        start: How many characters to skip.
    """
    # The opener has no redirect handler, so it can't reach a host that the rules did not see.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.addheaders = [("User-Agent", "tool-gateway")]
    for _ in range(_MAX_REDIRECTS + 1):
        place = _checked(url)
        with opener.open(_as_sent(url, place), timeout=_SOCKET_SECONDS) as response:
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return _text(response, url, start)
            # http.client reads header bytes as Latin-1.
            url = urllib.parse.urljoin(url, _escaped(response.headers["Location"], "latin-1"))
        if not _same_site(place, _checked(url)):
            raise ToolError(f"It redirects to another site. To follow, fetch {url[:2000]}")
    raise ToolError(f"It redirects more than {_MAX_REDIRECTS} times.")


def _checked(url: str) -> Url:
    try:
        place = parse_url(url)
    except ValueError as error:
        raise ToolError(str(error)) from None
    if place.scheme not in ("http", "https"):
        raise ToolError(f"{quoted(url)} is not an http or https URL.")
    if place.has_user:
        raise ToolError("The URL must not hold a user name or password before its host.")
    return place


def _as_sent(url: str, place: Url) -> str:
    """Rebuild the URL with the canonical host that the rules checked."""
    parts = urllib.parse.urlsplit(url)
    host = f"[{place.host}]" if ":" in place.host else place.host
    port = f":{parts.port}" if parts.port else ""
    target = (place.scheme, host + port, _escaped(parts.path), _escaped(parts.query), "")
    return urllib.parse.urlunsplit(target)


def _escaped(text: str, encoding: str = "utf-8") -> str:
    return urllib.parse.quote(text, safe="%/:?#[]@!$&'()*+,;=", encoding=encoding)


def _same_site(old: Url, new: Url) -> bool:
    upgrade = (old.scheme, old.port, new.scheme, new.port) == ("http", 80, "https", 443)
    return old == new or (old.host == new.host and upgrade)


def _text(response: http.client.HTTPResponse, url: str, start: int) -> str:
    status, headers = response.status, response.headers
    if status == 429 or status >= 500:
        # The gateway reads the status and Retry-After from this, and tries again.
        raise urllib.error.HTTPError(url, status, response.reason, headers, None)
    kind = headers.get_content_type()
    is_text = kind.startswith("text/") or kind.endswith(_TEXT_ENDINGS)
    if status >= 300:
        detail = response.read(2000).decode(errors="replace") if is_text else ""
        raise ToolError(f"The server answered {status} {response.reason}. {detail}".strip())
    if not is_text:
        raise ToolError(f"The answer is {quoted(kind)}, not text.")
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ToolError("The server compressed its answer, though asked not to.")
    charset = headers.get_content_charset("utf-8")
    try:
        body = io.TextIOWrapper(response, charset, "replace")
    except LookupError:
        raise ToolError(f"The answer is in an unknown character set, {quoted(charset)}.") from None
    body.read(start)
    text = body.read(MAX_OUTPUT + 1)
    body.detach()
    # Servers give this type to any file that they don't know, source code included.
    if kind.endswith("octet-stream") and ("\0" in text or "\ufffd" in text):
        raise ToolError("The answer is binary data, not text.")
    if len(text) > MAX_OUTPUT:
        return f"{text[:MAX_OUTPUT]}\n[Cut. Go on with start={start + MAX_OUTPUT}.]"
    if response.length:
        raise ConnectionResetError("The server closed the connection before the end of its answer.")
    return text.removeprefix("\ufeff") or "[There is no text.]"
