"""An agent's calls over HTTP: idempotency keys, and collecting the result of a pending call."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.requests import Request

from gateway.base.errors import ApprovalError, SessionError, StoreError
from gateway.base.jsonvalue import dump
from gateway.core.refusals import Code
from gateway.core.types import Result
from gateway.runtime.messages import Receipt, ReplayKey
from gateway.runtime.session import RuntimeSession
from gateway.server import sessions
from gateway.server.api.schemas import ID
from gateway.server.errors import HttpError, bad_request, store_unavailable
from gateway.server.service import Slot

_NO_SUCH_CALL = (
    "No call of this token's has been `pending` under that id. A call that was made for a `user` "
    "or `tenant` needs its `session`. For any other call's result, send the call again with its "
    "Idempotency-Key."
)


async def submit(
    slot: Slot, session: RuntimeSession, tool: Any, args: Any, key: str | None
) -> Result:
    """Make a call, without waiting for a person."""
    service, token, caller, store = slot.service, slot.token, slot.caller, slot.service.store
    await service.turns.end_if_due(token, session.identity, caller)
    claim = _KeyClaim(slot, session, key) if key else None
    try:
        await service.pending.check(token, session, tool, args, caller)
    except HttpError:
        is_repeat = await store.read(caller, claim.has_call) if claim else False
        if not is_repeat:
            raise
    if claim:
        await store.transact(caller, partial(claim.take, tool, args), (claim.name,))
    replay_key = claim.replay_key if claim else None
    receipt = await session.submit(tool, args, caller, replay_key, slot.call_options(0))
    if claim and receipt.refusal and receipt.refusal.is_temporary:
        await store.transact_eventually(caller, claim.release, (claim.name,))
    result = _result_of(slot, receipt)
    if result.status == "pending":
        request = await store.read(caller, partial(store.requests.find, result.id))
        if request and request.session != session.identity.session:  # it joined an identical call
            name, value = _name(slot, "joined", result.id), f"session {session.identity.session}"
            await store.transact(
                caller, partial(store.claims.claim, name, value, token.policy), (name,)
            )
        with contextlib.suppress(StoreError):
            await service.pending.recount(token, caller)
    return result


async def find_pending(slot: Slot, id: str, named: str | None) -> tuple[RuntimeSession, str]:
    """Return the session in which the token may collect a call that it sent, and the tool."""
    store, token = slot.service.store, slot.token

    def find() -> tuple[str, str]:
        call = store.calls.find(id) if re.fullmatch(ID, id) else None
        joined = call and store.claims.get(_name(slot, "joined", id))
        request = call and store.requests.find(id)
        if call and request and (joined or sessions.owns(token, request.session)):
            return joined.removeprefix("session ") if joined else request.session, call.tool
        raise HttpError(404, "not_found", _NO_SUCH_CALL)

    sender, tool = await store.read(slot.caller, find)
    session = await sessions.load(slot.service.runtime, token, named or sender, slot.caller)
    if not named and is_for_passed_user(slot, session):
        raise HttpError(404, "not_found", _NO_SUCH_CALL)
    return session, tool


def is_for_passed_user(slot: Slot, session: RuntimeSession) -> bool:
    """Whether the session's user or tenant is not the token's. A call's id is then not enough."""
    return (session.identity.user, session.identity.tenant) != (slot.token.user, slot.token.tenant)


async def resume(slot: Slot, session: RuntimeSession, id: str, patience: float) -> Result:
    """Return the result of a call that was `pending`. If it has been approved, it runs now."""
    try:
        return _result_of(slot, await session.resume(id, slot.caller, slot.call_options(patience)))
    except (ApprovalError, SessionError):
        raise HttpError(404, "not_found", _NO_SUCH_CALL) from None


@contextlib.contextmanager
def cancel_on_disconnect(slot: Slot, request: Request, is_read: bool) -> Iterator[None]:
    """Keep a call from starting once its client has left. A call that has started finishes."""

    async def listen() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        slot.client_has_left = True
        if slot.is_waiting or not is_read:  # the runtime would stop a read that is running
            slot.caller.cancel()

    listener = asyncio.ensure_future(listen())
    try:
        yield
    finally:
        listener.cancel()


def _result_of(slot: Slot, receipt: Receipt) -> Result:
    """Raise HttpError if the service or its store kept the call from running."""
    result, refusal = receipt.result, receipt.refusal
    if slot.error and not (slot.error.code == "stopping" and result.status == "pending"):
        raise slot.error
    if (
        refusal
        and refusal.code in (Code.STORE_FAILED, Code.NOT_STARTED)
        and refusal.rule == "store"
    ):
        raise store_unavailable()
    return result


def _name(slot: Slot, kind: str, value: str) -> str:
    return slot.service.store.keys.digest(dump([kind, slot.token.id, value]))


class _KeyClaim:
    """Ties an Idempotency-Key to the session, tool and arguments with which it was first sent."""

    def __init__(self, slot: Slot, session: RuntimeSession, key: str) -> None:
        self.name, self._sent_again = _name(slot, "key", key), _name(slot, "sent again", key)
        self._digest = _name(slot, "call of", key)
        self.replay_key = ReplayKey(f"token {slot.token.id}", key, digest=self._digest)
        self._store, self._who = slot.service.store, session.identity
        self._policy = slot.token.policy

    def has_call(self) -> bool:
        return bool(self._store.calls.under_key(self._digest, self._who.subject))

    def take(self, tool: Any, args: Any) -> None:
        """In a transaction. Raises HttpError if the key is tied to another call."""
        try:
            body = json.dumps([self._who.session, tool, args], sort_keys=True)
        except RecursionError:
            raise bad_request("The body is nested too deeply.") from None
        claims, value = self._store.claims, f"body {self._store.keys.digest(body.encode())}"
        earlier = claims.get(self.name)
        if earlier not in (None, value):
            message = "That Idempotency-Key was used for another call. Each call needs its own."
            raise HttpError(422, "key_reused", message)
        for name in (self.name, self._sent_again) if earlier else (self.name,):
            claims.put(name, value, self._policy)

    def release(self) -> None:
        """In a transaction: free the key, unless a call or a repeat may still depend on it."""
        if not (self._store.claims.get(self._sent_again) or self.has_call()):
            self._store.claims.remove(self.name)
