"""Finds a policy's errors, and the parts that load but are probably mistakes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.policy.compiled import Policy
from gateway.policy.document import Place
from gateway.workbench.check_definitions import weak_definitions
from gateway.workbench.check_grants import wide_grants
from gateway.workbench.check_loading import load
from gateway.workbench.check_rules import unreachable_rules
from gateway.workbench.dry import HostInputs


@dataclass(frozen=True)
class Issue:
    severity: str  # error or warning
    kind: str
    line: int | None
    message: str
    suggestion: str | None = None


def check_policy(path: Path, inputs: HostInputs) -> list[Issue]:
    """Return the errors or, if the policy loads, the warnings."""
    errors, policy, is_hook = load(path, inputs)
    if policy is None:
        return [Issue("error", "load", p.line, p.message, p.suggestion) for p in errors]
    found = {
        "no-definition": _undefined(policy),
        "unreachable": unreachable_rules(policy),
        "scope": _scopes(policy),
        "unused": _unused_facts(policy),
        "wide-grant": () if is_hook else wide_grants(policy, inputs.server),
        "weak-definition": () if is_hook else weak_definitions(policy),
    }
    issues = [_from_loading(text, str(path)) for text in policy.warnings]
    for kind, warnings in found.items():
        problems = dict.fromkeys(policy.document.problem(*one) for one in warnings)
        issues += [Issue("warning", kind, p.line, p.message, p.suggestion) for p in problems]
    return sorted(issues, key=lambda issue: issue.line or 0)


def _from_loading(text: str, file: str) -> Issue:
    place = re.match(rf"{re.escape(file)}:(\d+): ", text)
    return Issue("warning", "load", place and int(place[1]), text[place.end() if place else 0 :])


def _undefined(policy: Policy) -> Iterator[tuple[Place, str, str]]:
    if names := list(policy.absent):
        listed = ", ".join(f"`{name}`" for name in names)
        yield (
            ("tools", names[0]),
            f"There is no definition of {listed}, so arguments and grants were not checked.",
            "Name the tools' file with --tools or under `sources`, or their MCP server after `--`.",
        )


def _scopes(policy: Policy) -> Iterator[tuple[Place, str, str]]:
    file, needed = policy.file, set[str]()
    for name, entry in file.tools.items():
        wanted = {*entry.scopes, *file.defaults.scopes}
        needed |= wanted
        if wanted and not any(wanted <= held for held in policy.principals.values()):
            message = f"Nobody can call `{name}`: no one principal holds all of its scopes."
            yield ("tools", name, "scopes"), message, "A session needs every scope that is listed."
    expressions = _expressions(policy)
    for principal, held in policy.principals.items():
        for scope in sorted(held - needed):
            if not re.search(rf"""["']{re.escape(scope)}["']""", expressions):
                message = f"`{principal}` holds the scope `{scope}`, which no tool or rule needs."
                yield (
                    ("principals", principal),
                    message,
                    "Remove it, or add it to a tool's `scopes`.",
                )


def _unused_facts(policy: Policy) -> Iterator[tuple[Place, str, str]]:
    expressions = _expressions(policy)
    for name, entry in policy.file.tools.items():
        for index, memo in enumerate(entry.remember):
            if not re.search(
                rf"""(fact|known)\s*\(\s*["']{re.escape(memo.fact)}["']""", expressions
            ):
                message = f"No rule reads the fact `{memo.fact}`."
                yield ("tools", name, "remember", index), message, "Remove it, or use fact() on it."


def _expressions(policy: Policy) -> str:
    """Return the text of every expression, even for tools that were not given."""
    file = policy.file
    parts: list[object] = [part for b in file.budgets.values() for part in (b.limit, b.by)]
    for entry in (file.defaults, *file.tools.values()):
        parts += [entry.failed, *entry.bind.values()]
        parts += [getattr(rule, rule.kind) for rule in entry.rules]
        parts += [part for spend in entry.spend.values() for part in (spend.amount, spend.actual)]
        parts += [part for memo in entry.remember for part in (memo.key, memo.value)]
    return "\n".join(part for part in parts if isinstance(part, str))
