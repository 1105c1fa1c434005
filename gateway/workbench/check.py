"""Finds a policy's errors, and the parts that load but are probably mistakes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.base.text import word_set
from gateway.mcp.upstream.catalog import DEFINITIONS
from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.document import Place
from gateway.policy.fields import Sandbox
from gateway.policy.library.secret_files import has_secret_name
from gateway.policy.permissions import resolve
from gateway.tooling.shape import NUMBERS, Shape
from gateway.workbench.check_loading import load
from gateway.workbench.check_rules import unreachable_rules
from gateway.workbench.dry import HostInputs
from gateway.workbench.init_effects import words_of

_SYSTEM = ("/etc", "/usr", "/var", "/opt", "/srv", "/mnt", "/home", "/root", "/tmp", "/Users")
_PERSONAL = ("~", "~/.config", "~/.local/share", "~/Library")
_NARROWER = "Grant only the files or the folder that it needs."

Finding = tuple[Place, str, str]  # where, what and the fix
_VAGUE = word_set(
    "action api call data do exec execute fn func function get go handle handler helper info it "
    "item main manage misc my op perform process request run set stuff task thing tool update util "
    "work"
)
_BOUNDED_BY = {
    "string": ("maxLength", "pattern", "format"),
    "array": ("maxItems",),
    **dict.fromkeys(NUMBERS, ("maximum", "exclusiveMaximum")),
}
_MOST_NAMED = 8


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
        "wide-grant": () if is_hook else _wide_grants(policy, inputs.server),
        "weak-definition": () if is_hook else _weak_definitions(policy),
    }
    issues = [_from_loading(text, str(path)) for text in policy.warnings]
    for kind, warnings in found.items():
        problems = dict.fromkeys(policy.document.problem(*one) for one in warnings)
        issues += [Issue("warning", kind, p.line, p.message, p.suggestion) for p in problems]
    return sorted(issues, key=lambda issue: issue.line or 0)


def _from_loading(text: str, file: str) -> Issue:
    place = re.match(rf"{re.escape(file)}:(\d+): ", text)
    return Issue("warning", "load", place and int(place[1]), text[place.end() if place else 0 :])


def _undefined(policy: Policy) -> Iterator[Finding]:
    if names := list(policy.absent):
        listed = ", ".join(f"`{name}`" for name in names)
        yield (
            ("tools", names[0]),
            f"There is no definition of {listed}, so arguments and grants were not checked.",
            "Name the tools' file with --tools or under `sources`, or their MCP server after `--`.",
        )


def _scopes(policy: Policy) -> Iterator[Finding]:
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


def _unused_facts(policy: Policy) -> Iterator[Finding]:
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


def _wide_grants(policy: Policy, server: Sequence[str]) -> Iterator[Finding]:
    file, folder = policy.file, policy.document.folder
    for name, tool in policy.tools.items():
        if tool.tool.runner:
            continue
        own = "sandbox" in file.tools[name].model_fields_set
        place: Place = ("tools", name, "sandbox") if own else ("defaults", "sandbox")
        who, settings = f"`{name}`" if own else "Any tool with no `sandbox`", tool.entry.sandbox
        yield from _sandbox_findings(who, place, settings, folder, ruled=bool(tool.rules))
        # Warm tools share memory only if they share their settings.
        if (
            own
            and settings
            and settings.write
            and settings.mode == "fresh"
            and tool.effect == "read"
        ):
            message = f"{who} is a read, but may write to `{settings.write[0]}`."
            yield (*place, "write"), message, "Grant `read`, or change its `effect`."
    local = [(i, s.mcp) for i, s in enumerate(file.sources) if s.mcp and s.mcp.command]
    for index, source in local:
        if "sandbox" in source.model_fields_set:
            place = ("sources", index, "mcp", "sandbox")
            yield from _sandbox_findings("The server", place, source.sandbox, folder, ruled=False)
    if server or any("sandbox" not in source.model_fields_set for _, source in local):
        place = ("defaults", "sandbox")
        yield from _sandbox_findings(
            "The server", place, file.defaults.sandbox, folder, ruled=False
        )


def _sandbox_findings(
    who: str, place: Place, settings: Sandbox | None, folder: Path, *, ruled: bool
) -> Iterator[Finding]:
    if settings is None or not settings.confine:
        fix = "If it can be confined, grant it what it needs instead."
        yield place, f"{who} runs unconfined, with all of your files and the network.", fix
        return
    broad = [resolve(folder, path) for path in (*_SYSTEM, *_PERSONAL)]
    for key, paths in (("read", settings.read), ("write", settings.write)):
        for text in paths:
            path = resolve(folder, text)
            if covered := next((one for one in broad if one.is_relative_to(path)), None):
                yield (*place, key), f"{who} may {key} all of {covered}.", _NARROWER
            elif not ruled and (secret := _secret_in(path)):
                message = f"{who} may {key} `{text}`, which holds `{secret}`, and has no rules."
                yield (*place, key), message, _NARROWER
    if "*" in settings.network and not ruled:
        fix = "Name the hosts, or add a rule with host_in()."
        yield (*place, "network"), f"{who} may reach any public host.", fix


def _secret_in(folder: Path) -> str | None:
    try:
        return min((f.name for f in folder.iterdir() if has_secret_name(str(f))), default=None)
    except OSError:  # a file, which was then granted on purpose
        return None


def _weak_definitions(policy: Policy) -> Iterator[Finding]:
    for name, tool in policy.tools.items():
        built_in = str(getattr(tool.tool.handler, "__module__", "")).startswith("gateway.builtin")
        if built_in or name in DEFINITIONS:
            continue
        place = ("tools", name)
        if all(
            word in _VAGUE or word.isdigit() or len(word) == 1 for word in words_of(name) or [name]
        ):
            yield place, f"`{name}` is a vague name.", "Say what it does to what, as in get_order."
        if not tool.tool.description.strip():
            fix = "A model chooses tools by their descriptions. Add a docstring."
            yield place, f"`{name}` has no description.", fix
        fields = list(_fields(Shape.of(tool.offered_schema), "", set()))
        if untyped := [path for path, shape in fields if shape.types is None]:
            yield place, f"`{name}` gives no type for {_named(untyped)}.", "Annotate each."
        if unbounded := [p for p, shape in fields if _unbounded(shape) and not _is_ruled(tool, p)]:
            fix = "Add maxLength, maximum or maxItems, to the tool or under `schema`."
            yield place, f"`{name}` sets no bound on {_named(unbounded)}.", fix


def _fields(shape: Shape, above: str, seen: set[int]) -> Iterator[tuple[str, Shape]]:
    if id(shape) in seen:  # a recursive schema
        return
    seen.add(id(shape))
    for name, field in shape.fields.items():
        yield above + name, field
        yield from _fields(field, f"{above}{name}.", seen)
        yield from _fields(field.items, f"{above}{name}[].", seen)


def _unbounded(shape: Shape) -> bool:
    return shape.choices is None and any(
        not any(True for keyword in _BOUNDED_BY[kind] for _ in shape.keyword(keyword))
        for kind in _BOUNDED_BY.keys() & (shape.types or ())
    )


def _is_ruled(tool: ToolPolicy, path: str) -> bool:
    """Whether a rule or a budget reads the field. That is the usual way to bound a value."""
    read = tool.reads.get("args", frozenset())
    return read is None or path.partition(".")[0].removesuffix("[]") in read


def _named(paths: list[str]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(f"`{path}`" for path in paths[:_MOST_NAMED]) + more
