"""Makes the samples of the current format version. Those of a released version must never change.

The store's key stays in a scratch folder and goes with it, so nobody can sign with it again.
"""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from gateway import Answer, Gateway, ToolError, Transient, current_call
from gateway.audit import entries
from gateway.audit.prune import prune
from gateway.store import Store
from gateway.store.log import RECORD_VERSION

POLICY = {
    "version": 1,
    "name": "sample",
    "defaults": {"sandbox": "none"},
    "principals": {"support": {"scopes": []}},
    "budgets": {"refunds": {"limit": 500, "per": "day"}},
    "tools": {
        "get_order": {"effect": "read"},
        "refund": {
            "effect": "irreversible",
            "redact": ["iban"],
            "rules": [
                {"id": "too-large", "deny": "args.amount > 1000"},
                {"id": "large", "ask": "args.amount > 100"},
                {"id": "small", "allow": "args.amount <= 100"},
            ],
            "spend": {"refunds": "args.amount"},
        },
    },
}


def get_order(order_id: str):
    if order_id == "none":
        raise ToolError("No such order.")
    if current_call().attempt == 1:
        raise Transient(retry_after=0)
    return {"order_id": order_id, "status": "delivered", "city": "Zürich"}


def refund(order_id: str, amount: int, iban: str):
    if order_id == "lost":
        raise ConnectionError("the line dropped")
    return {"refunded": amount}


def approver(request):
    if request.args["amount"] == 300:
        return Answer(True, args=request.args | {"amount": 150}, by="supervisor")
    if request.args["amount"] == 120:
        return Answer(True, grant="session", by="supervisor")
    return Answer(False, reason="Already refunded.", by="supervisor")


def reply(id, *blocks):
    uses_tools = any(block["type"] == "tool_use" for block in blocks)
    return {
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "content": list(blocks),
        "stop_reason": "tool_use" if uses_tools else "end_turn",
        "usage": {"input_tokens": 900, "output_tokens": 40},
    }


def work(path):
    """Returns a moment after the first call."""
    with Gateway(POLICY, tools=[get_order, refund], store=path, approver=approver) as gateway:
        gateway.session("support", id="earlier").call("get_order", {"order_id": "A1"})
        moment, session = time.time(), gateway.session("support", id="chat")
        use = {"type": "tool_use", "id": "toolu_1", "name": "get_order"}
        turn = reply("msg_1", use | {"input": {"order_id": "A7"}})
        session.handle(turn)
        session.handle(turn)
        session.new_turn()
        session.call("get_order", {"order_id": "none"})
        amounts = {"A7": "25", "A8": 5000, "A9": 300, "B1": 120, "B2": 110, "lost": 5, "B3": 499}
        for order, amount in amounts.items():
            session.call("refund", {"order_id": order, "amount": amount, "iban": "not recorded"})
        gateway.approvals.revoke(gateway.approvals.grants()[0].id, by="supervisor")
        session.handle(reply("msg_2", {"type": "text", "text": "Your refund is on its way."}))
    return moment


def make(folder):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sample.db")
        moment = work(path)
        with contextlib.closing(Store(path)) as store:
            prune(store, moment, by="supervisor")
            (folder / "kept.json").write_bytes(store.maintenance.checkpoint().line)
            with entries.stored(store) as stream:
                (folder / "sample.jsonl").write_bytes(b"".join(entries.as_lines(stream)))
            # A copy with no journal, which reading leaves no files beside.
            (folder / "sample.db").unlink(missing_ok=True)
            store.database.rows("VACUUM INTO ?", (str(folder / "sample.db"),))
        shutil.copyfile(f"{path}.checkpoints", folder / "sample.db.checkpoints")


if __name__ == "__main__":
    target = Path(__file__).parent / f"v{RECORD_VERSION}"
    target.mkdir(exist_ok=True)
    make(target)
