"""A sample request, and real pseudo-terminals to answer it on."""

import os
import sys
import textwrap
import time
from decimal import Decimal
from pathlib import Path

import pexpect

from gateway import Gateway
from gateway.approval.request import BudgetUse, Request

ROOT = Path(__file__).parents[2]
QUESTION = r"Approve\?"

PRELUDE = """
import os, sys, threading, time
from gateway.approval.prompt import default_approver
from tests.approval.prompting import request, shop
"""


def request(**changes):
    fields = {
        "id": "req-1",
        "tool": "refund",
        "args": {"order_id": "A7", "amount": 90},
        "reason": "Refunds over 50 need a person.",
        "rule": "large-refund",
        "policy": "shop",
        "principal": "support",
        "session": "chat-1",
        "effect": "irreversible",
        "created": time.time(),
        "expires": time.time() + 300,
        "budgets": (BudgetUse("refunds", Decimal(90), Decimal(410), Decimal(500), "day"),),
    }
    return Request(**fields | changes)


def refund(order_id: str, amount: int) -> str:
    """Refund an order."""
    return f"refunded {amount} of {order_id}"


def shop(timeout="5m"):
    """A real gateway, on the store that GATEWAY_STORE names."""
    rules = [{"deny": "args.amount > 1000", "reason": "That is too much."}]
    tool = {"effect": "irreversible", "sandbox": "none", "spend": {"refunds": "args.amount"}}
    policy = {
        "version": 1,
        "name": "shop",
        "approval": {"timeout": timeout},
        "budgets": {"refunds": {"limit": 500, "per": "day"}},
        "tools": {"refund": tool | {"rules": rules}},
    }
    return Gateway(policy, tools=[refund])


def script(folder, body):
    path = folder / "agent.py"
    path.write_text(PRELUDE + textwrap.dedent(body), encoding="utf-8")
    return f"{sys.executable} {path}"


def environment(**changes):
    kept = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    return kept | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "LC_ALL": "C.UTF-8"} | changes


class Terminal(pexpect.spawn):
    """A shell command on an 80 by 24 terminal. `seen` is everything that it has written."""

    def __init__(self, command, **env):
        self.seen = ""
        super().__init__(
            "/bin/sh",
            ["-c", command],
            env=environment(**env),
            encoding="utf-8",
            dimensions=(24, 80),
            timeout=60,
        )

    def read_nonblocking(self, size=1, timeout=-1):
        text = super().read_nonblocking(size, timeout)
        self.seen += text
        return text

    def answer(self, question, keys):
        """Type a line at the question, and read on until the line editor has let go of it."""
        self.expect(question)
        self.send(keys + "\r")
        self.expect_exact("\x1b[?2004l")

    def finish(self):
        self.expect(pexpect.EOF)
        self.close()
        assert "Traceback" not in self.seen
        return self.seen

    def __exit__(self, *_):
        self.close(force=True)
