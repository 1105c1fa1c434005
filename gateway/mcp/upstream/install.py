"""Reads `npx` and `uvx` command lines, and installs the packages that they name.

A server is fetched once, so that running it needs neither a registry nor the home folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import canonical
from gateway.base.text import suggest
from gateway.store.location import StoreLocation, home_of

_NO_VALUE = {"-y", "--yes", "-q", "--quiet", "--silent", "--isolated", "--no-cache", "--refresh"}
_WITH_VALUE = {
    "npx": {"-p": "main", "--package": "main"},
    "uvx": {"--from": "main", "--with": "with", "-w": "with", "--python": "python", "-p": "python"},
}
_NAME = re.compile(r"(@[\w.-]+/)?[\w.-]+")
_FROM_A_REGISTRY = re.compile(r"(@[\w.-]+/)?\w[\w.-]*(\[[\w,-]+\])?([@=<>~!][\w.*^~<>=!,+ -]+)?")


@dataclass(frozen=True)
class Package:
    launcher: str  # npx or uvx
    requirement: str  # as written, with or without a version
    program: str | None  # if it is named apart from its package
    others: tuple[str, ...]
    python: str | None
    arguments: tuple[str, ...]

    @property
    def name(self) -> str:
        if self.from_registry and (match := _NAME.match(self.requirement)):
            return match[0]
        return self.program or os.path.basename(self.requirement)

    @property
    def from_registry(self) -> bool:
        requirement = self.requirement
        return bool(_FROM_A_REGISTRY.fullmatch(requirement)) and not requirement.endswith(
            (".whl", ".tgz", ".tar.gz")
        )

    @property
    def key(self) -> str:
        """A digest that is equal for command lines that need the same files."""
        parts = [self.launcher, self.requirement, self.program, list(self.others), self.python]
        return hashlib.sha256(canonical(parts)).hexdigest()[:20]

    def pinned(self, version: str) -> Package:
        if not (self.from_registry and version):
            return self
        extras = re.search(r"\[.*\]", self.requirement)
        at = "==" if self.launcher == "uvx" and self.program else "@"
        return replace(self, requirement=f"{self.name}{extras[0] if extras else ''}{at}{version}")

    def command(self) -> list[str]:
        npx = self.launcher == "npx"
        words = (
            ["npx", "-y"] if npx else ["uvx", *(["--python", self.python] if self.python else [])]
        )
        if self.program:
            words += ["--package" if npx else "--from", self.requirement]
        for other in self.others:
            words += ["--package" if npx else "--with", other]
        return [*words, self.program or self.requirement, *self.arguments]


def parse(command: Sequence[str]) -> Package | None:
    """Read an `npx` or `uvx` command. Return None for any other command. Raises ValueError."""
    launcher, *words = os.path.basename(command[0]), *command[1:]
    if launcher == "uv" and words[:2] == ["tool", "run"]:
        launcher, words = "uvx", words[2:]
    if launcher not in _WITH_VALUE:
        return None
    options: dict[str, list[str]] = {"main": [], "with": [], "python": []}
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        option, attached, value = word.partition("=")
        if option in _WITH_VALUE[launcher] and (attached or words):
            options[_WITH_VALUE[launcher][option]].append(value if attached else words.pop(0))
        elif option not in _NO_VALUE:
            raise ValueError(
                f"The gateway does not know `{option}` of {launcher}. Leave it out, or set it in "
                f"{launcher}'s own configuration."
            )
    if not words:
        raise ValueError(f"`{launcher}` needs the name of a package. Add it.")
    first, *arguments = words
    requirement, *others = [*(options["main"] or [first]), *options["with"]]
    if any(word.startswith("-") for word in (requirement, *others, *options["python"])):
        raise ValueError(f"An option of `{launcher}` has no value. Add it.")
    program = first if options["main"] else None
    python = options["python"][-1] if options["python"] else None
    return Package(launcher, requirement, program, tuple(others), python, tuple(arguments))


class Installed(NamedTuple):
    version: str
    folder: str
    program: str
    node: str | None = None  # a client that starts from the desktop may have another PATH


def servers_folder(store: StoreLocation) -> Path:
    """Return the folder for servers. It is beside the store, where no grant may reach."""
    return home_of(store) / "mcp-servers"


def find(package: Package, home: Path) -> Installed | None:
    try:
        installed = Installed(**json.loads((home / f"{package.key}.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return installed if os.path.exists(installed.program) else None


def install(package: Package, home: Path, *, scripts: bool) -> Installed:
    """Fetch a package. With `scripts`, its build steps run, and nothing confines them."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        prefix = re.sub(r"[^\w.-]+", "-", package.name).strip("-.")
        folder = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=home))
    except OSError as error:
        raise GatewayError(f"{home} can't be written: {error.strerror}.") from None
    try:
        installed = (_with_npm if package.launcher == "npx" else _with_uv)(package, folder, scripts)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    for key in {package.key, package.pinned(installed.version).key}:
        draft = folder / "receipt"
        draft.write_text(json.dumps(installed._asdict()))
        draft.replace(home / f"{key}.json")
    return installed


def _with_npm(package: Package, folder: Path, scripts: bool) -> Installed:
    node, npm = _needed("node", "Node.js"), _needed("npm", "Node.js")
    command = [npm, "install", "--prefix", str(folder), "--save-exact", "--install-links"]
    command += ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    command += [f"--ignore-scripts={str(not scripts).lower()}"]
    if re.search(r".@\d+\.\d+\.\d+$", package.requirement):
        command.append("--prefer-offline")
    _run([*command, package.requirement], package)
    (name,) = json.loads((folder / "package.json").read_bytes())["dependencies"]
    if package.others:
        _run([*command, *package.others], package)
    about = json.loads((folder / "node_modules" / name / "package.json").read_bytes())
    short, offered = name.rpartition("/")[2], about.get("bin") or {}
    programs = {short: offered} if isinstance(offered, str) else offered
    only = next(iter(programs)) if len(set(programs.values())) == 1 else None
    program = _program(folder / "node_modules/.bin", package.program or only or short, package)
    return Installed(about.get("version", ""), str(folder), program, os.path.realpath(node))


def _with_uv(package: Package, folder: Path, scripts: bool) -> Installed:
    uv, python = _needed("uv", "uv"), str(folder / "bin/python")
    requirement = package.requirement
    if package.from_registry:
        requirement = requirement.removesuffix("@latest").replace("@", "==")
    interpreter = package.python or os.path.realpath(sys.executable)
    _run([uv, "venv", "--quiet", "--no-project", "--python", interpreter, str(folder)], package)
    # Copy the files, because links would lead into uv's cache. Compile them, because the sandbox
    # can't write bytecode later.
    command = [uv, "pip", "install", "--quiet", "--python", python, "--link-mode=copy"]
    command += ["--compile-bytecode", *([] if scripts else ["--only-binary=:all:"])]
    _run([*command, requirement, *package.others], package)
    listed = json.loads(_run([uv, "pip", "list", "--python", python, "--format=json"], package))
    versions = {_normal(entry["name"]): entry["version"] for entry in listed}
    program = _program(folder / "bin", package.program or package.name, package)
    return Installed(versions.get(_normal(package.name), ""), str(folder), program)


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _needed(program: str, product: str) -> str:
    if found := shutil.which(program):
        return found
    raise GatewayError(f"`{program}` is not on PATH. Install {product}, and try again.")


def _program(folder: Path, name: str, package: Package) -> str:
    offered = os.listdir(folder) if folder.is_dir() else []
    if name not in offered:
        raise GatewayError(f"`{package.name}` has no program `{name}`. {suggest(name, offered)}")
    return str(folder / name)


def _run(command: list[str], package: Package) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        builds = "--only-binary=:all:" in command and "wheel" in done.stderr
        fix = (
            "\nIf you trust it to run its build steps unconfined, add --scripts." if builds else ""
        )
        raise GatewayError(
            f"`{package.name}` was not installed.\n{done.stderr[-2000:].strip()}{fix}"
        )
    return done.stdout
