"""Where the checks are, by qualified name inside `gateway`."""

# Each condition, clause, comparison, write and statement with an effect is turned off in turn.
# A name is a package, a module, a class or a function, and covers all that is inside it.
CHECKS = [
    "core",
    "runtime.approval_wait.ApprovalWaiter._look",
    "runtime.breaker.Breakers",
    "runtime.budgets.look_up",
    "runtime.budgets.reserve",
    "runtime.budgets.adjust",
    "runtime.edits",
    "runtime.evaluation.Evaluation",
    "runtime.execution.run",
    "runtime.execution._sync",
    "runtime.execution._arguments_are_intact",
    "runtime.host._within",
    "runtime.memory",
    "runtime.memory_updates",
    "runtime.model_spend.ModelSpend",
    "runtime.orchestrator.Orchestrator",
    "runtime.queue.SessionQueue",
    "runtime.recovery",
    "runtime.results.conclude",
    "runtime.results._check_result",
    "runtime.results._costs",
    "runtime.session.RuntimeSession._resumable",
    "runtime.session.open_session",
    "runtime.snapshot",
    "runtime.submission.Submission",
    "runtime.turns._limit_reached",
    "runtime.writer",
    "store.calls.Calls",
    "store.counters.Counters",
    "store.requests",
    "store.retry_queue.WriteRetryQueue",
    "approval.manager.Approvals",
    "policy.arguments.ArgumentChecker",
    "policy.evaluate",
]

# Every `raise` is left out in turn.
REFUSALS = ["runtime", "approval", "base.jsonvalue"]

# Every call of such a method, in the code named above, is replaced by its first argument.
MASKS = [
    "base.masking.Masker.for_arguments",
    "base.masking.Masker.for_model",
    "base.masking.Masker.for_policy",
    "base.masking.Masker.for_record",
    "base.masking.Masker.text",
]

# Every call of such a method is replaced by a call of the other method, which takes no lock.
LOCKS = {"store.database.Database.select_for_update": "store.database.Database.rows"}
