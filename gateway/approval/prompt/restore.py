"""Puts the terminal back. As a script, it does so once the prompting process has died."""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import termios
from typing import Any


def put_back(fd: int, before: list[Any], during: list[Any]) -> None:
    with contextlib.suppress(OSError, termios.error):
        # Other modes mean that a shell has taken the terminal over, and they are its own.
        if termios.tcgetattr(fd)[:4] == during[:4]:
            termios.tcflush(fd, termios.TCIFLUSH)  # the rest of a paste must not reach a shell
            termios.tcsetattr(fd, termios.TCSANOW, before)
            if os.environ.get("TERM") != "dumb":
                os.write(fd, b"\x1b[?2004l")  # bracketed paste off


if __name__ == "__main__":
    sys.stdin.read()
    put_back(sys.stdout.fileno(), *ast.literal_eval(sys.argv[1]))
