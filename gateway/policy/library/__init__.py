"""Functions that every rule may call, so that nobody matches paths, URLs or commands as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_TEXTS = "string|array"


@dataclass(frozen=True)
class RuleFunction:
    name: str
    parameters: tuple[str, ...]  # JSON types, such as "string", or "string|array" for either
    returns: str
    call: Callable[..., Any]  # gets and returns plain JSON values


def library(policy_folder: Path, working_folder: Path) -> Sequence[RuleFunction]:
    """Return the built-in rule functions.

    A call's relative paths start at `working_folder`, and a policy's at `policy_folder`.
    """
    from gateway.policy.library import commands, emails, inputs, urls
    from gateway.policy.library.paths import PathRules

    paths = PathRules(str(policy_folder.absolute()), str(working_folder.absolute()))
    files = commands.CommandRules(paths)
    return (
        RuleFunction("sum", ("array",), "number", inputs.total),
        RuleFunction("inside", (_TEXTS, _TEXTS), "boolean", _absolute_for_mcp(paths.inside)),
        RuleFunction("secret_file", (_TEXTS,), "boolean", paths.secret_file),
        RuleFunction("named", ("string", _TEXTS), "boolean", paths.named),
        RuleFunction("resolved", ("string",), "string", _absolute_for_mcp(paths.resolved)),
        RuleFunction("host", ("string",), "string", urls.host),
        RuleFunction("scheme", ("string",), "string", urls.scheme),
        RuleFunction("host_in", ("string", _TEXTS), "boolean", urls.host_in),
        RuleFunction("email_domains", (_TEXTS,), "array", emails.email_domains),
        RuleFunction("emails_in", (_TEXTS, _TEXTS), "boolean", emails.emails_in),
        RuleFunction("only_runs", ("string", _TEXTS), "boolean", commands.only_runs),
        RuleFunction("may_run", ("string", _TEXTS), "boolean", commands.may_run),
        RuleFunction("only_touches", ("string", _TEXTS), "boolean", files.only_touches),
        RuleFunction("may_touch", ("string", _TEXTS), "boolean", files.may_touch),
        RuleFunction("may_touch_secret", ("string",), "boolean", files.may_touch_secret),
    )


def _absolute_for_mcp(function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse relative paths for an MCP tool, whose server may resolve them from any folder."""
    from gateway.policy.library.inputs import Texts, evaluating, quoted, texts

    def call(paths: Texts, *rest: Any) -> Any:
        if (values := getattr(evaluating, "values", None)) and values.served:
            for path in texts(paths):
                if not path.startswith("/"):
                    raise ValueError(f"{quoted(path)} is relative. Write the full path.")
        return function(paths, *rest)

    return call
