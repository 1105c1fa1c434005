"""Announces a request through a command or a webhook. A failure here never changes a call."""

from __future__ import annotations

import subprocess
import threading
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gateway.base import diagnostics
from gateway.base.jsonvalue import dump

_TIMEOUT = 10


def announce(
    notice: dict[str, Any], command: Sequence[str] | None, webhook: str | None, folder: Path
) -> None:
    body = dump(notice) + b"\n"
    if command:
        _in_background("command", lambda: _run(command, body, folder))
    if webhook:
        _in_background("webhook", lambda: _post(webhook, body))


def _in_background(what: str, send: Callable[[], None]) -> None:
    def attempt(action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            # The error's text may hold the URL or the arguments, and those may hold a token.
            code = getattr(error, "returncode", None) or getattr(error, "code", None)
            why = getattr(error, "strerror", None) or getattr(error, "reason", None)
            details = " ".join(str(part) for part in (type(error).__name__, code, why) if part)
            message = "The notify {what} failed ({details}). The request still waits."
            diagnostics.warning("notify_failed", message, what=what, details=details)

    # It is not a daemon, so that a script which leaves a call pending and exits still notifies.
    thread = threading.Thread(target=attempt, args=(send,), name="gateway-notify", daemon=False)
    attempt(thread.start)


def _run(command: Sequence[str], body: bytes, folder: Path) -> None:
    subprocess.run(
        command, input=body, stdout=subprocess.DEVNULL, cwd=folder, timeout=_TIMEOUT, check=True
    )


def _post(url: str, body: bytes) -> None:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    urllib.request.urlopen(request, timeout=_TIMEOUT).close()
