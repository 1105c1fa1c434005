from decimal import Decimal

import pytest

from gateway import Gateway
from tests.adapters.loopback import FORMATS, MODELS, ModelServer


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture
def model(format):
    return MODELS[format]


class Shop:
    """A real gateway around three small tools, which note what ran."""

    def __init__(self, cap=None, approver=lambda request: False, **policy):
        self.ran = []
        self.on_note = lambda: None

        def get_order(order_id: str) -> dict:
            """Look an order up."""
            self.ran.append(("get_order", order_id))
            return {"id": order_id, "city": "臺北市"}

        def add_note(text: str = "") -> str:
            self.ran.append(("add_note", text))
            self.on_note()
            return "noted"

        def refund(amount: float) -> str:
            self.ran.append(("refund", amount))
            return "refunded"

        rules = [{"id": "too-large", "deny": "args.amount > 1000"}]
        policy = {
            "version": 1,
            "name": "shop",
            "defaults": {"sandbox": "none"},
            "tools": {
                "get_order": {"effect": "read"},
                "add_note": {"effect": "write"},
                "refund": {"effect": "irreversible", "rules": rules},
            },
            **policy,
        }
        if cap is not None:
            policy["budgets"] = {"model_usd": {"limit": str(cap), "per": "session"}}
        self._cap = cap
        self.gateway = Gateway(policy, tools=[get_order, add_note, refund], approver=approver)
        self.session = self.gateway.session()

    def spent(self, session=None):
        """Charged or held."""
        return Decimal(str(self._cap)) - (session or self.session)._session.models.left()


@pytest.fixture
def open_shop():
    shops = []

    def open_shop(*arguments, **options):
        shops.append(Shop(*arguments, **options))
        return shops[-1]

    yield open_shop
    for shop in shops:
        shop.gateway.close()


@pytest.fixture
def shop(open_shop):
    return open_shop(cap=1)
