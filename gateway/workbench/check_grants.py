"""Grants that give a tool more than it is likely to need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from gateway.policy.compiled import Policy
from gateway.policy.document import Place
from gateway.policy.fields import Sandbox
from gateway.policy.library.secret_files import has_secret_name
from gateway.policy.permissions import resolve

_SYSTEM = ("/etc", "/usr", "/var", "/opt", "/srv", "/mnt", "/home", "/root", "/tmp", "/Users")
_PERSONAL = ("~", "~/.config", "~/.local/share", "~/Library")
_NARROWER = "Grant only the files or the folder that it needs."

Finding = tuple[Place, str, str]


def wide_grants(policy: Policy, server: Sequence[str]) -> Iterator[Finding]:
    file, folder = policy.file, policy.document.folder
    for name, tool in policy.tools.items():
        if tool.tool.runner:
            continue
        own = "sandbox" in file.tools[name].model_fields_set
        place: Place = ("tools", name, "sandbox") if own else ("defaults", "sandbox")
        who, settings = f"`{name}`" if own else "Any tool with no `sandbox`", tool.entry.sandbox
        yield from _warnings(who, place, settings, folder, ruled=bool(tool.rules))
        # Warm tools share memory only if they share their settings.
        if (
            own
            and settings
            and settings.write
            and settings.mode == "fresh"
            and tool.effect == "read"
        ):
            message = f"{who} is a read, but may write to `{settings.write[0]}`."
            yield (*place, "write"), message, "Grant `read`, or change its `effect`."
    local = [(i, s.mcp) for i, s in enumerate(file.sources) if s.mcp and s.mcp.command]
    for index, source in local:
        if "sandbox" in source.model_fields_set:
            place = ("sources", index, "mcp", "sandbox")
            yield from _warnings("The server", place, source.sandbox, folder, ruled=False)
    if server or any("sandbox" not in source.model_fields_set for _, source in local):
        place = ("defaults", "sandbox")
        yield from _warnings("The server", place, file.defaults.sandbox, folder, ruled=False)


def _warnings(
    who: str, place: Place, settings: Sandbox | None, folder: Path, *, ruled: bool
) -> Iterator[Finding]:
    if settings is None or not settings.confine:
        fix = "If it can be confined, grant it what it needs instead."
        yield place, f"{who} runs unconfined, with all of your files and the network.", fix
        return
    broad = [resolve(folder, path) for path in (*_SYSTEM, *_PERSONAL)]
    for key, paths in (("read", settings.read), ("write", settings.write)):
        for text in paths:
            path = resolve(folder, text)
            if covered := next((one for one in broad if one.is_relative_to(path)), None):
                yield (*place, key), f"{who} may {key} all of {covered}.", _NARROWER
            elif not ruled and (secret := _secret_in(path)):
                message = f"{who} may {key} `{text}`, which holds `{secret}`, and has no rules."
                yield (*place, key), message, _NARROWER
    if "*" in settings.network and not ruled:
        fix = "Name the hosts, or add a rule with host_in()."
        yield (*place, "network"), f"{who} may reach any public host.", fix


def _secret_in(folder: Path) -> str | None:
    try:
        return min((f.name for f in folder.iterdir() if has_secret_name(str(f))), default=None)
    except OSError:  # a file, which was then granted on purpose
        return None
