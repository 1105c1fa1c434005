"""A known secret is masked in a URL, whichever of its characters are percent-encoded."""

import base64
import random
import string
from urllib.parse import quote, quote_plus, urlencode

import httpx
import pytest
import requests

from gateway.base.masking import MASK, Masker

BASE = "http://127.0.0.1/b"
PIECES = [*string.punctuation, *"   ++aF09äß€😀", "%41", "%2f", "%25", "%c3%a4", "%ab"]


def prepared(url, params=None):
    return requests.Request("GET", url, params=params).prepare().url


def fields(secret):
    return {"a": "é", "k": secret, "z": "é"}


def by_hand(secret):
    return f"{BASE}?a=é&k={secret}&z=é"


def at_random(secret):
    chance = random.Random(secret)

    def spell(character):
        escape = "".join(f"%{byte:02x}" for byte in character.encode())
        return chance.choice([character.replace(" ", "+"), character, escape, escape.upper()])

    return f"{BASE}?a=%C3%A9&k={''.join(map(spell, secret))}&z=%C3%A9"


URLS = {
    "httpx": lambda secret: str(httpx.URL(by_hand(secret))),
    "httpx params": lambda secret: str(httpx.URL(BASE, params=fields(secret))),
    "requests": lambda secret: prepared(by_hand(secret)),
    "requests params": lambda secret: prepared(BASE, fields(secret)),
    "urlencode": lambda secret: f"{BASE}?{urlencode(fields(secret))}",
    "quote": lambda secret: by_hand(quote(secret)),
    "twice": lambda secret: by_hand(quote(quote_plus(secret))),
    "at random": at_random,
}


def secrets():
    yield from ("pä$$w0rdSEKRET", 'p@ss"w0rdSEKRET', "Zq8 Wm+3xSEKRET==", "onlyLetters")
    chance = random.Random(13)
    for _ in range(400):
        start, end = ("".join(chance.choices(PIECES, k=chance.randrange(7))) for _ in range(2))
        yield f"{start}SEKRET{end}"


@pytest.mark.parametrize("library", URLS)
def test_the_whole_secret_is_masked_and_nothing_else(library):
    for secret in secrets():
        masker, url = Masker([secret]), URLS[library](secret)
        expected = f"{url.partition('&k=')[0]}&k={MASK}&z={url.rpartition('&z=')[2]}"
        assert masker.for_model(url) == masker.text(url) == expected, secret


def test_a_percent_sign_before_a_secret_does_not_hide_it():
    secret = "4b/cd ä SEKRET"
    assert Masker([secret]).text(f"like.%{quote(secret)}%") == f"like.{MASK}%"


def test_base64_is_masked_in_a_url():
    secret = "???>>>SEKRET"
    assert Masker([secret]).text(quote(base64.b64encode(secret.encode()), safe="")) == MASK


def test_broken_escapes_are_left_alone():
    text = "100% %zz %c0%80 %ed%a0%80 %f4%90%80%80 %e2%82 \ud800 %2525252541 %"
    assert Masker(["pä ss"]).text(f"{text} p%C3%a4+ss") == f"{text} {MASK}"
