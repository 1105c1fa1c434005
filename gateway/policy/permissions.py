"""Turns `sandbox` settings into permissions, and refuses settings that would expose the gateway."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gateway.base.masking import MIN_UNNAMED_SECRET_LENGTH, is_secret_name
from gateway.policy.fields import Sandbox
from gateway.policy.variables import split_path
from gateway.sandbox.permissions import PathTemplate, SandboxPermissions

_LIMITS = {"memory", "cpu", "file_size", "processes", "output", "workers", "setup"}
_OWN_VARIABLES = {
    "GATEWAY_KEY": "opens the gateway's own store",
    "GATEWAY_STORE": "opens the gateway's own store",
    "GATEWAY_APPROVER_TOKEN": "would let the tool approve calls",
    "GATEWAY_MCP_TOKEN": "would let the tool make calls through the proxy",
}
_HARMLESS_VARIABLES = {"PATH", "HOME", "USER", "LANG", "LANGUAGE", "LC_ALL", "TZ", "TERM", "SHELL"}


@dataclass(frozen=True)
class Protected:
    """Files that a tool may not read (`hidden`) or write, each with its description for errors."""

    hidden: Mapping[Path, str]
    read_only: Mapping[Path, str]


def resolve(folder: Path, path: str) -> Path:
    return Path(os.path.realpath(folder / os.path.expanduser(path)))


def permissions_for(settings: Sandbox, folder: Path) -> SandboxPermissions:
    values = {n: os.environ.get(n) if text is None else text for n, text in settings.env.items()}
    read, write = _split(settings.read, folder), _split(settings.write, folder)
    return SandboxPermissions(
        read=tuple(path for path, rest in read if not rest),
        write=tuple(path for path, rest in write if not rest),
        templates=(
            *(PathTemplate(root, rest, writable=False) for root, rest in read if rest),
            *(PathTemplate(root, rest, writable=True) for root, rest in write if rest),
        ),
        network=tuple(sorted(set(settings.network))),
        env=tuple(sorted((name, text) for name, text in values.items() if text is not None)),
        mode=settings.mode,
        confine=settings.confine,
        **settings.model_dump(include=_LIMITS, exclude_none=True),
    )


def _split(paths: Iterable[str], folder: Path) -> list[tuple[str, str]]:
    return sorted({(str(resolve(folder, start)), rest) for start, rest in map(split_path, paths)})


def granted_secrets(settings: Sandbox) -> Iterator[str]:
    """Yield the values of the granted environment variables that must be masked."""
    for name, placeholder in settings.env.items():
        value = os.environ.get(name, "") if placeholder is None else ""
        if name not in _HARMLESS_VARIABLES and (
            len(value) >= MIN_UNNAMED_SECRET_LENGTH or is_secret_name(name) or name.endswith("KEY")
        ):
            yield value


def permission_problems(
    settings: Sandbox, effect: str, folder: Path, protected: Protected, made: Collection[str] = ()
) -> Iterator[tuple[str, str, str]]:
    """Yield each problem as the setting's key, a message and a fix.

    A path with a session's variable is checked as the whole folder in which that variable chooses.
    The folders in `made` need not exist yet.
    """
    for key, paths in (("read", settings.read), ("write", settings.write)):
        off_limits = {**protected.hidden, **(protected.read_only if key == "write" else {})}
        for text in paths:
            path = resolve(folder, split_path(text)[0])
            covered = [what for file, what in off_limits.items() if _covers(path, file)]
            if covered:
                fix = (
                    "Keep the tool's files in a folder of their own, such as ./data, and grant "
                    "that; or grant them one by one."
                )
                yield key, f"The {key} grant `{text}` covers {covered[0]}.", fix
            elif not os.path.exists(path) and str(path) not in made:
                if any(sign in split_path(text)[0] for sign in "*?$"):
                    fix = (
                        "Patterns are not expanded: name a file or a folder. A variable is ${NAME}."
                    )
                elif any(_covers(path.parent, file) for file in off_limits):
                    fix = (
                        "Create it. Files that a tool makes belong in a subfolder, such as ./data."
                    )
                else:
                    fix = "Create it, or grant its folder."
                yield key, f"The {key} grant `{text}` ({path}) does not exist.", fix
    for name, placeholder in settings.env.items():
        if name in _OWN_VARIABLES and placeholder is None:
            yield "env", f"`{name}` {_OWN_VARIABLES[name]}.", "Remove it."
    if not settings.confine:
        for key in ("read", "write", "network"):
            if getattr(settings, key):
                fix = "Remove one of them."
                yield key, f"`{key}` can't be enforced with `confine: false`.", fix
    elif effect != "read" and settings.mode == "fresh" and not (settings.write or settings.network):
        yield (
            "mode",
            f"Its effect is {effect}, but a fresh sandbox with no grant would lose its work.",
            "Give it `sandbox: {write: [FOLDER]}` or `{network: [HOST]}`; if it keeps its state in "
            "memory, `{mode: warm}`; or `sandbox: none` to run it unconfined.",
        )
    if settings.workers and settings.mode != "warm":
        yield "workers", "`workers` sizes a warm pool.", "Add `mode: warm`."


def _covers(grant: Path, file: Path) -> bool:
    # A link to the file can be swapped by whoever may write the folder that holds the link.
    link = Path(os.path.realpath(file.parent)) / file.name
    return any(place.is_relative_to(grant) for place in (link, Path(os.path.realpath(file))))
