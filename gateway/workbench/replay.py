"""Judging logged calls under another policy. No tool runs, and the log's store is only read.

Records are taken in the order of the log, so a call's spend is held from its decision and its
result is learnt at its outcome, as they were. A dry engine keeps the state that this rebuilds.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from gateway.approval.request import Answer
from gateway.audit.search import Filter, Record
from gateway.base.errors import ApprovalError
from gateway.base.jsonvalue import dump_text
from gateway.core.identity import Identity
from gateway.core.refusals import Refusal
from gateway.core.types import Result
from gateway.policy.library.paths import callers_folder
from gateway.policy.values import parsed_result
from gateway.runtime import asking, learning
from gateway.runtime.admission import Admitted
from gateway.runtime.memory import USER, SessionMemory
from gateway.runtime.messages import ModelUse
from gateway.runtime.session import RuntimeSession
from gateway.store.sessions import StoredSession
from gateway.workbench.dry import going_by
from gateway.workbench.replay_ending import Ending, outcome_of
from gateway.workbench.replay_gaps import MemoryGaps, gone
from gateway.workbench.replay_judging import LoggedCall, stated
from gateway.workbench.replay_log import Past, seconds_of
from gateway.workbench.replay_setting import Setting

# These refusals came from the machine, the caller or the model's reply, and not from the call.
_CIRCUMSTANCES = {"store", "sandbox", "breaker", "cancelled", "turn", "pinned", "parse"}
_CIRCUMSTANCES |= {"limits.steps", "limits.repeats"}
_BEYOND_THE_LOG = (
    "The policy is the same, so this rests on something that the log does not hold, such as a "
    "file or an earlier context."
)
_EVERYTHING = Filter()


@dataclass(frozen=True)
class Finding:
    id: str
    time: str
    session: str
    tool: str
    args: Any
    was: str  # allow, ask, deny or withhold
    was_rule: str | None
    now: str | None  # None: it can't be told
    rule: str | None
    reason: str


class Replay:
    """`only` narrows what is counted and reported. Every call still goes into the state."""

    def __init__(self, setting: Setting, past: Past, only: Filter = _EVERYTHING) -> None:
        self._setting, self._runtime, self._past, self._only = setting, setting.runtime, past, only
        self._store, self._policy = self._runtime.store, self._runtime.policy
        self.calls = self.changed = self.unsure = self.passed_over = 0
        self._time = ""
        self._diverged = False
        self._sessions: dict[str, tuple[RuntimeSession, Any]] = {}
        self._gaps: dict[str, MemoryGaps] = {}
        self._waiting: dict[str, LoggedCall] = {}
        self._running: dict[str, tuple[LoggedCall, Admitted]] = {}
        self._reported: set[str] = set()
        self._grants: dict[str, str] = {}  # the log's ids, and ours
        self._results: dict[str, tuple[LoggedCall, Result]] = {}  # of calls that others receive
        self._receivers: dict[str, list[str]] = defaultdict(list)
        self._found: list[Finding] = []

    def findings(self) -> Iterator[Finding]:
        """At most one for each call."""
        steps = {
            "decision": self._decision,
            "outcome": self._outcome,
            "grant": self._grant,
            "revoke": self._revoke,
            "repeat": self._repeat,
            "turn": self._turn,
            "session": self._event,
            "model": self._model,
            "text": self._text,
        }
        past = self._past
        for record in past.records_and_texts() if self._policy.follows_data else past.records():
            if record["kind"] in steps and record.get("policy", past.name) == past.name:
                with self._as_it_was(record):
                    steps[record["kind"]](record)
                yield from self._found
                self._found.clear()

    @contextlib.contextmanager
    def _as_it_was(self, record: Record) -> Iterator[None]:
        """At the record's time and, where a client ran the call, in that client's folder."""
        self._time = record["time"]
        token = callers_folder.set(record.get("folder"))
        try:
            with going_by(lambda: seconds_of(self._time)):
                yield
        finally:
            callers_folder.reset(token)

    def _decision(self, record: Record) -> None:
        id, continues = record["call"], record.get("continues")
        earlier = self._waiting.pop(id, None)
        aside = record["verdict"] == "deny" and self._is_circumstance(record)
        if not continues and self._only.admits(record, [record]):
            self.calls += 1
            self.passed_over += aside
        if continues and earlier and record.get("status") in ("rejected", "expired"):
            self._unanswered(earlier, record)
        elif not aside and (earlier or not continues):
            self._judge(record, earlier)

    def _is_circumstance(self, record: Record) -> bool:
        if record["rule"] not in _CIRCUMSTANCES:
            return False
        # A policy may give one of its own rules such a name.
        then = self._past.policies.get(record["policy_digest"], {})
        rules = (rule for some in stated(then, record["tool"], "rules") for rule in some)
        return not any(
            isinstance(rule, dict) and rule.get("id") == record["rule"] for rule in rules
        )

    def _judge(self, record: Record, earlier: LoggedCall | None) -> None:
        call = self._logged_call(record)
        was = "ask" if "asked_by" in record else record["verdict"]
        # After an answer, all that is left to differ is whether the call is denied.
        differs = (call.verdict == "deny") != (was == "deny") if earlier else call.verdict != was
        if differs and not call.doubt and self._should_agree(record) and call.made.rule != "schema":
            call.doubt = _BEYOND_THE_LOG
        if call.doubt or differs:
            self._report(call, was, call.verdict, call.made.rule, call.doubt or call.made.reason)
        if call.verdict == "deny" or (call.doubt and was == "deny"):
            return
        if record["verdict"] == "ask":
            self._waiting[record["call"]] = call
        elif admitted := call.start():
            self._running[record["call"]] = (call, admitted)
            if was == "deny":
                self._end(record["call"], None)

    def _should_agree(self, record: Record) -> bool:
        same_policy = record["policy_digest"] == self._policy.digest
        return same_policy and not self._diverged and record["rule"] not in ("schema", "allowlist")

    def _unanswered(self, call: LoggedCall, record: Record) -> None:
        """A person said no, or nothing."""
        if call.verdict == "allow":
            if admitted := call.start():
                self._running[record["call"]] = (call, admitted)
                self._end(record["call"], None)
        elif record["status"] == "rejected":
            note = [record["rule"], "A person had rejected the identical call."]
            with self._store.transaction():
                self._store.calls.mark(call.identity.root, call.digest, "rejected", note)

    def _outcome(self, record: Record) -> None:
        if call := self._waiting.pop(record["call"], None):
            self._unanswered(call, record)
        elif record["call"] in self._running:
            self._end(record["call"], record)

    def _end(self, id: str, record: Record | None) -> None:
        call, admitted = self._running.pop(id)
        outcome = outcome_of(record)
        ending = Ending(admitted, record, call.needs(result=parsed_result(outcome.result)))
        result = ending.play(self._runtime, outcome, call.gaps)
        for counter in ending.unsettled:
            self._setting.unsure_spend[counter] = "the cost of an earlier call is not in the log"
        if record is not None:
            self._compare_withholding(call, record, result, ending)
        if id in self._past.shared:
            self._results[id] = (call, result)
            for session in self._receivers.pop(id, ()):
                self._receive(session, call, result)

    def _compare_withholding(
        self, call: LoggedCall, record: Record, result: Result, ending: Ending
    ) -> None:
        assert call.tool is not None
        # No rule is behind the withholding of an exception's message.
        was = "withhold" if record.get("withheld") and "result_digest" in record else "allow"
        rule = next((rule for rule in call.tool.withholds if rule.id == result.rule), None)
        rules_then = dump_text(stated(call.then, call.tool_name, "rules"))
        for unchecked, missing in ending.unchecked:
            # A rule that was there at the time has shown what it makes of the whole result.
            if rule is None and dump_text(unchecked.expression.text) not in rules_then:
                reason = f"The rule `{unchecked.id}` needs {missing}."
                self._report(call, was, None, None, reason, record.get("rule"))
        if (rule is not None) != (was == "withhold"):
            now, why = ("withhold", rule.reason) if rule else ("allow", "")
            if self._should_agree(call.record):
                self._report(call, was, None, None, _BEYOND_THE_LOG, record.get("rule"))
            else:
                self._report(call, was, now, rule.id if rule else None, why, record.get("rule"))

    def _report(
        self,
        call: LoggedCall,
        was: str,
        now: str | None,
        rule: str | None,
        reason: str,
        was_rule: str | None = None,
    ) -> None:
        record = call.record
        self._diverged |= now is not None
        if record["call"] in self._reported or not self._only.admits(record, [record]):
            return
        self._reported.add(record["call"])
        self.changed += now is not None
        self.unsure += now is None
        # A rule's error may quote the context, which the log never holds.
        reason = self._policy.masker.knowing(dict(call.identity.context)).text(reason)
        about = (record["call"], record["time"], record["session"], record["tool"], record["args"])
        verdicts = (was, was_rule or record["rule"], now, now and rule, reason)
        self._found.append(Finding(*about, *verdicts))

    def _grant(self, record: Record) -> None:
        """The person's answer is given again, to the question that this policy would put."""
        id, desk = record["call"], self._runtime.approvals
        if (call := self._waiting.get(id)) is None or call.frozen is None:
            return
        left = record["expires"] and max(
            seconds_of(record["expires"]) - seconds_of(self._time), 1e-3
        )
        who = {"by": record["by"], "verified": record.get("verified") is True}
        answer = Answer(True, grant=left or "session", free=record["free"], **who)
        with self._store.transaction(), contextlib.suppress(Refusal, ApprovalError):
            if (standing := call.consult()).asks:
                asking.Asked().open(self._runtime, id, call, standing, owns=True)
                try:
                    desk.answer(id, answer)
                finally:
                    self._store.requests.close(id)
                self._grants[record["grant"]] = desk.grants()[-1].id

    def _revoke(self, record: Record) -> None:
        if grant := self._grants.pop(record["grant"], None):
            with self._store.transaction():
                self._store.grants.remove(grant)

    def _repeat(self, record: Record) -> None:
        if ended := self._results.get(record["call"]):
            self._receive(record["session"], *ended)
        elif record["call"] in self._waiting or record["call"] in self._running:
            self._receivers[record["call"]].append(record["session"])

    def _receive(self, session: str, call: LoggedCall, result: Result) -> None:
        root = self._conversation(session).identity.root
        if call.tool is not None and result.status in ("ok", "error", "unknown"):
            with self._store.transaction():
                learning.receive(self._runtime, root, call, result)

    def _turn(self, record: Record) -> None:
        if record["state"] not in ("calls", "paused"):
            self._conversation(record["session"]).new_turn()

    def _event(self, record: Record) -> None:
        if record["event"] == "new_turn":
            self._conversation(record["session"]).new_turn()
        elif record["event"] == "taint":
            self._conversation(record["session"]).taint("")

    def _model(self, record: Record) -> None:
        if self._policy.model_meters and record["cost"] is not None:
            use = ModelUse(
                record["model"], f"{record['chain']} {record['seq']}", Decimal(record["cost"])
            )
            self._conversation(record["session"]).models.charge(use)

    def _text(self, record: Record) -> None:
        if record["source"] == USER:
            with self._store.transaction():
                SessionMemory(self._store, self._policy.name, record["root"]).trust(record["text"])

    def _logged_call(self, record: Record) -> LoggedCall:
        past, id = self._past, record["session"]
        then = past.policies.get(record["policy_digest"], {})
        who = self._conversation(id, record["principal"]).identity
        # A session that held all of its principal's scopes would hold all of the new ones.
        held = then.get("principals", {}).get(who.principal)
        scopes = held.get("scopes", []) if isinstance(held, dict) else None
        if scopes is not None and who.scopes == {*([scopes] if type(scopes) is str else scopes)}:
            who = replace(who, scopes=self._policy.principals.get(who.principal or "", who.scopes))
        context = self._sessions[id][1]
        if record["time"] < past.context_set.get(id, ""):
            context = gone("was replaced later in the session")
        if self._runtime.is_hook or "project" in record:
            supplied = self._setting.hook_context(record.get("project"))
            who = replace(who, context=supplied | dict(who.context))
            context = supplied | context if isinstance(context, dict) else context
        if who.root not in self._gaps:
            start = "the start of the session, which may have been pruned"
            self._gaps[who.root] = MemoryGaps(start if past.may_be_partial(who.root) else "")
        gaps = self._gaps[who.root]
        if past.key_trouble:
            gaps.trust = f"the user's words, and {past.key_trouble}"
        elif record["policy_digest"] not in past.kept_words:
            gaps.trust = "the user's words, which the policy of the time did not keep"
        return LoggedCall(self._setting, who, record, then, context, gaps)

    def _conversation(self, id: str, principal: str | None = None) -> RuntimeSession:
        if id not in self._sessions:
            held = self._policy.principals.get(principal or "", frozenset())
            root, principal, scopes, context = self._past.session(id) or (id, principal, held, None)
            session = StoredSession(root, principal, scopes, context or {})
            with self._store.transaction():
                self._store.sessions.save(self._policy.name, id, session)
            lost = (
                f"is sealed, and {self._past.key_trouble}"
                if self._past.key_trouble
                else "was pruned"
            )
            conversation = RuntimeSession(self._runtime, Identity(id, *session))
            self._sessions[id] = (conversation, gone(lost) if context is None else context)
        return self._sessions[id][0]
