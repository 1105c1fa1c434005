import anthropic
import openai
import pydantic

from gateway import Gateway, Pending
from tests.adapters.loopback import calls, says
from tests.docs.hooks import after, before
from tests.docs.reader import look_up_then_say
from tests.support import logged_calls, policy, session_for

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


def prepare(reader):
    from shop import get_order, refund

    entries = {"get_order": {"effect": "read"}, "refund": {"effect": "irreversible"}}
    reader.gateway = Gateway(policy(entries), tools=[get_order, refund])
    reader.names |= {"session": reader.gateway.session(), "model": "claude-haiku-4-5"}
    reader.names |= {one.__name__: one for one in (anthropic, openai, pydantic, Pending)}
    reader.model.play(look_up_then_say('{"delivered": true}'))
    reader.swap("http://127.0.0.1:11434/v1", reader.model.base_url("openai"))


@after("class Summary")
def every_recipe_made_its_call(reader):
    assert "".join(reader.output.split()) == '{"delivered":true}'
    assert reader.names["run"].output.delivered is True
    assert [call["status"] for call in logged_calls()] == ["ok"] * 5


@before("except Pending")
def a_person_answers(reader):
    def wait_for_answers(ids):
        for id in ids:
            reader.gateway.approvals.approve(id)

    reader.names |= {"client": anthropic.Anthropic(), "prompt": "Refund A7."}
    reader.names["wait_for_answers"] = wait_for_answers
    reader.model.play(calls(("refund", {"order_id": "A7", "amount": 5})), says("Refunded."))


@after("except Pending")
def the_run_went_on(reader):
    assert reader.names["run"].text == "Refunded."
    assert logged_calls()[-1]["status"] == "ok"


@after("def chart")
def the_model_gets_the_image(reader):
    reader.names["png_in_base64"] = PNG
    assert "[Image 1]" in session_for(reader.names["chart"]).call("chart", {}).content


@before("gateway run")
def a_question(reader):
    reader.typed = "Is it raining?\n"
    reader.model.play(says("It is sunny."))


@after("gateway run")
def an_answer(reader):
    assert "It is sunny." in reader.output
