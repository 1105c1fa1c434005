import asyncio

import pytest

from gateway.runtime import backoff


@pytest.fixture(params=["sync", "async"])
def call(request):
    """`session.call` and `session.acall`, so that one scenario runs through both."""
    if request.param == "sync":
        return lambda session, *args, **options: session.call(*args, **options)
    return lambda session, *args, **options: asyncio.run(session.acall(*args, **options))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0.001)
