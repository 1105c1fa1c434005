"""Who makes a call, and which sessions belong to one owner."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gateway.base.jsonvalue import dump_text

NAMED_USER, _CONTEXT = "user ", "context "


class Owner(NamedTuple):
    """Stored results, requests and timed grants are shared only among one owner's sessions."""

    principal: str | None
    tenant: str | None
    subject: str  # see `subject_of`


@dataclass(frozen=True, slots=True)
class Identity:
    """The session in which a call is made."""

    session: str
    root: str  # the session whose budgets and memory it shares: itself, unless it is a child
    principal: str | None
    scopes: frozenset[str]
    context: Mapping[str, Any]
    user: str | None = None
    tenant: str | None = None
    subject: str = ""  # the person that it acts for: its user, or else a digest of its context
    folder: str | None = None  # where a relative path starts, if a client runs the tool

    @property
    def owner(self) -> Owner:
        return Owner(self.principal, self.tenant, self.subject)

    @property
    def lock_key(self) -> tuple[str, str]:
        """The lock for the state that this session shares with its root."""
        return "session", self.root

    def scopes_under(self, principals: Mapping[str, frozenset[str]]) -> frozenset[str]:
        """Return the session's scopes, without those that the policy has since taken away."""
        return self.scopes & principals.get(self.principal or "", frozenset())

    def user_fields(self) -> dict[str, str]:
        return user_fields(self.user, self.tenant)

    def owns(self, root: str, subject: str) -> bool:
        """Whether something of this principal and tenant, made in that session, is this owner's."""
        return root == self.root or (bool(subject) and subject == self.subject)

    def unknown_scope(self, effect: str) -> str:
        """Return whose identical calls need approval after this session's call ended `unknown`.

        That is the tenant for an irreversible call, and else the user. The call's digest covers
        the principal, so an empty scope means all of the principal's sessions that name neither.
        """
        names = (self.tenant, None if effect == "irreversible" else self.user)
        return "" if names == (None, None) else scope_name(names)


def user_fields(user: str | None, tenant: str | None) -> dict[str, str]:
    """Return `user` and `tenant` for a record or a notification, leaving out any not given."""
    if user is None and tenant is None:
        return {}
    names = {"user": user, "tenant": tenant}
    return {key: name for key, name in names.items() if name is not None}


def subject_of(user: str | None, context_digest: str) -> str:
    """Name the person for whom a session acts. With no user, the session's context stands in.

    The names of contexts sort before those of users. The store relies on that to find, among
    the many calls under one replay key, a call that has no named user.
    """
    return _CONTEXT + context_digest if user is None else NAMED_USER + user


def is_named_user(subject: str) -> bool:
    return subject.startswith(NAMED_USER)


def scope_name(parts: tuple[str | None, ...]) -> str:
    """Make a name that is stored where a session's id could be. No id holds a tab."""
    return "\t" + dump_text(tuple(parts))
