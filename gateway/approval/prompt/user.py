"""The name under which an answer is recorded."""

from __future__ import annotations

import dataclasses
import os
import pwd
from typing import TYPE_CHECKING

from gateway.approval.request import Answer, Request

if TYPE_CHECKING:
    from gateway.store.tokens import Token


def os_user() -> str:
    """Return the name for the user id, since anyone can set `$USER`."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def signed(answer: Answer, request: Request, token: Token | None) -> Answer:
    """Put a name on the answer. A token verifies the name only under the token's own policy."""
    if token is None or token.policy != request.policy:
        return dataclasses.replace(answer, by=os_user())
    return dataclasses.replace(answer, by=token.name, verified=True)
