"""The dialogue's screen on the controlling terminal, whatever stdin and stdout are."""

from __future__ import annotations

import asyncio
import contextlib
import locale
import os
import select
import selectors
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.data_structures import Size
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.output import Output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.output.vt100 import Vt100_Output

from gateway.approval.prompt import device
from gateway.approval.prompt.screen import POLL_SECONDS, Closed, Interrupted, Row, Unreachable

_COLOURS = {"title": "1", "warning": "33", "added": "32", "removed": "31"}
_CTRL_C = b"\x03"


@contextlib.contextmanager
def open_terminal(closed: threading.Event) -> Iterator[Terminal]:
    with device.exclusive_use(closed) as fd:
        yield Terminal(fd, closed)


class Terminal:
    def __init__(self, fd: int, closed: threading.Event) -> None:
        self._fd = fd
        self._closed = closed
        self._file = _File(fd, closed)
        self.can_recall = os.environ.get("TERM") != "dumb"
        self._coloured = self.can_recall and not os.environ.get("NO_COLOR")

    @property
    def size(self) -> tuple[int, int]:
        try:
            columns, rows = os.get_terminal_size(self._fd)
        except OSError:
            columns = rows = 0
        return columns or 80, rows or 24

    def discard_input(self, seconds: float) -> None:
        quiet_from = time.monotonic()
        while True:
            self._check()
            if select.select([self._fd], [], [], min(seconds, POLL_SECONDS))[0]:
                with contextlib.suppress(OSError):
                    if _CTRL_C in os.read(self._fd, 65536):
                        raise Interrupted
                quiet_from = time.monotonic()
            elif time.monotonic() - quiet_from >= seconds:
                return

    def ring(self) -> None:
        self._file.write("\a")

    def show(self, rows: Iterable[Row]) -> None:
        self._file.write("".join(self._styled(row) + "\n" for row in rows))

    def ask(self, question: Callable[[], str], *, typed: str = "", recall: str = "") -> str:
        self.discard_input(0)
        file = cast(TextIO, self._file)
        keys = _Keys(file)
        output: Output = Vt100_Output(file, lambda: Size(*reversed(self.size)), enable_cpr=False)
        if not self.can_recall:
            output, typed, recall = PlainTextOutput(file), "", ""
        # On macOS only select() can wait on /dev/tty.
        runner = asyncio.Runner(
            loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())
        )
        try:
            with create_app_session(keys, output), runner:
                editor: PromptSession[str] = PromptSession(
                    question,
                    history=InMemoryHistory([recall] if recall else []),
                    refresh_interval=1,
                    interrupt_exception=Interrupted,
                    eof_exception=Interrupted,
                )
                return runner.run(self._read(editor, typed))
        except EOFError:
            raise Unreachable from None
        finally:
            clear_typeahead(keys)  # the library keeps what followed Enter for the next prompt

    async def _read(self, editor: PromptSession[str], typed: str) -> str:
        line = asyncio.ensure_future(
            editor.prompt_async(default=typed, handle_sigint=False, set_exception_handler=False)
        )
        try:
            while not (await asyncio.wait([line], timeout=POLL_SECONDS))[0]:
                self._check()
            return line.result()
        finally:
            line.cancel()
            await asyncio.gather(line, return_exceptions=True)

    def _check(self) -> None:
        if self._closed.is_set():
            raise Closed
        if not device.in_foreground(self._fd):
            raise Unreachable

    def _styled(self, row: Row) -> str:
        colour = _COLOURS.get(row.style) if self._coloured else None
        return f"\x1b[{colour}m{row.text}\x1b[0m" if colour else row.text


class _Keys(Vt100Input):
    def raw_mode(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # it is raw already, for the whole dialogue


class _File:
    """The terminal as a text file. A terminal that takes no output can't hold up a closed prompt.

    Output that is dropped can't lead to a yes: the next `ask` fails for the same reason.
    """

    def __init__(self, fd: int, closed: threading.Event) -> None:
        self._fd = fd
        self._closed = closed
        self.encoding = locale.getpreferredencoding(False)

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return True

    def flush(self) -> None:
        """Nothing is buffered."""

    def write(self, text: str) -> None:
        data = memoryview(text.encode(self.encoding, "backslashreplace"))
        while data and device.in_foreground(self._fd):
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                writable = select.select([], [self._fd], [], POLL_SECONDS)[1]
                if not writable and self._closed.is_set():
                    return
            except OSError:
                return
