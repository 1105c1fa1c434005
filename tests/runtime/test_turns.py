"""A turn's calls: their order, their limits, and that none happens twice."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Gateway, GatewayError, LimitReached, current_call
from tests.support import logged_calls, policy, reply, session_for

pytestmark = pytest.mark.both_stores


def contents(messages):
    return [block["content"] for block in messages[-1]["content"]]


@pytest.fixture
def lines():
    return []


@pytest.fixture
def start(lines):
    def append(text: str):
        lines.append(text)
        return len(lines)

    def count(salt: int = 0):
        return len(lines)

    entries = {"append": {"effect": "write"}, "count": {"effect": "read"}}
    principals = {"a": {}, "b": {}}
    return lambda **top: Gateway(
        policy(entries, principals=principals, **top), tools=[append, count]
    )


def test_reads_in_one_turn_run_together():
    meeting = threading.Barrier(5)

    def meet(n: int):
        meeting.wait(20)
        return n

    messages = session_for(meet).handle(reply(*(("meet", {"n": n}) for n in range(5))))
    assert contents(messages) == list("01234")


def test_a_read_sees_the_writes_before_it_and_not_those_after(start):
    write = ("append", {"text": "x"})
    turn = reply(("count", {}), write, ("count", {}), ("count", {"salt": 1}), write)
    assert contents(start().session().handle(turn)) == list("01112")


def test_gathered_async_writes_run_one_at_a_time_in_order():
    events = []

    async def write(n: int):
        events.append(n)
        await asyncio.sleep(0.002 * (5 - n))
        events.append(n)

    session = session_for(write, {"effect": "write"})

    async def main():
        await asyncio.gather(*(session.acall("write", {"n": n}) for n in range(5)))

    asyncio.run(main())
    assert events == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_two_gateways_do_not_overlap_in_one_session():
    events = []

    def write():
        events.append("in")
        time.sleep(0.03)
        events.append("out")

    def call(_):
        gateway = Gateway(policy({"write": {"effect": "write"}}), tools=[write])
        return gateway.session(id="shared").call("write").status

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == ["ok"] * 4
    assert events == ["in", "out"] * 4


def test_a_turn_handed_in_again_gets_its_stored_results(start, lines):
    turn = reply(("append", {"text": "x"}), ("count", {}), ("nope", {}))
    with start() as before:
        first = before.session("a").handle(turn)
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda _: start().session("a").handle(turn), range(4)))
    assert (again, lines, len(logged_calls())) == ([first] * 4, ["x"], 3)
    start().session("b").handle(turn)
    assert lines == ["x", "x"]


def test_a_turn_handed_in_twice_at_once_runs_once(start, lines):
    gateway, turn = start(), reply(*(("append", {"text": str(n)}) for n in range(10)))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: gateway.session().handle(turn), range(4)))
    assert (answers, lines) == ([answers[0]] * 4, list("0123456789"))


def test_reused_call_ids_cause_no_false_replay(start, lines):
    session = start().session()
    for id in ("msg_1", "msg_2"):
        session.handle(reply(("append", {"text": "x"}), id=id))
    session.handle(reply(("append", {"text": "y"}), id="msg_2"))
    assert lines == ["x", "x", "y"]


def test_a_call_id_names_a_call_within_its_session(start, lines, call):
    gateway = start()
    session = gateway.session()
    first, second = (call(session, "append", {"text": "x"}, call_id="c") for _ in range(2))
    call(gateway.session(), "append", {"text": "x"}, call_id="c")
    assert (first, lines) == (second, ["x", "x"])


def test_after_unknown_the_identical_call_needs_a_person_in_any_session():
    keys, answers = [], [False, True]

    def charge(amount: float):
        keys.append(current_call().idempotency_key)
        if len(keys) == 1:
            raise ConnectionError

    def session():
        return session_for(charge, {"effect": "write"}, approver=lambda _: answers.pop(0))

    assert session().call("charge", {"amount": 5}, call_id="a").status == "unknown"
    assert session().call("charge", {"amount": 5.0}, call_id="b").status == "rejected"
    assert session().call("charge", {"amount": 5}).ok
    assert session().call("charge", {"amount": 5}).ok
    assert (answers, keys[0] == keys[1] != keys[2]) == ([], True)


@pytest.mark.parametrize("stop", ["max_tokens", "refusal"])
def test_a_turn_that_was_cut_off_or_refused_runs_nothing(start, lines, stop):
    start().session().handle(reply(("append", {"text": "x"}), stop=stop))
    assert (lines, logged_calls()[0]["status"]) == ([], "denied")


def test_the_step_limit_stops_the_loop_with_every_call_answered(start, lines):
    session = start(limits={"steps": 2}).session()
    turns = [reply(("append", {"text": str(n)}), id=f"msg_{n}") for n in range(5)]
    session.handle(turns[0])
    with pytest.raises(LimitReached) as reached:
        session.handle(turns[1])
    assert (reached.value.limit, contents(reached.value.messages)) == ("steps", ["2"])
    with pytest.raises(LimitReached):
        session.handle(turns[2])
    session.handle(reply(id="final"))
    session.handle(turns[3])
    assert lines == ["0", "1", "3"]


@pytest.mark.parametrize(
    "calls", [[("count", {})], [("nope", {})], [("count", {}), ("count", {"salt": "bad"})]]
)
def test_the_same_call_with_the_same_result_stops_the_loop(start, calls):
    session = start().session()
    with pytest.raises(LimitReached) as reached:
        for number in range(10):
            session.handle(reply(*calls, id=f"msg_{number}"))
    assert (reached.value.limit, number) == ("repeats", 2)


def test_the_same_call_with_new_results_goes_on(start, lines):
    session = start().session()
    for number in range(10):
        session.handle(reply(("append", {"text": "x"}), id=f"msg_{number}"))
    assert len(lines) == 10


def test_a_stored_result_goes_only_to_a_session_that_could_have_made_the_call():
    def orders(customer: str):
        return customer

    entry = {"effect": "read", "scopes": ["look"], "bind": {"customer": "context.customer"}}
    top = {"principals": {"a": {"scopes": ["look"]}}}
    gateway, turn = Gateway(policy({"orders": entry}, **top), tools=[orders]), reply(("orders", {}))

    def answer(customer, **options):
        session = gateway.session("a", context={"customer": customer}, **options)
        return contents(session.handle(turn))[0]

    assert [answer("c1"), answer("c2"), answer("c1")] == ["c1", "c2", "c1"]
    assert "lacks the scope" in answer("c1", scopes=[])
    assert len(logged_calls()) == 3


def test_identical_calls_in_one_reply_are_not_a_loop(start):
    assert contents(start().session().handle(reply(*[("count", {})] * 4))) == ["0"] * 4


def test_a_response_from_an_earlier_run_is_replayed_with_a_warning(capfd):
    def look():
        return "seen"

    session = session_for(look)
    first = session.handle(reply(("look", {})))
    assert session.handle(reply(("look", {}))) == first and not capfd.readouterr().err
    assert session_for(look).handle(reply(("look", {}))) == first
    assert "give each of its responses a new id" in capfd.readouterr().err


def test_a_source_that_is_an_agents_script_is_not_run(tmp_path):
    (tmp_path / "agent.py").write_text("def look(): pass\nclient.messages.create()\n")
    rules = policy({"look": {"effect": "read"}}, sources=[{"python": str(tmp_path / "agent.py")}])
    with pytest.raises(GatewayError, match="would run its agent"):
        Gateway(rules)
