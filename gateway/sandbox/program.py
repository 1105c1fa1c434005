"""A long-lived program in the sandbox, such as an MCP server. A warm worker executes it."""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time
from collections.abc import Callable

from gateway.base.caller import Caller, run_blocking
from gateway.base.errors import SandboxError
from gateway.base.running import Blocked
from gateway.sandbox import wire
from gateway.sandbox.backend import CHOICES
from gateway.sandbox.denials import DENIED
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.startup import NotReady

_GRACE = 0.5  # seconds that a program has to exit by itself, once its stdin is closed
_END_TIMEOUT = 10.0
_NODE_DENIAL = re.compile(r"EACCES: permission denied, \w+ ")


class Program:
    """A running program. `stream` is its stdin and stdout, and the user of `stream` closes it.

    A thread passes the program's stderr to `on_output`, and passes empty bytes at the end.
    """

    def __init__(
        self, pool: WorkerPool, timeout: float, on_output: Callable[[bytes], object]
    ) -> None:
        self.isolation = ""
        self._pool, self._on_output = pool, on_output
        try:
            self._worker, _ = run_blocking(pool.acquire(time.monotonic() + timeout, Caller()))
        except BaseException as error:
            pool.close()
            if isinstance(error, NotReady):
                raise SandboxError(f"{error}. {CHOICES}") from None
            raise
        self._output_ended = threading.Event()
        self._lock = threading.RLock()  # keeps `kill` away from a descriptor that is being closed
        self.stream = self._worker.detach_channel(self._take_output)
        self._reader = threading.Thread(
            target=self._read, name="gateway-sandbox-program", daemon=True
        )
        try:
            self._reader.start()
        except RuntimeError as error:
            pool.close()
            self._worker.close()
            self.stream.close()
            raise SandboxError(
                f"the system refused a thread to read its output ({error})"
            ) from None
        with contextlib.suppress(OSError):  # if the worker has died, reading `stream` shows that
            self.stream.send(wire.CALL)

    @property
    def is_running(self) -> bool:
        """Whether any of its processes, the supervisor included, has yet to be stopped."""
        return self._pool.is_running

    def end(self) -> bool:
        """End the program. Returns whether it and all its children are certainly gone.

        It is safe to call this again. In a forked child it does nothing.
        """
        if threading.current_thread() is self._reader:
            self._pool.close()  # a finalizer has interrupted the reader, which can't join itself
            return False
        if not self._worker.closed:
            with contextlib.suppress(OSError):
                self.stream.shutdown(socket.SHUT_WR)
            self._output_ended.wait(_GRACE)
            with self._lock:
                self._worker.kill()
            self._reader.join(_END_TIMEOUT)
        self._pool.close()
        self._reader.join()
        return not self._worker.survivors

    def cause_of_death(self) -> str:
        return self._worker.cause_of_death()

    def refusals(self, text: str) -> list[Blocked]:
        """Return the denials reported since the last call, and those that `text` mentions."""
        found, self._worker.blocked = self._worker.blocked, []
        if self._pool.config.permissions.confine:
            found += self._pool.explainer.mentioned_in(_NODE_DENIAL.sub(f"{DENIED}: ", text))
        return list(dict.fromkeys(found))

    def _read(self) -> None:
        try:
            self._worker.follow_program()
        finally:
            with self._lock:
                self._worker.close()

    def _take_output(self, data: bytes) -> None:
        self._on_output(data)
        if not data:
            self._output_ended.set()
