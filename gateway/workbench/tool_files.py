"""Loads tools and functions from files, for a policy whose host passes them in code."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from gateway.base.errors import GatewayError
from gateway.policy import document
from gateway.policy.model import PolicyFile
from gateway.runtime import sources
from gateway.tooling.scripts import refuse_script
from gateway.tooling.tool import Tool


def tools_in(path: Path, listed: Collection[str]) -> list[Tool]:
    """Return what this file would supply as a source of a policy that lists these tools."""
    kind = "python" if path.suffix == ".py" else "schemas"
    if kind == "python":
        module_of(path)
    else:
        _require_file(path)
    # A source is skipped if no listed tool is missing, so list a name that no tool has.
    entries = dict.fromkeys((*listed, "?"), {"effect": "read"})  # noqa: RUF024
    data = {"version": 1, "name": "-", "sources": [{kind: str(path)}], "tools": entries}
    file = PolicyFile.model_validate(data)
    return list(sources.find_tools(document.from_mapping(data), file, {}, (), dry=True).values())


def functions_in(paths: Iterable[Path]) -> dict[str, Callable[..., Any]]:
    """Return each file's `FUNCTIONS` (a list or a dict), or else its public functions."""
    found: dict[str, Callable[..., Any]] = {}
    for module in map(module_of, paths):
        stated = vars(module).get("FUNCTIONS") or public_functions(module)
        found |= stated if isinstance(stated, dict) else {one.__name__: one for one in stated}
    return found


def public_functions(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """Return the functions that the module defines, without those that it imports."""
    return {
        name: member
        for name, member in vars(module).items()
        if not name.startswith("_")
        and callable(member)
        and inspect.isfunction(function := inspect.unwrap(member))
        and function.__module__ == module.__name__
    }


def module_of(path: Path) -> ModuleType:
    _require_file(path)
    refuse_script(path)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return sources.import_source(path.resolve())
    except (Exception, SystemExit) as error:
        raise GatewayError(f"{path} can't be imported. {type(error).__name__}: {error}") from error


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise GatewayError(f"There is no file {path}. Name a .py file, or a .json file of tools.")
