"""The tools of a Python file, a file of definitions or an MCP server, for a first policy."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.base.jsonvalue import dump_text
from gateway.policy import permissions
from gateway.policy.document import Document
from gateway.policy.fields import Sandbox
from gateway.policy.library.secret_files import has_secret_name
from gateway.store import Location, locate, store_files
from gateway.tooling.scripts import refuse_script
from gateway.tooling.tool import Tool
from gateway.workbench import init_effects, tool_files
from gateway.workbench.dry import DryRuntime, HostInputs
from gateway.workbench.init_needs import Needs, Source

_GROUPS = {
    ("hint", "read"): "The server says that these only read",
    ("hint", "write"): "The server says that these change things, but destroy nothing",
    ("name", "read"): "These are named like reads, but the server does not say",
}


@dataclass
class Candidate:
    tool: Tool
    effect: str
    why: str
    sandbox: dict[str, Any] | None = None  # None: the default
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Proposal:
    """Milder effects for tools whose code can't be seen. Only a person can accept them."""

    claim: str
    effect: str
    candidates: list[Candidate]

    def accept(self, chosen: Iterable[Candidate]) -> None:
        for candidate in chosen:
            candidate.effect, candidate.why = self.effect, "confirmed"


@dataclass
class Survey:
    source: dict[str, Any]  # its entry under `sources`
    candidates: list[Candidate]
    default_sandbox: dict[str, Any] | None = None
    proposals: list[Proposal] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # by name: why


def survey_python(path: Path, policy: Path, store: Location) -> Survey:
    """The file is imported. None of its tools is called."""
    refuse_script(path, any_tool=True)
    module, left_out = tool_files.module_of(path), {}
    tools = {tool.name: tool for tool in tool_files.tools_in(path, ())}
    handlers = [tool.handler for tool in tools.values()]
    functions = {} if "TOOLS" in vars(module) else tool_files.public_functions(module)
    for name, function in functions.items():
        if name != "main" and name not in tools and function not in handlers:
            try:
                tools[name] = Tool.from_function(function, name=name)
            except TypeError as error:
                left_out[name] = str(error)
    source, candidates, needs = Source(module, path), [], {}
    for name, tool in tools.items():
        needs[name] = source.needs_of(tool)
        candidates.append(
            Candidate(tool, *init_effects.guess(tool, code_changes=needs[name].changes))
        )
    survey = Survey({"python": _relative(path, policy)}, candidates, left_out=left_out)
    _SandboxDrafter(path, policy, store, source.needs_on_import()).apply(survey, needs)
    return survey


def survey_definitions(path: Path, policy: Path) -> Survey:
    tools = tool_files.tools_in(path, ())
    source = {"schemas": _relative(path, policy)}
    if any(tool.format == "mcp" for tool in tools):
        survey = _proposing(source, tools)
    else:
        survey = Survey(source, [Candidate(tool, *init_effects.guess(tool)) for tool in tools])
    survey.default_sandbox = {"mode": "warm"}
    return survey


def survey_server(settings: Mapping[str, Any], policy: Path, store: Location) -> Survey:
    """The server is started as the policy will start it, and asked only for its list of tools."""
    source = {"mcp": dict(settings)}
    data = {"version": 1, "name": "init", "sources": [source]}
    text = Document(data, dump_text(data), policy.absolute().parent, policy.absolute())
    with DryRuntime(text, HostInputs(store=store)) as dry:
        assert dry.runtime.upstreams is not None
        (server,) = dry.runtime.upstreams.catalog.servers
        definitions = list(server.definitions.values())
    tools = []
    for definition in definitions:
        known = {key: definition.get(key) for key in ("name", "inputSchema", "annotations")}
        description = definition.get("description")
        tools.append(Tool(known | {"description": str(description or "")}, dict))
    return _proposing(source, tools)


def _proposing(source: dict[str, Any], tools: Iterable[Tool]) -> Survey:
    groups: dict[tuple[str, str], list[Candidate]] = {key: [] for key in _GROUPS}
    candidates = []
    for tool in tools:
        hint, guess = init_effects.hinted(tool), init_effects.guess(tool)
        candidate = Candidate(tool, "irreversible", "not sure")
        candidates.append(candidate)
        if hint in ("read", "write") and init_effects.contradicts(tool, hint):
            candidate.why = "its name contradicts the server's hint"
        elif hint in ("read", "write"):
            candidate.why = f"the server says {hint}, which nobody has confirmed"
            groups["hint", hint].append(candidate)
        elif hint:
            candidate.why = "by the server's hint"
        elif guess.effect == "read":
            groups["name", "read"].append(candidate)
        elif guess.effect == "irreversible":
            candidate.why = guess.why
    proposals = [Proposal(_GROUPS[key], key[1], group) for key, group in groups.items() if group]
    return Survey(source, candidates, proposals=proposals)


class _SandboxDrafter:
    """Turns what each tool's source names into grants that a policy can hold."""

    def __init__(self, source: Path, policy: Path, store: Location, on_import: Needs) -> None:
        self._policy, self._on_import = policy, on_import
        hidden = dict.fromkeys(store_files(locate(store)), "the store")
        read_only = {source.resolve(): "the tools' code", policy.resolve(): "the policy"}
        self._protected = permissions.Protected(hidden, read_only)

    def apply(self, survey: Survey, needs: Mapping[str, Needs]) -> None:
        acting = [one for one in survey.candidates if one.effect != "read"]
        changed = {name for one in acting for name in needs[one.tool.name].objects}
        sharing = [one for one in survey.candidates if needs[one.tool.name].objects & changed]
        # Only tools with the same settings share a worker, and so see each other's changes.
        if sharing:
            survey.default_sandbox = {"mode": "warm"} | self._grants(sharing, needs)
        for candidate in survey.candidates:
            if candidate not in sharing:
                grants = self._grants([candidate], needs)
                if candidate.effect != "read" and not grants.keys() & {"write", "network"}:
                    grants = {"mode": "warm"} | grants
                candidate.sandbox = grants if grants or sharing else None

    def _grants(self, group: list[Candidate], needs: Mapping[str, Needs]) -> dict[str, Any]:
        found: dict[str, set[str]] = {"read": set(), "write": set(), "network": set(), "env": set()}
        for candidate in group:
            own = needs[candidate.tool.name]
            found["network"] |= own.hosts
            found["env"] |= own.variables
            wanted = [("write" if own.writes_files else "read", path) for path in own.paths]
            wanted += [("read", path) for path in self._on_import.paths - own.paths]
            for key, path in sorted(wanted):
                found[key].update(
                    self._path_grant(key, path, candidate, self._is_made(path, needs))
                )
        found["read"] -= found["write"]
        found["env"] |= {f"{name}=unused" for name in self._on_import.variables - found["env"]}
        return {key: sorted(values) for key, values in found.items() if values}

    @staticmethod
    def _is_made(path: Path, needs: Mapping[str, Needs]) -> bool:
        return any(one.writes_files and path in one.paths for one in needs.values())

    def _path_grant(self, key: str, path: Path, who: Candidate, is_made: bool) -> Iterator[str]:
        if not (os.path.exists(path) or is_made):
            return
        # A new file, or a database's journal, is made in the folder.
        in_folder = not os.path.exists(path) or (is_made and path.suffix in (".db", ".sqlite"))
        text = _relative(path.parent if in_folder else path, self._policy)
        if has_secret_name(str(path)):
            who.notes.append(f"It names {path.name}, which may hold secrets and is not granted.")
        elif self._is_grantable(key, text) and (key == "write" or text != "."):
            yield text
        else:
            shown = _relative(path, self._policy)
            who.notes.append(f"It uses {shown}. Keep that in a folder of its own, and grant that.")

    def _is_grantable(self, key: str, text: str) -> bool:
        settings = Sandbox.model_validate({key: [text]})
        folder = self._policy.absolute().parent
        return not any(permissions.permission_problems(settings, "read", folder, self._protected))


def _relative(path: Path, policy: Path) -> str:
    return os.path.relpath(path.resolve(), policy.absolute().parent.resolve())
