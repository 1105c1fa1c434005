"""The checks that raise nothing, and so can't be told from other code. An entry is one of:

    file, code                  every statement that holds this code is left out
    file, code, "other code"    every such expression is replaced
    file, code, True or False   each clause of this condition in turn gives that answer
    file, "def name", answer    each way in which the function gives another answer is closed

Code is written as `ast.unparse` prints it, and … stands for anything.
"""

ADMISSION, ASKING = "pipeline/admission.py", "pipeline/asking.py"
ASSESSMENT, ENDING = "pipeline/assessment.py", "pipeline/ending.py"
EXECUTION, LEARNING = "pipeline/execution.py", "pipeline/learning.py"
OVERLAPS = "pipeline/overlaps.py"
LIFE, MEMORY, MODELS = "pipeline/life.py", "pipeline/memory.py", "pipeline/models.py"
RECOVERY, RETRY, TURN = "pipeline/recovery.py", "pipeline/retry.py", "pipeline/turn.py"
DESK, STORED = "approval/desk.py", "approval/stored.py"
DECIDE, QUORUM = "policy/decide.py", "policy/quorum.py"

CHECKS = {
    "record": [
        (LIFE, "self._record(…)"),
        (LIFE, "records.repeat(…)"),
        (EXECUTION, "store.log.append(…)"),
        (RECOVERY, "store.log.append(…)"),
        (DESK, "….log.append(…)"),
    ],
    "store": [
        (EXECUTION, "….sync()"),
        (DESK, "….sync()"),
        (LIFE, "….check_present()"),
        (LIFE, "….catch_up()"),
        (MODELS, "….catch_up()"),
        (LIFE, "….give_up(doubt)"),
        (TURN, "result.rule == 'store'", False),
    ],
    "rules": [
        (DECIDE, "objections.append(rule)"),
        (DECIDE, "asks[…] = …"),
        (DECIDE, "broken = broken if …"),
        (DECIDE, "values.met_unknowns", False),
        (DECIDE, "tool.scopes <= scopes and …", True),
        (LIFE, "self._engine.current", "lambda: self._engine._loaded"),
        (ASSESSMENT, "self.frozen is None or tool is not self.tool or …", False),
        (ASSESSMENT, "self.refusal is None", True),
        (ASSESSMENT, "self.tool.in_order", False),
        (ASSESSMENT, "self.judgement.asks or self.judgement.charges or …", False),
        ("pipeline/conversation.py", "wanted &= held"),
        (TURN, "def _limit_reached", None),
    ],
    "reserve": [
        (ADMISSION, "budgets.reserve(…)"),
        (ADMISSION, "store.counters.put(…)"),
        (ADMISSION, "expected or tool.in_order or …", False),
        (MODELS, "budgets.reserve(…)"),
        (MODELS, "self.is_charged(…)", False),
        (EXECUTION, "store.effects.stop(…)", True),
        (MODELS, "….effects.stop(…)", True),
        (RECOVERY, "….effects.stop(…)", True),
        (ENDING, "ending.released &= …"),
        (ENDING, "earlier_harmless and …", True),
        (ENDING, "amount = decide.amount_of(…)"),
    ],
    "deadline": [
        (EXECUTION, "started + ….timeout", "started + 3600"),
        (EXECUTION, "self._deadline - time.monotonic()", "3600"),
        ("pipeline/host.py", "task.abandon()"),
        (RECOVERY, "def is_orphan", False),
    ],
    "cancellation": [
        (LIFE, "self._withdraw(request)"),
        (EXECUTION, "self._caller.cancelled", False),
    ],
    "approval": [
        (ASKING, "def covers", True),
        (ASKING, "def _shows", True),
        (ASKING, "request.state == 'open' or …", True),
        (ASKING, "dict(who.context)", "{}"),
        (ASKING, "sorted(who.scopes)", "[]"),
        (ASKING, "maker.session != request.session", False),
        (LIFE, "….requests.close(…)"),
        (LIFE, "….mark(…'rejected'…)"),
        (LIFE, "self._asked.owns", True),
        (QUORUM, "def is_met_by", True),
        (QUORUM, "def includes", True),
        (QUORUM, "def needs_names", False),
        (QUORUM, "(verified or …) and …", True),
        (QUORUM, "person(name)", "name"),
    ],
    "grant": [
        (STORED, "def grant_covers", True),
        (STORED, "('tool', 'principal', 'confinement')", "('principal', 'confinement')"),
        (STORED, "('tool', 'principal', 'confinement')", "('tool', 'confinement')"),
        (STORED, "('tool', 'principal', 'confinement')", "('tool', 'principal')"),
        (STORED, "details['grantable'] and …", True),
        (ASSESSMENT, "def grantable", True),
        (ASSESSMENT, "grant_covers(…)", True),
        (DESK, "like.grantable", True),
        (DESK, "grant_covers(…)", True),
        (DESK, "….grants.remove(…)"),
    ],
    "replay": [
        (LIFE, "self._recall()", "None"),
        (LIFE, "….effects.expect(…)"),
        (LIFE, "….effects.remember(…)"),
        (LIFE, "barred", False),
        (LIFE, "self._identity.principal", "None"),
        (LIFE, "call.as_sent", "None"),
        (LIFE, "call.bound", "None"),
        (EXECUTION, "….effects.remember(…)"),
        (RECOVERY, "….effects.remember(…)"),
    ],
    "repeat": [
        (EXECUTION, "….effects.mark(…)"),
        (RECOVERY, "….effects.mark(…)"),
        (LEARNING, "….effects.mark(…)"),
        (ASSESSMENT, "'succeeded' in marks", False),
        (ASSESSMENT, "'unknown' in marks", False),
        (ENDING, "tool.repeatable", True),
        (ENDING, "tool.effect != 'read'", False),
    ],
    "order": [
        (LIFE, "….lines.wait(…)"),
        (LIFE, "overlaps.must_wait(…)", False),
        (OVERLAPS, "busy = True"),
        (OVERLAPS, "work.session == call.identity.session", False),
        (OVERLAPS, "tool.recalls or tool.effect == 'read'", False),
        (TURN, "pair[1].is_read", True),
    ],
    "facts": [
        (LIFE, "….still_stands()", True),
        (MEMORY, "… > self._made", False),
        (MEMORY, "fact.once and …", False),
        (MEMORY, "….forget(…)"),
        (MEMORY, "fact.max_age", False),
        (LEARNING, "memory.change(…)"),
        (LEARNING, "_count(…)"),
        (LEARNING, "partial(_count, …)"),
        (RECOVERY, "….change(…)"),
        ("policy/afterwards.py", "succeeded", True),
    ],
    "retry": [
        (EXECUTION, "def _worth_repeating", True),
        (EXECUTION, "….entry.attempts", "50"),
        (RETRY, "def is_transient", True),
        (RETRY, "def changed_nothing", True),
        (RETRY, "def is_control_flow", False),
        (RETRY, "failure.retry_after >= 0", False),
    ],
    "withholding": [
        (ENDING, "_withhold(…)"),
        ("policy/afterwards.py", "def withholding", None),
        (EXECUTION, "(ending.withheld, None)", "(ending.withheld, ending.value)"),
        (EXECUTION, "last.blocked and … and (not ending.withheld)", True),
    ],
    "masking": [
        ("pipeline/records.py", "masker.knowing(sent).text", "str"),
        ("pipeline/records.py", "MASK", "sent"),
    ],
    "bound": [(EXECUTION, "wording.bounded(…)", "content")],
    "taint": [
        (ENDING, "not tool.trusted", False),
        (ENDING, "last.failure is not None or bool(last.blocked)", False),
        (LEARNING, "memory.taint"),
        (LEARNING, "memory.plant"),
        (LEARNING, "tool and tool.trusted and result.ok", True),
        (LEARNING, "ending.withheld", False),
        (MEMORY, "self._notes.sealed(_PLANTED, …)", False),
        ("pipeline/conversation.py", "self._memory().taint()"),
    ],
    "breaker": [
        (EXECUTION, "….breakers.starting(…)"),
        (EXECUTION, "….breakers.ended(…)"),
    ],
}
