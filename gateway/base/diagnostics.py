"""Messages for the operator, on stderr. The host's own logging is left alone."""

from __future__ import annotations

import os
import sys
from typing import Any, Literal

from gateway.base.masking import Masker
from gateway.base.text import visible

Level = Literal["debug", "info", "warning", "error"]
_LEVELS = ("debug", "info", "warning", "error", "off")


def log(level: Level, event: str, **fields: Any) -> None:
    """Write one line, if `GATEWAY_LOG` (default `warning`) lets this level through."""
    threshold = os.environ.get("GATEWAY_LOG", "").lower()
    if _LEVELS.index(level) < _LEVELS.index(threshold if threshold in _LEVELS else "warning"):
        return
    # Importing structlog takes longer than a thousand calls, so wait until there is a message.
    import structlog

    logger = structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[_render],
        wrapper_class=structlog.BoundLogger,
        context_class=dict,
    )
    getattr(logger, level)(event, **fields)


def _render(_logger: Any, level: str, entry: Any) -> str:
    event = entry.pop("event")
    masker = Masker()
    details = "".join(f" {key}={value}" for key, value in masker.for_record(entry).items())
    return visible(masker.message(f"gateway {level}: {event}{details}"))
