"""Which running calls a new call waits for."""

import pytest

from gateway.core.ordering import blockers
from gateway.core.states import CallState
from gateway.core.types import Call, Running
from tests.core.values import ANN, person, row, tool

CHILD, STRANGER = person("child", "ann", root=ANN.root), person("other", "ann")
WRITE, READ, IRREVERSIBLE = tool(), tool("read"), tool("irreversible")
REMEMBERS = tool(reads_memory=True)


def running(maker=ANN, traits=WRITE, effect=None, process="alive", **fields):
    call = row(maker, CallState.RUNNING, effect=effect or traits.effect)
    return Running(call, process, traits, **fields)


@pytest.mark.parametrize(
    ("traits", "is_nested", "other", "waits"),
    [
        (WRITE, False, running(), True),
        (WRITE, False, running(traits=None, effect="write"), True),
        (WRITE, False, running(waits_for_us=True), False),
        (WRITE, False, running(effect="model"), False),
        (tool(ordered=False), False, running(), False),
        # Another root session
        (READ, False, running(STRANGER), False),
        (READ, False, running(STRANGER, process="missing"), True),
        # A running read
        (WRITE, False, running(traits=READ), False),
        (WRITE, False, running(traits=None, effect="read"), False),
        (WRITE, False, running(traits=tool("read", exclusive=True)), True),
        # A tool that a client runs
        (REMEMBERS, False, running(traits=tool(ordered=False, sets_facts=True)), True),
        (REMEMBERS, False, running(traits=tool(ordered=False)), False),
        (WRITE, False, running(traits=tool(ordered=False, sets_facts=True)), False),
        # A related session, or a call from inside a tool
        (WRITE, True, running(), False),
        (WRITE, False, running(CHILD), False),
        (WRITE, False, running(CHILD, is_identical=True), False),
        (IRREVERSIBLE, False, running(CHILD), False),
        (IRREVERSIBLE, False, running(CHILD, is_identical=True), True),
        (READ, False, running(CHILD), True),
        (REMEMBERS, False, running(CHILD), True),
        (REMEMBERS, True, running(CHILD), False),
        (REMEMBERS, True, running(CHILD, None, "write"), False),
        (REMEMBERS, True, running(CHILD, tool(sets_facts=True)), True),
        (REMEMBERS, True, running(CHILD, tool(is_counted=True)), True),
    ],
)
def test_what_a_call_waits_for(traits, is_nested, other, waits):
    call = Call("new", ANN, ANN, is_nested=is_nested)
    assert blockers(call, traits, [other]) == ([other] if waits else [])
