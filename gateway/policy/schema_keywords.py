"""Bounded versions of `pattern` and `uniqueItems`. The validator's own can take quadratic time."""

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
_MAX_SCANNED = 10**9  # each step back may scan the whole text again
_PATTERN_SECONDS = 1.0
# A pattern with no look-around and no reference to a group is matched in one pass.
_BACKTRACKS = re.compile(rb'"pattern":"(?:[^"\\]|\\.)*?(?:\(\?(?:<?[=!]|>)|\\\\[1-9k])')

TOO_SLOW = (
    f"takes too long to match against its pattern (the limits are {BACKTRACK_STEPS:,} steps back, "
    f"fewer in long text, and {_PATTERN_SECONDS:g} s a call). Send shorter or simpler text"
)


class _Matching(threading.local):
    """One call's time for patterns. A validator can't be stopped, so late patterns fail at once."""

    seconds_left = math.inf
    gave_up = False

    def __enter__(self) -> None:
        self.seconds_left, self.gave_up = _PATTERN_SECONDS, False

    def __exit__(self, *details: object) -> None:
        self.seconds_left, self.gave_up = math.inf, False


matching = _Matching()


def replacements(schema: bytes) -> dict[str, Any]:
    """Return only the keywords that this schema needs. They are slower than the originals."""
    keywords: dict[str, Any] = {}
    if b'"uniqueItems":true' in schema:
        keywords["uniqueItems"] = _UniqueItems
    if backtracks(schema):
        keywords["pattern"] = _Pattern
    return keywords


def backtracks(schema: bytes) -> bool:
    """Return whether a pattern can backtrack.

    For such a schema, validate inside `with matching`, and refuse the value if `gave_up` is set.
    """
    return bool(_BACKTRACKS.search(schema))


class _UniqueItems:
    """Checks by hashing. The validator's own check compares each pair of large integers."""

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
            steps = min(BACKTRACK_STEPS, max(_MAX_SCANNED >> len(value).bit_length(), 1))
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
