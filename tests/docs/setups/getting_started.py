import re

from tests.approval.prompting import QUESTION, Terminal
from tests.docs.hooks import after, instead


@instead("# calls.py")
def it_is_run_in_a_terminal(reader):
    reader.write("calls.py", reader.example.text)


@instead("python calls.py")
def a_person_says_yes(reader):
    with Terminal(reader.example.text, NO_COLOR="1") as terminal:
        terminal.expect(QUESTION)
        terminal.sendline("y")
        terminal.expect(r"ok\r\n")
        terminal.wait()
        return terminal.seen


@after("gateway audit list")
def one_note_is_left(reader):
    assert [path.name for path in (reader.folder / "notes").iterdir()] == ["taxes.txt"]
    story = reader.sh(reader.swapped("gateway audit show 254e2fc4"))
    assert re.search("(?i)approved", story)


@after("gateway run")
def an_answer(reader):
    assert "Done." in reader.output
