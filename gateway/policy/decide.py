"""What the policy alone says of a call. Nothing here reads the store."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from gateway.base.jsonvalue import BadJson, OverLimit, canonical, checked_copy, parse
from gateway.base.text import shorten, suggest
from gateway.policy.argument_errors import BadArguments
from gateway.policy.arguments import Frozen
from gateway.policy.cel.compiler import Expression, RuleError, Unmet
from gateway.policy.compiled import Meter, Policy, ToolPolicy
from gateway.policy.memory import Memory
from gateway.policy.rules import rule_results
from gateway.policy.values import Identity as Identity
from gateway.policy.values import Values
from gateway.tooling.shape import type_of

IRREVERSIBLE = "effect: irreversible"

_SKETCH = json.JSONEncoder(ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")


class Refusal(Exception):
    """The call does not run."""

    def __init__(
        self, status: str, rule: str, reason: str, *, broken: bool = False, passing: bool = False
    ) -> None:
        self.status, self.rule, self.reason = status, rule, reason
        self.passing = passing  # the same call may go through once something else is done
        self.broken = broken  # a rule could not be evaluated, which the operator should hear of


@dataclass(slots=True)
class Charge:
    meter: Meter
    key: str  # the value of the budget's `by`
    amount: Decimal
    limit: Decimal


@dataclass(slots=True)
class Judgement:
    asks: dict[str, str]  # each rule that wants a person, and its reason
    allowed_by: str | None
    charges: tuple[Charge, ...]


def parse_arguments(policy: Policy, raw: Any) -> dict[str, Any]:
    limits = policy.file.limits
    try:
        if isinstance(raw, str | bytes):
            blank = not raw or raw.isspace()
            value = {} if blank else parse(raw, limits.argument_size, limits.argument_depth)
        else:
            value = checked_copy(raw, limits.argument_size, limits.argument_depth)
    except OverLimit as error:
        fix = f"Send less at a time; the policy's `limits.argument_{error.measure}` sets this."
        raise Refusal("invalid", "parse", f"In the arguments, {error}. {fix}") from None
    except BadJson as error:
        raise Refusal("invalid", "parse", f"In the arguments, {error}.") from None
    if value is None:
        return {}
    if type(value) is not dict:
        message = f"The arguments must be a JSON object, not of type {type_of(value)}."
        raise Refusal("invalid", "parse", message)
    return value


def callable_tools(policy: Policy, identity: Identity) -> list[ToolPolicy]:
    scopes = identity.scopes_under(policy)
    return [tool for tool in policy.tools.values() if tool.scopes <= scopes and not tool.tool.held]


def find_tool(policy: Policy, identity: Identity, name: Any) -> ToolPolicy:
    tool = policy.by_any_name.get(name) if isinstance(name, str) else None
    if tool is None:
        shown = printable(name)
        if shown in policy.absent:
            message = f"The policy lists `{shown}`, but the gateway was not given that tool."
            raise Refusal("denied", "allowlist", message, broken=True)
        offered = [tool.alias for tool in callable_tools(policy, identity)]
        message = f"There is no tool `{shown}` that you may call. {suggest(shown, offered)}"
        raise Refusal("denied", "allowlist", message)
    if tool.scopes and (missing := tool.scopes - identity.scopes_under(policy)):
        message = f"This session lacks the scope {', '.join(sorted(missing))}."
        raise Refusal("denied", "scopes", message)
    if tool.tool.held:
        raise Refusal("denied", "pinned", tool.tool.held)
    return tool


def printable(value: Any, length: int = 200) -> str:
    """Whatever a model sent, as bounded text that can be stored."""
    if not isinstance(value, str):
        try:
            value = _sketch(value, length)
        except (ValueError, TypeError, RecursionError):
            value = f"<{type(value).__name__}>"
    return shorten(value, length).replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _sketch(value: Any, length: int) -> str:
    """Only its start is written, since the value may have been refused for its size."""
    pieces = []
    for piece in _SKETCH.iterencode(value):
        pieces.append(piece)
        if (length := length - len(piece)) < 0:
            break
    return "".join(pieces)


def bind(policy: Policy, identity: Identity, memory: Memory, tool: ToolPolicy) -> dict[str, Any]:
    bound = {}
    for name, expression in tool.bind.items():
        try:
            value = expression.evaluate_as_json(Values(policy, identity, memory, expression.reads))
            bound[name] = checked_copy(value)
        except (RuleError, BadJson) as error:
            raise _broken(f"bind.{name}", error) from None
    return bound


def freeze(tool: ToolPolicy, sent: dict[str, Any], bound: dict[str, Any]) -> Frozen:
    try:
        return tool.arguments.freeze(sent, bound)
    except BadArguments as error:
        for fault in error.faults:
            if fault.path and fault.path[0] in bound:
                why = "the host's value does not fit the tool's schema"
                raise _broken(f"bind.{fault.path[0]}", why) from None
        raise Refusal("invalid", "schema", str(error)) from None


def judge(
    policy: Policy, identity: Identity, memory: Memory, tool: ToolPolicy, args: dict[str, Any]
) -> Judgement:
    """Every rule is evaluated, so that none can hide behind another. Raises Refusal."""
    asks: dict[str, str] = {}
    allowed_by = None
    charges: tuple[Charge, ...] = ()
    note = ""
    if tool.rules or tool.meters:
        values = Values(policy, identity, memory, tool.reads, args, None, tool.arguments.shape)
        values.served = bool(tool.tool.confinement)
        objections, broken = [], None
        for rule, holds in zip(tool.rules, rule_results(tool, values), strict=True):
            if isinstance(holds, RuleError):
                unmet = isinstance(holds, Unmet)
                trouble = _broken(rule.id, Unmet(f"{holds} {rule.reason}") if unmet else holds)
                broken = broken if broken and (broken.broken or not trouble.broken) else trouble
                continue
            if holds == (rule.kind == "require"):
                continue
            if rule.kind == "ask":
                asks[rule.id] = rule.reason
            elif rule.kind == "allow":
                allowed_by = allowed_by or rule.id
            else:
                objections.append(rule)
        note = values.note
        if objections:
            reason = " ".join(dict.fromkeys(rule.reason for rule in objections)) + note
            raise Refusal("denied", objections[0].id, reason, passing=tool.recalls)
        if broken:
            raise broken
        for meter in tool.meters:
            charges += (_charge(meter, values),)
        if values.met_unknowns:
            asks = dict(_in_doubt(tool, values)) | asks
    if tool.effect == "irreversible" and not allowed_by and not asks:
        asks[IRREVERSIBLE] = "It can't be undone, and no rule allows it without approval."
    if note and asks:
        asks[next(iter(asks))] += note
    return Judgement(asks, allowed_by, charges)


def _in_doubt(tool: ToolPolicy, values: Values) -> Iterator[tuple[str, str]]:
    """The rules whose answers turn on whether a call that ended `unknown` took effect."""
    for rule in tool.rules:
        if any(name == "history" for name, _ in rule.expression.host_calls):
            with contextlib.suppress(RuleError):
                values.counts_unknowns = False
                without = rule.expression.holds(values)
                values.counts_unknowns = True
                if rule.expression.holds(values) == without:
                    continue
            yield rule.id, f"An earlier call may or may not have taken effect. {rule.reason}"


def model_charges(
    policy: Policy, identity: Identity, memory: Memory, amount: Decimal
) -> tuple[Charge, ...]:
    if not policy.model_meters:
        return ()
    values = Values(policy, identity, memory, dict.fromkeys(("context", "session", "now")))
    return tuple(replace(_charge(m, values), amount=amount) for m in policy.model_meters)


def _charge(meter: Meter, values: Values) -> Charge:
    try:
        key = "" if meter.by is None else _key(meter.by.evaluate_as_json(values))
        limit = meter.limit if type(meter.limit) is Decimal else amount_of(meter.limit, values)
        return Charge(meter, key, amount_of(meter.amount, values), limit)
    except RuleError as error:
        raise _broken(f"budgets.{meter.budget}", error) from None


def _key(value: Any) -> str:
    if value is None:
        raise RuleError("the value that splits the budget was not given")
    return value if isinstance(value, str) else canonical(value).decode()


def amount_of(quantity: Decimal | Expression, values: Values) -> Decimal:
    if isinstance(quantity, Decimal):
        return quantity
    value = quantity.evaluate(values)
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise RuleError(f"`{quantity.text}` must be a number, zero or more")
    if type(value) is int or value.is_integer():
        return Decimal(int(value) if value < 1e15 else repr(value))
    # 3 * 0.1 is meant to be 0.3, and a float is good for 15 digits.
    return Decimal(f"{value:.15g}" if quantity.computes else repr(value))


def _broken(rule: str, why: object) -> Refusal:
    if isinstance(why, Unmet):
        return Refusal("denied", rule, str(why), passing=True)
    reason = f"The rule `{rule}` could not be checked: {str(why).rstrip('.')}."
    return Refusal("denied", rule, reason, broken=True)
