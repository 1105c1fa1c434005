"""Rules judge only the folder of a search, so the tool is told which files they would refuse."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.policy.compiled import Policy, ToolPolicy
from gateway.policy.library.paths import PathRules, PathTest


def handler_of(policy: Policy, tool: ToolPolicy) -> Callable[..., Any]:
    if not _is_builtin(tool, "search_files"):
        return tool.tool.handler
    from gateway.builtin.browse import search

    paths = PathRules(str(policy.document.folder.absolute()), "")
    refused, asked = [], []
    for one in policy.tools.values():
        for rule in one.rules if one is tool or _is_builtin(one, "read_file") else ():
            if rule.kind != "allow" and rule.expression.path_test:
                test = _placed(rule.expression.path_test, paths)
                refused.append(("not", (test,)) if rule.kind == "require" else test)
                if one is tool and rule.kind == "ask":
                    asked.append(test)
    return partial(search, refused, asked)


def _is_builtin(tool: ToolPolicy, name: str) -> bool:
    handler = tool.tool.handler
    module = str(getattr(handler, "__module__", ""))
    return module.startswith("gateway.builtin.") and getattr(handler, "__name__", "") == name


def _placed(test: PathTest, paths: PathRules) -> PathTest:
    kind, parts = test
    if kind == "inside":
        return kind, tuple(paths.folders(list(parts)))
    return test if kind == "named" else (kind, tuple(_placed(part, paths) for part in parts))
