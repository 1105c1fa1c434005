"""Rarer reasons to refuse a call, and what the model is told of each."""

import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from gateway import Gateway
from gateway.policy import arguments
from tests.support import echo, policy, session_for

NUMBER = {"properties": {"n": {"type": ["number", "null"]}}}


def refusal(session, name, args):
    decision = session.check(name, args)
    assert decision.verdict == "deny"
    return decision.reason


def test_text_over_the_size_limit_is_not_parsed():
    session = session_for(echo(NUMBER), limits={"argument_size": "100B"})
    assert "larger than the limit" in refusal(session, "echo", "{" + " " * 200)


def test_an_integer_with_too_many_digits():
    assert "too many digits" in refusal(session_for(echo(NUMBER)), "echo", {"n": 2**5000})


def test_a_policys_schema_applies_on_top_of_a_definition():
    session = session_for(echo(NUMBER), {"schema": {"properties": {"n": {"maximum": 5}}}})
    assert [session.call("echo", {"n": n}).status for n in (5, 6)] == ["ok", "invalid"]


def test_a_forbidden_pattern_that_is_given_up_on_does_not_count_as_absent():
    session = session_for(echo({"properties": {"text": {"not": {"pattern": r"^(a|aa)+\1b"}}}}))
    assert "takes too long" in refusal(session, "echo", {"text": "a" * 60})


def test_keys_whose_paths_are_too_long_to_convert(monkeypatch):
    def tally(counts: dict[str, list[int]]):
        pass

    monkeypatch.setattr(arguments, "_BYTES_OF_PATHS", 1000)
    assert "shorter keys" in refusal(session_for(tally), "tally", {"counts": {"k" * 99: [1] * 20}})


def test_a_fault_too_deep_in_a_union_to_explain():
    branch = {"type": "object", "properties": {"under": {"$ref": "#/$defs/tree"}}}
    tree = {"anyOf": [branch, branch | {"required": ["under"]}, {"type": "null"}]}
    schema = {"properties": {"tree": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": tree}}
    value = True
    for _ in range(10):
        value = {"under": value}
    assert "Try a flatter one" in refusal(session_for(echo(schema)), "echo", {"tree": value})


def test_a_conversion_cannot_make_what_parsing_refuses():
    def note(text: Annotated[str, AfterValidator(lambda text: text + "\0")]):
        pass

    assert "`text` must not contain a NUL" in refusal(session_for(note), "note", {"text": "a"})


class Euros(TypedDict):
    amount: Annotated[int, Field(alias="euros")]


class Pounds(TypedDict):
    amount: Annotated[int, Field(alias="pounds")]


class Shifted(TypedDict):
    net: Annotated[int, Field(alias="gross")]
    gross: Annotated[int, Field(alias="total")]


@pytest.mark.parametrize(
    ("kind", "value"), [(Euros | Pounds, {"pounds": 1}), (Shifted, {"gross": 1, "total": 2})]
)
def test_a_field_that_rules_could_take_for_another(kind, value):
    def pay(sum: kind):
        pass

    assert "more than one field" in refusal(session_for(pay), "pay", {"sum": value})


def test_a_tool_that_is_listed_but_was_not_given():
    session = Gateway(policy({"look": {"effect": "read"}})).session()
    assert "was not given that tool" in refusal(session, "look", {})


def test_a_tool_that_is_held_is_neither_offered_nor_run():
    tool = echo(NUMBER)
    tool.held = "Its definition has changed."
    session = session_for(tool)
    assert (session.tools("anthropic"), refusal(session, "echo", {})) == ([], tool.held)


def test_a_function_in_a_rule_that_takes_too_long():
    release = threading.Event()

    def slow() -> bool:
        return release.wait(60)

    entry, limits = {"rules": [{"require": "slow()"}]}, {"function_timeout": "1ms"}
    session = session_for(echo(NUMBER), entry, functions=[slow], limits=limits)
    reason = refusal(session, "echo", {})
    release.set()
    assert "took longer than 0.001 s" in reason


@pytest.mark.parametrize(
    ("budget", "spend", "message"),
    [
        ({"by": "context.teams[0]"}, 1, "splits the budget was not given"),
        ({"limit": "args.n > 0 ? 1e999 : 1.0"}, 1, "must be a number"),
        ({"limit": 0}, {"amount": 0, "actual": "result.n"}, "0 of 0 left"),
    ],
    ids=["no key", "endless limit", "nothing left for a cost that comes later"],
)
def test_budgets(budget, spend, message):
    budgets = {"money": {"limit": 9, "per": "day"} | budget}
    session = session_for(
        echo(NUMBER), {"spend": {"money": spend}}, budgets=budgets, context={"teams": [None]}
    )
    assert message in refusal(session, "echo", {"n": 1})
