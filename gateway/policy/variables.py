"""`${…}` in a policy: the host's variables, and the session's values in a sandbox path."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from gateway.core.identity import Identity

_HOST_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
SESSION_VARIABLE = re.compile(r"\$\{(session\.(?:tenant|user)|context\.\w+)\}")
_ANY_VARIABLE = re.compile(r"\$\{[^}/]*\}?")
_MAX_NAME_BYTES = 255
_PLAIN_SETTINGS = ("read", "write", "network", "limit")
_SECRET_SETTINGS = ("url", "headers", "webhook")


def host_variables(data: Any, key: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each host variable that a policy's data uses, and whether that use may be a secret."""
    if key == "env" and isinstance(data, str) and "=" not in data:
        yield data, True
    elif isinstance(data, list):
        for item in data:
            yield from host_variables(item, key)
    elif isinstance(data, dict):
        for name, value in data.items():
            if key == "env" and value is None:
                yield name, True
            yield from host_variables(value, key if key == "headers" else name)
    elif isinstance(data, str) and key in (*_PLAIN_SETTINGS, *_SECRET_SETTINGS):
        yield from ((name, key in _SECRET_SETTINGS) for name in _HOST_VARIABLE.findall(data))


def expand(text: str, used: list[str] | None = None) -> str:
    """Replace each `${NAME}` with the host's variable, and add its value to `used`."""

    def value_of(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1], "").strip()):
            raise ValueError(f"The variable {match[1]} is not set. Set it where the gateway runs.")
        if used is not None:
            used.append(value)
        return value

    return _HOST_VARIABLE.sub(value_of, text)


def expand_setting(text: str) -> str:
    """Like `expand`, but raise ValueError for any other `${…}`."""
    if unknown := _ANY_VARIABLE.search(_HOST_VARIABLE.sub("", text)):
        raise ValueError(
            f"`{unknown[0]}` is not a variable here. Write ${{NAME}} for one of the host's "
            "variables. A sandbox's paths also take ${session.tenant}, ${session.user} and "
            "${context.NAME}."
        )
    return expand(text)


def expand_path(text: str) -> str:
    """Expand the host's variables in a sandbox path, and check the session's variables."""
    fixed = SESSION_VARIABLE.sub("", text)
    expand_setting(fixed)
    # The gateway makes such a path, so a mistyped variable would become a folder that all share.
    if fixed != text and (sign := re.search(r"[${}*?]", _HOST_VARIABLE.sub("", fixed))):
        raise ValueError(
            f"`{sign[0]}` is not part of a variable. Write each one like ${{session.tenant}}."
        )
    names = split_path(text := expand(text))[1].split("/")
    if ".." in names:
        raise ValueError("`..` after a variable would leave the session's folder. Remove it.")
    if any(len(SESSION_VARIABLE.findall(name)) > 1 for name in names):
        raise ValueError(
            "With two variables in one name, two sessions could get the same folder. Put `/` "
            "between them."
        )
    return text


def split_path(text: str) -> tuple[str, str]:
    """Split a path into its fixed start, and the rest from the first name that has a variable."""
    variable = SESSION_VARIABLE.search(text)
    cut = text.rfind("/", 0, variable.start()) + 1 if variable else len(text)
    return text[:cut], "/".join(name for name in text[cut:].split("/") if name not in ("", "."))


def fill_path(template: str, who: Identity) -> str:
    """Put the session's values into a path. Raises ValueError, which never repeats a value."""

    def name_for(match: re.Match[str]) -> str:
        holder, field = match[1].split(".")
        value = (who.context if holder == "context" else who.user_fields()).get(field)
        if value is None or value == "":
            raise ValueError(f"`{match[1]}` is {'not given' if value is None else 'empty'}")
        if type(value) not in (str, int) or not _is_plain_name(str(value)):
            raise ValueError(
                f"`{match[1]}` is not one plain folder name, with no slash and no leading dot"
            )
        return str(value)

    return SESSION_VARIABLE.sub(name_for, template)


def _is_plain_name(text: str) -> bool:
    return (
        text.isprintable()
        and text == text.strip()
        and not re.search(r"^\.|[/\\]", text)
        and len(text.encode()) <= _MAX_NAME_BYTES
    )
