"""Where each rule is written in the policy's file, and which tools share it."""

from __future__ import annotations

from dataclasses import dataclass, field

from gateway.policy.compiled import Policy, Rule
from gateway.policy.document import Place


@dataclass
class SourceRule:
    id: str
    place: Place
    line: int | None
    tools: list[str] = field(default_factory=list)


def source_rules(policy: Policy) -> list[SourceRule]:
    """A rule under `defaults`, or one that a YAML alias repeats, is one rule."""
    file, document = policy.file, policy.document
    found: dict[Place, SourceRule] = {}
    originals: dict[tuple[object, ...], Place] = {}
    for name, entry in file.tools.items():
        tool = policy.tools.get(name)
        compiled: dict[tuple[str, str], list[Rule]] = {}
        for rule in (*tool.rules, *tool.withholds) if tool else ():
            compiled.setdefault((rule.kind, rule.expression.text), []).append(rule)
        for owner, rules in ((("defaults",), file.defaults.rules), (("tools", name), entry.rules)):
            for index, stated in enumerate(rules):
                text = getattr(stated, stated.kind)
                place: Place = (*owner, "rules", index, stated.kind)
                # What an alias brings in has no lines of its own.
                original = originals.setdefault((stated.id, stated.kind, text), place)
                place = place if place in document.lines else original
                if place not in found:
                    alike = [rule.id for rule in compiled.get((stated.kind, text), ())]
                    unnamed = (id for id in alike if id.startswith(f"{stated.kind}: "))
                    id = stated.id or next(unnamed, f"{stated.kind}: {text}")
                    found[place] = SourceRule(id, place, document.problem(place, "").line)
                found[place].tools.append(name)
    return sorted(found.values(), key=lambda rule: rule.line or 0)
