"""Waits for a fork server or a worker to load its tools, and explains a failure."""

from __future__ import annotations

import json
import re
from typing import Any

from gateway.base.caller import Caller
from gateway.base.text import shorten, visible
from gateway.sandbox import wire
from gateway.sandbox.layout import library_roots
from gateway.sandbox.variables import is_library_file
from gateway.sandbox.worker_client import CANCELLED, TIMED_OUT, WorkerClient

GAVE_UP = "the caller gave up before it started"
_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b|(?<=^')[A-Z][A-Z0-9]+(?='$)")


class NotReady(Exception):
    """No worker is available for the call. The message is a phrase that says why."""


class DiedWhileLoading(NotReady):
    """The process died without reporting an error, so another process may succeed."""


async def wait_until_ready(
    worker: WorkerClient, deadline: float, caller: Caller, *, is_fork_server: bool = False
) -> dict[str, Any]:
    """Return the worker's report on its tools. If it fails to load them, end it and raise."""
    try:
        worker.poll()  # a spare worker is usually ready, and then there is no need to wait
        kind, body = await worker.receive(deadline, caller)
        # A fork server closes its channel once it is ready. For a worker, that means death.
        if kind == wire.READY and (is_fork_server or not worker.is_gone()):
            report = _parsed(body) if body else {}
            return report if isinstance(report, dict) else {}
        await worker.end(caller)
    except BaseException:
        worker.close()
        raise
    worker.close()
    if kind == CANCELLED:
        raise NotReady(GAVE_UP)
    if kind == wire.FAILED:
        raise NotReady(_explain(_parsed(body)) + _denials(worker))
    if kind == TIMED_OUT:
        raise NotReady("loading it in the sandbox took too long" + _denials(worker))
    last_words = visible(worker.output().strip()[-300:])
    cause = worker.cause_of_death() + (f" ({last_words})" if last_words else "")
    raise DiedWhileLoading(f"while it was being loaded, {cause}{_denials(worker)}")


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _explain(report: Any) -> str:
    try:
        name, message, places = report
        own = [
            f"{file}:{line}" for file, line in places if not is_library_file(file, library_roots())
        ]
        text = visible(shorten(f"{name}: {message}", 600)).rstrip(".")
    except (TypeError, ValueError, AttributeError):
        return "loading it in the sandbox failed"
    place = f" at {visible(shorten(own[-1], 300))}" if own else ""
    text = f"loading it in the sandbox raised {text}{place}"
    if variable := _VARIABLE.search(str(message)[:2000]):
        text += (
            f". The sandbox has none of the host's variables: if the tool does not really need "
            f"{variable[0]}, write `sandbox: {{env: [{variable[0]}=unused]}}`, and if it does, "
            f"`sandbox: {{env: [{variable[0]}]}}`"
        )
    return text


def _denials(worker: WorkerClient) -> str:
    return "".join(
        f". The sandbox did not let it {blocked.tried}"
        + (f" (to allow that: `sandbox: {{{blocked.grant}}}`)" if blocked.grant else "")
        for blocked in worker.blocked[:5]
    )
