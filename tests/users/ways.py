"""The ways in. Each returns all that its caller is told, as text. They share sessions and store."""

import asyncio
import contextlib
import os
import signal

from gateway import Gateway, Pending, SessionError
from gateway.core.wording import PENDING
from tests.server import mcp_client, office
from tests.server.harness import serving
from tests.support import reply
from tests.users.people import PEOPLE, POLICY, Backend, Chat

TURNED_AWAY = "turned away"
# Each way to send a call, and the kind of replay key that it carries.
KEYS = {"call": "call", "acall": "call", "handle": "response", "ahandle": "response"}
KEYS |= {"http": "http", "mcp": None}


@contextlib.contextmanager
def deployment(folder):
    backend = Backend(folder / "runs")
    with (
        Gateway(POLICY, tools=backend.tools()) as gateway,
        serving(POLICY, backend.tools(), patience=0.001, rate=100_000) as node,
    ):
        yield Ways(backend, gateway, node)


class Ways:
    def __init__(self, backend, gateway, node):
        self.backend, self.gateway, self.node = backend, gateway, node
        self.approver = node.client_as("approver")
        self.clients = {
            (tenant, principal): node.client_as(
                name=f"{tenant}-{principal}",
                principal=principal,
                tenant=tenant,
                may=["users", "context"],
            )
            for tenant, principal in dict.fromkeys(person.token for person in PEOPLE)
        }

    def open(self, person):
        body = {"user": person.user, "tenant": person.tenant}
        body["context"] = {"account": person.account}
        id = self.clients[person.token].post("/v1/sessions", json=body).json()["id"]
        self.backend.people[id] = person
        return Chat(id, person)

    def session(self, chat):
        tenant, user, account, principal = chat.person
        context = {"account": account}
        return self.gateway.session(
            principal, id=chat.id, user=user, tenant=tenant, context=context
        )

    def submit(self, way, chat, tool, text, key=None):
        client, args = self.clients[chat.person.token], {"text": text}
        if way == "http":
            return _told(office.call(client, tool, args, key=key, session=chat.id), 422)
        if way == "mcp":
            headers, message = mcp_client.Client(client, "stateless").compose(
                "tools/call", {"name": tool, "arguments": args}
            )
            return client.post(f"/mcp?session={chat.id}", json=message, headers=headers).text
        method = getattr(self.session(chat), way)
        if KEYS[way] == "call":
            return _finish(method(tool, args, call_id=key, wait=False))
        try:
            return _finish(method(reply((tool, args), id=key), wait=False))
        except Pending as pending:
            return f"{PENDING} {pending}"

    def resume(self, way, chat, id):
        if way == "http":
            client = self.clients[chat.person.token]
            return _told(client.get(f"/v1/calls/{id}", params={"session": chat.id}), 404)
        try:
            return _finish(getattr(self.session(chat), way)(id, wait=False))
        except SessionError:
            return TURNED_AWAY

    def approve(self, way, id, grant):
        if way == "http":
            version = self.approver.get(f"/v1/requests/{id}").json()["version"]
            office.answer(self.approver, id, grant=grant, version=version).raise_for_status()
        else:
            self.gateway.approvals.approve(id, grant=grant, by="approver")


def is_killed_in(action):
    """Do this in a forked process, and return whether SIGKILL ended that process."""
    if (child := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


def _finish(outcome):
    return repr(asyncio.run(outcome) if asyncio.iscoroutine(outcome) else outcome)


def _told(response, refusal):
    return TURNED_AWAY if response.status_code == refusal else response.text
