"""What a failure means: whether to try again, and whether anything may have changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gateway.base.failure import Failure
from gateway.base.running import Outcome
from gateway.core.types import ToolTraits

# Each is a package and a class. Matching by name needs no import, and works for a worker's errors.
_NETWORK_FAULTS = (
    "builtins.ConnectionError",
    "builtins.TimeoutError",
    "socket.gaierror",
    "ssl.SSLEOFError",
    "http.IncompleteRead",
    "requests.ConnectionError",
    "requests.Timeout",
    "requests.ChunkedEncodingError",
    "urllib3.TimeoutError",
    "urllib3.ProtocolError",
    "urllib3.MaxRetryError",
    *(
        f"{package}.{name}"
        for package in ("httpx", "httpx2")
        for name in ("TimeoutException", "NetworkError", "RemoteProtocolError")
    ),
    "aiohttp.ClientConnectionError",
    "anthropic.APIConnectionError",
    "openai.APIConnectionError",
    "gateway.Transient",
)
_LASTING_FAULTS = ("requests.SSLError", "ssl.SSLCertVerificationError")
# These say that a server can't be reached, but not whether another attempt is safe.
_OUTAGES = (
    "ConnectionError",
    "InterfaceError",
    *(f"{driver}.OperationalError" for driver in ("psycopg", "psycopg2", "pymysql", "MySQLdb")),
    "pymongo.ConnectionFailure",
)
_LASTING_STATUSES = (501, 505)
# A framework stops or pauses its own run with these, and must see them again.
_CONTROL_FLOW = (
    "langgraph.GraphBubbleUp",
    "pydantic_ai.ApprovalRequired",
    "pydantic_ai.CallDeferred",
    "concurrent.CancelledError",
)


def is_transient(failure: Failure, errors: Mapping[str, str] | None = None) -> bool:
    if errors and (meaning := _stated_meaning(failure, errors)):
        return meaning == "transient"
    if (status := failure.http_status) is not None:
        return status in (408, 429) or (status >= 500 and status not in _LASTING_STATUSES)
    types = failure.types + failure.reason_types
    return _is_one_of(types, _NETWORK_FAULTS) and not _is_one_of(types, _LASTING_FAULTS)


def changed_nothing(failure: Failure, errors: Mapping[str, str]) -> bool:
    return (
        failure.nothing_changed
        or is_tool_error(failure)
        or _stated_meaning(failure, errors) == "nothing_changed"
    )


def is_tool_error(failure: Failure) -> bool:
    return _is_one_of(failure.types, ("gateway.ToolError",))


def is_control_flow(error: BaseException, failure: Failure) -> bool:
    ordinary = isinstance(error, Exception | SystemExit)
    return not ordinary or _is_one_of(failure.types, _CONTROL_FLOW)


def may_retry(tool: ToolTraits, attempt: Outcome) -> bool:
    """Whether another attempt could work, and could not repeat a side effect."""
    failure = attempt.failure
    if failure is None or attempt.blocked or not is_transient(failure, tool.errors):
        return False
    return tool.repeatable or changed_nothing(failure, tool.errors)


def is_outage(tool: ToolTraits, attempt: Outcome) -> bool:
    """Whether the attempt shows that the tool is down. An error about its arguments does not."""
    if attempt.failure:
        types = attempt.failure.types
        is_system_fault = types[:1] == ("builtins.OSError",) or _is_one_of(types, _OUTAGES)
        return is_system_fault or is_transient(attempt.failure, tool.errors)
    return attempt.kind in ("timeout", "crashed", "not_started")


def _stated_meaning(failure: Failure, errors: Mapping[str, str]) -> str | None:
    """Return what the policy says of the most specific class of the exception that it names."""
    matches = (errors[name] for kind in failure.types for name in errors if _names(name, kind))
    return next(matches, None)


def _is_one_of(types: Iterable[str], names: Iterable[str]) -> bool:
    return any(_names(name, kind) for kind in types for name in names)


def _names(name: str, kind: str) -> bool:
    """Compare a class by its package and its name, as libraries export from private modules."""
    module, _, wanted = name.rpartition(".")
    home, _, actual = kind.rpartition(".")
    return wanted == actual and (not module or module.split(".")[0] == home.split(".")[0])
