"""A policy whose tools run in the test's own process, and write down what they did."""

import threading

from tests.support import eventually, policy

POLICY = policy(
    {
        "look": {"effect": "read"},
        "note": {"effect": "write", "scopes": ["notes"]},
        "slow_note": {"effect": "write", "timeout": "2m"},
        "pay": {"effect": "irreversible", "scopes": ["money"], "spend": {"cash": "args.amount"}},
        "sign": {"effect": "write", "bind": {"who": "context.user"}},
    },
    principals={"clerk": {"scopes": ["notes", "money"]}, "guest": {"scopes": []}},
    budgets={"cash": {"limit": 10_000_000, "per": "day"}},
)


def changed(tool, **entry):
    return POLICY | {"tools": POLICY["tools"] | {tool: POLICY["tools"][tool] | entry}}


class Office:
    def __init__(self):
        self.done, self.started, self.gate = [], [], threading.Event()

    def tools(self):
        def look(text: str = "") -> str:
            return text

        def note(text: str) -> int:
            self.done.append(text)
            return len(self.done)

        def slow_note(text: str) -> int:
            self.started.append(text)
            self.gate.wait(100)
            return note(text)

        def pay(amount: int, password: str = "") -> str:
            self.done.append(amount)
            return f"paid {amount}"

        def sign(who: str) -> str:
            self.done.append(who)
            return who

        return [look, note, slow_note, pay, sign]


def call(client, tool, args=None, *, key=None, session=None, **query):
    body = {"tool": tool, "args": args} | ({"session": session} if session else {})
    headers = {"idempotency-key": key} if key else {}
    return client.post("/v1/calls", json=body, headers=headers, params=query)


def ask_to_pay(client, amount=5, **options):
    response = call(client, "pay", {"amount": amount}, **options)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def answer(client, id, approved=True, **more):
    return client.post(f"/v1/requests/{id}/answer", json={"approved": approved, **more})


def first_request(node):
    return eventually(node.runtime.approvals.list)[0].id


def refusal(response):
    return response.status_code, response.json().get("error")
