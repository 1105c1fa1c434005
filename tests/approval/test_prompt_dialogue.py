"""The dialogue and its layout, on a screen that is given its answers."""

import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from gateway.approval.prompt import card, layout
from gateway.approval.prompt.dialogue import Dialogue, Quit, Skip
from gateway.approval.prompt.draft import Draft
from gateway.approval.prompt.screen import Closed, Interrupted
from gateway.base.text import visible
from tests.approval.prompting import request

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('\n \\"臺'))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


class Scripted:
    size = (80, 40)
    can_recall = True

    def __init__(self, lines):
        self.lines = list(lines)
        self.rows = []

    def discard_input(self, seconds):
        pass

    def ring(self):
        pass

    def show(self, rows):
        self.rows += [row.text for row in rows]

    def ask(self, question, *, typed="", recall=""):
        self.rows.append(question() + typed)
        line = self.lines.pop(0)
        if not isinstance(line, str):
            raise line
        return line


def talk(*lines, inbox=False, **changes):
    screen = Scripted(lines)
    answer = Dialogue(request(**changes), screen, lambda: "1 of 1", inbox=inbox).run()
    assert not screen.lines
    return answer, " ".join(" ".join(screen.rows).split())


def shown(width=80, **changes):
    return [row.text for row in card.call(request(**changes), width)]


@pytest.mark.parametrize("line", ["y", "Y", " yes ", "ｙ"])
def test_a_yes_approves_once(line):
    answer, _ = talk(line)
    assert (answer.approved, answer.args, answer.grant) == (True, None, None)


@pytest.mark.parametrize("line", ["", " ", "yy", "y but only 40", "a", "s", "q", "u", "y\ny"])
def test_nothing_else_is_a_yes(line):
    answer, seen = talk(line, "n", "")
    assert (answer.approved, answer.reason) == (False, None)
    assert "Nothing was decided" in seen


def test_a_reason_may_follow_the_no():
    assert talk("no, ask Mei first")[0].reason == "ask Mei first"


def test_an_edit_is_shown_before_it_is_approved():
    answer, seen = talk("e", "amount", "40", "y")
    assert answer.args == {"order_id": "A7", "amount": 40}
    after = seen.partition("New value")[2]
    assert "amount (edited) = 40" in after
    assert "takes 90" not in after


@pytest.mark.parametrize(("typed", "value"), [("123", "123"), ('"a\\nb"', "a\nb"), ('""', "")])
def test_text_stays_text(typed, value):
    assert talk("e 1", typed, "y")[0].args["order_id"] == value


def test_arguments_can_be_added_and_removed():
    answer, seen = talk("e +note", '"late"', "e -amount", "y")
    assert answer.args == {"order_id": "A7", "note": "late"}
    assert "note (added)" in seen and "Removed amount" in seen


def test_a_refused_edit_is_kept_until_it_is_fixed():
    def check(args):
        return "B1 takes at most 50." if args["amount"] > 50 else None

    answer, seen = talk("e 1", "B1", "y", "e 2", "40", "y", check_edit=check)
    assert answer.args == {"order_id": "B1", "amount": 40}
    assert "B1 takes at most 50." in seen and "would be refused" in seen


@pytest.mark.parametrize("typed", ["4o", "NaN", "1e999", '{"a": 1, "a": 2}', '"\\u0000"'])
def test_a_bad_value_is_handed_back(typed):
    answer, seen = talk("e 2", typed, "", "y")
    assert answer.args is None
    assert f"New value: {typed}" in seen


def test_an_undone_edit_is_no_edit():
    assert talk("e 2", "40", "u", "y")[0].args is None
    assert talk("e 2", "40", "e 2", "90", "y")[0].args is None


@pytest.mark.parametrize("words", ["order_id", "1", "-order_id", "+order_id"])
def test_a_bound_argument_cannot_be_edited(words):
    answer, seen = talk(f"e {words}", "", "y", bound=("order_id",))
    assert answer.args is None
    assert "can't be edited or freed" in seen


def test_a_session_grant_shows_its_reach():
    answer, seen = talk("g", "session", "1 2", "amout", "amount", "", "y", bound=("order_id",))
    assert (answer.grant, answer.free, answer.args) == ("session", ("amount",), None)
    assert "can't be edited or freed" in seen and "Did you mean `amount`?" in seen
    reach = seen.partition("== Grant")[2]
    for part in ("session chat-1 only", 'order_id = "A7"', "amount: ANY value", "Never overrides"):
        assert part in reach
    assert "amount = 90" not in reach


def test_a_timed_grant_pins_everything_by_default():
    answer, seen = talk("g soon", "90m", "", "y")
    assert (answer.grant, answer.free) == (5400, ())
    assert "any session with the same context and no user (principal support)" in seen
    assert "1h 30m" in seen


def test_a_grant_can_be_backed_out_of():
    assert talk("g 5m", "", "n", "y")[0].grant is None


def test_no_grant_with_an_edit_or_where_only_once_will_do():
    answer, seen = talk("e 2", "40", "g session", "y")
    assert answer.grant is None and "An edited call can't be granted" in seen
    answer, seen = talk("g session", "y", grantable=False)
    assert answer.grant is None and "[g]" not in seen


def test_a_diff_is_shown_but_not_for_an_edited_call():
    _, seen = talk("e 2", "40", "y", diff="@@ -1 +1 @@\n-old\n+new\x1b\n")
    before, _, after = seen.partition("New value")
    assert r"| -old | +new\x1b" in before
    assert "-old" not in after


def test_a_long_call_can_be_rejected_unread_but_not_approved():
    answer, seen = talk("y", "g session", "e", "n too long", args={"text": "x\n" * 300})
    assert (answer.approved, answer.reason) == (False, "too long")
    assert "Approve?" not in seen


def test_ctrl_c_rejects_at_any_depth():
    assert talk("g", "5m", Interrupted)[0].approved is False


def test_a_closed_request_has_no_answer():
    answer, seen = talk("e 2", Closed, expires=time.time())
    assert answer is None and "time ran out" in seen


@pytest.mark.parametrize(("line", "outcome"), [("s", Skip), ("q", Quit), (Interrupted, Quit)])
def test_the_inbox_can_be_left_without_answering(line, outcome):
    with pytest.raises(outcome):
        talk(line, inbox=True)


@given(st.dictionaries(texts, values, max_size=3), texts, st.integers(30, 120))
def test_any_call_is_printable_fits_and_stays_off_the_margin(args, text, width):
    rows = shown(width, args=args, reason=text, diff=text, description=text, session=text)
    assert all(visible(row) == row and cell_len(row) < width for row in rows)
    labels = [row.split()[0] for row in rows if row[0] != " "]
    assert " ".join(labels) == "Tool Principal Reason Rule Budget Request Arguments Changes"
    listed = rows[[row.startswith("Arguments") for row in rows].index(True) + 1 :]
    assert sum(bool(re.match(r" {2}\d\. ", row)) for row in listed) == len(args)


@given(values)
def test_a_value_can_be_read_back_from_its_rows(value):
    rows = [row.text for row in layout.argument(1, "v", [value], 40)]
    assert json.loads("".join(row[7 if n else 9 :] for n, row in enumerate(rows))) == [value]


@given(values)
def test_a_recalled_value_is_the_same_value(value):
    draft = Draft(request(args={"v": value}))
    draft.set("v", draft.as_typed("v"))
    assert draft.edited is None


def test_texts_that_differ_look_different():
    similar = ["a\n\x1b", "a\n\\x1b", "a\nb", "a\nb ", "a\nb\n", "a\nb\r", "a\nb\u200b", "a\\nb"]
    views = {tuple(row.rstrip() for row in shown(args={"v": text})) for text in similar}
    assert len(views) == len(similar)


def test_chinese_stays_readable_and_stacked_marks_do_not():
    assert '  1. 城市 = "臺北市"' in shown(args={"城市": "臺北市"})
    assert "".join(shown(args={"v": "a" + "\u0301" * 50})).count("\u0301") == 3
