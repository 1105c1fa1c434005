"""Arguments: parsed, validated, repaired, converted and frozen."""

import dataclasses
import enum
import functools
import json
from datetime import date, datetime
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic.dataclasses
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, SecretStr
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from gateway import Gateway, Tool
from tests.support import ROOT, echo, logged_calls, policy, session_for

CALLS = ROOT.parent / "shared/data/calls.jsonl"

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


def add(a: int, b: int = 0):
    return [a, b]


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        ('{"a": 900', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"a": NaN}', "finite"),
        ('{"a": 1e999}', "finite"),
        ({"a": float("inf")}, "finite"),
        ('{"a": 1, "a": 5000}', "twice"),
        ('{"a": "\\u0000"}', "NUL"),
        ({"a\0": 1}, "NUL"),
        ('{"a": "\\ud800"}', "surrogate"),
        ('{"\ud800": 1, "\ud800": 1}', "twice"),
        ({1: 2}, "not text"),
        ({"a": object()}, "not a JSON value"),
        (b"\xff", "not valid JSON"),
        pytest.param('{"a": ' + "9" * 5000 + "}", "too many digits", id="digits"),
        pytest.param('{"a":' + "[" * 100_000, "64 levels", id="deep text"),
        pytest.param({"a": json.loads("[" * 70 + "]" * 70)}, "64 levels", id="deep value"),
        pytest.param({"a": "x" * (8 * 2**20 + 1)}, "larger than", id="large"),
    ],
)
def test_what_cannot_be_parsed_is_invalid_before_any_rule(sent, why):
    judged = []
    functions = {"seen": lambda: bool(judged.append(1))}
    session = session_for(add, {"rules": [{"deny": "seen()"}]}, functions=functions)
    result = session.call("add", sent)
    assert (result.status, judged) == ("invalid", [])
    assert why in result.content
    assert logged_calls()[0]["status"] == "invalid"


def test_numbers_sent_as_text_are_repaired_and_the_repair_is_recorded():
    assert session_for(add).call("add", {"a": "12", "b": "5"}).value == [12, 5]
    (call,) = logged_calls()
    assert call["repairs"] == ["a: string read as integer", "b: string read as integer"]
    assert (call["sent"], call["args"]) == ({"a": "12", "b": "5"}, {"a": 12, "b": 5})


@pytest.mark.parametrize("sent", ["", " ", "{}", "null", None, {}])
def test_a_tool_with_no_parameters_runs_with_none(sent):
    def ping():
        return "pong"

    assert session_for(ping).call("ping", sent).value == "pong"


def test_an_undeclared_argument_is_invalid_and_the_near_name_is_given():
    def cleanup(dry_run: bool = False):
        raise AssertionError

    result = session_for(cleanup).call("cleanup", {"dryrun": True})
    assert result.status == "invalid"
    assert "Did you mean `dry_run`?" in result.content


REFUSED = object()
INTEGERS = {"type": "array", "items": {"type": "integer"}}
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "number"}}}


@pytest.mark.parametrize(
    ("schema", "sent", "received"),
    [
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "12.0", 12),
        ({"type": "integer"}, "12.5", REFUSED),
        ({"type": "integer"}, "007", REFUSED),
        ({"type": "integer"}, "1.000", REFUSED),
        ({"type": "integer"}, "1,000", REFUSED),
        ({"type": "integer"}, True, REFUSED),
        ({"type": "number"}, "0.25", 0.25),
        ({"type": "number"}, "NaN", REFUSED),
        ({"type": "number"}, "0.12345678901234567891", REFUSED),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "no", REFUSED),
        ({"type": "boolean"}, 1, REFUSED),
        ({"type": "string"}, 2134, REFUSED),
        ({"enum": ["1", "2"]}, 2, "2"),
        ({"type": ["string", "integer"]}, "12", "12"),
        (INTEGERS, '[1, "2"]', [1, 2]),
        (INTEGERS, "[1, NaN]", REFUSED),
        (INTEGERS, [1, None], REFUSED),
        (INTEGERS, 1, REFUSED),
        ({"anyOf": [INTEGERS, {"type": "null"}]}, ["1"], [1]),
        (POINT, '{"x": "1", "y": null}', {"x": 1}),
        (POINT, '{"z": 1}', REFUSED),
        (POINT, {"z": 1}, REFUSED),
        (POINT | {"additionalProperties": True}, {"z": 1}, {"z": 1}),
        ({"type": "object"}, {"z": 1}, {"z": 1}),
        ({"type": "object"}, '{"z": "\\u0000"}', REFUSED),
    ],
)
def test_repairs_lose_nothing(schema, sent, received):
    result = session_for(echo({"properties": {"v": schema}})).call("echo", {"v": sent})
    if received is REFUSED:
        assert result.status == "invalid"
    else:
        assert json.dumps(result.value) == json.dumps({"v": received})


def test_null_and_defaults():
    properties = {
        "need": {"type": "string"},
        "unit": {"type": "string", "default": "C"},
        "bad_default": {"type": "string", "default": None},
    }
    session = session_for(echo({"properties": properties, "required": ["need"]}))
    assert session.call("echo", {"need": "x", "unit": None}).value == {"need": "x", "unit": "C"}
    assert "`need` must be of type string" in session.call("echo", {"need": None}).content
    assert "`need` is required" in session.call("echo", {}).content


def test_messages_say_what_fits():
    def order(size: Size | None = None, count: Annotated[int, Field(le=5)] = 1):
        raise AssertionError

    content = session_for(order).call("order", {"size": "smal", "count": 9}).content
    assert 'one of "small", "large", not "smal". Did you mean "small"?' in content
    assert "`count`: 9 is greater than the maximum of 5" in content


def test_a_slow_pattern_is_bounded():
    schema = {"properties": {"v": {"type": "string", "pattern": r"^(?=(a+)+\1b)(a+)+$"}}}
    assert session_for(echo(schema)).call("echo", {"v": "a" * 5000 + "!"}).status == "invalid"


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    sku: str = Field(alias="SKU")
    due: date | None = None
    note: str = Field(default="", exclude=True)


@dataclasses.dataclass
class Place:
    city: str


def test_a_function_receives_the_types_that_it_declares():
    received = {}

    async def order(
        lines: list[Line],
        size: Size,
        at: datetime,
        to: Place,
        pair: tuple[int, int],
        file: Path = Path("a.txt"),
        price: float = Field(gt=0, description="In dollars."),
    ):
        """Place an order.

        Args:
            size: How large.
        """
        received.update(locals())

    session = session_for(order, {"rules": [{"require": "args.lines[0].note == 'hidden?'"}]})
    line = {"SKU": "a", "due": "2027-01-02", "note": "hidden?"}
    args = {"lines": [line], "size": "large", "at": "2027-01-02T03:04:05", "price": 2}
    args |= {"to": {"city": "臺北市"}, "pair": [1, 2]}
    assert session.call("order", args).status == "ok"
    assert received["lines"] == [Line(SKU="a", due=date(2027, 1, 2), note="hidden?")]
    assert (received["size"], received["at"]) == (Size.LARGE, datetime(2027, 1, 2, 3, 4, 5))
    assert (received["to"], received["pair"]) == (Place("臺北市"), (1, 2))
    assert (received["file"], type(received["price"])) == (Path("a.txt"), float)
    assert session.call("order", args | {"to": {"city": "a", "zip": 1}}).status == "invalid"
    assert "`at`" in session.call("order", args | {"at": "soon"}).content
    tool = Tool.from_function(order)
    assert tool.description == "Place an order."
    assert tool.schema["properties"]["size"]["description"] == "How large."
    assert "price" in tool.schema["required"]


@pydantic.dataclasses.dataclass(config=ConfigDict(alias_generator=to_camel))
class Bill:
    total_amount: int


class Tab(TypedDict):
    total_amount: Annotated[int, Field(alias="totalAmount")]


class Loose(BaseModel, extra="allow"):
    total_amount: int = Field(alias="totalAmount")


@pytest.mark.parametrize("kind", [Bill, Tab, Loose])
def test_an_alias_does_not_hide_a_field_from_the_policy(kind):
    def pay(bill: kind, tip: int = Field(0, validation_alias=AliasChoices("Tip", "t"))):
        pass

    at_most = {"maximum": 100}
    limits = {"bill": {"properties": {"totalAmount": at_most}}, "Tip": at_most}
    session = session_for(pay, {"schema": {"properties": limits}})
    small = {"totalAmount": 1}
    calls = [{"bill": small}, {"bill": {"totalAmount": 5000}}, {"bill": small, "Tip": 5000}]
    calls.append({"bill": small | {"total_amount": 5000}})
    assert [session.call("pay", args).status for args in calls] == ["ok"] + ["invalid"] * 3


class Leaf(BaseModel):
    value: int


class And(BaseModel):
    parts: list["And | Or | Leaf"]


class Or(BaseModel):
    parts: list["And | Or | Leaf"]


def test_a_recursive_union_cannot_cost_exponential_time():
    def search(where: And | Or | Leaf):
        pass

    def status(depth, value):
        where = {"value": value}
        for _ in range(depth):
            where = {"parts": [where]}
        return session.call("search", {"where": where}).status

    session = session_for(search)
    assert [status(depth, "1") for depth in (2, 10, 30)] == ["ok", "ok", "invalid"]
    assert [status(depth, "x") for depth in (2, 10, 30)] == ["invalid"] * 3


def test_the_model_is_shown_the_stricter_limit():
    own = {"properties": {"n": {"maximum": 10, "minimum": 0, "enum": [1, 2]}}}
    added = {"properties": {"n": {"maximum": 100, "minimum": 1, "enum": [2, 3]}}}
    (offer,) = session_for(echo(own), {"schema": added}).tools("anthropic")
    assert offer["input_schema"]["properties"]["n"] == {"maximum": 10, "minimum": 1, "enum": [2]}


def test_a_default_that_json_lacks_is_left_to_python():
    def search(max_price: float = float("inf")):
        return max_price > 1e308

    assert session_for(search).call("search").value is True


def test_validators_run_once_and_rules_see_their_result():
    runs = []

    def pay(cents: Annotated[int, AfterValidator(lambda v: runs.append(v) or v * 100)]):
        return cents

    entry = {"effect": "irreversible", "rules": [{"deny": "args.cents > 500"}]}
    session = session_for(pay, entry, approver=lambda request: request.args == {"cents": 300})
    assert (session.call("pay", {"cents": 3}).value, runs) == (300, [3])
    assert session.call("pay", {"cents": 6}).status == "denied"


def test_rules_see_a_secret_and_the_log_does_not():
    def log_in(pin: SecretStr):
        raise ValueError(f"wrong: {pin.get_secret_value()}")

    session = session_for(log_in, {"rules": [{"require": "args.pin.endsWith('9')"}]})
    assert session.call("log_in", {"pin": "8675309"}).status == "error"
    assert "8675309" not in json.dumps(logged_calls())


def test_what_was_checked_is_what_runs_whoever_changes_their_copy():
    sent = {"items": [1]}

    def approver(request):
        sent["items"].append(2)
        request.args["items"].append(3)
        return True

    def grow(**args):
        args["items"].append(4)
        return args["items"]

    tool = Tool({"name": "grow", "input_schema": {"properties": {"items": INTEGERS}}}, grow)
    session = session_for(tool, {"effect": "irreversible"}, approver=approver)
    assert session.call("grow", sent).value == [1, 4]
    assert logged_calls()[0]["args"] == {"items": [1]}


def test_the_policys_schema_applies_on_top_also_to_defaults():
    def pay(amount: float = 500, memo: str | None = None):
        return amount

    limits = {"amount": {"maximum": 100}, "memo": {"type": "string", "maxLength": 3}}
    session = session_for(pay, {"schema": {"properties": limits}})
    calls = [{"amount": "50"}, {"amount": 101}, {}, {"amount": 1, "memo": "long"}]
    assert [session.call("pay", args).status for args in calls] == ["ok"] + ["invalid"] * 3
    assert session.tools("anthropic")[0]["input_schema"]["properties"]["amount"]["maximum"] == 100


def test_bind_fills_an_argument_and_hides_it():
    def orders(customer_id: str, limit: int = 5):
        return customer_id

    entry = {"bind": {"customer_id": "context.customer"}}
    session = session_for(orders, entry, context={"customer": "c1"})
    assert "customer_id" not in json.dumps(session.tools("anthropic"))
    assert session.call("orders", {}).value == "c1"
    assert session.call("orders", {"customer_id": "c2"}).status == "invalid"
    for context in ({}, {"customer": ["c1"]}):
        result = session_for(orders, entry, context=context).call("orders", {})
        assert (result.status, result.rule) == ("denied", "bind.customer_id")


def test_what_a_partial_has_fixed_is_not_the_models_to_send():
    def add(a: int, **more: int):
        return [a, *more.values()]

    session = session_for(Tool.from_function(functools.partial(add, b=7)))
    assert session.call("add", {"a": 1, "c": "x"}).status == "invalid"
    assert session.call("add", {"a": 1}).value == [1, 7]
    assert session.call("add", {"a": 1, "b": 2}).status == "invalid"


@pytest.mark.parametrize(
    "definition",
    [
        {"name": "t", "input_schema": POINT},
        {"name": "t", "inputSchema": POINT},
        {"type": "function", "function": {"name": "t", "parameters": POINT}},
        {"type": "function", "name": "t", "parameters": POINT},
    ],
)
def test_each_format_of_definition(definition):
    session = session_for(Tool(definition, lambda x=0, y=0: x + y))
    assert session.call("t", {"x": 1, "y": 2}).value == 3


def test_an_object_with_a_schema_and_a_failure_flag():
    class Divide:
        def to_schema(self):
            return {"name": "divide", "input_schema": POINT}

        def safe_run(self, args):
            if not args["y"]:
                return json.dumps({"ok": False, "content": "no dividing by zero"})
            return {"ok": True, "content": args["x"] / args["y"]}

    session = session_for(Tool.from_object(Divide()), {"failed": "!result.ok"})
    assert session.call("divide", {"x": 1, "y": 2}).value == {"ok": True, "content": 0.5}
    result = session.call("divide", {"x": 1, "y": 0})
    assert (result.status, "no dividing by zero" in result.content) == ("error", True)


@pytest.mark.slow
def test_nothing_that_a_model_sends_makes_a_call_raise():
    schema = {"properties": {"a": INTEGERS, "b": POINT, "": {"type": "number"}}, "required": ["a"]}
    session = session_for(echo(schema))
    near_misses = st.dictionaries(st.sampled_from(["a", "b", ""]), json_values)

    @given(st.just("echo") | json_values, near_misses | json_values, st.booleans())
    def check(name, args, as_text):
        result = session.call(name, json.dumps(args) if as_text else args, call_id="c")
        assert result.status in ("ok", "invalid", "denied")
        if result.ok:
            jsonschema.validate(result.value, schema)

    check()


@pytest.mark.slow
@pytest.mark.skipif(not CALLS.exists(), reason="the public data set of calls is not here")
def test_real_calls_run_unchanged_or_not_at_all():
    rows = [json.loads(line) for line in CALLS.read_text().splitlines()]
    refused_though_valid = 0
    for row in rows:
        name, sent, received = row["tool"]["name"], row["arguments"], []
        tool = Tool(row["tool"], lambda received=received, **args: received.append(args))
        with Gateway(policy({name: {"effect": "read"}}), tools=[tool]) as gateway:
            result = gateway.session().call(name, sent)
        assert result.status == ("ok" if received else "invalid")
        if received:
            jsonschema.Draft202012Validator(row["tool"]["input_schema"]).validate(received[0])
        if row["valid"] and received:
            assert json.dumps({key: received[0][key] for key in sent}) == json.dumps(sent)
        elif row["valid"]:
            assert "of this tool" in result.content
            refused_though_valid += 1
    assert (len(rows), refused_though_valid) == (1200, 2)
