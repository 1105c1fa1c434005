"""Loading a policy for a replay, without the host that supplied its tools and functions."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gateway.adapters.hook import places
from gateway.base.errors import PolicyError
from gateway.base.jsonvalue import dump_text
from gateway.policy.document import Document
from gateway.runtime.runtime import PolicySource
from gateway.store import StoreLocation, store_files
from gateway.tooling.tool import Tool
from gateway.workbench.dry import DryEngine, DryRuntime, HostInputs
from gateway.workbench.replay_gaps import gone
from gateway.workbench.replay_log import Past

_NO_FUNCTION = re.compile(r"There is no function `(\w+)`")


@dataclass
class Setting:
    """What the calls of one replay share."""

    engine: DryEngine
    undefined: Collection[str]  # tools that are known only from the log
    functions: Collection[str]  # the host's
    pruned_before: float | None
    unsure_spend: dict[tuple[str, str], str]  # by budget and period
    store: StoreLocation  # the log's

    def hook_context(self, project: str | None) -> dict[str, Any]:
        """What a hook adds to each call's context. Only the project is logged; the rest follows."""
        config = os.environ.get("CLAUDE_CONFIG_DIR")
        context = places.rule_context(self.runtime, project or "/", config)
        if project is None:
            return dict.fromkeys(context, gone("the hook did not record"))
        ours, theirs = (
            map(str, store_files(path)) for path in (self.runtime.store.place, self.store)
        )
        real = dict(zip(ours, theirs, strict=True))
        return {
            key: [real.get(path, path) for path in value] if isinstance(value, list) else value
            for key, value in context.items()
        }


@contextlib.contextmanager
def setting_for(
    policy: PolicySource | Document, past: Past, inputs: HostInputs
) -> Iterator[Setting]:
    """A dry engine, with stand-ins for the tools and functions that only the host has."""
    with contextlib.ExitStack() as stack:
        functions = inputs.named_functions()
        while True:
            try:
                engine = stack.enter_context(
                    DryRuntime(policy, replace(inputs, functions=functions))
                )
                break
            except PolicyError as error:
                if not (absent := _hosts_functions(error, past) - functions.keys()):
                    raise
                functions |= dict.fromkeys(absent, _not_run)
        undefined = set(engine.policy.absent)
        engine.add_tools(_as_logged(name, engine, past) for name in undefined)
        cases = engine.policy.file.tests
        named = {name for case in cases for step in case.sequence for name in step.functions}
        unavailable = named | set(functions)
        yield Setting(engine, undefined, unavailable, past.pruned_before, {}, past.place)


def _hosts_functions(error: PolicyError, past: Past) -> set[str]:
    """Those that the policy calls and the gateway lacks, but for likely slips."""
    earlier = dump_text(list(past.policies.values()))
    return {
        found[1]
        for problem in error.problems
        if (found := _NO_FUNCTION.search(problem.message))
        and ("Did you mean" not in (problem.suggestion or "") or f"{found[1]}(" in earlier)
    }


def _not_run(a: Any = 0, b: Any = 0, c: Any = 0, d: Any = 0, e: Any = 0, f: Any = 0) -> Any:
    raise NotImplementedError


def _as_logged(name: str, engine: DryEngine, past: Past) -> Tool:
    file, seen = engine.policy.file, past.fields.get(name, {}).get("properties", {})
    bound: dict[str, Any] = {
        argument: {} for argument in file.tools[name].bind or file.defaults.bind
    }
    schema = {"type": "object", "properties": bound | seen, "additionalProperties": True}
    tool = Tool({"name": name, "input_schema": schema}, lambda **_: None)
    if "sandbox" not in file.tools[name].model_fields_set:
        tool.runner = engine.script  # a server or a client may have run it, with no need of grants
    return tool
