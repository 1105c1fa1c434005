"""Fetching a server once, so that running it needs neither a registry nor the home folder."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from gateway.base.errors import GatewayError
from gateway.base.text import suggest
from gateway.mcp.upstream.packages import Package
from gateway.store.location import StoreLocation, home_of


class Installed(NamedTuple):
    version: str
    folder: str
    program: str
    node: str | None = None  # a client that starts from the desktop may have another PATH


def servers_folder(store: StoreLocation) -> Path:
    """Beside the store, so that no grant can cover it by covering a folder above."""
    return home_of(store) / "mcp-servers"


def find(package: Package, home: Path) -> Installed | None:
    try:
        installed = Installed(**json.loads((home / f"{package.key}.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return installed if os.path.exists(installed.program) else None


def install(package: Package, home: Path, *, scripts: bool) -> Installed:
    """With `scripts`, the packages' own build steps run, and nothing confines them."""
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
    # Copies, since a link would lead into the cache. The sandbox can't write bytecode later.
    command = [uv, "pip", "install", "--quiet", "--python", python, "--link-mode=copy"]
    command += ["--compile-bytecode", *([] if scripts else ["--only-binary=:all:"])]
    _run([*command, requirement, *package.others], package)
    listed = json.loads(_run([uv, "pip", "list", "--python", python, "--format=json"], package))
    versions = {_normal(one["name"]): one["version"] for one in listed}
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
