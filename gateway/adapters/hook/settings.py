"""Claude Code's settings: installing the hook, and refusing settings that switch hooks off."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.adapters.hook import client, protected_paths
from gateway.adapters.hook.client_call import LONGEST_CALL
from gateway.adapters.wire import Json, member
from gateway.base.errors import GatewayError
from gateway.base.jsonvalue import parse
from gateway.builtin import disk

if TYPE_CHECKING:
    from claude_agent_sdk import ClaudeAgentOptions

_OURS = re.compile(r"\b(gateway|gateway/adapters/hook/isolated\.py)'? hook claude-code ")
_STATUS = "Checking the policy. If this lasts, run: gateway approvals"
# Modes in which Claude Code skips hooks: each one's flag, and its variable.
_UNHOOKED = {"bare": "CLAUDE_CODE_SIMPLE", "safe-mode": "CLAUDE_CODE_SAFE_MODE"}


def hook_command(arguments: Sequence[str]) -> str:
    """Use absolute paths, so that neither PATH nor the project's modules can replace the hook."""
    return shlex.join([*client.ISOLATED, "hook", "claude-code", *arguments])


def _refuse_unhooked_modes(
    environment: Mapping[str, Any], where: str, flags: Collection[str] = ()
) -> None:
    for flag, variable in _UNHOOKED.items():
        if flag in flags or str(environment.get(variable, "")).lower() not in ("", "0", "false"):
            raise GatewayError(
                f"With --{flag} or {variable}, Claude Code skips hooks, so its tools would be "
                f"unguarded. Remove it from {where}."
            )


def install(path: Path, command: str) -> None:
    text, settings = _read(path)
    if settings.get("disableAllHooks"):
        raise GatewayError(f"{path} sets `disableAllHooks`, so no hook would run. Remove that.")
    _refuse_unhooked_modes(member(settings, "env"), str(path))
    if not protected_paths.is_usual_settings(path):
        command = f"{client.SETTINGS_VARIABLE}={shlex.quote(str(path))} {command}"
    gate = {
        "type": "command",
        # Claude Code lets a call run after any failure but exit 2, unless told otherwise.
        "command": f"{command} || exit {client.BLOCK}",
        "onFailure": "block",
        "timeout": int(LONGEST_CALL),
        "statusMessage": _STATUS,
    }
    # Exit 2 would swallow the user's prompt, or keep the agent from stopping.
    report = {"type": "command", "command": f"{command} || exit {client.WARN}"}
    hooks = _without_ours(settings.get("hooks", {}))
    for event, hook in {"PreToolUse": gate, **dict.fromkeys(client.REPORTS, report)}.items():
        hooks.setdefault(event, []).append({"hooks": [hook]})
    if hooks != settings.get("hooks"):
        _write(path, settings | {"hooks": hooks}, text)


def uninstall(path: Path) -> bool:
    """Returns false if the hook was not there."""
    text, settings = _read(path)
    hooks = _without_ours(settings.get("hooks", {}))
    if hooks == settings.get("hooks", {}):
        return False
    settings["hooks"] = hooks
    if not hooks:
        del settings["hooks"]
    _write(path, settings, text)
    return True


def _without_ours(hooks: Json) -> Json:
    kept: Json = {}
    for event, groups in hooks.items():
        left = []
        for group in groups:
            others = [hook for hook in group["hooks"] if not _is_ours(hook)]
            if others or not group["hooks"]:
                left.append(group | {"hooks": others})
        if left or not groups:
            kept[event] = left
    return kept


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, dict) and bool(_OURS.search(str(hook.get("command"))))


def _read(path: Path) -> tuple[str, Json]:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        settings = parse(text) if text.strip() else {}
    except (OSError, ValueError) as error:
        raise GatewayError(f"{path} can't be read, and was left as it is: {error}.") from None
    if not isinstance(settings, dict) or not _is_hook_table(settings.get("hooks", {})):
        raise GatewayError(
            f"{path} was left as it is: it must be an object, whose `hooks` gives each event "
            'a list of {"hooks": [...]}.'
        )
    return text, settings


def _is_hook_table(hooks: Any) -> bool:
    return isinstance(hooks, dict) and all(
        isinstance(groups, list)
        and all(isinstance(one, dict) and isinstance(one.get("hooks"), list) for one in groups)
        for groups in hooks.values()
    )


def _write(path: Path, settings: Json, before: str) -> None:
    indent = re.search(r'^([ \t]+)"', before, re.MULTILINE)
    text = json.dumps(settings, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
    if "\r\n" in before:
        text = text.replace("\n", "\r\n")
    try:
        disk.replace(str(path.resolve()), text.encode())  # a link to another folder stays a link
    except OSError as error:
        raise GatewayError(f"{path} can't be written: {error.strerror or error}.") from None


class SdkSettings:
    """The settings that Claude Code loads under the Agent SDK."""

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
        _refuse_unhooked_modes(self._environment, "the options and environment", options.extra_args)
        for text in self._inline:
            _check_environment(text.encode(), "the `settings` option")
        usual = protected_paths.settings_files(self.project, self.config)
        sources = usual if options.setting_sources is None else options.setting_sources
        files = [file for source in sources for file in usual.get(source, ())]
        managed = protected_paths.managed_settings()
        for file in (*files, *map(Path, self.named_files), *managed, self._global):
            with contextlib.suppress(OSError):
                _check_environment(file.read_bytes(), str(file))


def _check_environment(content: bytes, where: str) -> None:
    try:
        settings = json.loads(content.decode("utf-8-sig", "replace"))
    except ValueError:
        return  # Claude Code does not apply it either
    if isinstance(settings, dict):
        _refuse_unhooked_modes(member(settings, "env"), where)
