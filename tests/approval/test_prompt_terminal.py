"""The prompt on a real pseudo-terminal."""

import os
import pwd
import re
import signal
import subprocess
import termios
import time

import pytest

from tests.approval.prompting import QUESTION, Terminal, environment, script, shop

ASK = "print('GOT', default_approver()(request()))"
CLOSE_ON_SIGNAL = """
    import signal
    asked = request()
    signal.signal(signal.SIGUSR1, lambda *_: asked.closed.set())
    thread = threading.Thread(target=lambda: print("GOT", default_approver()(asked)), daemon=True)
    print("PID", os.getpid(), flush=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.05)
"""


def pid_of(terminal):
    terminal.expect(r"PID (\d+)\s")
    return int(terminal.match[1])


def is_cooked(terminal):
    wanted = termios.ECHO | termios.ICANON | termios.ISIG
    return termios.tcgetattr(terminal.child_fd)[3] & wanted == wanted


def test_it_works_with_stdin_and_stdout_piped(tmp_path):
    agent = script(tmp_path, ASK + "\nprint('STDIN', sys.stdin.read())")
    with Terminal(f"echo n | {agent} | cat > {tmp_path}/out") as terminal:
        terminal.answer(QUESTION, "y")
        seen = terminal.finish()
    for part in ("\a", "1 of 1", "refund", "support", '"A7"', "need a person", "410 left of 500"):
        assert part in seen
    assert re.search(r"\d+[ms] left", seen)
    got, stdin = (tmp_path / "out").read_text().split("\n")[:2]
    assert got.startswith("GOT Answer(approved=True")
    assert f"by='{pwd.getpwuid(os.getuid()).pw_name}'" in got
    assert stdin == "STDIN n"


def test_type_ahead_and_a_bare_enter_are_never_a_yes(tmp_path):
    agent = script(tmp_path, "import select; select.select([0], [], [])\n" + ASK)
    with Terminal(agent) as terminal:
        terminal.send("y\ry\ry")
        terminal.answer(QUESTION, "")
        terminal.expect("Nothing was decided")
        terminal.answer(QUESTION, "n")
        terminal.answer("Reason", "臺北市不退款")
        assert "approved=False, reason='臺北市不退款'" in terminal.finish()


def test_a_doubled_answer_does_not_reach_the_next_prompt(tmp_path):
    with Terminal(script(tmp_path, f"{ASK}\n{ASK}")) as terminal:
        terminal.answer(QUESTION, "y\ry\ry")
        terminal.expect("approved=True")
        terminal.answer(QUESTION, "n no")
        terminal.expect("approved=False, reason='no'")


@pytest.mark.parametrize("paste", ["\x1b[200~y\ry\r\x1b[201~", "notes\ry\ry"])
def test_a_paste_is_not_an_answer(tmp_path, paste):
    with Terminal(script(tmp_path, ASK)) as terminal:
        terminal.answer(QUESTION, paste)
        terminal.expect("Nothing was decided")
        terminal.answer(QUESTION, "n no")
        assert "approved=False" in terminal.finish()


@pytest.mark.parametrize("key", ["\x03", "\x04"])
def test_ctrl_c_and_ctrl_d_reject_cleanly(tmp_path, key):
    with Terminal(script(tmp_path, ASK + "; input()")) as terminal:
        terminal.expect(QUESTION)
        terminal.send(key)
        terminal.expect("approved=False")
        assert is_cooked(terminal)
        terminal.sendline()
        terminal.finish()
        assert terminal.exitstatus == 0


def test_three_threads_are_asked_one_at_a_time(tmp_path):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        def ask(name):
            return name, default_approver()(request(args={"path": name})).approved
        print("GOT", [name for name, yes in ThreadPoolExecutor(3).map(ask, "abc") if yes])
    """
    with Terminal(script(tmp_path, body)) as terminal:
        names = []
        for number, keys in enumerate(["n no", "y", "n no"], 1):
            terminal.expect(r'path = "(\w)"')
            names.append(terminal.match[1])
            terminal.answer(f"{number} of 3", keys)
        assert f"GOT ['{names[1]}']" in terminal.finish()
    assert sorted(names) == ["a", "b", "c"]


def test_two_processes_take_turns(tmp_path):
    agent = script(tmp_path, "print('GOT', default_approver()(request()).approved)")
    with Terminal(f"{agent} & {agent}; wait") as terminal:
        for keys in ("y", "n no"):
            terminal.expect("== Approval")
            terminal.answer(QUESTION, keys)
        seen = terminal.finish()
    assert re.findall("== Approval|You", seen) == ["== Approval", "You"] * 2
    assert sorted(re.findall(r"GOT (\w+)", seen)) == ["False", "True"]


def test_separate_terminals_do_not_wait_for_each_other(tmp_path):
    agent = script(tmp_path, ASK)
    with Terminal(agent) as first, Terminal(agent) as second:
        first.expect(QUESTION)
        second.answer(QUESTION, "y")
        assert "approved=True" in second.finish()


def test_a_closed_request_says_so_and_restores_the_terminal(tmp_path):
    with Terminal(script(tmp_path, CLOSE_ON_SIGNAL + "    input()")) as terminal:
        pid = pid_of(terminal)
        terminal.expect(QUESTION)
        terminal.send("y")
        os.kill(pid, signal.SIGUSR1)
        terminal.expect("answered elsewhere")
        terminal.expect("GOT None")
        assert is_cooked(terminal)


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_terminal_is_restored_when_the_process_dies(tmp_path, death):
    with Terminal(f"{script(tmp_path, CLOSE_ON_SIGNAL)}; echo ENDED; read line") as terminal:
        pid = pid_of(terminal)
        terminal.expect(QUESTION)
        assert not is_cooked(terminal)
        os.kill(pid, death)
        terminal.expect("ENDED")
        deadline = time.monotonic() + 30
        while not is_cooked(terminal) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert is_cooked(terminal)


def test_a_hang_up_is_no_answer(tmp_path):
    os.mkfifo(tmp_path / "out")
    agent = script(tmp_path, ASK)
    with Terminal(f"trap '' HUP; {agent} > {tmp_path}/out 2>&1") as terminal:
        with open(tmp_path / "out") as out:
            terminal.expect(QUESTION)
            terminal.ptyproc.fileobj.close()
            assert out.read() == "GOT None\n"
        terminal.wait()


def test_a_background_job_has_no_prompt(tmp_path):
    agent = script(tmp_path, "print('GOT', default_approver())")
    with Terminal(f"set -m; {agent} & wait") as terminal:
        assert "GOT None" in terminal.finish()


def test_no_terminal_means_no_prompt_and_no_heavy_import(tmp_path):
    body = "print(default_approver(), {'prompt_toolkit', 'rich', 'zmq'} & set(sys.modules))"
    done = subprocess.run(
        script(tmp_path, body).split(),
        env=environment(),
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "None set()\n"


def test_an_edit_can_recall_the_value_and_keeps_a_mistyped_line(tmp_path):
    body = "print('GOT', default_approver()(request(args={'city': '臺北市', 'days': [1]})))"
    with Terminal(script(tmp_path, body)) as terminal:
        terminal.answer(QUESTION, "e city")
        terminal.answer("New value", "\x1b[A\x7f\x7f中市")
        terminal.answer(QUESTION, "e 2")
        terminal.answer("New value", "[1, 2")
        terminal.expect("not valid JSON")
        terminal.answer("New value", "]")
        terminal.answer(QUESTION, "y")
        assert "args={'city': '臺中市', 'days': [1, 2]}" in terminal.finish()


def test_a_long_argument_is_paged_and_escaped(tmp_path):
    body = r"""
        text = "\n".join(f"row-{n}-end" for n in range(300)) + "\x1b[2J\u202e"
        print("GOT", default_approver()(request(args={"text": text})).approved)
    """
    with Terminal(script(tmp_path, body)) as terminal:
        terminal.answer("More:", "y")
        terminal.expect("more to read")
        assert "row-30-end" not in terminal.seen
        terminal.answer("More:", "a")
        terminal.answer(QUESTION, "y")
        seen = terminal.finish()
    assert re.findall(r"row-(\d+)-end", seen) == [str(n) for n in range(300)]
    assert r"\x1b[2J\u202e" in seen
    assert "\x1b[2J" not in seen and "\u202e" not in seen
    assert "GOT True" in seen


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color_is_respected(tmp_path, env, coloured):
    with Terminal(script(tmp_path, ASK), **env) as terminal:
        terminal.answer(QUESTION, "y")
        assert bool(re.search(r"\x1b\[[\d;]*[1-9][\d;]*m", terminal.finish())) == coloured


def test_a_dumb_terminal_gets_no_escape_sequences(tmp_path):
    with Terminal(script(tmp_path, ASK), TERM="dumb") as terminal:
        terminal.expect(QUESTION)
        terminal.send("y\r")
        seen = terminal.finish()
    assert "approved=True" in seen
    assert "\x1b" not in seen


CALL = """
    result = shop(%r).session().call("refund", {"order_id": "A7", "amount": 90})
    print("GOT", result.status, result.content)
"""


def test_a_real_call_runs_as_edited_once_the_edit_passes_the_rules(tmp_path):
    with Terminal(script(tmp_path, CALL % "5m")) as terminal:
        terminal.expect("500 left of 500 per day; this call takes 90")
        terminal.answer(QUESTION, "e amount")
        terminal.answer("New value", "4000")
        terminal.expect("That is too much")
        terminal.answer(QUESTION, "e amount")
        terminal.answer("New value", "40")
        terminal.answer(QUESTION, "y")
        terminal.expect("GOT ok")
        terminal.expect("refunded 40 of A7")


def test_ctrl_c_rejects_a_real_call(tmp_path):
    with Terminal(script(tmp_path, CALL % "5m")) as terminal:
        terminal.expect(QUESTION)
        terminal.sendintr()
        assert "GOT rejected" in terminal.finish()


def test_an_unanswered_call_expires(tmp_path):
    with Terminal(script(tmp_path, CALL % "2s")) as terminal:
        assert "GOT expired" in terminal.finish()


def test_an_answer_from_elsewhere_ends_the_prompt(tmp_path):
    with Terminal(script(tmp_path, CALL % "5m")) as terminal:
        terminal.expect(QUESTION)
        with shop() as gateway:
            gateway.approvals.approve(gateway.approvals.list()[0].id)
        assert "GOT ok refunded 90" in terminal.finish()


@pytest.mark.slow
def test_many_waiting_async_calls_share_one_prompt_thread(tmp_path):
    body = """
        import asyncio
        async def main(gateway):
            orders = [{"order_id": str(number), "amount": 1} for number in range(40)]
            calls = [asyncio.create_task(gateway.session().acall("refund", one)) for one in orders]
            while len(gateway.approvals.list()) < 40:
                await asyncio.sleep(0.01)
            ended, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            print("THREADS", threading.active_count(), flush=True)
            waiting = [call for call in calls if call not in ended]
            for call in waiting[2:]:
                call.cancel()
            await asyncio.wait(waiting[2:])
            print("OPEN", len(gateway.approvals.list()), flush=True)
            print("GOT", [(await call).status for call in (*ended, *waiting[:2])])
        asyncio.run(main(shop()))
    """
    with Terminal(script(tmp_path, body)) as terminal:
        terminal.answer(r"\(1 of 40", "y")
        terminal.expect(r"THREADS (\d+)\s")
        assert int(terminal.match[1]) < 20
        terminal.expect("OPEN 2")
        terminal.answer(r"\(2 of 3", "n no")
        terminal.answer(r"\(3 of 3", "y")
        assert "GOT ['ok', 'rejected', 'ok']" in terminal.finish()
