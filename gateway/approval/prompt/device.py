"""The controlling terminal: checks that this process may read it, and takes it for a prompt."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import signal
import struct
import sys
import termios
import threading
from collections.abc import Iterator
from typing import Any

from gateway.approval.prompt.screen import POLL_SECONDS, Closed, Unreachable


def available() -> bool:
    try:
        with _opened() as fd:
            return in_foreground(fd)
    except Unreachable:
        return False


def in_foreground(fd: int) -> bool:
    """A background job that touched the terminal would be stopped, with all its threads."""
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def exclusive_use(closed: threading.Event) -> Iterator[int]:
    """Yield the terminal's descriptor, non-blocking and in raw mode."""
    with _opened() as fd, _locked(fd, closed), _without_job_control():
        if not in_foreground(fd):
            raise Unreachable
        with _raw(fd):
            yield fd


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    try:
        fd = os.open("/dev/tty", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError:
        raise Unreachable from None
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _locked(fd: int, closed: threading.Event) -> Iterator[None]:
    """Take turns with other processes on this terminal."""
    if sys.platform != "linux":
        yield
        return

    def lock(kind: int) -> None:
        # /dev/tty is one file for all terminals, so each session locks a byte of its own.
        # Unlike lockf's, this lock survives another thread's opening and closing the file.
        region = struct.pack("hhqqi0q", kind, os.SEEK_SET, os.getsid(0), 1, 0)
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, region)

    while True:
        try:
            lock(fcntl.F_WRLCK)
            break
        except BlockingIOError:
            if closed.wait(POLL_SECONDS):
                raise Closed from None
        except OSError:
            raise Unreachable from None
    try:
        yield
    finally:
        lock(fcntl.F_UNLCK)


@contextlib.contextmanager
def _without_job_control() -> Iterator[None]:
    """If the job loses the terminal in mid-prompt, reading fails and the job goes on."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN, signal.SIGTTOU})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _raw(fd: int) -> Iterator[None]:
    import subprocess

    from gateway.approval.prompt import restore

    with contextlib.ExitStack() as undo:
        try:
            before = termios.tcgetattr(fd)
            during = _raw_modes(before)
            # Signal handlers belong to the host, and none runs after `kill -9`.
            watcher = subprocess.Popen(
                [sys.executable, "-I", "-S", restore.__file__, repr((before, during))],
                stdin=subprocess.PIPE,
                stdout=fd,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            undo.enter_context(watcher)
            undo.callback(watcher.kill)
            owner = os.getpid()

            def put_back() -> None:
                if os.getpid() == owner:
                    restore.put_back(fd, before, during)

            atexit.register(put_back)
            undo.callback(atexit.unregister, put_back)
            undo.callback(put_back)
            termios.tcsetattr(fd, termios.TCSANOW, during)
        except (OSError, termios.error):
            raise Unreachable from None
        yield


def _raw_modes(modes: list[Any]) -> list[Any]:
    input_flags, output_flags, control_flags, local_flags, *speeds, keys = modes
    input_flags &= ~(termios.IXON | termios.ICRNL | termios.INLCR | termios.IGNCR)
    output_flags |= termios.OPOST | termios.ONLCR
    local_flags &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
    keys = list(keys)
    keys[termios.VMIN], keys[termios.VTIME] = 1, 0
    return [input_flags, output_flags, control_flags, local_flags, *speeds, keys]
