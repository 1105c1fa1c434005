"""The files that make up the guard itself, which rules get as `context`."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

import gateway
from gateway.adapters.hook.client import socket_folder
from gateway.pipeline.engine import Engine
from gateway.store import store_files

_SETTINGS = ("settings.json", "settings.local.json")
_MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")


def config_folder(stated: str | None) -> Path:
    """`stated` is the value of CLAUDE_CONFIG_DIR."""
    return Path(stated or "~/.claude").expanduser().absolute()


def rule_context(engine: Engine, project: str, config: str | None) -> dict[str, Any]:
    store = [*map(str, store_files(engine.store.path)), socket_folder()]
    folders = (config_folder(config), Path(project, ".claude"))
    settings = [folder / name for folder in folders for name in _SETTINGS]
    policy = engine.latest.document.path
    files = [*settings, *([policy] if policy else [])]
    return {
        "project": project,
        "store": store,
        "protected": [*store, *map(str, files), *_MANAGED, *_own_code()],
    }


@functools.cache
def _own_code() -> tuple[str, ...]:
    """Whoever can write these decides what the hook answers."""
    paths = sysconfig.get_paths()
    start_up = (os.path.join(paths["scripts"], "gateway"), os.path.join(sys.prefix, "pyvenv.cfg"))
    return (*gateway.__path__, paths["purelib"], *start_up)
