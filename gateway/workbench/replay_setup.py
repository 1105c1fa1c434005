"""Loads a policy for a replay, without the host that supplied its tools and functions."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gateway.base.errors import PolicyError
from gateway.base.jsonvalue import dump_text
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile
from gateway.runtime.host import HostRunner
from gateway.runtime.runtime import PolicySource
from gateway.tooling.tool import Tool
from gateway.workbench.dry import DryRuntime, HostInputs, scripted_function
from gateway.workbench.replay_log import PolicyLog

_NO_FUNCTION = re.compile(r"There is no function `(\w+)`")


class ReplaySetup(NamedTuple):
    """What the calls of one replay share."""

    dry: DryRuntime
    log: PolicyLog
    undefined: Collection[str]  # the tools that are known only from the log
    unknown_spend: dict[tuple[str, str], str]  # why a total is not known, by budget and period


@contextlib.contextmanager
def replay_setup(
    policy: PolicySource | Document, log: PolicyLog, inputs: HostInputs
) -> Iterator[ReplaySetup]:
    """Open a dry runtime, with stand-ins for the tools and functions that only the host has."""
    functions = inputs.named_functions()
    while True:
        try:
            dry = DryRuntime(policy, replace(inputs, functions=functions, store=log.place))
            break
        except PolicyError as error:
            if not (absent := _missing_functions(error, log) - functions.keys()):
                raise
            functions |= {name: scripted_function(name, None, {}) for name in absent}
    with dry:
        loaded = dry.runtime.policy
        dry.runtime.loader.add_tools(_logged_tool(name, loaded.file, log) for name in loaded.absent)
        yield ReplaySetup(dry, log, set(loaded.absent), {})


def _missing_functions(error: PolicyError, log: PolicyLog) -> set[str]:
    """Return the functions that the policy calls and the gateway lacks, except likely typos."""
    earlier = dump_text(list(log.policies.values()))
    return {
        found[1]
        for problem in error.problems
        if (found := _NO_FUNCTION.search(problem.message))
        and ("Did you mean" not in (problem.suggestion or "") or f"{found[1]}(" in earlier)
    }


def _logged_tool(name: str, file: PolicyFile, log: PolicyLog) -> Tool:
    """Define a tool by the arguments that the log shows for it."""
    entry, seen = file.tools[name], log.fields.get(name, {}).get("properties", {})
    bound: dict[str, Any] = {argument: {} for argument in entry.bind or file.defaults.bind}
    schema = {"type": "object", "properties": bound | seen, "additionalProperties": True}
    tool = Tool({"name": name, "input_schema": schema}, dict)
    if "sandbox" not in entry.model_fields_set:
        tool.runner = HostRunner(dict)  # a server or a client may have run it, with no sandbox
    return tool
