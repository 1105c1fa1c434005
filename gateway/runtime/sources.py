"""Finding a policy's tools: those that the host passes in, then those of its `sources`."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gateway.base.errors import PolicyError
from gateway.base.jsonvalue import parse_file
from gateway.policy.document import Document
from gateway.policy.model import PolicyFile, Source
from gateway.policy.permissions import resolve
from gateway.tooling.scripts import refuse_script
from gateway.tooling.tool import Tool, as_tool


def by_name(candidates: Iterable[Any]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(as_tool, candidates):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"Two tools are named `{tool.name}`. Rename one.")
    return tools


def find_tools(
    document: Document,
    file: PolicyFile,
    given: Mapping[str, Tool],
    served: Iterable[Tool],
    *,
    dry: bool,
) -> dict[str, Tool]:
    """`served` are those of the MCP sources. Bare definitions count only if nothing will run."""
    found = {tool.name: tool for tool in served}
    for index, source in enumerate(file.sources):
        if source.mcp or (source.schemas and not dry) or file.tools.keys() <= given.keys():
            continue
        place = ("sources", index)
        try:
            tools = by_name(_candidates(source, document.folder, file.tools))
        except (Exception, SystemExit) as error:
            message = f"`{source.python or source.schemas or source.builtin}` can't be loaded."
            cause = f"{type(error).__name__}: {error}"
            raise PolicyError(document.problem(place, message, cause)) from error
        if clashes := tools.keys() & found.keys() & file.tools.keys():
            message = f"Another source also has a tool `{min(clashes)}`."
            raise PolicyError(document.problem(place, message, "Rename one."))
        found |= tools
    return found | dict(given)


def source_files(document: Document, file: PolicyFile) -> list[Path]:
    return [resolve(document.folder, source.python) for source in file.sources if source.python]


def _candidates(source: Source, folder: Path, listed: Collection[str]) -> Iterator[Any]:
    if source.schemas:
        yield from read_definitions(resolve(folder, source.schemas))
        return
    if source.python is None:
        from gateway import builtin

        yield from builtin.tools(str(source.builtin))
        return
    members = vars(import_source(resolve(folder, source.python)))
    collected = members.get("TOOLS", ())
    ready = {id(one): one for one in [*collected, *members.values()] if _is_ready_made(one)}
    tools = [as_tool(one) for one in ready.values()]
    tools += [as_tool(one) for one in collected if id(one) not in ready]
    yield from tools
    taken = {tool.name for tool in tools}
    for name in listed:
        if name not in taken and callable(members.get(name)):
            yield Tool.from_function(members[name], name=name)


def read_definitions(path: Path) -> list[Tool]:
    """From a JSON list of definitions, or an object with one under `tools`."""
    content = parse_file(path)
    listed = content.get("tools", [content]) if isinstance(content, dict) else content
    if not isinstance(listed, list):
        raise ValueError("it must hold a list of tool definitions")
    return [Tool(definition, _never_run) for definition in listed]


def _never_run(**arguments: Any) -> None:
    raise NotImplementedError("A bare definition has no code.")


def _is_ready_made(value: Any) -> bool:
    return isinstance(value, Tool) or hasattr(type(value), "to_schema")


def import_source(path: Path) -> ModuleType:
    name = f"_gateway_source_{hashlib.sha256(bytes(path)).hexdigest()[:10]}_{path.stem}"
    if name in sys.modules:
        return sys.modules[name]
    refuse_script(path)
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise ValueError("it is not a .py file")
    assert spec.loader is not None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for a script, but shadowing nothing of the host's
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
