"""The contract between the orchestrator and whatever runs a tool."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pydantic_core import to_json

from gateway.base.failure import Failure

if TYPE_CHECKING:
    from gateway.base.caller import Caller

MAX_RESULT_BYTES = 16 * 1024 * 1024


class SessionPaths(NamedTuple):
    """The sandbox paths that were made from a session's values, such as its tenant's folder."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()


NO_PATHS = SessionPaths()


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
    paths: SessionPaths = NO_PATHS
    outer_sessions: Sequence[str] = ()  # the sessions of the calls in `within`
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


class Runner(Protocol):
    """Runs one tool. Safe to share between threads."""

    @property
    def isolation(self) -> str:
        """What really confines the tool, as the record names it."""

    async def run(
        self, arguments: Mapping[str, Any], call: CallInfo, deadline: float, caller: Caller
    ) -> Outcome:
        """Make one attempt, and end it by `deadline` (time.monotonic) or on cancellation.

        It waits only through `caller`, and raises nothing but KeyboardInterrupt.
        """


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
