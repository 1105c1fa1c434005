"""Finding the project's folders that tools import from only once they are called.

A folder with no `__init__.py` is importable too, but nothing else marks it as code.
"""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gateway.sandbox.reach import modules_named


def imported_folders(names: Iterable[str], entries: Sequence[str]) -> set[str]:
    """The folders that importing these modules leads into, below some entries of `sys.path`."""
    folders: set[str] = set()
    seen: set[str] = set()
    pending = list(names)
    for name in pending:
        if name in seen or not name:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        for entry in entries:
            stem = os.path.join(entry, *name.split("."))
            if os.path.isdir(stem):
                folders.add(stem)
                pending += _imports_of(os.path.join(stem, "__init__.py"), name)
            pending += _imports_of(f"{stem}.py", parent)
    return folders


def _imports_of(file: str, package: str) -> Iterator[str]:
    if os.path.isfile(file):
        # A faulty module is the tool's to report, if it ever imports it.
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            for node in ast.walk(ast.parse(Path(file).read_bytes(), file)):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    members = [alias.name for alias in node.names]
                    yield from modules_named(node.module or "", members, node.level, package)
