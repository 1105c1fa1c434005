"""A served policy with something of each kind to approve, and ways to sign in to it."""

import contextlib
import html
import re

import httpx

from gateway.base.caller import Caller, run_blocking
from gateway.runtime.messages import NO_WAIT
from gateway.runtime.session import open_session
from tests.server.harness import client_for, serving
from tests.support import policy

TWO = {"approvers": ["lead", "controller"], "required": 2}
POLICY = policy(
    {
        "get_order": {"effect": "read"},
        "refund": {
            "effect": "irreversible",
            "rules": [
                {"id": "too-large", "deny": "args.amount > 1000", "reason": "That is too much."},
                {
                    "id": "large",
                    "ask": "args.amount > 50",
                    "reason": "Refunds over 50 need a person.",
                },
                {"id": "small", "allow": "args.amount <= 50"},
            ],
            "spend": {"refunds": "args.amount"},
        },
        "transfer": {"effect": "irreversible", "approval": TWO},
        "publish": {"effect": "irreversible"},
    },
    name="shop",
    principals={"support": {"scopes": []}},
    budgets={"refunds": {"limit": 500, "per": "day"}},
)


def get_order(order_id: str):
    return {"order_id": order_id, "status": "delivered"}


def refund(order_id: str, amount: int):
    """Refund an order to the card that paid for it."""
    return f"Refunded {amount} of {order_id}."


def transfer(account: str, amount: int, api_key: str = ""):
    """Send money from the shop's bank account."""
    return f"Sent {amount}."


def publish(text: str, extra: dict | None = None):
    return text


TOOLS = [get_order, refund, transfer, publish]


class Office:
    def __init__(self, node, stack):
        self.node, self.url, self._stack = node, node.url, stack
        self.approvals, self.store = node.runtime.approvals, node.runtime.store
        self.agent = open_session(node.runtime, "support", id="chat-1")

    def call(self, tool, **args):
        return run_blocking(self.agent.submit(tool, args, Caller(), None, NO_WAIT)).result

    def ask(self, tool="refund", **args):
        result = self.call(tool, **args or {"order_id": "A7", "amount": 90})
        assert result.status == "pending", result
        return result.id

    def finish(self, id):
        return run_blocking(self.agent.resume(id, Caller(), NO_WAIT)).result

    def person(self, name="lead", role="approver"):
        """Somebody who is signed in, in a browser that runs no scripts."""
        client = self._stack.enter_context(client_for(self.url))
        return Person(client, self.node.token(role, name))


class Person:
    def __init__(self, client: httpx.Client, token):
        self.client, self.token = client, token
        self.home = client.post("/inbox/sign-in", data={"token": token}).headers["location"]

    def get(self, path="", **options):
        return self.client.get(self.home + path, **options)

    def form(self, id):
        return hidden_fields(self.get(f"/calls/{id}").text)

    def answer(self, id, action="approve", form=None, headers=None, **fields):
        data = (form or self.form(id)) | {"action": action} | fields
        return self.client.post(f"{self.home}/calls/{id}/answer", data=data, headers=headers)


def hidden_fields(page):
    found = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page)
    return {name: html.unescape(value) for name, value in found}


@contextlib.contextmanager
def open_office(rules=POLICY, tools=TOOLS, **options):
    with serving(rules, tools, **options) as node, contextlib.ExitStack() as stack:
        yield Office(node, stack)
