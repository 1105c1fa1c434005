"""Reading the `npx` and `uvx` command lines that servers are usually given as."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gateway.base.jsonvalue import canonical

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
        """Equal for command lines that need the same files."""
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
    """None for any other command. Raises ValueError."""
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
    if any(one.startswith("-") for one in (requirement, *others, *options["python"])):
        raise ValueError(f"An option of `{launcher}` has no value. Add it.")
    program = first if options["main"] else None
    python = options["python"][-1] if options["python"] else None
    return Package(launcher, requirement, program, tuple(others), python, tuple(arguments))
