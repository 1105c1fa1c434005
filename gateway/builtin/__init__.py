"""Tools for files, commands and web pages. They run in the sandbox, so they import little."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gateway.base.text import suggest

KINDS = ("files", "command", "http")


def tools(kind: str) -> Sequence[Callable[..., Any]]:
    """Return the functions for `sources: [{builtin: KIND}]`."""
    if kind == "files":
        from gateway.builtin.browse import list_files, search_files
        from gateway.builtin.files import edit_file, read_file, write_file

        return (read_file, write_file, edit_file, list_files, search_files)
    if kind == "command":
        from gateway.builtin.command import run_command

        return (run_command,)
    if kind == "http":
        from gateway.builtin.fetch import fetch_url

        return (fetch_url,)
    raise ValueError(f"There are no built-in tools called `{kind}`. {suggest(kind, KINDS)}")


def preview(
    handler: Callable[..., Any], args: Mapping[str, Any], readable: Sequence[str]
) -> str | None:
    """Return a diff of what write_file or edit_file would change, or None for other handlers.

    Only a regular file below the resolved paths in `readable` is read. The diff is untrusted text.
    """
    if getattr(handler, "__module__", None) != "gateway.builtin.files":
        return None
    from gateway.builtin.diff import describe_change

    return describe_change(handler, args, readable)
