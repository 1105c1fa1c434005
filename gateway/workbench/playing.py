"""Playing a test's steps in a session of a dry engine."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gateway.approval.request import Answer
from gateway.base.caller import Caller
from gateway.base.errors import ToolError
from gateway.core.types import Result
from gateway.policy.cases import Case, Step
from gateway.policy.library.paths import callers_folder
from gateway.policy.permissions import resolve
from gateway.runtime.session import open_session
from gateway.workbench.dry import DryEngine, going_by
from gateway.workbench.trial import Trial, try_call

FOLDER = "${POLICY_FOLDER}"


@dataclass(frozen=True)
class Played:
    trial: Trial
    result: Result | None  # None if it was only judged


class Player:
    def __init__(self, engine: DryEngine, case: Case) -> None:
        """Raises SessionError."""
        engine.start_afresh()
        self.runtime, self._policy_folder = engine, engine.policy.document.folder.resolve()
        self.folder = resolve(self._policy_folder, self._placed(case.cwd))
        # It stands still, so that no budget's period can end in the middle of a test.
        self.now, self.knows_the_time = time.time(), False
        context = engine.context_for(self._placed(case.context), self.folder)
        self.conversation = open_session(engine, case.principal, None, case.scopes, context)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """At the test's time, and in its folder."""
        token = callers_folder.set(str(self.folder))
        try:
            with going_by(lambda: self.now):
                yield
        finally:
            callers_folder.reset(token)

    def play(self, step: Step, *, run: bool = True) -> Played | None:
        self.now = (self.now if step.at is None else step.at) + (step.after or 0)
        self.knows_the_time |= step.at is not None
        self.runtime.function_results |= step.functions
        with self.in_place():
            if step.user is not None:
                self.conversation.new_turn()
                self.conversation.trust(self._placed(step.user))
            if step.call is None:
                return None
            args = self._placed(step.args)
            trial = try_call(self.conversation, step.call, args)
            return Played(trial, self._run(step, args) if run else None)

    def _run(self, step: Step, args: Any) -> Result:
        failure = None if step.error is None else ToolError(step.error)
        self.runtime.script.next = failure or self._placed(step.result)
        result = self.conversation.call(step.call, args, None, wait=False)
        if result.status != "pending" or step.approve is None:
            return result
        request = self.runtime.approvals.get(result.id)
        lasting = step.approve == "session" and request.grantable
        # The test speaks for as many people as the policy needs.
        people = [*request.quorum.approvers, "the test"]
        people += (f"the test's person {n + 2}" for n in range(request.quorum.required))
        for by in people:
            grant: Literal["session"] | None = "session" if lasting else None
            answer = Answer(bool(step.approve), grant=grant, by=by, verified=True)
            if not self.runtime.approvals.answer(request.id, answer):
                break
        return self.conversation.resume(request.id, Caller(), wait=False)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._placed(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._placed(member) for member in value]
        return value.replace(FOLDER, str(self._policy_folder)) if isinstance(value, str) else value
