"""Checks, approves, sandboxes and records every tool call that an LLM agent makes."""

from __future__ import annotations

TYPE_CHECKING = False  # importing `typing` would add a third to the time of a hook

if TYPE_CHECKING:
    from typing import Any

    from gateway.adapters.loop import OutputError as OutputError
    from gateway.adapters.loop import Run as Run
    from gateway.adapters.turns import ApprovalRequested as ApprovalRequested
    from gateway.adapters.turns import CallEnded as CallEnded
    from gateway.adapters.turns import CallEvent as CallEvent
    from gateway.adapters.turns import CallStarted as CallStarted
    from gateway.api.gateway import Gateway as Gateway
    from gateway.api.session import Session as Session
    from gateway.approval.request import Answer as Answer
    from gateway.approval.request import Grant as Grant
    from gateway.approval.request import Request as Request
    from gateway.base.errors import ApprovalError as ApprovalError
    from gateway.base.errors import GatewayError as GatewayError
    from gateway.base.errors import LimitReached as LimitReached
    from gateway.base.errors import Pending as Pending
    from gateway.base.errors import PolicyError as PolicyError
    from gateway.base.errors import SandboxError as SandboxError
    from gateway.base.errors import SessionError as SessionError
    from gateway.base.errors import StoreError as StoreError
    from gateway.base.errors import ToolError as ToolError
    from gateway.base.errors import Transient as Transient
    from gateway.base.running import current_call as current_call
    from gateway.core.types import Decision as Decision
    from gateway.core.types import Result as Result
    from gateway.tooling.tool import Tool as Tool

# Imported on use: a sandboxed tool that wants only ToolError must not load the whole package.
_HOMES = {
    "adapters.loop": "OutputError Run",
    "adapters.turns": "ApprovalRequested CallEnded CallEvent CallStarted",
    "api.gateway": "Gateway",
    "api.session": "Session",
    "approval.request": "Answer Grant Request",
    "base.errors": "ApprovalError GatewayError LimitReached Pending PolicyError SandboxError "
    "SessionError StoreError ToolError Transient",
    "base.running": "current_call",
    "core.types": "Decision Result",
    "tooling.tool": "Tool",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        import importlib

        if name not in _MODULES:
            raise AttributeError(f"module 'gateway' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"gateway.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
