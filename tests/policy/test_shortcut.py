"""A shortcut never gives an answer that CEL would not."""

import dataclasses
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.policy.cel.compiler import Compiler, RuleError
from gateway.policy.cel.shortcut import UNSURE
from gateway.tooling.shape import Shape

TEXTS = ["", "a", "ab", "b", "臺", "é", "\U0001f600", "\uffff", "1"]
NUMBERS = [0, 1, -1, 1.0, 1.5, -0.0, 100, 2**53 - 1, 2**53 + 1, float(2**53), 1e300]

fields = st.sampled_from(["args.a", "args.b", "context.a", "args.absent"])
texts = st.sampled_from(TEXTS).map(lambda text: f"'{text}'")
literals = texts | st.sampled_from([*map(repr, NUMBERS), "true", "null", "1u"])
operators = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
methods = st.sampled_from(["startsWith", "endsWith", "contains"])
conditions = st.recursive(
    fields
    | st.builds("{} {} {}".format, fields, operators, literals)
    | st.builds("{}.{}({})".format, fields, methods, texts)
    | st.builds("{} in [{}, {}]".format, fields, texts, literals),
    lambda inner: (
        st.builds("!({})".format, inner)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["&&", "||"]), inner)
    ),
    max_leaves=3,
)
values = st.sampled_from([*TEXTS, *NUMBERS, True, False, None, [], {}])


def test_shortcuts_agree_with_cel():
    compiler = Compiler([])
    variables = dict.fromkeys(("args", "context"), Shape.of({"additionalProperties": True}))
    answered = []

    @settings(max_examples=600)
    @given(conditions, st.lists(st.tuples(values, values, values), min_size=8, max_size=8))
    def agree(text, samples):
        expression = compiler.compile(text, variables)
        for a, b, other in samples:
            data = {"args": {"a": a, "b": b}, "context": {"a": other}}
            quick = expression.shortcut(*data.values()) if expression.shortcut else UNSURE
            if quick is not UNSURE:
                given_values = SimpleNamespace(activation=lambda d=data: compiler.activate(d))
                try:
                    slow = dataclasses.replace(expression, shortcut=None).evaluate(given_values)
                except RuleError as error:
                    slow = error
                assert (quick, type(quick)) == (slow, type(slow))
                answered.append(text)

    agree()
    assert len(answered) > 300
