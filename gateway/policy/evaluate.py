"""Applies a policy to one call: before it runs, and to its result. Nothing here writes."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from gateway.base.jsonvalue import BadJson, OverLimit, canonical, checked_copy, parse
from gateway.base.running import SessionPaths
from gateway.base.text import shorten, suggest
from gateway.core import wording
from gateway.core.identity import Identity
from gateway.core.refusals import Code, Refusal
from gateway.policy.argument_errors import BadArguments
from gateway.policy.arguments import Frozen
from gateway.policy.cel.compiler import Expression, RuleError, Unmet
from gateway.policy.compiled import Meter, Policy, Rule, ToolPolicy
from gateway.policy.expressions import recalls
from gateway.policy.library.secret_files import has_secret_name
from gateway.policy.memory import Key, Memory
from gateway.policy.values import Values
from gateway.policy.variables import fill_path
from gateway.sandbox.permissions import PathTemplate
from gateway.tooling.shape import type_of

IRREVERSIBLE = "effect: irreversible"

_SKETCH = json.JSONEncoder(ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>")


class PolicyRefusal(Exception):
    """The policy refuses the call."""

    def __init__(self, code: Code, rule: str, **fields: Any) -> None:
        self.refusal = Refusal(code, rule, fields)


class Charge(NamedTuple):
    """What a call takes from one budget."""

    meter: Meter
    key: str  # the value of the budget's `by`
    amount: Decimal
    limit: Decimal


@dataclass(frozen=True, slots=True)
class FactChange:
    name: str
    key: Key | None  # None means every key, because the one that is meant could not be worked out
    value: tuple[Any, ...]  # empty means that the fact is forgotten
    once: bool
    max_age: float | None
    trouble: str = ""


def parse_arguments(policy: Policy, raw: Any) -> dict[str, Any]:
    limits = policy.file.limits
    try:
        if isinstance(raw, str | bytes):
            blank = not raw or raw.isspace()
            value = {} if blank else parse(raw, limits.argument_size, limits.argument_depth)
        else:
            value = checked_copy(raw, limits.argument_size, limits.argument_depth)
    except OverLimit as error:
        raise PolicyRefusal(
            Code.TOO_LARGE, "parse", detail=str(error), measure=error.measure
        ) from None
    except BadJson as error:
        raise PolicyRefusal(Code.BAD_JSON, "parse", detail=str(error)) from None
    if value is None:
        return {}
    if type(value) is not dict:
        raise PolicyRefusal(Code.NOT_AN_OBJECT, "parse", type=type_of(value))
    return value


def callable_tools(policy: Policy, identity: Identity) -> list[ToolPolicy]:
    scopes = identity.scopes_under(policy.principals)
    return [
        tool
        for tool in policy.tools.values()
        if tool.scopes <= scopes and not (tool.tool.held or _is_another_users(tool, identity))
    ]


def find_tool(policy: Policy, identity: Identity, name: Any) -> ToolPolicy:
    tool = policy.by_any_name.get(name) if isinstance(name, str) else None
    if tool is None:
        shown = printable(name)
        if shown in policy.absent:
            raise PolicyRefusal(Code.TOOL_NOT_GIVEN, "allowlist", tool=shown)
        hint = suggest(shown, [tool.alias for tool in callable_tools(policy, identity)])
        raise PolicyRefusal(Code.UNKNOWN_TOOL, "allowlist", tool=shown, hint=hint)
    if tool.scopes and (missing := tool.scopes - identity.scopes_under(policy.principals)):
        raise PolicyRefusal(Code.MISSING_SCOPE, "scopes", scopes=", ".join(sorted(missing)))
    if _is_another_users(tool, identity):
        raise PolicyRefusal(Code.TOOL_NOT_OFFERED, "allowlist", tool=tool.name)
    if tool.tool.held:
        raise PolicyRefusal(Code.DEFINITION_CHANGED, "pinned", detail=tool.tool.held)
    return tool


def _is_another_users(tool: ToolPolicy, identity: Identity) -> bool:
    users = tool.tool.users
    return users is not None and (identity.tenant, identity.subject) not in users


def printable(value: Any, length: int = 200) -> str:
    """Turn whatever a model sent into text of a bounded length that can be stored."""
    if not isinstance(value, str):
        try:
            value = _sketch(value, length)
        except (ValueError, TypeError, RecursionError):
            value = f"<{type(value).__name__}>"
    return shorten(value, length).replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _sketch(value: Any, length: int) -> str:
    """Write only the start of the value, since it may have been refused for its size."""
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


def session_paths(
    policy: Policy, identity: Identity, templates: Iterable[PathTemplate]
) -> SessionPaths:
    """Return the paths that a sandbox grants to this session alone."""
    read: list[str] = []
    write: list[str] = []
    for root, rest, writable in templates:
        try:
            path = os.path.join(root, filled := fill_path(rest, identity))
            if path in policy.fixed_paths:
                raise ValueError("the policy uses that folder for another grant")
            if has_secret_name(f"/{filled}") and not has_secret_name(f"/{rest}"):
                raise ValueError("it would have the name of a secret file")
            # The worker checks this again, on the very folder that it is granted.
            if os.path.realpath(path) != path:
                raise ValueError("a part of the path is a symbolic link")
        except ValueError as error:
            shown = os.path.join(os.path.basename(root), rest)
            raise PolicyRefusal(
                Code.SANDBOX_PATH, "sandbox", path=shown, detail=str(error)
            ) from None
        (write if writable else read).append(path)
    return SessionPaths(tuple(read), tuple(write))


def freeze(tool: ToolPolicy, sent: dict[str, Any], bound: dict[str, Any]) -> Frozen:
    try:
        return tool.arguments.freeze(sent, bound)
    except BadArguments as error:
        for fault in error.faults:
            if fault.path and fault.path[0] in bound:
                why = "the host's value does not fit the tool's schema"
                raise _broken(f"bind.{fault.path[0]}", why) from None
        raise PolicyRefusal(Code.SCHEMA, "schema", detail=str(error)) from None


def values_for(
    policy: Policy, identity: Identity, memory: Memory, tool: ToolPolicy, args: Mapping[str, Any]
) -> Values:
    """Return the variables for the expressions that are evaluated before the call runs."""
    values = Values(policy, identity, memory, tool.reads, args, None, tool.arguments.shape)
    values.served = bool(tool.tool.confinement)
    return values


def apply_rules(
    policy: Policy, identity: Identity, memory: Memory, tool: ToolPolicy, args: Mapping[str, Any]
) -> tuple[dict[str, str], str | None, Sequence[Charge]]:
    """Return the reasons to ask by rule, the rule that allows the call, and its charges.

    Every rule is evaluated, so that none can hide behind another. Raises PolicyRefusal.
    """
    asks: dict[str, str] = {}
    allowed_by, note = None, ""
    charges: Sequence[Charge] = ()
    if tool.rules or tool.meters:
        values = values_for(policy, identity, memory, tool, args)
        objections = []
        for rule, holds in zip(tool.rules, rule_results(tool, values), strict=True):
            if holds is (rule.kind == "require"):
                continue
            if holds is True and rule.kind == "ask":
                asks[rule.id] = rule.reason
            elif holds is True and rule.kind == "allow":
                allowed_by = allowed_by or rule.id
            else:
                objections.append((rule, holds))
        note = values.note
        if objections:
            raise refusal_for(tool, objections, note)
        if tool.meters:
            charges = [_charge(meter, values) for meter in tool.meters]
        if values.met_unknowns:
            asks = dict(_in_doubt(tool, values)) | asks
    if tool.effect == "irreversible" and not allowed_by and not asks:
        asks[IRREVERSIBLE] = wording.IRREVERSIBLE
    if note and asks:
        asks[next(iter(asks))] += note
    return asks, allowed_by, charges


def check_stored(
    policy: Policy,
    identity: Identity,
    memory: Memory,
    tool: ToolPolicy,
    args: Mapping[str, Any],
    value: Any,
    skips_memory: bool,
) -> None:
    """Raise PolicyRefusal if the rules would keep this stored result from this session.

    Nothing runs, so the rules that allow or ask play no part, and neither do budgets.
    """

    def applies(rule: Rule) -> bool:
        return rule.kind not in ("allow", "ask") and not (skips_memory and recalls(rule.expression))

    values = values_for(policy, identity, memory, tool, args)
    objections = [
        (rule, holds)
        for rule, holds in zip(tool.rules, rule_results(tool, values), strict=True)
        if applies(rule) and holds is not (rule.kind == "require")
    ]
    if objections:
        raise refusal_for(tool, objections, values.note)
    if value is not None and tool.withholds:
        result = tool.tool.reply(value).result if tool.tool.reply else value
        reads, shape = tool.reads_afterwards, tool.arguments.shape
        values = Values(policy, identity, memory, reads, args, result, shape)
        if rule := withholding(filter(applies, tool.withholds), values):
            raise PolicyRefusal(Code.RULE, rule.id, reason=rule.reason)


def withholding(rules: Iterable[Rule], values: Values) -> Rule | None:
    """Return the rule that keeps a result from the model. One that can't be evaluated does so."""
    for rule in rules:
        try:
            if rule.expression.holds(values):
                return rule
        except RuleError as error:
            reason = f"The rule `{rule.id}` could not be checked."
            return replace(rule, reason=reason, trouble=str(error))
    return None


def fact_changes(tool: ToolPolicy, values: Values, *, succeeded: bool) -> Iterator[FactChange]:
    """Yield what `remember` keeps. A fact that may be out of date is forgotten instead."""
    for memo in tool.remember:
        key: Key | None = None
        value: tuple[Any, ...] = ()
        trouble = ""
        try:
            key = () if memo.key is None else (_plain(memo.key, values),)
            value = (_plain(memo.value, values),) if succeeded else ()
        except (RuleError, BadJson) as error:
            trouble = str(error) if succeeded else ""
        yield FactChange(memo.fact, key, value, memo.once, memo.max_age, trouble)


def _plain(expression: Expression, values: Values) -> Any:
    return checked_copy(expression.evaluate_as_json(values), 2**40)


def refusal_for(
    tool: ToolPolicy, objections: Sequence[tuple[Rule, bool | RuleError]], note: str
) -> PolicyRefusal:
    """Report the rules that refuse the call, or else a broken rule, or else a missing fact."""
    if refusing := [rule for rule, holds in objections if type(holds) is bool]:
        reason = " ".join(dict.fromkeys(rule.reason for rule in refusing)) + note
        code = Code.RULE_ON_MEMORY if tool.recalls else Code.RULE
        return PolicyRefusal(code, refusing[0].id, reason=reason)
    rule, error = min(objections, key=lambda objection: isinstance(objection[1], Unmet))
    return _broken(rule.id, Unmet(f"{error} {rule.reason}") if isinstance(error, Unmet) else error)


def _in_doubt(tool: ToolPolicy, values: Values) -> Iterator[tuple[str, str]]:
    """Yield the rules whose answers depend on whether a call that ended `unknown` took effect."""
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
    return tuple(_charge(m, values)._replace(amount=amount) for m in policy.model_meters)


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


def _broken(rule: str, why: object) -> PolicyRefusal:
    if isinstance(why, Unmet):
        return PolicyRefusal(Code.RULE_ON_MEMORY, rule, reason=str(why))
    return PolicyRefusal(Code.RULE_ERROR, rule, detail=str(why))


def rule_results(tool: ToolPolicy, values: Values) -> Sequence[bool | RuleError]:
    """Return the value of each of `tool.rules`, in order, or the error that prevented it.

    The tool's batch is evaluated first. It also holds the budget expressions, whose results stay
    in `values`. A rule is evaluated alone only if the batch gave no answer for that rule.
    """
    evaluated = values.evaluated = tool.batch.evaluate(values)
    results: list[bool | RuleError] = []
    for rule in tool.rules:
        result = evaluated.get(rule.expression)
        if type(result) is not bool:
            try:
                result = rule.expression.holds(values)
            except RuleError as error:
                result = error
        results.append(result)
    return results
