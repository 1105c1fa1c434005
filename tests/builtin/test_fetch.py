import urllib.error

import pytest

from gateway.base.errors import ToolError
from gateway.base.failure import describe
from gateway.builtin import tools

(fetch_url,) = tools("http")


def test_text_is_decoded_as_the_server_says(site):
    site.pages["/%C3%A9%20x?q=1"] = (200, {"Content-Type": "text/html; charset=latin-1"}, b"\xe9")
    assert fetch_url(f"{site.url}/é x?q=1#top") == "é"


def test_text_of_an_unknown_type_is_read(site):
    site.pages["/"] = (200, {"Content-Type": "application/octet-stream"}, b"all:\n")
    assert fetch_url(site.url) == "all:\n"


def test_a_long_page_comes_in_pieces(site):
    site.pages["/"] = (200, {}, ("é" * 50_000 + "end").encode())
    assert fetch_url(site.url).endswith("é\n[Cut. Go on with start=50000.]")
    assert fetch_url(site.url, start=50_000) == "end"


def test_redirects_are_followed_only_within_the_site(site):
    site.pages["/old"] = (301, {"Location": "/"}, b"")
    site.pages["/loop"] = (302, {"Location": "/loop"}, b"")
    site.pages["/away"] = (302, {"Location": f"http://localhost:{site.server_port}/other"}, b"")
    assert fetch_url(f"{site.url}/old") == "hello"
    with pytest.raises(ToolError, match="more than 5"):
        fetch_url(f"{site.url}/loop")
    with pytest.raises(ToolError, match="another site"):
        fetch_url(f"{site.url}/away")
    assert "/other" not in site.seen


def test_only_plain_web_urls_are_fetched(site, work):
    for url in (f"file://localhost{work}/notes.txt", f"http://user@{site.host}/", site.host):
        with pytest.raises(ToolError):
            fetch_url(url)
    assert not site.seen


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ((404, {}, b"gone"), "404 Not Found. gone"),
        ((200, {"Content-Type": "image/png"}, b"x"), "not text"),
        ((200, {"Content-Type": "application/octet-stream"}, b"\xff"), "not text"),
        ((200, {"Content-Encoding": "gzip"}, b"x"), "compressed"),
        ((200, {"Content-Type": "text/plain; charset=zlib"}, b"x"), "character set"),
    ],
)
def test_unusable_answers(site, page, message):
    site.pages["/"] = page
    with pytest.raises(ToolError, match=message):
        fetch_url(site.url)


def test_a_busy_server_is_reported_so_that_the_gateway_retries(site):
    site.pages["/"] = (429, {"Retry-After": "2"}, b"")
    with pytest.raises(urllib.error.HTTPError) as raised:
        fetch_url(site.url)
    failure = describe(raised.value)
    assert (failure.http_status, failure.retry_after) == (429, 2)


def test_half_an_answer_is_not_passed_off_as_whole(site):
    site.pages["/"] = (200, {"Content-Length": "100"}, b"half")
    with pytest.raises(ConnectionError):
        fetch_url(site.url)
