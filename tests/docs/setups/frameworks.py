from tests.docs.hooks import after
from tests.docs.reader import look_up_then_say
from tests.support import logged_calls


def prepare(reader):
    reader.model.play(look_up_then_say("shipped"))
    reader.recipes = 0


@after("print(")
def one_more_call_ran_confined(reader):
    reader.recipes += 1
    assert reader.output == "shipped\n"
    logged = logged_calls()
    assert len(logged) == reader.recipes
    assert logged[-1]["status"] == "ok" and logged[-1]["isolation"] != "none"
