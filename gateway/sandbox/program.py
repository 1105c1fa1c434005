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
from gateway.sandbox.group import Group
from gateway.sandbox.loading import NotReady
from gateway.sandbox.refusals import DENIED

_GRACE = 0.5  # for it to exit by itself once its input has closed
_END_PATIENCE = 10.0
_AS_NODE_PUTS_IT = re.compile(r"EACCES: permission denied, \w+ ")


class Program:
    """`stream` is its stdin and stdout. `on_output` gets its stderr, and at last no bytes."""

    def __init__(self, group: Group, timeout: float, on_output: Callable[[bytes], object]) -> None:
        self.isolation = ""
        self._group, self._on_output = group, on_output
        try:
            self._handle, _ = group.acquire(time.monotonic() + timeout, Caller())
        except BaseException as error:
            group.stop()
            if isinstance(error, NotReady):
                raise SandboxError(f"{error}. {CHOICES}") from None
            raise
        self._quiet, self._ending = threading.Event(), threading.Lock()
        self.stream = self._handle.give_up_line(self._take_output)
        self._attendant = threading.Thread(
            target=self._handle.attend, name="gateway-sandbox-program", daemon=True
        )
        self._attendant.start()
        with contextlib.suppress(OSError):  # whoever reads the stream learns of its death
            self.stream.send(wire.CALL)

    def end(self) -> bool:
        """Whether it and all that it started are certainly gone. May be called again."""
        with self._ending:
            if not self._handle.closed:
                with contextlib.suppress(OSError):
                    self.stream.shutdown(socket.SHUT_WR)
                self._quiet.wait(_GRACE)
                self._handle.kill()
                self._attendant.join(_END_PATIENCE)
                self._group.stop()
                self._attendant.join()
                self._handle.close()
        return not self._handle.survivors

    def cause_of_death(self) -> str:
        return self._handle.cause_of_death()

    def refusals(self, text: str) -> list[Blocked]:
        """What was refused since it was last asked, or as this text of the program's shows."""
        found, self._handle.blocked = self._handle.blocked, []
        if self._group.plan.grants.confine:
            found += self._group.judge.mentioned_in(_AS_NODE_PUTS_IT.sub(f"{DENIED}: ", text))
        return list(dict.fromkeys(found))

    def _take_output(self, data: bytes) -> None:
        self._on_output(data)
        if not data:
            self._quiet.set()
