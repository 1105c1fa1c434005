"""Rules that can never decide a call.

A rule that only compares arguments with literals can change its answer only at those literals. So
trying the values at, between and beyond them covers every call. Other rules are left to tests.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from gateway.core.identity import Identity
from gateway.policy import schemas
from gateway.policy.cel.compiler import RuleError
from gateway.policy.compiled import Policy, Rule, ToolPolicy
from gateway.policy.document import Place
from gateway.policy.memory import Memory
from gateway.policy.values import Values
from gateway.workbench.explain import TOKEN
from gateway.workbench.rule_sources import source_rules

_MOST_CALLS = 2000
_ABSENT = object()
_NOBODY = Identity("", "", None, frozenset(), {})
_BEATEN_BY = {"ask": ("deny", "require"), "allow": ("deny", "require", "ask")}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# A rule's outline has A for an argument, N for a number, S for text and K for another constant.
_ORDER, _EQUAL, _NUMBER = "(?:<=?|>=?)", "(?:==|!=)", "-?N"
_LITERAL = f"(?:{_NUMBER}|S|K)"
_TEST = (
    rf"A{_ORDER}{_NUMBER}|{_NUMBER}{_ORDER}A|A{_EQUAL}{_LITERAL}|{_LITERAL}{_EQUAL}A"
    rf"|Ain\[(?:{_LITERAL},?)*\]|has\(A\)|A|K"
)
_PLAIN = re.compile(rf"[!(]*(?:{_TEST})\)*(?:(?:&&|\|\|)[!(]*(?:{_TEST})\)*)*")


class _SimpleRule(NamedTuple):
    rule: Rule
    arguments: frozenset[str]
    literals: list[Any]


def unreachable_rules(policy: Policy) -> Iterator[tuple[Place, str, str]]:
    """A rule that several tools share is reported only if it is unreachable in all of them."""
    idle = {name: dict(_unreachable_in(policy, tool)) for name, tool in policy.tools.items()}
    for written in source_rules(policy):
        reasons = [idle.get(tool, {}).get(written.id) for tool in written.tools]
        if all(reasons):
            message = f"The rule `{written.id}` is unreachable: {reasons[0]}."
            yield written.place, message, "Correct it, or remove it."


def _unreachable_in(policy: Policy, tool: ToolPolicy) -> Iterator[tuple[str, str]]:
    plain = list(filter(None, map(_read, tool.rules)))
    for rule in tool.rules:
        subject = next((one for one in plain if one.rule is rule), None)
        stronger = [one for one in plain if one.rule.kind in _BEATEN_BY.get(rule.kind, ())]
        stronger = [s for s in stronger if s.arguments <= (subject.arguments if subject else set())]
        calls = _calls(tool, subject, stronger) if subject else [{}]
        if calls is None:
            continue
        applying = [args for args in calls if not subject or _applies(policy, tool, rule, args)]
        if not applying:
            never = "fails" if rule.kind == "require" else "matches"
            yield rule.id, f"no call that fits the schema {never} it"
            continue
        winners = [
            next((s.rule.id for s in stronger if _applies(policy, tool, s.rule, args)), None)
            for args in applying
        ]
        if all(winners):
            names = " or ".join(f"`{name}`" for name in dict.fromkeys(winners))
            yield rule.id, f"wherever it applies, {names} wins"


def _applies(policy: Policy, tool: ToolPolicy, rule: Rule, args: dict[str, Any]) -> bool:
    expression, shape = rule.expression, tool.arguments.shape
    values = Values(policy, _NOBODY, cast(Memory, None), expression.reads, args, None, shape)
    try:
        return expression.holds(values) is not (rule.kind == "require")
    except RuleError:
        return rule.kind in ("deny", "require")


def _read(rule: Rule) -> _SimpleRule | None:
    words = TOKEN.findall(rule.expression.text)
    outline, arguments, literals = "", set[str](), list[Any]()
    while words:
        word = words.pop(0)
        if word == "args" and words[:1] == ["."]:
            arguments.add(words[1])
            outline, words = outline + "A", words[2:]
        elif word[0] in "\"'" and "\\" not in word:
            outline += "S"
            literals.append(word[1:-1])
        elif word[0].isdigit():
            number = int(word) if word.isdigit() else float(word)
            literals.append(-number if outline.endswith("-") else number)
            outline += "N"
        else:
            outline += "K" if word in ("true", "false", "null") else word.lower()
    return _SimpleRule(rule, frozenset(arguments), literals) if _PLAIN.fullmatch(outline) else None


def _calls(
    tool: ToolPolicy, subject: _SimpleRule, others: Sequence[_SimpleRule]
) -> list[Any] | None:
    """Return one call of each kind that these rules can tell apart, if that is possible."""
    literals = [literal for one in (subject, *others) for literal in one.literals]
    names = sorted(subject.arguments)
    choices = [_values(tool, name, literals) for name in names]
    if not all(choices) or math.prod(map(len, choices)) > _MOST_CALLS:
        return None
    return [
        {name: value for name, value in zip(names, values, strict=True) if value is not _ABSENT}
        for values in itertools.product(*choices)
    ]


def _values(tool: ToolPolicy, name: str, literals: Sequence[Any]) -> list[Any]:
    whole = tool.arguments.shape
    shape = whole.field(name)
    if not shape.only("string", "number", "integer", "boolean"):
        return []
    limits = _limits(tool.offered_schema["properties"].get(name))
    bounds = [value for part in (limits, *limits.get("anyOf", ())) for value in part.values()]
    points = [value for value in (*literals, *bounds) if type(value) in (int, float)]
    if any(abs(point) > 2**52 for point in points):
        return []
    texts = [literal for literal in literals if isinstance(literal, str)]
    integers = sorted({0} | {math.floor(point) + step for point in points for step in (-1, 0, 1)})
    edges = sorted({*points, *integers})
    by_type: dict[str, Sequence[Any]] = {
        "boolean": (True, False),
        "string": (*texts, "".join(texts) + "?"),
        "integer": integers,
        "number": (*edges, *((low + high) / 2 for low, high in itertools.pairwise(edges))),
    }
    tried = [value for kind in shape.types or () for value in by_type.get(kind, ())]
    valid = schemas.validator_for(limits).is_valid
    values = list(filter(valid, limits.get("enum") or shape.choices or tried))
    defaults = list(shape.keyword("default"))  # a default need not fit the schema
    may_be_absent = "null" in (shape.types or ()) or not (name in whole.required or defaults)
    return [*values, *defaults, *([_ABSENT] if may_be_absent else [])]


def _limits(schema: Any) -> dict[str, Any]:
    """Keep the keywords whose boundaries are tried. Dropping others only loses warnings."""
    if not isinstance(schema, dict):
        return {}
    limits = {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
    limits |= {key: schema[key] for key in ("enum", "type") if key in schema}
    return limits | ({"anyOf": list(map(_limits, schema["anyOf"]))} if "anyOf" in schema else {})
