"""What a model sends: its JSON, and its arguments against a schema."""

import copy
import json
import math
from decimal import Decimal

import jsonschema

from gateway.base.jsonvalue import BadJson, canonical, dump, parse
from gateway.policy.argument_errors import BadArguments
from gateway.policy.arguments import ArgumentChecker
from gateway.tooling.shape import Shape
from tests.support import echo

JSON_PIECES = [*'{}[]",:-.e019 \n\\', "\\u0000", "\\ud800", "1e999", "NaN", '"a":1,', "\ufeff", "é"]
NUMERALS = [*"0123456789.-+e, _", "000", "9007199254740993", "٣", "true", "False"]
NAMES = ["a", "b", "c"]
LEAVES = [
    {"type": "integer"},
    {"type": "number"},
    {"type": "string"},
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["integer", "string"]},
    {"type": "integer", "minimum": 1},
    {"type": "string", "enum": ["1", "7", "a"]},
    {"type": "string", "pattern": "^(?!a)[a-z0-9]"},
    {"not": {"type": "string", "pattern": r"([ab])\1"}},
    {"enum": [1, "a", None]},
    {},
]


def json_text(draw):
    """It is read as Python reads it, unless a reader could take it in another way."""
    value = draw.value()
    for written in (json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1).encode()):
        assert dump(parse(written)) == dump(value)
    assert canonical(parse(canonical(value))) == canonical(value)
    text = draw.retyped(json.dumps(value).encode(), JSON_PIECES)
    try:
        expected = json.loads(text.decode(), object_pairs_hook=_unambiguous_object)
        _require_unambiguous(expected)
    except ValueError:
        expected = BadJson
    try:
        assert repr(parse(text)) == repr(expected)
    except BadJson as error:
        assert expected is BadJson
        str(error).encode()


def _unambiguous_object(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _require_unambiguous(value):
    if isinstance(value, dict | list):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_unambiguous(member)
    elif isinstance(value, str) and b"\0" in value.encode():
        raise ValueError("NUL")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("not finite")


def repair(draw):
    """Valid stays as it is. Invalid is refused, or becomes valid with nothing lost."""
    schema = _object(draw, 2)
    sent = {name: _near(draw, field) for name, field in schema["properties"].items()}
    before, is_valid = copy.deepcopy(sent), jsonschema.Draft202012Validator(schema).is_valid
    checker = ArgumentChecker(echo(schema), Shape.of(schema), None, (), (), 64)
    try:
        frozen = checker.freeze(sent, {})
    except BadArguments as error:
        assert not is_valid(sent) or "is not a field" in str(error)
        assert error.faults and "\0" not in str(error)
        return
    finally:
        assert dump(sent) == dump(before)
    assert is_valid(frozen.json)
    assert dump(frozen.typed) == dump(frozen.json)
    assert bool(frozen.repairs) == (not is_valid(sent)) == (dump(frozen.json) != dump(sent))
    assert _means(sent, frozen.json)
    assert not checker.freeze(frozen.json, {}).repairs


def _object(draw, depth):
    fields = {name: _schema(draw, depth) for name in NAMES[: 1 + draw.below(3)]}
    return {"type": "object", "properties": fields, "required": list(fields)[: draw.below(3)]}


def _schema(draw, depth):
    match draw.below(6) if depth else 0:
        case 3:
            items = _schema(draw, depth - 1)
            return {"type": "array", "items": items, "uniqueItems": draw.one_in(3)}
        case 4:
            return _object(draw, depth - 1)
        case 5:
            union = draw.pick(["anyOf", "oneOf", "allOf"])
            return {union: [_schema(draw, depth - 1), _schema(draw, depth - 1)]}
    return draw.pick(LEAVES)


def _near(draw, schema):
    """A value that fits, or that has the slips which models make."""
    if draw.one_in(12):
        return draw.pick([None, draw.value(1), draw.text(NUMERALS)])
    if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _near(draw, draw.pick(branches))
    match schema.get("type"):
        case "object":
            value = {name: _near(draw, field) for name, field in schema["properties"].items()}
        case "array":
            value = draw.some(lambda: _near(draw, schema["items"]), 3)
        case "integer" | "number":
            value = draw.pick([1, 7, 1.0, 2**53 + 1, 1e16, 0.1, draw.text(NUMERALS)])
        case "boolean":
            value = draw.pick([True, False])
        case "null":
            value = None
        case _:
            value = draw.pick(["a", "1", "7", 7, "b", "bb"])
    return json.dumps(value) if draw.one_in(4) else value


def _means(sent, got):
    if isinstance(sent, dict) and isinstance(got, dict):
        kept = (_means(v, got[k]) if k in got else v is None for k, v in sent.items())
        return got.keys() <= sent.keys() and all(kept)
    if isinstance(sent, list) and isinstance(got, list):
        return len(sent) == len(got) and all(map(_means, sent, got))
    if type(sent) is type(got):
        return sent == got
    if type(sent) is int:
        return str(sent) == got
    if isinstance(got, bool):
        return sent.strip().lower() == str(got).lower()
    if isinstance(got, int | float):
        return Decimal(sent) == Decimal(repr(got))
    return _means(json.loads(sent.strip()), got)
