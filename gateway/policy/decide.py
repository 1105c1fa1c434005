"""What the policy alone says of a call. Nothing here reads the store."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from gateway.base.jsonvalue import BadJson, canonical, checked_copy, parse
from gateway.base.text import shorten, suggest
from gateway.policy.arguments import BadArguments, Frozen
from gateway.policy.cel.compiler import Expression, Reads, RuleError
from gateway.policy.compiled import Meter, Policy, ToolPolicy
from gateway.tooling.shape import type_of

if TYPE_CHECKING:
    from cel_expr_python.cel import Activation

IRREVERSIBLE = "effect: irreversible"

_SKETCH = json.JSONEncoder(ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")


@dataclass(frozen=True, slots=True)
class Identity:
    """Who is calling."""

    session: str
    root: str  # the session whose budgets it shares: itself, unless it is a child
    principal: str | None
    scopes: frozenset[str]
    context: Mapping[str, Any]

    def scopes_under(self, policy: Policy) -> frozenset[str]:
        """A scope that the policy has since taken from the principal is gone."""
        return self.scopes & policy.principals.get(self.principal or "", frozenset())


class Refusal(Exception):
    """The call does not run."""

    def __init__(self, status: str, rule: str, reason: str, *, broken: bool = False) -> None:
        self.status, self.rule, self.reason = status, rule, reason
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
            value = _SKETCH.encode(value)
        except (ValueError, TypeError, RecursionError):
            value = f"<{type(value).__name__}>"
    return shorten(value, length).replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def freeze(policy: Policy, identity: Identity, tool: ToolPolicy, sent: dict[str, Any]) -> Frozen:
    bound = {}
    for name, expression in tool.bind.items():
        try:
            value = expression.evaluate(_Values(policy, identity, expression.reads))
            bound[name] = checked_copy(value.isoformat() if isinstance(value, datetime) else value)
        except (RuleError, BadJson) as error:
            raise _broken(f"bind.{name}", error) from None
    try:
        return tool.arguments.freeze(sent, bound)
    except BadArguments as error:
        for fault in error.faults:
            if fault.path and fault.path[0] in bound:
                why = "the host's value does not fit the tool's schema"
                raise _broken(f"bind.{fault.path[0]}", why) from None
        raise Refusal("invalid", "schema", str(error)) from None


def judge(policy: Policy, identity: Identity, tool: ToolPolicy, args: dict[str, Any]) -> Judgement:
    """Every rule is evaluated, so that none can hide behind another. Raises Refusal."""
    asks: dict[str, str] = {}
    allowed_by = None
    charges: tuple[Charge, ...] = ()
    if tool.rules or tool.meters:
        values = _Values(policy, identity, tool.reads, args)
        objections, broken = [], None
        for rule in tool.rules:
            try:
                holds = rule.expression.holds(values)
            except RuleError as error:
                broken = broken or _broken(rule.id, error)
                continue
            if holds == (rule.kind == "require"):
                continue
            if rule.kind == "ask":
                asks[rule.id] = rule.reason
            elif rule.kind == "allow":
                allowed_by = allowed_by or rule.id
            else:
                objections.append(rule)
        if objections:
            raise Refusal("denied", objections[0].id, " ".join(r.reason for r in objections))
        if broken:
            raise broken
        for meter in tool.meters:
            charges += (_charge(meter, values),)
    if tool.effect == "irreversible" and not allowed_by and not asks:
        asks[IRREVERSIBLE] = "It can't be undone, and no rule allows it without approval."
    return Judgement(asks, allowed_by, charges)


def model_charges(policy: Policy, identity: Identity, amount: Decimal) -> tuple[Charge, ...]:
    if not policy.model_meters:
        return ()
    values = _Values(policy, identity, dict.fromkeys(("context", "session", "now")))
    return tuple(replace(_charge(m, values), amount=amount) for m in policy.model_meters)


def reports_failure(
    policy: Policy, identity: Identity, tool: ToolPolicy, args: dict[str, Any], result: Any
) -> bool:
    """Raises RuleError if the policy's `failed` can't tell."""
    if tool.failed is None:
        return False
    return tool.failed.holds(_Values(policy, identity, tool.failed.reads, args, result))


def actual_amount(
    policy: Policy, identity: Identity, actual: Expression, args: dict[str, Any], result: Any
) -> Decimal:
    return _amount(actual, _Values(policy, identity, actual.reads, args, result))


class _Values:
    """What expressions see. Only what they read goes to CEL, which converts a map whole."""

    __slots__ = ("_activation", "_identity", "_policy", "_reads", "_result", "args", "context")

    def __init__(
        self, policy: Policy, identity: Identity, reads: Reads, args: Any = None, result: Any = None
    ) -> None:
        self._policy, self._identity, self._reads, self._result = policy, identity, reads, result
        self.args, self.context = args, identity.context
        self._activation: Activation | None = None

    def activation(self) -> Activation:
        if self._activation is None:
            values = {name: self._value(name, fields) for name, fields in self._reads.items()}
            self._activation = self._policy.compiler.activate(values)
        return self._activation

    def _value(self, name: str, fields: frozenset[str] | None) -> Any:
        if name == "now":
            return datetime.now(UTC)
        if name == "result":
            return _result_for_rules(self._result, fields)
        if name == "session":
            who = self._identity
            scopes = sorted(who.scopes_under(self._policy))
            return {"id": who.session, "principal": who.principal, "scopes": scopes}
        return _only(self.args if name == "args" else self.context, fields)


def _only(value: Any, fields: frozenset[str] | None) -> Any:
    if fields is None or type(value) is not dict:
        return value
    return {name: value[name] for name in fields if name in value}


def _result_for_rules(result: Any, fields: frozenset[str] | None) -> Any:
    if isinstance(result, str) and result.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(BadJson):
            result = parse(result, 2**40)
    try:
        return checked_copy(_only(result, fields), 2**40)
    except BadJson as error:
        raise RuleError(f"in the result, {error}") from None


def _charge(meter: Meter, values: _Values) -> Charge:
    try:
        key = "" if meter.by is None else _key(meter.by.evaluate(values))
        limit = meter.limit if type(meter.limit) is Decimal else _amount(meter.limit, values)
        return Charge(meter, key, _amount(meter.amount, values), limit)
    except RuleError as error:
        raise _broken(f"budgets.{meter.budget}", error) from None


def _key(value: Any) -> str:
    if value is None:
        raise RuleError("the value that splits the budget was not given")
    return value if isinstance(value, str) else canonical(value).decode()


def _amount(quantity: Decimal | Expression, values: _Values) -> Decimal:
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
    reason = f"The rule `{rule}` could not be checked: {str(why).rstrip('.')}."
    return Refusal("denied", rule, reason, broken=True)
