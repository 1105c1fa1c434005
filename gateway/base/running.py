"""The contract between the pipeline and whatever runs a tool."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from pydantic_core import to_json

from gateway.base.failure import Failure

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

MAX_RESULT_BYTES = 16 * 1024 * 1024


@dataclass(slots=True)
class CallInfo:
    """What a running tool may know about its call."""

    id: str
    session: str
    idempotency_key: str  # the same for every attempt, and for a repeat after `unknown`
    attempt: int
    approver: str | None = None
    question: str = ""  # if asking was left to the client: why it must ask before it runs this
    within: Sequence[str] = ()  # the calls from inside which this one was made
    abandoned: bool = False  # it is past its deadline or cancelled, and nobody waits for it


running_call: ContextVar[CallInfo] = ContextVar("running_call")


def current_call() -> CallInfo:
    """The call that the calling tool is serving."""
    try:
        return running_call.get()
    except LookupError:
        raise RuntimeError("current_call() works only in a tool that the gateway runs.") from None


@dataclass(frozen=True, slots=True)
class Blocked:
    """Something that the sandbox refused."""

    tried: str  # "read /etc/shadow"
    grant: str | None  # the policy line that would allow it, if one can


@dataclass(frozen=True, slots=True)
class Reply:
    text: str  # for the model
    result: Any  # for rules
    is_error: bool = False  # it ran and failed, and may have changed something


@dataclass(slots=True)
class Outcome:
    """How one attempt ended."""

    kind: Literal[
        "returned", "raised", "unreturnable", "crashed", "timeout", "cancelled", "not_started"
    ]
    value: Any = None  # if returned: plain JSON
    failure: Failure | None = None  # if raised
    detail: str = ""  # otherwise: why, as a phrase for the model
    stopped_by: str = ""  # if not started: the rule to record, where it was not the sandbox
    still_running: bool = False  # after a timeout or cancellation, the work could not be ended
    output: str = ""  # captured stdout and stderr, bounded
    blocked: tuple[Blocked, ...] = ()
    notes: tuple[str, ...] = ()  # sentences for the model and the operator, such as lost memory
    reply: Reply | None = None  # if `value` is a protocol's envelope: what it comes to
    error: BaseException | None = None  # the exception itself, when raised in the host

    @property
    def result(self) -> Any:
        return self.reply.result if self.reply else self.value


class Caller:
    """The waiting caller, as the thread that serves it sees it: its loop, and its giving up."""

    __slots__ = ("_callbacks", "_lock", "cancelled", "loop")

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self.cancelled = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for callback in self._callbacks:
                callback()

    def on_cancel(self, callback: Callable[[], object]) -> _Watch:
        """For `with`: call `callback` if the caller gives up meanwhile. It must not block."""
        return _Watch(self, callback)

    def sleep(self, seconds: float) -> None:
        """Sleep, but no longer than the caller waits."""
        woken = threading.Event()
        with self.on_cancel(woken.set):
            woken.wait(seconds)


class _Watch:
    __slots__ = ("_callback", "_caller")

    def __init__(self, caller: Caller, callback: Callable[[], object]) -> None:
        self._caller, self._callback = caller, callback

    def __enter__(self) -> None:
        with self._caller._lock:
            self._caller._callbacks.append(self._callback)
            if self._caller.cancelled:
                self._callback()

    def __exit__(self, *details: object) -> None:
        with self._caller._lock:
            self._caller._callbacks.remove(self._callback)


class Runner(Protocol):
    """Runs one tool. Safe to share between threads."""

    @property
    def isolation(self) -> str:
        """What really confines the tool, as the record names it."""

    def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        """One attempt, ended by `deadline` (time.monotonic). Raises only KeyboardInterrupt."""


@dataclass(frozen=True)
class WithDict:
    """Adapts a method that takes one dict to a handler that takes keywords."""

    method: Callable[[dict[str, Any]], Any]

    def __call__(self, /, **arguments: Any) -> Any:
        return self.method(arguments)


def encode_result(value: Any) -> bytes:
    """A tool's result as JSON. Raises ValueError, with the reason, if it has no such form."""
    try:
        # JSON has no NaN, and null in its place would be a wrong answer.
        encoded = to_json(value, inf_nan_mode="strings", fallback=_array_as_list)
    except Exception as error:
        raise ValueError(f"its result has no JSON form ({error})") from None
    if len(encoded) > MAX_RESULT_BYTES:
        limit = f"the limit of {MAX_RESULT_BYTES:,} bytes"
        raise ValueError(f"its result is larger than {limit}; ask for less at a time")
    return encoded


def _array_as_list(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not data")
