"""Erases what the store keeps whole for one end user. The log is left as it is."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

from gateway.core.identity import scope_name, subject_of, user_fields
from gateway.core.refusals import SESSION_ENDED
from gateway.policy import trust
from gateway.runtime import budgets, recovery
from gateway.store import Store, retention
from gateway.store.database import Database
from gateway.store.requests import LIVE
from gateway.store.tokens import Tokens

_ERASED_LABEL = "[erased]"
_THEIRS = "user_id = ? AND coalesce(tenant, '') = ?"


@dataclasses.dataclass
class Erased:
    """How many things were ended or erased."""

    sessions: int = 0
    requests: int = 0
    results: int = 0
    grants: int = 0
    tokens: int = 0
    running: int = 0  # calls that have yet to store their results, so erase again after them


def erase(store: Store, user: str, tenant: str | None, policy: str | None, by: str) -> Erased:
    """End the user's sessions and erase their values, under one policy or under all.

    The sessions must end, because a rule may be looser without a fact. Counters, taint, and the
    rows that stop a call from running twice all stay. They hold only numbers and keyed digests.
    """
    for name in (user, "none" if tenant is None else tenant):
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(
                "`user` and `tenant` must be printable text, as the sessions had them."
            )
    _ = store.sessions  # this migrates the store
    done = Erased()
    with store.database.aside() as database, database.erasing():
        sql = f"SELECT DISTINCT policy FROM sessions WHERE {_THEIRS}"
        names = [policy] if policy else [n for (n,) in database.rows(sql, (user, tenant or ""))]
        tokens = [t for t in Tokens(store, policy).all() if (t.user, t.tenant) == (user, tenant)]
        for token in tokens:  # each may hold a context
            Tokens(store).revoke(token, by=by)
        for name in sorted({*names, *(token.policy for token in tokens)}):
            erased = dataclasses.asdict(_erase(store, database, name, user, tenant))
            erased["tokens"] = sum(token.policy == name for token in tokens)
            fields = {"policy": name, **user_fields(user, tenant), "by": by}
            store.log.append("erase", None, fields | erased)
            done = Erased(**{key: getattr(done, key) + count for key, count in erased.items()})
    store.database.sync()
    return done


def _erase(store: Store, database: Database, policy: str, user: str, tenant: str | None) -> Erased:
    where, theirs = f"policy = ? AND {_THEIRS}", (policy, user, tenant or "")
    sessions = dict(database.rows(f"SELECT id, root FROM sessions WHERE {where}", theirs))
    roots, subject = set(sessions.values()), subject_of(user, "")
    done = Erased(sessions=len(sessions))
    for root in roots:
        store.sessions.end(policy, root)
    for (id,) in database.rows(f"SELECT id FROM requests WHERE {LIVE} AND {where}", theirs):
        done.requests += recovery.end_pending(store, id, lambda _: SESSION_ENDED)
    done.running = sum(
        call.policy == policy and call.root in roots for call in store.calls.running()
    )

    sql = "SELECT id, root FROM results JOIN calls ON id = call WHERE policy = ? AND subject = ?"
    for id, root in database.rows(sql, (policy, subject)):
        if root in roots:  # another tenant may have a user of the same name
            done.results += sum(retention.delete(database, "results", "call = ?", id))
    for scope in (*roots, scope_name((tenant, subject))):
        where = "policy = ? AND session = ?"
        done.grants += sum(retention.delete(database, "grants", where, policy, scope))
    contexts = (found.context for id in sessions if (found := store.sessions.find(policy, id)))
    values = set(trust.leaves([context or {} for context in contexts])) - {tenant}
    _erase_labels(database, policy, user, tenant, roots, values)
    for root in roots:
        # The gateway's own notes, such as taint, have names that begin with a tab.
        where = "policy = ? AND session = ? AND substr(name, 1, 1) != '\t'"
        sum(retention.delete(database, "facts", where, policy, root))
        sum(retention.forget_texts(database, store.keys, policy, root))
        rejections = f"{retention.MARKS_OF_ENDED} AND state = 'rejected'"  # each holds a reason
        sum(retention.delete(database, "marks", rejections, root, root))
    return done


def _erase_labels(
    database: Database,
    policy: str,
    user: str,
    tenant: str | None,
    roots: Collection[str],
    values: Collection[object],
) -> None:
    """Hide each value of a budget's `by` that names the user or is in the user's context."""
    sql = "SELECT DISTINCT tenant FROM sessions WHERE policy = ? AND user_id = ? AND tenant != ?"
    other_tenants = [name for (name,) in database.rows(sql, (policy, user, tenant or ""))]

    def names_user(label: str) -> bool:
        """Another tenant may have a user of the same name, whose label then names that tenant."""
        is_ours = tenant is not None and _has_word(label, tenant)
        is_theirs = any(_has_word(label, other) for other in other_tenants)
        return _has_word(label, user) and (is_ours or not is_theirs)

    periods = {budgets.SESSION_PERIOD + root for root in roots}
    sql = "SELECT budget, period, split, label FROM counters WHERE policy = ? AND label != ''"
    for budget, period, split, label in database.rows(sql, (policy,)):
        if period in periods or label in values or names_user(label):
            with database.transaction():
                database.change(
                    "UPDATE counters SET label = ? "
                    "WHERE policy = ? AND budget = ? AND period = ? AND split = ?",
                    (_ERASED_LABEL, policy, budget, period, split),
                )


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) is not None
