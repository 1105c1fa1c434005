"""Evaluating a tool's rules together gives what evaluating each rule alone gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import PolicyError
from gateway.core.identity import Identity
from gateway.policy import document
from gateway.policy.build import build_policy
from gateway.policy.cel.compiler import RuleError
from gateway.policy.evaluate import rule_results
from gateway.policy.library import RuleFunction
from gateway.policy.permissions import Protected
from gateway.policy.reading import read_policy
from gateway.policy.values import Values
from tests.support import echo, policy, session_for

SCHEMA = {"type": "object", "additionalProperties": True}
RULES = [
    "args.a > 1",
    "args.a",
    "args.b.endsWith('x')",
    "args.a == null || args.a * 2 == 3",
    "args.b.contains(args.b)",
    "args.b.all(x, x > 0)",
    "args.b",
    "has(args.a)",
]


def load(entry, functions=(), **top):
    source = document.from_mapping(policy({"echo": {"effect": "read", **entry}}, **top))
    tools = {"echo": echo(SCHEMA)}
    return build_policy(source, read_policy(source), tools, functions, Protected({}, {}))


def outcome(evaluate):
    try:
        return evaluate()
    except RuleError as error:
        return str(error)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(RULES), min_size=2, max_size=3, unique=True),
    st.dictionaries(st.sampled_from("ab"), st.sampled_from([0, 1.5, "x", True, None, [1], [0]])),
)
def test_a_batch_agrees_with_its_members(texts, args):
    loaded = load({"rules": [{"deny": text} for text in texts]})
    tool, who = loaded.tools["echo"], Identity("s", "s", None, frozenset(), {})
    assert len(tool.batch.members) == len(texts)
    alone = Values(loaded, who, None, tool.reads, args)
    together = rule_results(tool, Values(loaded, who, None, tool.reads, args))
    assert [str(one) if isinstance(one, RuleError) else one for one in together] == [
        outcome(lambda rule=rule: rule.expression.holds(alone)) for rule in tool.rules
    ]


def test_a_host_function_is_called_once_when_another_rule_fails():
    seen = []

    def vetted(value: int) -> bool:
        seen.append(value)
        return True

    rules = [{"require": "vetted(args.a)"}, {"deny": "args.a > 5"}, {"deny": "args.b > 5"}]
    session = session_for(echo(SCHEMA), {"rules": rules}, functions=[vetted])
    assert session.check("echo", {"a": 1})[:2] == ("deny", "deny: args.b > 5")
    assert seen == [1]


def test_loops_do_not_share_their_limit():
    rules = [{"require": "args.a.all(x, x > 0)"}, {"require": "args.a.all(x, x < 2)"}]
    session = session_for(echo(SCHEMA), {"rules": rules})
    assert session.check("echo", {"a": [1] * 6000}).verdict == "allow"


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"rules": [{"deny": "ask_host() == 1"}]}, True),
        ({"rules": [{"withhold": "ask_host() == 1"}]}, True),
        ({"failed": "ask_host() == 1"}, True),
        ({"remember": [{"fact": "f", "value": "ask_host()"}]}, True),
        ({"spend": {"b": "ask_host()"}}, True),
        ({"spend": {"b": {"amount": 1, "actual": "ask_host()"}}}, True),
        ({"rules": [{"deny": "host(args.a) == 'a' || history('echo') > 1"}]}, False),
    ],
)
def test_a_tool_says_whether_it_calls_the_host(entry, expected):
    function = RuleFunction("ask_host", (), "any", lambda: 1)
    loaded = load(entry, [function], budgets={"b": {"limit": 1, "per": "day"}})
    assert loaded.tools["echo"].calls_host is expected


@pytest.mark.parametrize("rule", ["args.?a", "dyn([args.?a])", "dyn({'k': args.?a})"])
def test_an_optional_value_denies_at_any_depth(rule):
    session = session_for(echo(SCHEMA), {"rules": [{"deny": rule}, {"deny": "false"}]})
    decision = session.check("echo", {"a": 1})
    assert decision.verdict == "deny" and "needs .orValue" in decision.reason


@pytest.mark.parametrize(
    "rule",
    [
        "trusted(args.?a)",
        "trusted({'k': args.?a.b})",
        "trusted(args.a.map(x, {'k': x.?b}))",
        "trusted(optional.of(1))",
        "args.?a + args.b == 1",
        "args.a.contains(args.?b)",
    ],
)
def test_an_optional_value_is_never_passed_to_python(rule):
    with pytest.raises(PolicyError, match="orValue"):
        load({"rules": [{"deny": rule}]})


@pytest.mark.parametrize("numbers", ["[?args.?a]", "[args.?a.orValue(0)]", "[{?'k': args.?a}.k]"])
def test_an_unwrapped_optional_value_is_passed(numbers):
    session = session_for(echo(SCHEMA), {"rules": [{"require": f"sum({numbers}) == 2"}]})
    assert session.check("echo", {"a": 2}).verdict == "allow"


def test_an_unusable_result_fails_only_the_expressions_that_read_it():
    loaded = load({"remember": [{"fact": "f", "key": "args.a"}]})
    tool, who = loaded.tools["echo"], Identity("s", "s", None, frozenset(), {})
    values = Values(loaded, who, None, tool.reads_afterwards, {"a": "A1"}, {"note": "\0"})
    assert "NUL" in outcome(lambda: tool.remember[0].value.evaluate(values))
    assert tool.remember[0].key.evaluate(values) == "A1"
