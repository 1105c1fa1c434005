"""The people who share one gateway, and the tools that hold their data."""

import json
import os
import signal
from typing import NamedTuple

from gateway import current_call
from tests.support import policy


class Person(NamedTuple):
    """An owner. With no `user`, only the account in the session's context tells people apart."""

    tenant: str | None
    user: str | None
    account: str
    principal: str = "support"

    @property
    def canary(self):
        return f"canary<{self.tenant}/{self.user}/{self.account}/{self.principal}>"

    @property
    def token(self):
        """Each tenant's back end has a token for each principal."""
        return self.tenant, self.principal


class Chat(NamedTuple):
    """A session."""

    id: str
    person: Person


ANA, GUEST = Person("acme", "ana", "family"), Person("acme", None, "first")
LONER = GUEST._replace(tenant=None)
# The two people of a pair differ in one respect, so that one check alone keeps them apart.
PAIRS = [
    (ANA, ANA._replace(user="bo")),
    (ANA, ANA._replace(tenant="zeta")),
    (ANA, ANA._replace(principal="sales")),
    (ANA, ANA._replace(user=None)),
    (GUEST, GUEST._replace(account="second")),
    (GUEST, GUEST._replace(tenant="zeta")),
    (GUEST, LONER),
    (LONER, LONER._replace(account="second")),
]
PEOPLE = list(dict.fromkeys(person for pair in PAIRS for person in pair))

TOOLS = {
    "look": {"effect": "read"},
    "note": {"effect": "write"},
    "sign": {"effect": "write", "bind": {"account": "context.account"}},
    "send": {"effect": "write", "rules": [{"ask": "true"}]},
    "pay": {"effect": "irreversible"},
}
POLICY = policy(
    TOOLS | {"ping": {"effect": "write", "breaker": {"failures": 2, "cooldown": "1h"}}},
    principals={"support": {"scopes": []}, "sales": {"scopes": []}},
    limits={"steps": 10_000, "repeats": 10_000},
)


class Backend:
    """Tools that answer with the canary of whoever's session calls them.

    Each run is a line in a file, so that a run in a killed process counts too.
    """

    def __init__(self, file):
        self.people, self.fault, self._file = {}, None, file
        file.touch()

    def runs(self):
        return [tuple(json.loads(line)) for line in self._file.read_text().splitlines()]

    def tools(self):
        def sign(text: str, account: str) -> str:
            return self._run("sign", text, account)

        return [sign, *map(self._tool, ("look", "note", "send", "pay", "ping"))]

    def _tool(self, name):
        def tool(text: str) -> str:
            return self._run(name, text, None)

        tool.__name__ = name
        return tool

    def _run(self, tool, text, account):
        session = current_call().session
        with self._file.open("a") as file:
            print(json.dumps([session, tool, text, account]), file=file)
        answer = f"{self.people[session].canary} run {len(self.runs())}."
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault:
            raise {"error": RuntimeError, "outage": ConnectionError}[self.fault](answer)
        return answer
