"""The files that make up the guard itself, which rules get as `context`."""

from __future__ import annotations

import contextlib
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gateway
from gateway.adapters.hook.client import socket_folder
from gateway.runtime.runtime import Runtime
from gateway.store import store_files

_SETTINGS = ("settings.json", "settings.local.json")
MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")


def config_folder(stated: str | None) -> Path:
    """`stated` is the value of CLAUDE_CONFIG_DIR."""
    return Path(stated or "~/.claude").expanduser().absolute()


def settings_files(project: str, config: str | None) -> dict[str, list[Path]]:
    """Return the settings files under the names of the Agent SDK's `setting_sources`."""
    shared, local = (Path(project, ".claude", name) for name in _SETTINGS)
    user = [config_folder(config) / name for name in _SETTINGS]
    return {"user": user, "project": [shared], "local": [local]}


def managed_settings() -> list[Path]:
    return [Path(folder, "managed-settings.json") for folder in MANAGED]


def has_permission_hook(project: str, config: str | None, more_settings: str) -> bool:
    """Such a hook can say yes to Claude Code's prompt in a person's place."""
    usual = [file for files in settings_files(project, config).values() for file in files]
    for file in (*usual, *managed_settings(), Path(more_settings)):
        with contextlib.suppress(OSError):
            if b'"PermissionRequest"' in file.read_bytes():
                return True
    return False


def is_usual_settings(path: Path) -> bool:
    config = config_folder(os.environ.get("CLAUDE_CONFIG_DIR"))
    return path.name in _SETTINGS and (path.parent.name == ".claude" or path.parent == config)


def rule_context(
    runtime: Runtime, project: str, config: str | None, more_settings: Sequence[str] = ()
) -> dict[str, Any]:
    store = [*map(str, store_files(runtime.resources.location)), socket_folder()]
    settings = [file for files in settings_files(project, config).values() for file in files]
    policy = runtime.policy.document.path
    files = [*settings, *filter(None, [*more_settings, policy])]
    return {
        "project": project,
        "store": store,
        "protected": [*store, *map(str, files), *MANAGED, *_own_code()],
    }


@functools.cache
def _own_code() -> tuple[str, ...]:
    """Whoever can write these decides what the hook answers."""
    paths = sysconfig.get_paths()
    start_up = (os.path.join(paths["scripts"], "gateway"), os.path.join(sys.prefix, "pyvenv.cfg"))
    libraries = (paths["stdlib"], *site.getsitepackages(), site.getusersitepackages())
    return (*gateway.__path__, *libraries, *start_up)
