from gateway import Gateway
from tests.support import policy


def prepare(reader):
    def refund(order_id: str, amount: int):
        raise ConnectionError

    gateway = Gateway(policy({"refund": {"effect": "write"}}), tools=[refund])
    gateway.session().call("refund", {"order_id": "A4410", "amount": 40})
    gateway.session(user="u-17", tenant="acme")
    gateway.close()
