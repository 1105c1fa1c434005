"""For your own tests: a scripted model, an approver and a clock, which need no network or wait."""

from __future__ import annotations

from gateway.testing.model import ScriptedModel, ToolCall, call
from gateway.testing.parts import Clock, ScriptedApprover, assert_policy_passes, logged_calls

__all__ = [
    "Clock",
    "ScriptedApprover",
    "ScriptedModel",
    "ToolCall",
    "assert_policy_passes",
    "call",
    "logged_calls",
]
