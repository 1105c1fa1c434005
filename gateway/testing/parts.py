"""Stand-ins for a person and for time, and checks on what a gateway did."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Self

from gateway.approval.request import Answer, Request
from gateway.audit.calls import calls
from gateway.base.errors import Problem
from gateway.base.units import parse_duration
from gateway.policy.cases import parse_moment
from gateway.store import Store
from gateway.workbench.dry import DryRuntime, HostInputs, going_by
from gateway.workbench.policy_tests import run_tests

if TYPE_CHECKING:
    from gateway.api.gateway import Gateway
    from gateway.runtime.runtime import Functions, PolicySource


class ScriptedApprover:
    """Gives these answers in order, and then `otherwise`. `requests` holds what it was asked."""

    def __init__(self, *answers: bool | Answer, otherwise: bool | Answer = False) -> None:
        if not all(isinstance(answer, bool | Answer) for answer in (*answers, otherwise)):
            raise TypeError(
                "Each answer is True, False or an Answer, as in ScriptedApprover(True)."
            )
        self._answers, self._otherwise = deque(answers), otherwise
        self.requests: list[Request] = []

    def __call__(self, request: Request) -> bool | Answer:
        self.requests.append(request)
        try:
            return self._answers.popleft()
        except IndexError:
            return self._otherwise


class Clock:
    """Inside `with`, the time that rules, budgets, facts, grants and requests go by.

    It stands still until it is moved. Deadlines and the log keep the real time.
    A gateway that is opened meanwhile, with no store named, gets a temporary one.
    """

    def __init__(self, start: str | datetime | None = None) -> None:
        self._seconds = time.time()
        self._entered = contextlib.ExitStack()
        if start is not None:
            self.set(start)

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._seconds, UTC)

    def set(self, moment: str | datetime) -> None:
        """A time with no offset is in UTC."""
        self._seconds = parse_moment(moment.isoformat() if isinstance(moment, datetime) else moment)

    def advance(self, by: str | float | timedelta) -> None:
        """Move the clock on by seconds, or by a duration such as "90m"."""
        self._seconds += parse_duration(by.total_seconds() if isinstance(by, timedelta) else by)

    def __enter__(self) -> Self:
        self._entered.enter_context(going_by(lambda: self._seconds))
        # In the user's own store, a false time would spend budgets and expire requests and grants.
        if not os.environ.get("GATEWAY_STORE"):
            folder = tempfile.mkdtemp(prefix="gateway-test-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)  # a gateway may outlast this
            os.environ["GATEWAY_STORE"] = os.path.join(folder, "gateway.db")
            self._entered.callback(os.environ.pop, "GATEWAY_STORE", None)
        return self

    def __exit__(self, *details: object) -> None:
        self._entered.close()


def logged_calls(gateway: Gateway) -> list[dict[str, Any]]:
    """Return each call in its store, oldest first, as `gateway audit list --json` prints it."""
    with contextlib.closing(Store(gateway.store, create=False)) as store:
        return list(calls(store))


def assert_policy_passes(
    policy: PolicySource,
    *,
    tools: Iterable[Any] = (),
    functions: Functions = (),
    every_rule: bool = False,
) -> None:
    """Run `gateway test` with tools and functions as `Gateway` takes them. No tool runs."""
    with DryRuntime(policy, HostInputs(list(tools), functions)) as dry:
        report, file = run_tests(dry), dry.runtime.policy.document.name or "policy"
    faults = [(one.line, f"{one.name}: {one.failure}") for one in report.failed]
    if every_rule:
        faults += [(rule.line, f"No test reaches `{rule.id}`.") for rule in report.unreached]
    if not report.results:
        faults.append((None, "It has no tests."))
    if faults:
        raise AssertionError("\n".join(str(Problem(text, file, line)) for line, text in faults))
