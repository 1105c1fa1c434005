"""The one door between a model's request and its effect."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

# The engine and its libraries are imported on use: a module that names Gateway may never make one.
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from gateway.api.session import Session
    from gateway.approval.desk import Approvals
    from gateway.approval.request import Approver
    from gateway.pipeline.engine import Functions, PolicySource
    from gateway.policy.compiled import Policy
    from gateway.store import Location, StoreLocation


class Gateway:
    """A policy and its tools. Threads may share it.

    Raises PolicyError, SandboxError or StoreError if it could not keep its promises.
    """

    def __init__(
        self,
        policy: PolicySource,
        *,
        tools: Iterable[Any] = (),
        functions: Functions = (),
        store: Location = None,
        approver: Approver | None = None,
    ) -> None:
        from gateway.pipeline.engine import Engine

        self._engine = Engine(policy, tools, functions, store, approver)

    @property
    def policy(self) -> Policy:
        """The policy in force: its `name`, `digest`, `principals` and `tools`."""
        return self._engine.current().policy

    @property
    def store(self) -> StoreLocation:
        """A path, or a database's address. As text it shows no password."""
        return self._engine.store.place

    @property
    def approvals(self) -> Approvals:
        return self._engine.approvals

    def session(
        self,
        principal: str | None = None,
        *,
        id: str | None = None,
        scopes: Iterable[str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Session:
        """Open a conversation or, by its `id`, resume one from any process."""
        from gateway.api.session import Session
        from gateway.pipeline.conversation import open_conversation

        return Session(open_conversation(self._engine, principal, id, scopes, context))

    def reload(self, policy: Mapping[str, Any] | None = None) -> None:
        """Read the policy's file now, or replace a dict. If this raises, the old one stays."""
        self._engine.reload(policy)

    def close(self) -> None:
        """End the workers and close the store."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
