"""Counts the threads that calls are holding."""

import sys
import threading
import traceback

_WAITS = ("wait", "_park")


def threads_in_calls():
    """The other threads that are blocked in a caller's wait."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return sum(
        any(at.name in _WAITS and at.filename.endswith("caller.py") for at in stack)
        for stack in map(traceback.extract_stack, frames.values())
    )
