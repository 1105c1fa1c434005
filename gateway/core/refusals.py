"""Why a call does not run, as data. wording.py makes the sentences."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum, auto
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

Status = Literal[
    "ok",
    "error",
    "invalid",
    "denied",
    "rejected",
    "expired",
    "pending",
    "over_budget",
    "timeout",
    "unknown",
]


class Code(StrEnum):
    # The arguments
    BAD_JSON = auto()
    TOO_LARGE = auto()
    NOT_AN_OBJECT = auto()
    SCHEMA = auto()
    # The tool
    UNKNOWN_TOOL = auto()
    TOOL_NOT_GIVEN = auto()  # the policy lists it, but the host did not supply it
    TOOL_NOT_OFFERED = auto()  # this agent does not have it, though another in the session may
    OTHER_TOOL = auto()  # a client means its own tool, and the policy means another
    MISSING_SCOPE = auto()
    DEFINITION_CHANGED = auto()
    # The policy's rules and limits
    RULE = auto()
    RULE_ON_MEMORY = auto()  # the same call may pass after the session has done something else
    RULE_ERROR = auto()
    SANDBOX_PATH = auto()  # the session's values do not make a path that can be granted
    CALL_LIMIT = auto()
    OVER_BUDGET = auto()
    MODEL_BUDGET = auto()  # a client must stop, because its next model request can't be paid for
    # People
    NO_USER = auto()  # who may approve depends on the session's user, and it has none
    REJECTED = auto()
    REJECTED_EARLIER = auto()
    APPROVER_FAILED = auto()  # it raised, or its answer can't be used
    NO_ANSWER = auto()
    APPROVAL_LAPSED = auto()
    WITHDRAWN = auto()  # the caller left while the call waited for a person
    # Circumstances
    SESSION_ENDED = auto()  # by the policy's `retention`, or by an erasure
    CANCELLED = auto()
    BREAKER_OPEN = auto()
    STORE_FAILED = auto()
    NOT_STARTED = auto()
    BLOCKED = auto()  # a call that must end first is far past its deadline
    STILL_RUNNING = auto()  # this very call was sent before, and is far past its deadline
    OWNER_CHANGED = auto()  # the session that made its request acts for somebody else now
    UNFINISHED_REPLY = auto()
    RUN_LIMIT = auto()


_STATUSES: Mapping[Code, Status] = {
    Code.BAD_JSON: "invalid",
    Code.TOO_LARGE: "invalid",
    Code.NOT_AN_OBJECT: "invalid",
    Code.SCHEMA: "invalid",
    Code.OVER_BUDGET: "over_budget",
    Code.MODEL_BUDGET: "over_budget",
    Code.REJECTED: "rejected",
    Code.REJECTED_EARLIER: "rejected",
    Code.APPROVER_FAILED: "rejected",
    Code.NO_ANSWER: "expired",
    Code.APPROVAL_LAPSED: "expired",
    Code.WITHDRAWN: "expired",
}

# These come from the circumstances and say nothing about the call itself.
_TEMPORARY = frozenset(
    {
        Code.TOOL_NOT_GIVEN,
        Code.TOOL_NOT_OFFERED,
        Code.OTHER_TOOL,
        Code.DEFINITION_CHANGED,
        Code.RULE_ERROR,
        Code.SANDBOX_PATH,
        Code.APPROVER_FAILED,
        Code.WITHDRAWN,
        Code.SESSION_ENDED,
        Code.CANCELLED,
        Code.BREAKER_OPEN,
        Code.STORE_FAILED,
        Code.NOT_STARTED,
        Code.BLOCKED,
        Code.STILL_RUNNING,
        Code.OWNER_CHANGED,
        Code.UNFINISHED_REPLY,
        Code.RUN_LIMIT,
    }
)


class Refusal(NamedTuple):
    code: Code
    rule: str  # what the result and the log name as the cause
    fields: Mapping[str, Any] = MappingProxyType({})

    @property
    def status(self) -> Status:
        return _STATUSES.get(self.code, "denied")

    @property
    def is_temporary(self) -> bool:
        """A temporary refusal is not kept under the call's replay key, so a retry starts afresh."""
        return self.code in _TEMPORARY

    @property
    def is_policy_fault(self) -> bool:
        """Whether the policy could not be applied, which the operator should hear of."""
        return self.code in (Code.RULE_ERROR, Code.TOOL_NOT_GIVEN, Code.NO_USER)


SESSION_ENDED = Refusal(Code.SESSION_ENDED, "session ended")
