import random
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.policy.library.programs import command_line
from tests.builtin.real_bash import BASH, PIECES, observe, surprises

pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

words = st.sampled_from(
    ["x", "-n", "'a b'", '"a|b"', "a\\;b", "'$(cc)'", '"\\`"', "a#b", "é", "''"]
)
simple = st.builds(
    lambda name, rest, ending: " ".join([name, *rest]) + ending,
    st.sampled_from(["aa", "'b'b", 'c"c"', "LANG=C aa"]),
    st.lists(words, max_size=3),
    st.sampled_from(["", " 2>&1", " > f", " >f y"]),
)
FORMS = ["{} && {}", "{}; {}", "{} | {}", "( {} ); {}", "{{ {}; }} && {}", "if {}; then {}; fi"]
scripts = st.recursive(
    simple,
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=5,
)


@pytest.mark.slow
@given(scripts)
def test_ordinary_commands_are_read_exactly_as_bash_reads_them(script):
    parts = [part for part in command_line(script).parts if part.kind == "program"]
    predicted = [[part.name, *(word.text for word in part.arguments)] for part in parts]
    assert sorted(predicted) == sorted(observe(script)[0])


@pytest.mark.slow
def test_bash_runs_nothing_unforeseen_in_odd_text():
    generator = random.Random(1)
    understood = 0
    for _ in range(2500):
        command = "aa " + "".join(generator.choices(PIECES, k=generator.randint(1, 7)))
        found = surprises(command)
        assert not found, command
        understood += found is not None
    assert understood > 250


@settings(max_examples=60)
@given(st.lists(st.text(st.characters(min_codepoint=32, codec="utf-8"), max_size=8), max_size=3))
def test_quoted_text_is_one_argument(arguments):
    assert not surprises(shlex.join(["aa", *arguments]))


@pytest.mark.parametrize(
    "command",
    [
        "aa > f bb",
        "aa && bb 2>&1 | cc >f x",
        "a\\\na x",
        "aa\n\\bb",
        "aa `bb` `cc`",
        "aa 0<<<x -1>f",
        "aa 'x'#; bb",
        "aa \\ #; bb",
        "aa <<E\n`bb`\nE",
        "aa <<E\n $(bb)\nE",
        "aa <<E\nE\\\n\nbb\nE",
        "aa <<E | bb x\nx\nE\ncc",
        "aa <<'E'\n E\n'\nE\nbb\n'",
        "aa ${x:-`bb`}",
        "x='y[$(bb)]'; aa $((x))",
        "x='y[$(bb)]'; aa ${!x}",
        "aa >&'$(bb)'",
        "aa $\\\n(bb)",
    ],
)
def test_text_that_the_grammar_misreads(command):
    assert not surprises(command)


def test_the_comparison_sees_what_bash_runs():
    assert observe("aa $(bb 1) > f")[1] == {"f"}
    assert sorted(observe("aa $(bb 1) > f")[0]) == [["aa"], ["bb", "1"]]
