"""Adapts a policy to the tools that Claude Code runs, and refuses what can't be enforced."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from gateway.adapters.hook import catalog
from gateway.adapters.hook.client_call import LONGEST_CALL, ClientRunner
from gateway.base.errors import PolicyError
from gateway.policy.document import Document, Place
from gateway.policy.model import Defaults, PolicyFile
from gateway.tooling.tool import Tool

Fault = tuple[Place, str, str]
Fitted = tuple[PolicyFile, Mapping[str, Tool]]

# These list what works, so a new key of the policy format is refused until it is added here.
_TOOL_KEYS = {"effect", "idempotent", "scopes", "rules", "schema_", "spend", "redact", "failed"}
_TOOL_KEYS |= {"approval", "remember", "returns"}
_RULE_KINDS = {"deny", "require", "ask", "allow"}
_TOP_KEYS = {"version", "name", "principals", "limits", "budgets", "prices", "approval", "hosted"}
_TOP_KEYS |= {"redact", "defaults", "tools", "tests", "sources"}
_LIMITS = {"calls", "argument_size", "argument_depth", "function_timeout"}
# These values ask for nothing.
_AS_IT_RUNS = {"sandbox": None, "breaker": None, "attempts": 1}
_INSTEAD = {
    "sandbox": "Remove it, and use Claude Code's own sandbox; serve MCP tools by `gateway mcp`.",
    "timeout": "Remove it. For Bash, a rule can bound `args.timeout`.",
}


def for_hook(document: Document, file: PolicyFile) -> Fitted:
    """Behind the command hook, every tool is Claude Code's."""
    return fit(document, file, file.tools, list(_beyond_a_hook(file)))


def fit(
    document: Document, file: PolicyFile, names: Collection[str], faults: list[Fault]
) -> Fitted:
    """`names` are the listed tools that Claude Code runs, and `faults` those found already."""
    for name in names:
        faults += _tool_faults(file, name)
    if faults:
        raise PolicyError(*dict.fromkeys(document.problem(*fault) for fault in faults))
    # The deadline only says when to stop waiting for a report: a prompt may be open for hours.
    as_run = _AS_IT_RUNS | {"timeout": LONGEST_CALL}
    entries = {name: file.tools[name].model_copy(update=as_run) for name in names}
    tools = {name: _tool(name, file) for name in names}
    return file.model_copy(update={"tools": file.tools | entries}), tools


def _tool(name: str, file: PolicyFile) -> Tool:
    schema = catalog.schema_of(name, file.tools[name].schema_)
    tool = Tool({"name": name, "input_schema": schema}, dict)
    tool.runner, tool.ordered = ClientRunner(), False
    return tool


def _tool_faults(file: PolicyFile, name: str) -> Iterator[Fault]:
    entry = file.tools[name]
    sections: list[tuple[Place, Defaults, set[str]]] = [
        (("tools", name), entry, entry.model_fields_set),
        (("defaults",), file.defaults, file.defaults.model_fields_set - entry.model_fields_set),
    ]
    for place, section, keys in sections:
        for key in sorted(keys - _TOOL_KEYS):
            if key not in _AS_IT_RUNS or getattr(section, key) != _AS_IT_RUNS[key]:
                what = f"`{name}`" if section is entry else "its tools"
                message = f"Claude Code runs {what} itself, so `{key}` can't be enforced."
                yield (*place, key), message, _INSTEAD.get(key, "Remove it.")
        for index, rule in enumerate(section.rules):
            if rule.kind not in _RULE_KINDS:
                message = f"A hook can't enforce `{rule.kind}`."
                yield (*place, "rules", index), message, "Remove the rule."
    if file.approval_for(name).timeout >= LONGEST_CALL:
        yield ("approval",), "A hook can't wait a day for an approval.", "Shorten the `timeout`."


def _beyond_a_hook(file: PolicyFile) -> Iterator[Fault]:
    for key in sorted(file.model_fields_set - _TOP_KEYS):
        yield (key,), f"A hook can't enforce `{key}`.", "Remove it."
    if file.sources:
        fix = "Give Claude Code a policy of its own; with the same `name`, it shares the budgets."
        yield ("sources",), "A hook runs no tools, so it can't use `sources`.", fix
    for key in sorted(file.limits.model_fields_set - _LIMITS):
        fix = "Remove it. `limits.calls` and budgets work here."
        yield ("limits", key), f"A hook can't enforce `limits.{key}`.", fix
    for name in [n for n, b in file.budgets.items() if n == "model_usd" or b.meters == "model"]:
        message = f"A hook does not see model usage, so it can't enforce the budget `{name}`."
        yield ("budgets", name), message, "Remove it, and use `claude --max-budget-usd`."
    spelt = {name.casefold(): name for name in catalog.DESCRIBED}
    for name in file.tools.keys() - catalog.DESCRIBED:
        if meant := spelt.get(name.casefold()):
            yield ("tools", name), f"Claude Code has no tool `{name}`.", f"Did you mean `{meant}`?"
