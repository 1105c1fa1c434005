"""Schema keywords for which the validator's own work can grow with the square of a value."""

from __future__ import annotations

import functools
import math
import re
import threading
import time
from typing import Any

import jsonschema_rs

from gateway.base.jsonvalue import canonical

BACKTRACK_STEPS = 100_000
_SCANNED = 10**9  # each step back may scan the whole text again
_PATTERN_SECONDS = 1.0
# A pattern with no look-around and no reference to a group is matched in one pass.
_BACKTRACKS = re.compile(rb'"pattern":"(?:[^"\\]|\\.)*?(?:\(\?(?:<?[=!]|>)|\\\\[1-9k])')

TOO_SLOW = (
    f"takes too long to match against its pattern (the limits are {BACKTRACK_STEPS:,} steps back, "
    f"fewer in long text, and {_PATTERN_SECONDS:g} s a call). Send shorter or simpler text"
)


class _Matching(threading.local):
    """For one call. A validator can't be stopped, so once it has given up no pattern is tried."""

    seconds_left = math.inf
    gave_up = False

    def __enter__(self) -> None:
        self.seconds_left, self.gave_up = _PATTERN_SECONDS, False

    def __exit__(self, *details: object) -> None:
        self.seconds_left, self.gave_up = math.inf, False


matching = _Matching()


def replacements(schema: bytes) -> dict[str, Any]:
    """Only those that this schema needs, since ours are slower on ordinary values."""
    keywords: dict[str, Any] = {}
    if b'"uniqueItems":true' in schema:
        keywords["uniqueItems"] = _UniqueItems
    if backtracks(schema):
        keywords["pattern"] = _Pattern
    return keywords


def backtracks(schema: bytes) -> bool:
    """If so, validate inside `with matching`, and refuse the value if that gave up."""
    return bool(_BACKTRACKS.search(schema))


class _UniqueItems:
    """The validator's own compares each pair of large integers."""

    def __init__(self, _parent: Any, wanted: Any, _path: Any) -> None:
        self._wanted = wanted is True

    def validate(self, value: Any) -> None:
        if self._wanted and type(value) is list and len(set(map(canonical, value))) < len(value):
            raise ValueError("the array given has non-unique elements")


class _Pattern:
    def __init__(self, _parent: Any, pattern: str, _path: Any) -> None:
        self._pattern = pattern
        _matcher(pattern, BACKTRACK_STEPS)

    def validate(self, value: Any) -> None:
        if type(value) is not str:
            return
        if not matching.gave_up:
            steps = min(BACKTRACK_STEPS, max(_SCANNED >> len(value).bit_length(), 1))
            matcher, start = _matcher(self._pattern, steps), time.thread_time()
            error = next(matcher.iter_errors(value), None)
            matching.seconds_left -= time.thread_time() - start
            matching.gave_up = matching.seconds_left < 0 or isinstance(
                error and error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded
            )
            if error and not matching.gave_up:
                raise ValueError(f'\0 does not match "{self._pattern}"')
        if matching.gave_up:
            raise ValueError(f"it {TOO_SLOW}")


@functools.lru_cache(maxsize=1024)
def _matcher(pattern: str, steps: int) -> jsonschema_rs.Validator:
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=steps)
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options)
