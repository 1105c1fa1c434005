"""A long-lived program in the sandbox, such as an MCP server. A warm worker turns into it."""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time
from collections.abc import Callable

from gateway.base.caller import Caller
from gateway.base.errors import SandboxError
from gateway.base.running import Blocked
from gateway.sandbox import wire
from gateway.sandbox.backend import CHOICES
from gateway.sandbox.denials import DENIED
from gateway.sandbox.pool import WorkerPool
from gateway.sandbox.startup import NotReady

_GRACE = 0.5  # for it to exit by itself once its input has closed
_END_TIMEOUT = 10.0
_NODE_DENIAL = re.compile(r"EACCES: permission denied, \w+ ")


class Program:
    """`stream` is its stdin and stdout. `on_output` gets its stderr, and at last no bytes."""

    def __init__(
        self, pool: WorkerPool, timeout: float, on_output: Callable[[bytes], object]
    ) -> None:
        self.isolation = ""
        self._pool, self._on_output = pool, on_output
        try:
            self._worker, _ = pool.acquire(time.monotonic() + timeout, Caller())
        except BaseException as error:
            pool.stop()
            if isinstance(error, NotReady):
                raise SandboxError(f"{error}. {CHOICES}") from None
            raise
        self._quiet, self._ending = threading.Event(), threading.Lock()
        self.stream = self._worker.give_up_line(self._take_output)
        self._attendant = threading.Thread(
            target=self._worker.attend, name="gateway-sandbox-program", daemon=True
        )
        self._attendant.start()
        with contextlib.suppress(OSError):  # whoever reads the stream learns of its death
            self.stream.send(wire.CALL)

    def end(self) -> bool:
        """Whether it and all that it started are certainly gone. May be called again."""
        with self._ending:
            if not self._worker.closed:
                with contextlib.suppress(OSError):
                    self.stream.shutdown(socket.SHUT_WR)
                self._quiet.wait(_GRACE)
                self._worker.kill()
                self._attendant.join(_END_TIMEOUT)
                self._pool.stop()
                self._attendant.join()
                self._worker.close()
        return not self._worker.survivors

    def cause_of_death(self) -> str:
        return self._worker.cause_of_death()

    def refusals(self, text: str) -> list[Blocked]:
        """What was refused since it was last asked, or as this text of the program's shows."""
        found, self._worker.blocked = self._worker.blocked, []
        if self._pool.config.permissions.confine:
            found += self._pool.explainer.mentioned_in(_NODE_DENIAL.sub(f"{DENIED}: ", text))
        return list(dict.fromkeys(found))

    def _take_output(self, data: bytes) -> None:
        self._on_output(data)
        if not data:
            self._quiet.set()
