"""Drafts a policy that allows no more than the log shows to be needed."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from gateway.audit.search import Filter
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import dump_text
from gateway.base.text import counted
from gateway.policy import memory, permissions, schemas
from gateway.policy.cel.compiler import Expression
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.fields import Sandbox
from gateway.policy.library.secret_files import has_secret_name
from gateway.runtime.sources import source_files
from gateway.store import locate, store_files
from gateway.workbench.dry import HostInputs
from gateway.workbench.learn_use import MOST_CHOICES, Arguments, ToolUsage, ValueStats, usage
from gateway.workbench.replay import Replay
from gateway.workbench.replay_log import PolicyLog
from gateway.workbench.replay_setup import ReplaySetup, replay_setup
from gateway.workbench.yaml_writer import Commented, plain

_APPROVED, _UNUSED = "always-approved", "unused"
_REPEATS_FOR_A_LIST = 5  # an argument is held to the values seen once each has come up this often
_SHORTEST_TEXT_LIMIT = 32
_EXACT = 2**53


@dataclass(frozen=True)
class LearnedPolicy:
    before: dict[str, Any]
    draft: dict[str, Any]  # with comments
    notes: list[str]
    calls: int
    tools: int

    @property
    def policy(self) -> Any:
        return plain(self.draft)


def learn(
    path: Path, log: PolicyLog, inputs: HostInputs, only: Filter, approvals: int
) -> LearnedPolicy:
    """Learn from the calls that ran and that the policy still allows. Then replay the draft."""
    with replay_setup(path, log, inputs) as setup:
        policy = setup.dry.runtime.policy
        denied = _denied(setup, only)
    uses, text = usage(log, policy, only, denied), policy.document
    hidden = dict.fromkeys(store_files(locate(inputs.store)), "the store")
    read_only = dict.fromkeys(source_files(text, policy.file), "a file of tools")
    protected = permissions.Protected(hidden, read_only | {path.absolute(): "the policy itself"})
    draft = _Draft(policy, uses, protected, approvals)
    data = plain(draft.data)
    drafted = replace(text, data=data, text=dump_text(data), name="the draft", lines={})
    with replay_setup(drafted, log, inputs) as setup:
        lost = _denied(setup, only) - denied
    if denied:
        draft.notes.append(f"Left out, since the policy denies them now: {_listed(denied)}.")
    if lost:
        draft.notes.append(f"The draft would deny these, which had run: {_listed(lost)}.")
    if policy.file.tests and data != text.data:
        draft.notes.append(
            "Run `gateway test` afterwards: a test may use what the draft takes away."
        )
    calls = sum(use.ran.calls for use in uses.values())
    return LearnedPolicy(text.data, draft.data, draft.notes, calls, len(uses))


def _denied(setup: ReplaySetup, only: Filter) -> set[str]:
    findings = Replay(setup, only).findings()
    denied = {finding.id for finding in findings if finding.now == "deny"}
    records = setup.log.records() if denied else ()
    return {
        one["call"] for one in records if one["call"] in denied and one.get("verdict") == "allow"
    }


def _listed(calls: Collection[str]) -> str:
    first = ", ".join(id[-8:] for id in sorted(calls)[:5])
    return first + (f" and {len(calls) - 5:,} more calls" if len(calls) > 5 else "")


class _Draft:
    """`data` is the new policy, with comments. `notes` says what was left for a person."""

    def __init__(
        self,
        policy: Policy,
        uses: Mapping[str, ToolUsage],
        protected: permissions.Protected,
        least_approvals: int,
    ) -> None:
        if not uses:
            raise GatewayError(
                "No call that this policy allows has run. There is nothing to learn."
            )
        self._policy, self._uses, self._protected = policy, uses, protected
        self._least_approvals = least_approvals
        self.notes: list[str] = []
        self.data = dict(policy.document.data)
        kept = self._needed_tools()
        self.data["tools"] = {
            name: self._used(kept[name], entry) if name in uses else _disabled(entry)
            for name, entry in self.data["tools"].items()
            if name in kept
        }
        self._narrow_scopes(kept)
        self._drop_idle_budgets(kept)

    def _needed_tools(self) -> dict[str, ToolPolicy]:
        """Return the tools that ran, and the tools that their rules refer to."""
        tools = self._policy.tools
        kept = {name: tools[name] for name in self._uses}
        waiting = list(kept.values())
        while waiting:
            for function, literals in (
                c for e in _expressions(waiting.pop()) for c in e.host_calls
            ):
                if function not in memory.NAMES - {"trusted"}:
                    continue
                if function == "history":
                    named = [literals[0]]
                else:
                    named = [n for n, t in tools.items() if literals[0] in _facts_of(t)]
                if kept.keys().isdisjoint(named):
                    kept[named[0]] = tools[named[0]]
                    waiting.append(tools[named[0]])
        return kept

    def _used(self, tool: ToolPolicy, entry: dict[str, Any]) -> dict[str, Any]:
        use, entry = self._uses[tool.name], dict(entry)
        added = tool.entry.schema_ or {}
        fields = dict(added.get("properties", {}))
        for name, seen in use.ran.items():
            if name not in tool.bind and (limits := _limits(tool, name, seen)):
                stated = fields.get(name)
                fields[name] = (stated if isinstance(stated, dict) else {}) | limits
        if fields != added.get("properties", {}):
            count = counted(use.ran.calls, "call")
            entry["schema"] = Commented(added | {"properties": fields}, f"as seen in {count}")
        if rule := self._allow_rule(tool, use):
            entry["rules"] = [*entry.get("rules", ()), rule]
        if use.blocked and tool.entry.sandbox is not None:
            stated = entry.get("sandbox", self.data.get("defaults", {}).get("sandbox", {}))
            if (sandbox := self._with_grants(tool, stated, use)) != stated:
                entry["sandbox"] = Commented(sandbox, "wider, since calls failed without it")
        return entry

    def _allow_rule(self, tool: ToolPolicy, use: ToolUsage) -> Commented | None:
        approved = use.approved
        if tool.effect != "irreversible" or use.objections:
            return None
        if approved.calls < self._least_approvals:
            return None
        names = sorted({*tool.arguments.shape.fields, *approved} - tool.bind.keys())
        terms = {name: _term(name, approved) for name in names}
        free = [name for name in names if terms[name] is None]
        text = " && ".join(filter(None, terms.values())) or "true"
        if free:
            # Only a person can tell harmless free text from an account's number.
            by_hand = f" If any {' and any '.join(free)} is harmless, add `allow: {text}`."
            self.notes.append(
                f"All {approved.calls:,} requests for `{tool.name}` were approved, but "
                f"`{free[0]}` varied too much for a safe `allow` rule."
                + ("" if any(approved[name].addresses for name in free) else by_hand)
            )
            return None
        if any(rule.expression.text == text for rule in tool.rules):
            return None
        taken = {rule.id for rule in (*tool.rules, *tool.withholds)}
        ids = (
            _APPROVED + (f"-{number}" if number > 1 else "") for number in range(1, len(taken) + 2)
        )
        above = (f"All {approved.calls:,} such requests were approved.",)
        return Commented(
            {"id": next(id for id in ids if id not in taken), "allow": text}, above=above
        )

    def _with_grants(
        self, tool: ToolPolicy, sandbox: dict[str, Any], use: ToolUsage
    ) -> dict[str, Any]:
        for line, chosen in sorted(use.blocked.items()):
            try:
                ((key, value),) = yaml.safe_load(line).items()
                wider = sandbox | {key: self._joined(key, sandbox.get(key, []), value)}
                settings = Sandbox.model_validate(wider)
            except (yaml.YAMLError, ValidationError, AttributeError, ValueError, TypeError):
                continue
            folder = self._policy.document.folder
            faults = permissions.permission_problems(settings, tool.effect, folder, self._protected)
            why = next((message for _, message, _ in faults), "")
            if chosen:
                why = "The call's arguments chose it."
            elif key in ("read", "write") and any(map(has_secret_name, value)):
                why = "It is a secret file."
            elif key == "write" and tool.effect == "read":
                why = "The tool's effect is read."
            if why:
                self.notes.append(f"`{tool.name}` failed without `{line}`. Not granted: {why}")
            else:
                sandbox = wider
        return sandbox

    def _joined(self, key: str, stated: Any, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        stated = [stated] if isinstance(stated, str) else stated
        if key == "network":
            return list(dict.fromkeys([*stated, *value]))
        folder = permissions.resolve(self._policy.document.folder, ".")
        granted = [permissions.resolve(folder, path) for path in stated]
        new = [permissions.resolve(folder, path) for path in value]
        return stated + [
            os.path.relpath(path, folder) if path.is_relative_to(folder.parent) else str(path)
            for path in new
            if not any(map(path.is_relative_to, granted))
        ]

    def _narrow_scopes(self, kept: Mapping[str, ToolPolicy]) -> None:
        for expression in (one for tool in kept.values() for one in _expressions(tool)):
            fields = expression.reads.get("session", ())
            if fields is None or "scopes" in fields:
                self.notes.append("Scopes are left as they are, since a rule reads them.")
                return
        principals = dict(self.data.get("principals", {}))
        for name, stated in self._policy.file.principals.items():
            uses = self._uses
            used = (t for n, t in kept.items() if n not in uses or name in uses[n].principals)
            needed = frozenset[str]().union(*(tool.scopes for tool in used))
            if not needed.issuperset(stated.scopes):
                principals[name] = {"scopes": [one for one in stated.scopes if one in needed]}
                self.data["principals"] = principals

    def _drop_idle_budgets(self, kept: Mapping[str, ToolPolicy]) -> None:
        meters = [*self._policy.model_meters, *(m for tool in kept.values() for m in tool.meters)]
        drawn = {meter.budget for meter in meters} | self._policy.file.defaults.spend.keys()
        budgets = {name: b for name, b in self.data.get("budgets", {}).items() if name in drawn}
        if budgets:
            self.data["budgets"] = budgets
        else:
            self.data.pop("budgets", None)


def _disabled(entry: dict[str, Any]) -> dict[str, Any]:
    rules = entry.get("rules", [])
    if any(rule.get("id") == _UNUSED for rule in rules):
        return entry
    rule = {"id": _UNUSED, "deny": True, "reason": "This tool is switched off."}
    why = ("It never ran. It stays listed because other rules refer to it.",)
    return entry | {"rules": [*rules, Commented(rule, above=why)]}


def _facts_of(tool: ToolPolicy) -> set[str]:
    return {memo.fact for memo in tool.remember}


def _expressions(tool: ToolPolicy) -> Iterator[Expression]:
    parts: list[object] = [tool.failed, *tool.bind.values()]
    parts += [rule.expression for rule in (*tool.rules, *tool.withholds)]
    parts += [part for memo in tool.remember for part in (memo.key, memo.value)]
    parts += [part for m in tool.meters for part in (m.amount, m.actual, m.by, m.limit)]
    return (part for part in parts if isinstance(part, Expression))


def _limits(tool: ToolPolicy, name: str, seen: ValueStats) -> dict[str, Any]:
    """Return the schema keywords that would narrow this argument to what was seen."""
    shape = tool.arguments.shape
    offered = tool.offered_schema["properties"].get(name)
    offered = offered if isinstance(offered, dict) else {}
    limits: dict[str, Any] = {}
    if seen.kind == "number":
        limits = {"minimum": seen.low, "maximum": seen.high}
    elif seen.kind == "array":
        limits = {"maxItems": seen.longest}
    elif seen.kind == "string":
        few = seen.choices and seen.count >= max(
            _REPEATS_FOR_A_LIST * len(seen.choices), MOST_CHOICES
        )
        if seen.choices and few and not seen.null:
            known = offered.get("enum") or shape.field(name).choices or ()
            return {} if {*map(str, known)} == seen.choices else {"enum": sorted(seen.choices)}
        if not shape.field(name).choices and "enum" not in offered:
            # Lengths vary by chance, so there is room to spare: the next power of two.
            limits = {"maxLength": max(1 << seen.longest.bit_length(), _SHORTEST_TEXT_LIMIT)}
    for key, value in list(limits.items()):
        stated = [
            one for one in (offered.get(key), *shape.field(name).keyword(key)) if one is not None
        ]
        if any(one >= value if key == "minimum" else one <= value for one in stated):
            del limits[key]
    return {} if any(schemas.overlay_faults({"properties": {name: limits}}, shape, ())) else limits


def _term(name: str, approved: Arguments) -> str | None:
    """Return a useful condition that every approved value of this argument met, if any."""
    quoted = json.dumps(name, ensure_ascii=False)
    value, given = f"args[{quoted}]", f"({quoted} in args)"
    if name.isascii() and name.isidentifier() and name not in ("in", "true", "false", "null"):
        value, given = f"args.{name}", f"has(args.{name})"
    seen = approved.get(name)
    if seen is None or not seen.count:
        return f"!{given}"
    choices = json.dumps(sorted(seen.choices or (), key=str), ensure_ascii=False)
    repeated = seen.choices and (seen.addresses or 2 * len(seen.choices) <= seen.count)
    if seen.kind == "number" and max(-seen.low, seen.high) < _EXACT:
        term = f"{value} >= {seen.low} && {value} <= {seen.high}"
    elif seen.kind == "boolean" or (seen.kind == "string" and repeated):
        term = f"{value} in {choices}"
    elif seen.kind == "array" and repeated:
        term = f"{value}.all(one, one in {choices})"
    else:
        return None
    return term if seen.count == approved.calls else f"(!{given} || {term})"
