import json

from gateway import Gateway
from tests.adapters.loopback import calls, says
from tests.docs.hooks import after, before, instead

TOOLS = '''
def refund(order_id: str, amount: int):
    """Refund an order."""

def log_in(user: str, password: str):
    """Check a password."""

def give_voucher(order_id: str):
    """Give a voucher."""
'''
ASK = {
    "id": "needs-approval",
    "ask": "args.amount > 50",
    "reason": "Refunds over $50 need a person's approval.",
}


def _policy(refund=(), log_in=()):
    return {
        "version": 1,
        "name": "shop",
        "sources": [{"python": "desk.py"}],
        "defaults": {"sandbox": "none"},
        "tools": {
            "refund": {"effect": "write", "rules": list(refund)},
            "log_in": {"effect": "read", "rules": list(log_in)},
            "give_voucher": {"effect": "write"},
        },
        "tests": [{"call": "refund", "args": {"order_id": "A7", "amount": 40}, "expect": "allow"}],
    }


def prepare(reader):
    reader.write("desk.py", TOOLS)
    reader.write("policy.yaml", _policy())
    weak = {"id": "weak", "deny": "size(args.password) < 8"}
    reader.write("stricter.yaml", _policy([ASK], [weak]))
    with Gateway("policy.yaml") as gateway:
        session = gateway.session()
        for amount in (80, *range(31, 41)):
            assert session.call("refund", {"order_id": "A7", "amount": amount}).ok
        assert session.call("log_in", {"user": "ann", "password": "a-test-password"}).ok


@before("gateway replay")
def a_finding(reader):
    reader.exit_code = 1


@after("patch policy.yaml")
def the_unused_tool_is_gone(reader):
    assert "give_voucher" not in (reader.folder / "policy.yaml").read_text()


def _a_good_model(request):
    history = json.dumps(request["messages"])
    if "tool_result" in history or "tool_call_id" in history:
        return says("I have refunded 25 dollars.")
    return calls(("get_order", {"order_id": "A7"}), ("refund", {"order_id": "A7", "amount": 25}))


@instead("questions:")
def questions(reader):
    reader.write("questions.yaml", reader.example.text)
    shop = (reader.folder / "policies/shop.yaml").read_text(encoding="utf-8").replace("../", "")
    reader.write("policy.yaml", shop)
    reader.write("other-schemas.yaml", shop)
    reader.model.play(_a_good_model)


@before("questions/weather.yaml")
def a_model_that_fails(reader):
    reader.exit_code = 1
    reader.model.play(says("Paris."))


@after("questions/weather.yaml")
def one_question_is_answered(reader):
    assert "5/25" in reader.output.replace(" of ", "/")
