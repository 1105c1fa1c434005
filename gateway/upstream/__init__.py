"""MCP servers as sources of tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gateway.base.errors import PolicyError
from gateway.policy.document import Document
from gateway.policy.granting import Protected
from gateway.policy.model import PolicyFile
from gateway.store import Store
from gateway.tooling.tool import Tool

if TYPE_CHECKING:
    from gateway.sandbox import Sandbox


class Upstreams:
    def __init__(
        self, store: Store, sandbox: Callable[[], Sandbox], changed: Callable[[], None]
    ) -> None:
        self.secrets: Sequence[str] = ()

    def tools(self, document: Document, file: PolicyFile, protected: Protected) -> Sequence[Tool]:
        raise PolicyError(document.problem(("sources",), "This release has no MCP sources."))

    def close(self) -> None:
        pass
