"""Secrets in arguments, results and messages."""

import base64
import json
from urllib.parse import quote

from gateway.base.jsonvalue import dump
from gateway.base.masking import MASK, Masker

SECRET = "zq7 K'é\"/x9Zw"
TOKEN = "ghp_" + "Z" * 36
SPELLINGS = [SECRET, json.dumps(SECRET)[1:-1], repr(SECRET)[1:-1], quote(SECRET)]
PIECES = [
    *" \n\t:=\"'\\{}[],;&@$`|İß",
    *("password", "Token", "api_key", "cookie", "--", "Bearer ", "Basic ", "://", "sk-", "eyJ"),
    *("-----BEGIN PRIVATE KEY-----", "abcdefgh12345678", '": "', '": ', "': '", "a=b; ", MASK, "1"),
]
KEYS = ["a", "name", "value", "Value", "key", "password", "--token", MASK, f"{MASK} 1", TOKEN]
PLAIN = [*"ab1 \n:=\"'{}[],;", "é"]


def text(draw):
    """No surroundings uncover a secret, and masking only ever takes text away."""
    masker = Masker([SECRET])
    before, after = draw.text(PIECES, 10), draw.text(PIECES, 10)
    given = before + draw.pick(SPELLINGS) + after
    for masking in (masker.text, masker.for_model, masker.for_arguments):
        masked = masking(given)
        assert "zq7" not in masked and "x9Zw" not in masked
        assert _is_cut_from(masked.split(MASK), given)
    assert "Z" * 30 not in masker.for_arguments(f"{before} {TOKEN} {after}")
    encoded = base64.b64encode((before + SECRET + after).encode()).decode()
    assert MASK in masker.for_model(encoded)
    assert masker.for_model(before + after) == before + after


def _is_cut_from(pieces, whole):
    at = 0
    for piece in pieces:
        if (at := whole.find(piece, at)) < 0:
            return False
        at += len(piece) + 1
    return whole.startswith(pieces[0]) and whole.endswith(pieces[-1])


def values(draw):
    """A value keeps its form and loses its secrets, whatever the masker has seen before."""
    plain = draw.value(3, PLAIN)
    value = [draw.value(3, [*PIECES, SECRET], [*KEYS, SECRET]) for _ in range(2)]
    before, masker = dump(value), Masker([SECRET])
    for name in ("for_record", "for_arguments", "for_model"):
        masked = getattr(masker, name)(value)
        assert b"x9Zw" not in dump(masked)
        assert _has_form_of(masked, value)
        assert getattr(masker, name)(value) == masked == getattr(Masker([SECRET]), name)(value)
        if b"://" not in dump(plain):
            assert dump(getattr(masker, name)(plain)) == dump(plain)
    assert dump(value) == before


def _has_form_of(masked, value):
    if masked == MASK or isinstance(value, str):
        return isinstance(masked, str)
    if isinstance(value, dict):
        return _has_form_of(list(masked.values()), list(value.values()))
    if isinstance(value, list):
        return len(masked) == len(value) and all(map(_has_form_of, masked, value))
    return masked == value
