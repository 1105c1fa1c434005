"""A local server's process and its log."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Protocol

from gateway.base import diagnostics
from gateway.base.masking import Masker
from gateway.base.running import Blocked
from gateway.base.text import shorten, visible
from gateway.mcp.protocol import Lines

_GRACE = 0.5  # for a server to exit by itself once its input has closed
_LONGEST_LINE = 64 * 1024


class Process(Protocol):
    stream: socket.socket  # its stdin and stdout
    isolation: str

    def end(self) -> bool:
        """Kill the process. Return whether it and its children are certainly gone."""

    def cause_of_death(self) -> str: ...

    def refusals(self, text: str) -> Sequence[Blocked]: ...


class ServerLog:
    """A server's stderr, passed on as plain text without secrets."""

    def __init__(self, name: str, masker: Masker, *, shown: bool) -> None:
        self._name, self._masker, self._shown = name, masker, shown
        self._lines = Lines(_LONGEST_LINE)
        self.last_lines: deque[str] = deque(maxlen=20)

    def feed(self, data: bytes) -> None:
        """Take the next bytes. Empty `data` marks the end of the stream."""
        for line in self._lines.feed(data or b"\n"):
            self.line(b"(a very long line)" if line is None else line)

    def line(self, line: bytes) -> None:
        if not (text := line[:_LONGEST_LINE].decode(errors="replace").rstrip()):
            return
        text = self._masker.text(diagnostics.masker().for_model(text))
        text = visible(shorten(text, 2000), keep="\t")
        self.last_lines.append(text)
        if not self._shown:
            diagnostics.info("mcp_server_output", "{server}: {line}", server=self._name, line=text)
            return
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"[{visible(self._name)}] {text}\n")


class UnconfinedProcess:
    """A server with `sandbox: none`. It gets no terminal, because the client may be using it."""

    isolation = "none"

    def __init__(
        self, command: Sequence[str], folder: str, env: Mapping[str, str], log: ServerLog
    ) -> None:
        self.stream, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                cwd=folder,
                env=env,
                start_new_session=True,
            )
        self._ending = threading.Lock()
        self._copier = threading.Thread(target=self._copy, args=(log,), daemon=True)
        try:
            self._copier.start()
        except RuntimeError:
            self.end()
            raise

    def _copy(self, log: ServerLog) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while data := os.read(pipe.fileno(), 65536):
                log.feed(data)
        log.feed(b"")

    def end(self) -> bool:
        with self._ending:
            if self._process.returncode is None:
                with contextlib.suppress(OSError):
                    self.stream.shutdown(socket.SHUT_WR)
                with contextlib.suppress(RuntimeError):  # the thread could not be started
                    self._copier.join(_GRACE)
                # The process is reaped after the signal, so its group id can't have been reused.
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        return False  # a child may have left the group

    def cause_of_death(self) -> str:
        code = self._process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"its process {how}"

    def refusals(self, text: str) -> Sequence[Blocked]:
        return ()
