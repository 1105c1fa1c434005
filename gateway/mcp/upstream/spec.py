"""Turns a source's settings into everything that is needed to reach its server."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from gateway.base import diagnostics
from gateway.base.errors import PolicyError
from gateway.base.jsonvalue import canonical
from gateway.base.masking import is_secret_name
from gateway.mcp.upstream import install
from gateway.policy.document import Document, Place
from gateway.policy.fields import Sandbox
from gateway.policy.mcp_source import McpSource
from gateway.policy.model import PolicyFile
from gateway.policy.permissions import (
    Protected,
    granted_secrets,
    permission_problems,
    permissions_for,
)
from gateway.policy.variables import SESSION_VARIABLE, expand
from gateway.sandbox.permissions import SandboxPermissions

_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".jar", ".sh", ".rb")
_RUNTIME_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")


class Declared(NamedTuple):
    """A source, as the policy or the command line gives it."""

    source: McpSource
    place: Place
    folder: Path  # where its command starts


@dataclass(frozen=True)
class ServerSpec:
    """How to reach one server. A reload keeps a running server if its spec is unchanged."""

    name: str
    prefix: str
    may_request: tuple[str, ...]
    version: str | None
    start_timeout: float
    secrets: tuple[str, ...] = field(default=(), repr=False)
    url: str | None = field(default=None, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    command: tuple[str, ...] = ()
    folder: str = ""
    search_first: tuple[str, ...] = ()  # folders that go before the rest of PATH
    permissions: SandboxPermissions | None = None
    confinement: str = ""  # a digest of where it runs, to which approvals are bound


def declared(document: Document, file: PolicyFile, command: Sequence[str]) -> list[Declared]:
    found = [
        Declared(source.mcp, ("sources", index, "mcp"), document.folder)
        for index, source in enumerate(file.sources)
        if source.mcp
    ]
    if command:
        found.append(Declared(McpSource(command=list(command)), (), Path.cwd()))
    return found


def resolve(
    declaration: Declared, document: Document, file: PolicyFile, protected: Protected, home: Path
) -> ServerSpec:
    """Check a source's settings, and find its program or address. Raises PolicyError."""
    source = declaration.source
    spec = ServerSpec(
        "", source.prefix, tuple(source.may_request), source.protocol, source.start_timeout
    )
    own_grants = "sandbox" in source.model_fields_set
    settings = source.sandbox if own_grants else file.defaults.sandbox
    try:
        spec = (
            _remote(spec, source)
            if source.url
            else _local(spec, declaration, settings, document, home)
        )
    except ValueError as error:
        message, _, fix = str(error).partition(". ")
        raise PolicyError(document.problem(declaration.place, f"{message}.", fix)) from None
    if settings and not source.url:
        place = (*(declaration.place if own_grants else ("defaults",)), "sandbox")
        _check_grants(settings, place, document, protected, home)
    where = source.url or [source.command, settings and settings.model_dump()]
    return dataclasses.replace(
        spec,
        name=source.name or source.prefix + spec.name,
        confinement=hashlib.sha256(canonical(where)).hexdigest()[:16],
    )


def _check_grants(
    settings: Sandbox, place: Place, document: Document, protected: Protected, home: Path
) -> None:
    read_only = {**protected.read_only, home: "the installed servers"}
    protected = Protected(protected.hidden, read_only)
    # A server keeps its memory between calls, so its grants are checked as a warm worker's are.
    warm = settings.model_copy(update={"mode": "warm"})
    faults = [
        (
            key,
            f"All sessions share an MCP server, so `{path}` can't be enforced.",
            "Give the source a `sandbox` with fixed paths, and check each call with `inside`.",
        )
        for key in ("read", "write")
        for path in getattr(settings, key)
        if SESSION_VARIABLE.search(path)
    ] or list(permission_problems(warm, "write", document.folder, protected))
    faults += [
        (key, f"`{key}` does not apply to an MCP server.", "Remove it.")
        for key in ("workers", "setup", "cpu")
        if getattr(settings, key)
    ]
    if faults:
        raise PolicyError(*(document.problem((*place, key), *fault) for key, *fault in faults))
    for name, value in settings.env.items():
        if value is None and name not in os.environ:
            problem = document.problem((*place, "env"), f"{name} is granted, but is not set.")
            diagnostics.warning("variable_not_set", "{problem}", problem=problem)


def _remote(spec: ServerSpec, source: McpSource) -> ServerSpec:
    secrets: list[str] = []
    url = expand(str(source.url), secrets)
    try:
        parts = urlsplit(url)
        valid = bool(parts.hostname) and parts.port != 0 and url.isprintable()
        valid &= parts.scheme in ("http", "https")
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("The server's `url` is malformed. Check its host and port.")
    secrets += [unquote(parts.password)] if parts.password else []
    headers = {name: expand(text, secrets).strip() for name, text in source.headers.items()}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"The header {name} is not one line of ASCII. Retype its value.")
        if is_secret_name(name):
            secrets.append(value.rpartition(" ")[2])
    written = urlsplit(str(source.url))
    name = written.netloc.rpartition("@")[2] + written.path.rstrip("/")
    return dataclasses.replace(
        spec, name=name, url=url, headers=tuple(headers.items()), secrets=tuple(secrets)
    )


def _local(
    spec: ServerSpec,
    declaration: Declared,
    settings: Sandbox | None,
    document: Document,
    home: Path,
) -> ServerSpec:
    words = declaration.source.command or []
    search: list[str] = []
    if package := install.parse(words):
        if (installed := install.find(package, home)) is None:
            given = "" if declaration.place else f" -- {shlex.join(words)}"
            raise ValueError(
                f"`{package.name}` has not been fetched. Run `gateway mcp install "
                f"{shlex.quote(document.name or 'POLICY')}{given}` once, with the same store."
            )
        name, command, own = (
            package.name,
            [installed.program, *package.arguments],
            [installed.folder],
        )
        search.append(os.path.dirname(installed.program))
        if node := installed.node and (shutil.which(installed.node) or shutil.which("node")):
            search.append(os.path.dirname(os.path.realpath(node)))
            own += _runtime_of(node)
    else:
        command = [_program(words[0], declaration.folder), *words[1:]]
        script = next((word for word in words[1:] if not word.startswith("-")), "")
        own = [str(declaration.folder / script)] if script.endswith(_SCRIPTS) else []
        module = words[words.index("-m") + 1] if "-m" in words[1:-1] else None
        name = module or os.path.basename(script if own else words[0])
    permissions = None
    if settings:
        own += _runtime_of(command[0])
        permissions = permissions_for(settings, document.folder)
        readable = {
            *permissions.read,
            *(os.path.realpath(path) for path in own if os.path.exists(path)),
        }
        permissions = dataclasses.replace(permissions, read=tuple(sorted(readable)), mode="warm")
    return dataclasses.replace(
        spec,
        name=name,
        command=tuple(command),
        folder=str(declaration.folder),
        search_first=tuple(search),
        permissions=permissions,
        secrets=tuple(granted_secrets(settings)) if settings else (),
    )


def _program(word: str, folder: Path) -> str:
    path = os.path.expanduser(word)
    if found := shutil.which(folder / path if os.sep in path else path):
        return os.path.abspath(found)
    raise ValueError(
        f"The server's command `{word}` was not found, or can't be run. Check it, or give its "
        "full path."
    )


def _runtime_of(program: str) -> Iterator[str]:
    """Yield the paths of a program, and of the Python or Node.js that it belongs to."""
    yield program
    for path in {Path(program), Path(os.path.realpath(program))}:
        roots = [path.parent.parent]
        if (roots[0] / "pyvenv.cfg").is_file():
            roots.append((roots[0] / "bin/python").resolve().parent.parent)
        elif not re.fullmatch(r"node|python[\d.]*", path.name):
            continue
        yield from (str(root / part) for root in roots for part in _RUNTIME_PARTS)
