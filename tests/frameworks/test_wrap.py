import asyncio
import datetime
import inspect
import subprocess
import sys
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, validate_call

from gateway import GatewayError
from tests.adapters.loopback import calls, says
from tests.frameworks.agents_of import PydanticAI, pydantic_agent, text_of, told
from tests.frameworks.test_shared import READ, WRITE, Payment, look, pay, statuses
from tests.support import ROOT, logged_calls


def book(customer: str, day: datetime.date, nights: int = 1) -> dict:
    """Book a room."""
    return {"for": customer, "until": day + datetime.timedelta(nights)}


def test_it_keeps_the_signature_without_what_the_host_binds(open_gateway):
    gateway = open_gateway({"book": WRITE | {"bind": {"customer": "context.who"}}})
    guarded = gateway.session(context={"who": "C7"}).wrap(book)
    assert str(inspect.signature(guarded)) == "(day: datetime.date, nights: int = 1) -> dict"
    assert (guarded.__name__, guarded.__doc__) == ("book", "Book a room.")
    assert guarded(datetime.date(2027, 1, 1), nights=2) == {"for": "C7", "until": "2027-01-03"}
    assert "Invalid" in guarded(day="2027-01-01", customer="C8")
    assert "Invalid" in guarded(day=object())
    assert inspect.unwrap(guarded) is guarded
    with pytest.raises(TypeError):
        guarded("2027-01-01", 1, 2)


def test_an_async_function_stays_async_and_gets_its_types(open_gateway):
    async def charge(payment: Payment) -> int:
        return payment.cents

    guarded = open_gateway({"take": WRITE}).session().wrap(charge, name="take")
    assert asyncio.run(guarded({"cents": 2})) == 200


def test_a_result_that_is_too_long_comes_back_cut(open_gateway):
    guarded = open_gateway({"look": READ}, limits={"result_length": 1000}).session().wrap(look)
    assert "Cut short" in guarded("x" * 2000)


def test_data_comes_back_as_it_went(open_gateway):
    guarded = open_gateway({"same": READ}).session().wrap(lambda value: value, name="same")
    text = st.text('a1"{[ \n\\臺😀', min_size=1)
    leaves = st.none() | st.booleans() | st.integers() | text
    values = leaves | st.lists(leaves, max_size=3) | st.dictionaries(text, leaves, max_size=3)

    @settings(max_examples=40)
    @given(values)
    def check(value):
        assert guarded(value) == value

    check()


def test_it_works_in_a_framework_and_is_not_guarded_twice(open_gateway, server):
    session = open_gateway({"pay": WRITE}, tools=[pay]).session()
    server.play(calls(("pay", {"amount": 1}, "a")), says("Done."))
    asyncio.run(pydantic_agent(server, [session.wrap(pay)]).run("Go."))
    server.play(calls(("pay", {"amount": 2}, "b")), says("Done."))
    PydanticAI(session, server, [session.wrap(pay)]).run()
    assert list(map(text_of, told(server).values())) == ["Paid 1.", "Paid 2."]
    assert statuses() == [("pay", "ok")] * 2


def test_a_name_that_means_two_things_is_refused(open_gateway):
    session = open_gateway({"pay": WRITE}, tools=[pay]).session()
    with pytest.raises(ValueError, match="Two tools are named `pay`"):
        session.wrap(look, name="pay")()
    assert logged_calls() == []


@pytest.mark.slow
def test_a_missing_framework_names_its_extra():
    code = """
import sys
sys.modules["pydantic_ai"] = None
from gateway import Gateway
session = Gateway({"version": 1, "name": "x", "tools": {}}).session()
assert not {"langchain_core", "agents"} & sys.modules.keys()
session.pydantic_ai()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "pip install 'tool-gateway[pydantic-ai]'" in done.stderr


def test_a_framework_that_converts_arguments_does_not_get_them_converted_twice(open_gateway):
    class Order(BaseModel):
        code: Annotated[str, AfterValidator(str.upper)]

    def charge(
        cents: Annotated[int, Field(gt=0), AfterValidator(lambda dollars: dollars * 100)],
        order: Order,
        others: list[Payment] | None = None,
    ) -> str:
        return f"{cents} {order.code}"

    guarded = open_gateway({"charge": WRITE}).session().wrap(charge)
    assert validate_call(guarded)(5, {"code": "a"}) == guarded(5, {"code": "a"}) == "500 A"
    with pytest.raises(GatewayError, match="`Payment`"):
        validate_call(guarded)(5, {"code": "a"}, [{"cents": 1}])
