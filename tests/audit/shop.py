"""A small shop's day, and ways to look at its store."""

import contextlib
import json
import sqlite3

from typer.testing import CliRunner

from gateway import Answer, Gateway, ToolError
from gateway.cli.audit import app
from gateway.store import Store
from gateway.store.log import new_id
from tests.support import policy, reply

POLICY = policy(
    {
        "get_order": {"effect": "read"},
        "refund": {
            "effect": "irreversible",
            "rules": [
                {"id": "too-large", "deny": "args.amount > 1000"},
                {"id": "large", "ask": "args.amount > 100"},
                {"id": "small", "allow": "args.amount <= 100"},
            ],
            "spend": {"refunds": "args.amount"},
        },
    },
    principals={"support": {"scopes": []}},
    budgets={"refunds": {"limit": 500, "per": "day"}},
)


def get_order(order_id: str):
    if order_id == "none":
        raise ToolError("No such order.")
    return {"order_id": order_id, "status": "delivered", "to": "Zoë"}


def refund(order_id: str, amount: int):
    if order_id == "lost":
        raise ConnectionError("the line dropped")
    return {"refunded": amount}


def open_shop(store=None):
    def approver(request):
        return Answer(True, args=request.args | {"amount": 150}, by="supervisor")

    return Gateway(POLICY, tools=[get_order, refund], store=store, approver=approver)


def trade(store):
    with open_shop(store) as gateway:
        morning, noon = gateway.session("support", id="morning"), gateway.session(id="noon")
        results = {
            "read": morning.call("get_order", {"order_id": "A7"}),
            "repaired": morning.call("refund", {"order_id": "A7", "amount": "25"}),
            "denied": morning.call("refund", {"order_id": "A8", "amount": 5000}),
            "edited": morning.call("refund", {"order_id": "A9", "amount": 300}),
            "unknown": noon.call("refund", {"order_id": "lost", "amount": 5}),
        }
        noon.handle(reply(("get_order", {"order_id": "none"})))
        noon.handle(reply(id="msg_2"))
    return results


def audit(*arguments):
    """Runs the command in this process, which is far quicker than starting one."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def listed(*arguments):
    return [json.loads(line) for line in audit("list", "--json", *arguments).stdout.splitlines()]


def sql(path, statement, parameters=()):
    if str(path).startswith("postgresql://"):
        from tests.store.server import connect

        with contextlib.closing(Store(path, create=False)) as store, store.snapshot():
            pass  # which gives every record its position
        with connect(path) as connection:
            cursor = connection.execute(statement.replace("%", "%%").replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


HOSTILE = (
    "</script><img src=x onerror=alert(1)>'\"<!--[red]@DATA"
    "\x1b[2J\x9b\x07\u202e\u2028界界\r\nFORGED"
)


def hostile_day(store):
    """Records with markup and control characters in every field. Returns a call's id."""
    text, id = HOSTILE, new_id()
    named = ("policy", "policy_digest", "principal", "tool", "rule", "reason", "effect", "call_id")
    common = dict.fromkeys(named, text) | {"session": f"{text}<b>", "args": {text: [text]}}
    run = {"approver": text, "isolation": text, "sent": {text: text}, "repairs": [text]}
    ending = {"duration_ms": 1, "spend": {text: "1"}, "blocked": [{"tried": text}]}
    with contextlib.closing(Store(store)) as opened:
        append = opened.log.append
        append("decision", id, common | {"verdict": "ask", "expires": text})
        append("answer", id, {"approved": True, "by": text, "reason": text})
        append("decision", id, common | run | {"verdict": "allow", "continues": True})
        append("outcome", id, ending | {"status": "unknown", "message": text, "attempts": [text]})
        append("decision", new_id(), common | {"verdict": "deny", "status": "denied"})
        append("decision", new_id(), common | {"verdict": "deny", "status": text, "result": text})
        append("model", None, {"session": common["session"], "model": text, "cost": text})
        append("turn", None, {"session": common["session"], "state": "final", "text": text})
    return id
