"""The settings that Claude Code loads under the Agent SDK. Their `env` can switch hooks off."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions

from gateway.adapters.hook import protected_paths
from gateway.adapters.hook.settings import refuse_unhooked_modes
from gateway.adapters.wire import member


class Settings:
    def __init__(self, options: ClaudeAgentOptions) -> None:
        self._options, self._environment = options, {**os.environ, **options.env}
        self.project = os.path.abspath(options.cwd or ".")
        home = self._environment.get("HOME") or "~"
        stated_config = self._environment.get("CLAUDE_CONFIG_DIR")
        self.config = stated_config or os.path.join(home, ".claude")
        self._global = Path(os.path.expanduser(stated_config or home), ".claude.json")
        stated = (options.settings, options.extra_args.get("settings"))
        values = [str(value).strip() for value in stated if value]
        self._inline = [value for value in values if value.startswith("{")]
        self.named_files = [os.path.join(self.project, v) for v in values if v not in self._inline]

    def require_hooks(self) -> None:
        options = self._options
        refuse_unhooked_modes(self._environment, "the options and environment", options.extra_args)
        for text in self._inline:
            _check(text.encode(), "the `settings` option")
        usual = protected_paths.settings_files(self.project, self.config)
        sources = usual if options.setting_sources is None else options.setting_sources
        files = [file for source in sources for file in usual.get(source, ())]
        managed = protected_paths.managed_settings()
        for file in (*files, *map(Path, self.named_files), *managed, self._global):
            with contextlib.suppress(OSError):
                _check(file.read_bytes(), str(file))


def _check(content: bytes, where: str) -> None:
    try:
        settings = json.loads(content.decode("utf-8-sig", "replace"))
    except ValueError:
        return  # Claude Code does not apply it either
    if isinstance(settings, dict):
        refuse_unhooked_modes(member(settings, "env"), where)
