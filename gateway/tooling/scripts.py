"""Tells a file of tools from an agent's script. Importing a script would run the agent."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from gateway.base.errors import GatewayError

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Waiting for a prompt, asking a model, or running a framework's agent.
_RUNS_AN_AGENT = re.compile(
    r"input|Runner\.run\w*"
    r"|.*\.(messages|completions|responses)\.(create|stream|parse|tool_runner)"
    r"|.*\.(a?invoke|run_sync|until_done)|\w*(agent|graph)\.(run|a?stream)\w*",
    re.IGNORECASE,
)


def refuse_script(path: Path, *, any_tool: bool = False) -> None:
    """Raise if importing the file would clearly run an agent or, with `any_tool`, call a tool."""
    try:
        body = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # the import will report the error
    statements = [s for s in body if not (isinstance(s, DEFINITIONS) or is_for_scripts(s))]
    functions = {s.name: s for s in body if isinstance(s, ast.FunctionDef | ast.AsyncFunctionDef)}
    tools = _tool_names(statements, set(functions)) if any_tool else set()
    move = 'Move that under `if __name__ == "__main__":`'
    for statement in statements:
        if name := next(filter(_RUNS_AN_AGENT.fullmatch, _called(statement, functions)), None):
            raise GatewayError(
                f"{path}:{statement.lineno}: Importing the file would run its agent, which calls "
                f"`{name}`. {move}, or put the tools in a file of their own."
            )
        if name := next((name for name in _called(statement, {}) if name in tools), None):
            raise GatewayError(
                f"{path}:{statement.lineno}: Importing the file would call `{name}`. {move}. If it "
                "is a helper, start its name with `_`, or list the tools in TOOLS."
            )


def is_for_scripts(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _tool_names(statements: list[ast.stmt], functions: set[str]) -> set[str]:
    """Return the file's tools, and `main`, which is not a tool but is likely to call tools."""
    tools = {name for name in functions if not name.startswith("_")}
    if listings := [s for s in statements if re.match(r"TOOLS\b", ast.unparse(s))]:
        nodes = [node for listing in listings for node in ast.walk(listing)]
        makers = [node.func for node in nodes if isinstance(node, ast.Call)]
        tools &= {"main", *(n.id for n in nodes if isinstance(n, ast.Name) and n not in makers)}
    return tools


def _called(
    statement: ast.stmt, functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef]
) -> Iterator[str]:
    """Yield the names that a statement calls, directly or through these functions."""
    waiting: list[ast.AST] = [statement]
    followed = set()
    for node in waiting:
        if isinstance(node, ast.Call):
            yield (name := ast.unparse(node.func))
            if name in functions and name not in followed:
                followed.add(name)
                waiting += functions[name].body
        if not isinstance(node, (ast.Lambda, *DEFINITIONS)):
            waiting += ast.iter_child_nodes(node)
