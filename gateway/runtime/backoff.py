"""How long to wait between attempts, for tools and for model requests."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenacity import RetryCallState

FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 8.0


def wait(
    retry_after: Callable[[RetryCallState], float | None],
) -> Callable[[RetryCallState], float]:
    """Return a tenacity wait: what the server asked for, or else exponential, each with jitter."""
    import tenacity

    half = {"multiplier": FIRST_PAUSE / 2, "max": _LONGEST_PAUSE / 2}
    exponential = tenacity.wait_exponential(**half) + tenacity.wait_random_exponential(**half)

    def seconds(state: RetryCallState) -> float:
        asked = retry_after(state)
        if asked is None or asked < 0:
            return exponential(state)
        return tenacity.wait_random(asked, asked * 1.1)(state)

    return seconds
