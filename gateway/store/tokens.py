"""Who may use the service. A token's secret is shown once, and only its digest is kept."""

from __future__ import annotations

import hmac
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from gateway.store.log import new_id, timestamp

if TYPE_CHECKING:
    from gateway.core.quorum import Quorum
    from gateway.store import Store

Role = Literal["agent", "approver", "auditor"]
ROLES: tuple[Role, ...] = get_args(Role)
PEOPLE: tuple[Role, ...] = ("approver", "auditor")
# What an agent's token may do besides making calls in its one session.
Permission = Literal["sessions", "context", "trust", "turns", "users"]

_SECRET = re.compile(r"(gwt_[0-9a-f]{40})([0-9a-f]{16})")
_MOST_SIGN_INS = 20


class Token(NamedTuple):
    id: str
    policy: str
    role: Role
    name: str  # the person's or, for an agent, a label
    created: float
    expires: float | None = None
    parent: str | None = None  # of a browser's sign-in: the token that it was made from
    principal: str | None = None
    scopes: list[str] | None = None  # None: all of the principal's
    context: dict[str, Any] | None = None  # what its sessions' rules see, whatever the agent says
    may: tuple[Permission, ...] = ()
    # An agent's sessions all have this user and tenant. A person's token is confined to them.
    user: str | None = None
    tenant: str | None = None

    @property
    def is_confined(self) -> bool:
        return self.user is not None or self.tenant is not None

    def covers(self, user: str | None, tenant: str | None) -> bool:
        """Whether the holder may learn of a call, request or grant with this user and tenant.

        A user's name is unique only within a tenant, so a user's token needs both to be equal.
        """
        return not self.is_confined or (self.tenant == tenant and self.user in (None, user))

    def may_answer(self, quorum: Quorum, user: str | None, tenant: str | None) -> bool:
        """Whether the holder may answer for a call with this quorum, user and tenant."""
        if self.role != "approver" or not self.covers(user, tenant):
            return False
        if quorum.user_rule == "only" and self.tenant != tenant:
            return False  # the same name outside the call's tenant is another person
        return quorum.for_user(user).includes(self.name)

    def described(self) -> dict[str, Any]:
        """Return the fields for lists and records, without the context's private values."""
        fields = self._asdict() | {"context": sorted(self.context or ()), "may": list(self.may)}
        del fields["parent"]
        times = {"created": self.created, "expires": self.expires}
        return fields | {name: moment and timestamp(moment) for name, moment in times.items()}


class Tokens:
    """The tokens of one policy, or of all policies."""

    def __init__(self, store: Store, policy: str | None = None) -> None:
        self._store, self._policy = store, policy
        self._database, self._keys = store.database, store.keys

    def create(
        self,
        role: Role,
        name: str,
        *,
        by: str,
        lifetime: float | None = None,
        principal: str | None = None,
        scopes: Iterable[str] | None = None,
        context: Mapping[str, Any] | None = None,
        may: Iterable[Permission] = (),
        user: str | None = None,
        tenant: str | None = None,
    ) -> tuple[str, Token]:
        """Create a token, and return its secret with it."""
        assert self._policy is not None
        now = self._store.now()
        token = Token(
            new_id(),
            self._policy,
            role,
            name,
            now,
            lifetime and now + lifetime,
            principal=principal,
            scopes=None if scopes is None else sorted(set(scopes)),
            context=dict(context) if context else None,
            may=tuple(sorted(set(may))),
            user=user,
            tenant=tenant,
        )
        with self._store.transaction():
            secret = self._add(token)
            self._record("created", token, by)
        self._database.sync()
        return secret, token

    def digest_if_genuine(self, secret: str) -> str | None:
        """Return the secret's digest if this store's key made the secret. No query is needed."""
        parts = _SECRET.fullmatch(secret)
        if parts is None or not hmac.compare_digest(parts[2], self._checksum(parts[1])):
            return None
        return self._keys.digest(secret.encode())

    def find(self, secret: str) -> Token | None:
        """Return the token or sign-in with this secret, unless it is revoked or expired."""
        digest = self.digest_if_genuine(secret)
        return self._find_valid("digest = ?", digest) if digest else None

    def get(self, id: str) -> Token | None:
        """Return the token or sign-in with this id, unless it is revoked or expired."""
        return self._find_valid("id = ?", id)

    def all(self) -> list[Token]:
        """Return all tokens, including expired tokens but not sign-ins."""
        return self._select("parent IS NULL", ())

    def revoke(self, token: Token, *, by: str) -> None:
        with self._store.transaction(f"token {token.id}"):
            if self._select("id = ?", (token.id,)):
                sql = "DELETE FROM tokens WHERE id = ? OR parent = ?"
                self._database.change(sql, (token.id, token.id))
                self._record("revoked", token, by)
        self._database.sync()

    def sign_in(self, parent: Token, lifetime: float) -> tuple[str, Token]:
        """Create a short-lived token for a browser, so that no cookie holds the parent token."""
        assert parent.parent is None
        now = self._store.now()
        expires = min(now + lifetime, parent.expires or now + lifetime)
        child = parent._replace(id=new_id(), created=now, expires=expires, parent=parent.id)
        with self._store.transaction(f"token {parent.id}"):
            for oldest in self._select("parent = ?", (parent.id,))[: 1 - _MOST_SIGN_INS]:
                self.sign_out(oldest)
            return self._add(child), child

    def sign_out(self, child: Token) -> None:
        with self._store.transaction():
            sql = "DELETE FROM tokens WHERE id = ? AND parent IS NOT NULL"
            self._database.change(sql, (child.id,))

    def _find_valid(self, where: str, value: str) -> Token | None:
        for token in self._select(where, (value,)):
            in_time = token.expires is None or token.expires > self._store.now()
            if in_time and (token.parent is None or self.get(token.parent)):
                return token
        return None

    def _checksum(self, start: str) -> str:
        return self._keys.digest(f"proof {start}".encode())[:16]

    def _add(self, token: Token) -> str:
        start = f"gwt_{secrets.token_hex(20)}"
        secret = start + self._checksum(start)
        digest = self._keys.digest(secret.encode())
        sealed = self._keys.seal(token._asdict(), f"token {token.id} {digest}")
        self._database.change(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?)",
            (token.id, token.policy, digest, token.parent, token.expires, sealed),
        )
        return secret

    def _select(self, where: str, parameters: tuple[str, ...]) -> list[Token]:
        """Read tokens from their sealed values. The other columns are only for searching."""
        sql = f"SELECT id, digest, sealed FROM tokens WHERE {where} ORDER BY id"
        found = []
        for id, digest, sealed in self._database.rows(sql, parameters):
            fields = self._keys.unseal(sealed, f"token {id} {digest}")
            if self._policy in (None, fields["policy"]):
                found.append(Token(**fields | {"may": tuple(fields["may"])}))
        return found

    def _record(self, event: str, token: Token, by: str) -> None:
        fields = token.described()
        del fields["id"], fields["created"]
        self._store.log.append(
            "token", None, {"event": event, "token": token.id, "by": by} | fields
        )
