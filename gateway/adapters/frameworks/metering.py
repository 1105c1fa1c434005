"""A framework's model request, sent through the meter if an SDK's client sends it."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from gateway.adapters import meter
from gateway.adapters.billing import Account
from gateway.runtime.messages import Turn
from gateway.runtime.session import RuntimeSession


class Metering:
    """Of one request. The meter sees the wire, and so knows what a framework leaves out."""

    def __init__(self, session: RuntimeSession) -> None:
        self._session = session
        self.replies: list[Turn | None] = []

    def holder(self, original: Any, *names: str) -> Any:
        """A copy whose attributes of these names are metered; itself if they can't all be."""
        clients = {name: getattr(original, name, None) for name in names}
        if not all(meter.sdk_of(one) and not _is_patched(one) for one in clients.values()):
            return original
        return changed(original, **{name: self._client(one) for name, one in clients.items()})

    def _client(self, client: Any) -> Any:
        own = meter.account_of(client)
        payer = own.session if own else self._session
        # Frameworks ask for a model's longest reply by default, which few budgets could reserve.
        return meter.charging(Account(payer, may_shorten=True, replies=self.replies), client)


def changed(original: Any, **attributes: Any) -> Any:
    """A copy, since the original may serve other sessions too."""
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


def _is_patched(part: Any) -> bool:
    """As by a tracer or a mock, which a metered copy would lose."""
    the_meters = ("copy", "with_options", "request") if meter.account_of(part) else ()
    for name, value in list(vars(part).items()):
        if inspect.isfunction(getattr(type(part), name, None)) and name not in the_meters:
            return True
        is_resource = ".resources." in type(value).__module__ and not name.startswith("_")
        if is_resource and _is_patched(value):
            return True
    return False
