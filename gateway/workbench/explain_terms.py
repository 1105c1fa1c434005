"""The values of a rule's terms, such as `args.amount` or `fact("order", args.id).status`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from gateway.base.text import shorten
from gateway.policy.cel.analysis import ExpressionFault
from gateway.policy.cel.compiler import RuleError
from gateway.policy.compiled import Rule
from gateway.policy.values import Values
from gateway.runtime.evaluation import Evaluation
from gateway.tooling.shape import Shape

TOKEN = re.compile(
    r"""[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"|[A-Za-z_]\w*|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|&&|\|\||[<>=!]=|\S",
    re.DOTALL,
)
_ROOTS = ("args", "context", "session", "now")
_OPEN = Shape.of({"type": "object", "additionalProperties": True})
_VARIABLES = dict.fromkeys(_ROOTS, _OPEN) | {"now": Shape.typed("timestamp")}
_LONGEST_TERM = 100


def term_values(call: Evaluation, rule: Rule) -> tuple[dict[str, Any], dict[str, str]]:
    """Return each term's masked value and, for a term with no value, the reason."""
    tool, policy = call.tool, call.policy
    assert tool is not None and call.frozen is not None
    args = call.frozen.json
    masker = call.masker
    values, missing = {}, {}
    for term in dict.fromkeys(_terms(rule.expression.text, policy.compiler.is_host_function)):
        try:
            expression = policy.compiler.compile(term, _VARIABLES)
        except ExpressionFault:
            continue  # it reads a loop's variable, so it has no one value
        label = shorten(" ".join(term.split()), _LONGEST_TERM)
        seen = Values(
            policy, call.identity, call.memory, expression.reads, args, None, tool.arguments.shape
        )
        try:
            value = expression.evaluate_as_json(seen)
        except RuleError as error:
            missing[label] = masker.knowing(args).text(str(error))
            continue
        # Mask the value under its own name, since the name is what marks a secret.
        secret = next(filter(masker.is_secret, re.findall(r"\w+", term)), "")
        name = secret if not isinstance(value, bool) else ""
        (values[label],) = masker.for_record({name: value}).values()
    return values, missing


def _terms(text: str, is_function: Callable[[str], bool]) -> Iterator[str]:
    tokens = list(TOKEN.finditer(text))
    words = [token[0] for token in tokens] + ["", "", ""]
    closing, opened = {}, []
    for at, word in enumerate(words):
        if word in ("(", "["):
            opened.append(at)
        elif word in (")", "]") and opened:
            closing[opened.pop()] = at
    for start, word in enumerate(words):
        called = is_function(word) and words[start + 1 : start + 2] == ["("]
        if not (called or word in _ROOTS) or words[start - 1] == ".":
            continue
        end = closing.get(start + 1, start) if called else start
        while True:
            if end + 1 in closing and words[end + 1] == "[":
                end = closing[end + 1]
            elif words[end + 1] != "." or not words[end + 2].isidentifier():
                break
            elif words[end + 3] != "(":
                end += 2
            elif word == "now" and end + 3 in closing:
                end = closing[end + 3]
            else:
                break
        yield text[tokens[start].start() : tokens[end].end()]
