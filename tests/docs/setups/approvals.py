import re

from gateway import Gateway, Pending
from tests.approval.prompting import QUESTION, Terminal
from tests.docs.hooks import after, before, instead
from tests.support import logged_calls, reply

CALL = {"order_id": "A7", "amount": 90}
AGENT = f"""
from gateway import Gateway
from shop import refund

session = Gateway("policy.yaml", tools=[refund]).session("support", id="chat-1")
print(session.call("refund", {CALL}).status)
"""
POLICY = {
    "version": 1,
    "name": "shop",
    "principals": {"support": {"scopes": []}},
    "budgets": {"refunds": {"limit": 500, "per": "day"}},
    "tools": {
        "refund": {
            "effect": "irreversible",
            "sandbox": "none",
            "spend": {"refunds": "args.amount"},
            "rules": [
                {
                    "id": "large-refund",
                    "ask": "args.amount > 50",
                    "reason": "Refunds over 50 need a person.",
                }
            ],
        }
    },
}


def prepare(reader):
    from shop import refund

    reader.write("policy.yaml", POLICY)
    reader.write("announce.sh", "#!/bin/sh\n")
    (reader.folder / "announce.sh").chmod(0o700)
    gateway = Gateway("policy.yaml", tools=[refund])
    reader.names |= {"gw": gateway, "session": gateway.session("support")}
    reader.names |= {"refund": refund, "Pending": Pending}


@instead("== Approval")
def the_real_prompt(reader):
    reader.write("agent.py", AGENT)
    with Terminal("python agent.py", NO_COLOR="1") as terminal:
        terminal.expect(QUESTION)
        seen = re.sub(r"\a|\x1b\[[?\d;]*[A-Za-z]", "", terminal.seen)
        terminal.sendline("n too large")
        terminal.expect("rejected")
    return seen


@before("save_for_later")
def a_turn(reader):
    reader.saved = []
    reader.names["save_for_later"] = lambda *kept: reader.saved.extend(kept)
    reader.names |= {"messages": [], "response": reply(("refund", CALL | {"amount": 70}))}


@after("save_for_later")
def it_can_be_handed_in_again(reader):
    session_id, response, (request_id,) = reader.saved
    reader.names["gw"].approvals.approve(request_id)
    reader.names["gw"].session("support", id=session_id).handle(response)
    assert logged_calls()[-1]["status"] == "ok"


@after("def approver")
def it_decides(reader):
    session = reader.names["gw"].session()
    assert "manager" in session.call("refund", CALL | {"amount": 201}).content
    assert session.call("refund", CALL | {"amount": 60}).ok
