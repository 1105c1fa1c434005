"""Events for the operator: structlog events with a name, a message and fields.

    diagnostics.warning("policy_not_reloaded", "The old policy stays: {error}", error=error)

The message is a template, which is filled in from the fields. Each event goes to the `gateway`
logger of the host's `logging`. It is also printed on stderr, unless the host's logging shows it.
"""

from __future__ import annotations

import functools
import os
import string
import sys
import weakref
from collections import deque
from typing import Any, Literal

from gateway.base.masking import Masker
from gateway.base.text import json_text, visible

Level = Literal["debug", "info", "warning", "error"]
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "off": 100}
_PLAIN = (str, int, float, bool, type(None))

_maskers: weakref.WeakValueDictionary[int, Masker] = weakref.WeakValueDictionary()
_lingering: deque[Masker] = deque(maxlen=64)


def hide_secrets_of(source: Masker, *, linger: bool = False) -> None:
    """Mask this masker's secret values in every event and span, for as long as the masker lives.

    With `linger`, the masker is kept alive for a while, for text that arrives after its call.
    """
    if linger:
        _lingering.append(source)
    _maskers[id(source)] = source


def masker() -> Masker:
    """Return a masker for text that belongs to no single policy, such as an event or a span."""
    # `valuerefs` makes a copy, so another thread may add a masker meanwhile.
    return Masker.union(filter(None, (reference() for reference in _maskers.valuerefs())))


def emit(level: Level, event: str, message: str, /, **fields: Any) -> None:
    """Report one event. `message` must be a constant: text from elsewhere goes in a field."""
    to_host, to_stderr = _destinations(_LEVELS[level])
    if not (to_host or to_stderr):
        return
    # Importing structlog takes longer than a thousand calls, so wait until there is an event.
    import structlog

    processors = structlog.processors
    steps: list[Any] = [functools.partial(_mask_and_format, message)]
    if to_host:
        steps.append(_pass_to_host)
    if os.environ.get("GATEWAY_LOG_FORMAT", "").lower() == "json":
        steps += [processors.add_log_level, processors.TimeStamper("iso")]
        steps.append(processors.JSONRenderer(lambda entry, **_: json_text(entry)))
    else:
        steps.append(functools.partial(_as_line, message))
    output = structlog.PrintLogger(sys.stderr) if to_stderr else structlog.ReturnLogger()
    logger = structlog.BoundLogger(output, steps, {})
    getattr(logger, level)(event, **fields)


info = functools.partial(emit, "info")
warning = functools.partial(emit, "warning")
error = functools.partial(emit, "error")


def _destinations(level: int) -> tuple[bool, bool]:
    """Return whether an event goes to the host's logging, and whether it is printed on stderr."""
    to_host, to_stderr = False, level >= _LEVELS["warning"]
    if logging := sys.modules.get("logging"):
        logger = logging.getLogger("gateway")
        to_host = logger.isEnabledFor(level) and logger.hasHandlers()
        to_stderr &= level >= logger.level and not (to_host and _may_print(logger, level))
    lowest = _LEVELS.get(os.environ.get("GATEWAY_LOG", "").lower())
    return to_host, to_stderr if lowest is None else level >= lowest


def _may_print(logger: Any, level: int) -> bool:
    """Whether a handler writes to the terminal, or to a queue, which usually leads there."""
    for handler in logger.handlers:
        is_terminal = getattr(handler, "stream", None) in (sys.stderr, sys.stdout)
        if handler.level <= level and (is_terminal or hasattr(handler, "queue")):
            return True
    return bool(logger.propagate and logger.parent) and _may_print(logger.parent, level)


def _mask_and_format(message: str, _logger: Any, _level: str, entry: Any) -> dict[str, Any]:
    event = entry.pop("event")
    plain = {key: value if type(value) in _PLAIN else str(value) for key, value in entry.items()}
    fields = masker().for_record(plain)
    return {"event": event, "message": message.format_map(fields), **fields}


def _pass_to_host(_logger: Any, level: str, entry: Any) -> Any:
    import logging

    fields = {key: value for key, value in entry.items() if key not in ("event", "message")}
    extra = {"gateway_event": entry["event"], "gateway_fields": fields}
    logging.getLogger("gateway").log(_LEVELS[level], visible(entry["message"]), extra=extra)
    return entry


def _as_line(message: str, _logger: Any, level: str, entry: Any) -> str:
    """Write the message, and then the fields that it does not show."""
    shown = {"event", "message", *(name for _, name, _, _ in string.Formatter().parse(message))}
    details = "".join(f" {key}={value}" for key, value in entry.items() if key not in shown)
    return visible(f"gateway {level}: {entry['message']}{details}")
