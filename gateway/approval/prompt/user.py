"""The name under which an answer is recorded."""

from __future__ import annotations

import dataclasses
import os
import pwd
from typing import TYPE_CHECKING

from gateway.approval.request import Answer, Request
from gateway.base.errors import NotCounted

if TYPE_CHECKING:
    from gateway.store.tokens import Token


def os_user() -> str:
    """Return the name for the user id, since anyone can set `$USER`."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def signed(answer: Answer, request: Request, token: Token | None) -> Answer:
    """Put a name on the answer. A token verifies the name only under the token's own policy.

    Raises NotCounted if the token's holder may not answer the request.
    """
    if token is None or token.policy != request.policy:
        return dataclasses.replace(answer, by=os_user())
    if not token.covers(request.user, request.tenant):
        raise NotCounted(f"The token of {token.name} is for another user or tenant.")
    if not token.may_answer(request.quorum, request.user, request.tenant):
        raise NotCounted(
            f"{token.name} may not answer for `{request.tool}`. "
            f"It is for {request.approvers_text()}."
        )
    return dataclasses.replace(answer, by=token.name, verified=True)
