from tests.docs.hooks import after, before


@before("gateway run")
def a_question(reader):
    reader.typed = "What is on my list?\n"


@after("gateway run")
def an_answer(reader):
    assert "Done." in reader.output
