"""`Gateway`: a policy and its tools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

# The runtime and its libraries are imported on use: a module that names Gateway may never make one.
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from gateway.api.session import Session
    from gateway.approval.manager import Approvals
    from gateway.approval.request import Approver
    from gateway.policy.compiled import Policy
    from gateway.runtime.erasure import Erased
    from gateway.runtime.runtime import Functions, PolicySource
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
        from gateway.runtime.runtime import Runtime

        self._runtime = Runtime(policy, tools, functions, store, approver)

    @property
    def policy(self) -> Policy:
        """The policy in force: its `name`, `digest`, `principals` and `tools`."""
        return self._runtime.current_policy()

    @property
    def store(self) -> StoreLocation:
        """A path, or a database's address. As text it shows no password."""
        return self._runtime.store.place

    @property
    def approvals(self) -> Approvals:
        return self._runtime.approvals

    def session(
        self,
        principal: str | None = None,
        *,
        id: str | None = None,
        scopes: Iterable[str] | None = None,
        context: Mapping[str, Any] | None = None,
        user: str | None = None,
        tenant: str | None = None,
    ) -> Session:
        """Open a conversation or, by its `id`, resume one from any process.

        `principal` is the agent's role. `user` and `tenant` say for whom it acts.
        """
        from gateway.api.session import Session
        from gateway.runtime.session import open_session

        return Session(
            open_session(
                self._runtime,
                principal,
                id=id,
                scopes=scopes,
                context=context,
                user=user,
                tenant=tenant,
            )
        )

    async def asession(self, principal: str | None = None, **options: Any) -> Session:
        """`session`, which leaves the event loop free while the store is busy."""
        from gateway.base.caller import async_caller

        with async_caller() as caller:
            return await caller.offload(lambda: self.session(principal, **options))

    def erase(self, user: str, *, tenant: str | None = None, by: str | None = None) -> Erased:
        """End an end user's sessions, and erase what this policy keeps whole for that user.

        The log keeps its masked records, and gets one more, which names `by`.
        """
        from gateway.approval.prompt.user import os_user
        from gateway.runtime.erasure import erase

        return erase(self._runtime.store, user, tenant, self._runtime.name, by or os_user())

    def reload(self, policy: Mapping[str, Any] | None = None) -> None:
        """Read the policy's file now, or replace a dict. If this raises, the old one stays."""
        self._runtime.loader.reload(policy)

    def close(self) -> None:
        """End the workers and close the store. Dropping it and its sessions does so too."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
