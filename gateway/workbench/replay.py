"""Judges logged calls under another policy. No tool runs, and the log's store is only read.

Records are taken in the order of the log. So a call's spend is reserved at its decision, and its
result reaches the session's memory at its outcome. A scratch store keeps the rebuilt state.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from gateway.audit.search import Filter, Record
from gateway.base.jsonvalue import dump_text
from gateway.core.approval import new_grant, question_for
from gateway.core.decide import Ask
from gateway.core.settle import ResultCheck, classify_outcome
from gateway.core.types import RAN, Result
from gateway.runtime import memory_updates
from gateway.runtime.evaluation import Evaluation
from gateway.runtime.memory import USER, SessionMemory
from gateway.runtime.messages import ModelUse
from gateway.runtime.session import RuntimeSession
from gateway.store.sessions import StoredSession
from gateway.workbench.dry import going_by
from gateway.workbench.replay_call import LoggedCall, attempt_of
from gateway.workbench.replay_gaps import MemoryGaps, unknown_value
from gateway.workbench.replay_log import seconds_of
from gateway.workbench.replay_setup import ReplaySetup

# These refusals came from the machine, the caller or the model's reply, and not from the call.
_CIRCUMSTANCES = {"store", "sandbox", "threads", "blocked", "breaker", "cancelled", "turn"}
_CIRCUMSTANCES |= {"pinned", "parse", "limits.steps", "limits.repeats"}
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
    now: str | None  # None: the log does not hold enough to tell
    rule: str | None
    reason: str


class Replay:
    """`only` narrows what is counted and reported. Every call still goes into the state."""

    def __init__(self, setup: ReplaySetup, only: Filter = _EVERYTHING) -> None:
        self._setup, self._runtime, self._log = setup, setup.dry.runtime, setup.log
        self._store, self._policy, self._only = self._runtime.store, self._runtime.policy, only
        self.calls = self.changed = self.unsure = self.passed_over = 0
        self._has_diverged = False
        self._sessions: dict[str, tuple[RuntimeSession, Any]] = {}  # each with its context
        self._gaps: dict[str, MemoryGaps] = {}  # by root session
        self._waiting: dict[str, LoggedCall] = {}
        self._running: dict[str, LoggedCall] = {}
        self._ended: dict[str, tuple[LoggedCall, Result]] = {}  # if a later record needs them
        self._joined: dict[str, list[Record]] = defaultdict(list)
        self._reported: set[str] = set()
        self._found: list[Finding] = []

    def findings(self) -> Iterator[Finding]:
        """Yield at most one finding for each call."""
        steps = {
            "decision": self._decision,
            "outcome": self._outcome,
            "late": self._late,
            "grant": self._grant,
            "revoke": self._revoke,
            "repeat": self._repeat,
            "turn": self._event,
            "session": self._event,
            "model": self._model,
            "text": self._text,
        }
        log = self._log
        for record in log.records_and_texts() if self._policy.follows_data else log.records():
            if record["kind"] in steps and record.get("policy", log.name) == log.name:
                with going_by(partial(seconds_of, record["time"])):
                    steps[record["kind"]](record)
                yield from self._found
                self._found.clear()

    def _decision(self, record: Record) -> None:
        earlier, continues = self._waiting.pop(record["call"], None), record.get("continues")
        is_passed_over = record["verdict"] == "deny" and self._is_circumstance(record)
        if not continues and self._only.admits(record, [record]):
            self.calls += 1
            self.passed_over += is_passed_over
        if continues and earlier and record.get("status") in ("rejected", "expired"):
            self._not_approved(earlier, record)
        elif not is_passed_over and (earlier or not continues):
            self._judge(record, was_answered=earlier is not None)

    def _is_circumstance(self, record: Record) -> bool:
        # A policy may give one of its own rules such a name.
        rules = (rule for some in self._log.stated(record, "rules") for rule in some)
        own = (rule.get("id") for rule in rules if isinstance(rule, dict))
        return record["rule"] in _CIRCUMSTANCES and record["rule"] not in own

    def _judge(self, record: Record, *, was_answered: bool) -> None:
        call = self._logged_call(record)
        was = "ask" if "asked_by" in record else record["verdict"]
        now, rule, reason = call.decision
        # After an answer, all that can still differ is whether the call is denied.
        differs = (now == "deny") != (was == "deny") if was_answered else now != was
        if differs and not call.doubt and self._should_agree(record) and rule != "schema":
            call.doubt = _BEYOND_THE_LOG
        if call.doubt or differs:
            self._report(call, was, None if call.doubt else now, rule, call.doubt or reason)
        if (was if call.doubt else now) == "deny":
            return
        if record["verdict"] == "ask":
            self._waiting[record["call"]] = call
        elif call.start():
            self._running[record["call"]] = call
            if was == "deny":
                self._end(self._running.pop(record["call"]), None)

    def _should_agree(self, record: Record) -> bool:
        is_same = record["policy_digest"] == self._policy.digest and not self._has_diverged
        return is_same and record["rule"] not in ("schema", "allowlist")

    def _not_approved(self, call: LoggedCall, record: Record) -> None:
        if call.decision.verdict == "allow" and not call.doubt:
            if call.start():
                self._end(call, None)
        elif record["status"] == "rejected" and not record.get("approver_failed"):
            note = [record["rule"], "A person had rejected the identical call."]
            with self._store.transaction():
                self._store.calls.set_mark(call.row.root, call.row.digest, "rejected", note)

    def _outcome(self, record: Record) -> None:
        if call := self._waiting.pop(record["call"], None):
            self._not_approved(call, record)
        elif call := self._running.pop(record["call"], None):
            self._end(call, record)

    def _end(self, call: LoggedCall, record: Record | None) -> None:
        result = call.settle(record)
        if record is not None:
            self._compare_withholding(call, record, result)
        if result.id in self._log.revisited:
            self._ended[result.id] = (call, result)
            for joining in self._joined.pop(result.id, ()):
                self._repeat(joining)

    def _compare_withholding(self, call: LoggedCall, record: Record, result: Result) -> None:
        assert call.call.tool is not None
        # No rule is behind the withholding of an exception's message.
        was = "withhold" if record.get("withheld") and "result_digest" in record else "allow"
        rule = next((rule for rule in call.call.tool.withholds if rule.id == result.rule), None)
        report = partial(self._report, call, was, was_rule=record.get("rule"))
        rules_then = dump_text(self._log.stated(call.record, "rules"))
        for unchecked, missing in call.unchecked:
            # A rule that was in force then has shown what it makes of the whole result.
            if rule is None and dump_text(unchecked.expression.text) not in rules_then:
                report(None, None, f"The rule `{unchecked.id}` needs {missing}.")
        if (rule is not None) == (was == "withhold"):
            return
        if self._should_agree(call.record):
            report(None, None, _BEYOND_THE_LOG)
        else:
            report(*(("withhold", rule.id, rule.reason) if rule else ("allow", None, "")))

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
        self._has_diverged |= now is not None
        if record["call"] in self._reported or not self._only.admits(record, [record]):
            return
        self._reported.add(record["call"])
        self.changed += now is not None
        self.unsure += now is None
        # A rule's error may quote the context, which the log never holds.
        reason = self._policy.masker.knowing(dict(call.call.identity.context)).text(reason)
        about = (record["call"], record["time"], record["session"], record["tool"], record["args"])
        verdicts = (was, was_rule or record["rule"], now, now and rule, reason)
        self._found.append(Finding(*about, *verdicts))

    def _late(self, record: Record) -> None:
        """The call stays `unknown`, but what its tool gave at last may taint the session."""
        if ended := self._ended.get(record["call"]):
            call = ended[0].call
            assert call.result.tool is not None
            check = ResultCheck(withheld_by=record.get("rule") if "withheld" in record else None)
            attempts = [attempt_of(record)]
            if classify_outcome(call.result.tool, attempts, check, "withheld" in record).taints:
                with self._store.transaction():
                    call.memory.taint()

    def _grant(self, record: Record) -> None:
        """Give the person's answer again, to the question that this policy would ask."""
        logged = self._waiting.get(record["call"])
        if logged is None or type(logged.verdict) is not Ask:
            return
        call, who = logged.call, logged.call.identity
        assert call.result.tool is not None and call.frozen is not None
        question = question_for(who, call.result.tool, call.frozen.json, logged.verdict.asks)
        free = set(record["free"]).difference(call.result.tool.bound)
        expires = record["expires"] and seconds_of(record["expires"])
        grant = new_grant(question, free, expires, record["by"], record.get("verified") is True)
        with self._store.transaction():
            self._store.grants.add(grant | {"id": record["grant"], "policy": self._policy.name})

    def _revoke(self, record: Record) -> None:
        with self._store.transaction():
            self._store.grants.remove(record["grant"])

    def _repeat(self, record: Record) -> None:
        if record["call"] in self._waiting or record["call"] in self._running:
            self._joined[record["call"]].append(record)
        elif (ended := self._ended.get(record["call"])) and ended[1].status in RAN:
            logged, result = ended
            receiver = Evaluation(self._store, self._session(record).identity, result.tool, {})
            receiver.use_policy(logged.call.loaded, ())
            with self._store.transaction():
                args = logged.call.result.args
                memory_updates.receive(self._store, receiver, logged.row, result, args)

    def _event(self, record: Record) -> None:
        if record.get("event") == "taint":
            self._session(record).taint("")
        elif (record.get("event") or record["state"]) not in ("calls", "paused", "context"):
            self._session(record).new_turn()

    def _model(self, record: Record) -> None:
        if self._policy.model_meters and record["cost"] is not None:
            fingerprint = f"{record['chain']} {record['seq']}"
            use = ModelUse(record["model"], fingerprint, Decimal(record["cost"]))
            self._session(record).models.charge(use)

    def _text(self, record: Record) -> None:
        if record["source"] == USER:
            with self._store.transaction():
                SessionMemory(self._store, self._policy.name, record["root"]).trust(record["text"])

    def _logged_call(self, record: Record) -> LoggedCall:
        log, id = self._log, record["session"]
        who = replace(self._session(record).identity, folder=record.get("folder"))
        # A session that held all of its principal's scopes would hold all of the new ones.
        held = (
            log.policies.get(record["policy_digest"], {}).get("principals", {}).get(who.principal)
        )
        scopes = held.get("scopes", []) if isinstance(held, dict) else None
        if scopes is not None and who.scopes == {*([scopes] if type(scopes) is str else scopes)}:
            who = replace(who, scopes=self._policy.principals.get(who.principal or "", who.scopes))
        context = self._sessions[id][1]
        if record["time"] < log.context_set.get(id, ""):
            context = unknown_value("was replaced later in the session")
        if self._setup.dry.is_hook or "project" in record:
            project, config = record.get("project"), os.environ.get("CLAUDE_CONFIG_DIR")
            added = self._setup.dry.hook_context(project or "/", config)
            if project is None:
                added = dict.fromkeys(added, unknown_value("the hook did not record"))
            who = replace(who, context=added | dict(who.context))
            context = added | context if isinstance(context, dict) else context
        gaps = self._gaps.setdefault(who.root, MemoryGaps())
        if log.may_be_partial(who.root):
            gaps.start = "the start of the session, which may have been pruned"
        if log.key_trouble:
            gaps.trust = f"the user's words, and {log.key_trouble}"
        elif record["policy_digest"] not in log.kept_words:
            gaps.trust = "the user's words, which the policy of the time did not keep"
        return LoggedCall(self._setup, who, record, context, gaps)

    def _session(self, record: Record) -> RuntimeSession:
        id, principal, log = record["session"], record.get("principal"), self._log
        if id not in self._sessions:
            held = self._policy.principals.get(principal or "", frozenset())
            stored = log.session(id) or StoredSession(id, principal, held, None)
            stored = stored._replace(user=record.get("user"), tenant=record.get("tenant"))
            with self._store.transaction():
                self._store.sessions.save(self._policy.name, id, stored)
            session = RuntimeSession(self._runtime, self._store.sessions.identity(id, stored))
            lost = f"is sealed, and {log.key_trouble}" if log.key_trouble else "was pruned"
            context = unknown_value(lost) if stored.context is None else stored.context
            self._sessions[id] = (session, context)
        return self._sessions[id][0]
