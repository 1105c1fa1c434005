"""Runs tools in confined processes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gateway.sandbox.hosts import check_host_grant

__all__ = ["Sandbox", "check_host_grant"]

if TYPE_CHECKING:
    from gateway.sandbox.service import Sandbox
else:

    def __getattr__(name: str) -> Any:
        # Import on first use. Workers import this package too, and each module makes a fork slower.
        if name != "Sandbox":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gateway.sandbox.service import Sandbox

        return Sandbox
