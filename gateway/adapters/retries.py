"""When a failed model request is sent again. The SDK's own retries are off meanwhile."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from gateway.adapters.wire import member
from gateway.base.caller import Caller
from gateway.base.failure import Failure, describe
from gateway.core.failures import is_transient
from gateway.runtime import backoff

LONGEST_RETRY_AFTER = 60.0
# Errors inside a stream arrive under the status 200, or none.
_STATUS_OF = {
    "overloaded_error": 529,
    "api_error": 500,
    "server_error": 500,
    "rate_limit_error": 429,
}


def retrying(attempts: int, may_repeat: Callable[[], bool], caller: Caller) -> AsyncRetrying:
    return AsyncRetrying(
        retry=retry_if_exception(lambda error: may_repeat() and _worth_repeating(error)),
        stop=stop_after_attempt(attempts),
        wait=backoff.wait(_retry_after),
        sleep=caller.sleep,
        reraise=True,
    )


def _worth_repeating(error: BaseException) -> bool:
    headers = getattr(getattr(error, "response", None), "headers", {})
    out_of_credit = getattr(error, "code", None) == "insufficient_quota"
    if out_of_credit or headers.get("x-should-retry") == "false":
        return False
    failure = _failure(error)
    return is_transient(failure) and (failure.retry_after or 0) <= LONGEST_RETRY_AFTER


def _retry_after(state: RetryCallState) -> float | None:
    error = state.outcome.exception() if state.outcome else None
    return _failure(error).retry_after if error else None


def _failure(error: BaseException) -> Failure:
    failure = describe(error)
    body = getattr(error, "body", None)
    kind = member(body, "error").get("type") or getattr(error, "type", None)
    if failure.http_status in (None, 200) and str(kind) in _STATUS_OF:
        return dataclasses.replace(failure, http_status=_STATUS_OF[str(kind)])
    return failure
