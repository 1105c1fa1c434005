"""The dialogue's screen in a Jupyter cell.

It sends the kernel's messages itself. A thread inside `input()` can't be called off when the
request closes, and `print` may be captured, which would leave a question with no call above it.
"""

from __future__ import annotations

import builtins
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from gateway.approval.prompt.screen import POLL_SECONDS, Closed, Interrupted, Row, Unreachable

_CTRL_D = "\x04"


def listening_kernel() -> Any:
    """Return this process's kernel, if it is running a cell for a front end that takes input."""
    module = sys.modules.get("ipykernel.kernelbase")
    if module is None or not module.Kernel.initialized():
        return None
    kernel = module.Kernel.instance()
    # The kernel replaces `input` for just as long as a cell runs.
    in_cell = builtins.input == kernel.raw_input
    return kernel if in_cell and kernel._allow_stdin and kernel.stdin_socket else None


class Notebook:
    size = (80, 200)  # a cell scrolls, so pages are long
    can_recall = False

    def __init__(self, kernel: Any, closed: threading.Event) -> None:
        self._kernel = kernel
        self._closed = closed
        self._cell = kernel.get_parent("shell")
        self._front_end = kernel._parent_ident["shell"]
        self._execution = kernel.shell.execution_count

    def discard_input(self, seconds: float) -> None:
        quiet_from = time.monotonic()
        while True:
            if self._receive(min(seconds, POLL_SECONDS)):
                quiet_from = time.monotonic()
            elif time.monotonic() - quiet_from >= seconds:
                return

    def ring(self) -> None:
        """A cell has no bell; its input box takes the focus."""

    def show(self, rows: Iterable[Row]) -> None:
        sys.stdout.flush()
        content = {"name": "stdout", "text": "".join(f"{row.text}\n" for row in rows)}
        self._kernel.session.send(self._kernel.iopub_socket, "stream", content, self._cell)

    def ask(self, question: Callable[[], str], *, typed: str = "", recall: str = "") -> str:
        # Output travels on another socket; the wait also lets it arrive before the question.
        self.discard_input(POLL_SECONDS)
        asked = self._kernel.session.send(
            self._kernel.stdin_socket,
            "input_request",
            {"prompt": question(), "password": False},
            self._cell,
            ident=self._front_end,
        )
        while True:
            reply = self._receive(POLL_SECONDS)
            if not reply:
                continue
            # The box of a closed request stays on the page, and must not answer this one.
            box = reply["parent_header"]
            if box.get("msg_type") == "input_request" and box["msg_id"] != asked["msg_id"]:
                continue
            line = str(reply["content"].get("value", ""))
            if line == _CTRL_D:
                raise Interrupted
            return line

    def _receive(self, seconds: float) -> Any:
        if self._closed.is_set():
            raise Closed
        if not listening_kernel() or self._kernel.shell.execution_count != self._execution:
            raise Unreachable
        socket = self._kernel.stdin_socket
        return self._kernel.session.recv(socket)[1] if socket.poll(seconds * 1000) else None
