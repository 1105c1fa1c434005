"""The prompt in a real Jupyter kernel."""

import textwrap

import pytest
from jupyter_client import KernelManager

from tests.approval.prompting import PRELUDE, environment

WAIT = 60


class Notebook:
    def __init__(self, client):
        self.client = client

    def start(self, code, allow_stdin=True):
        self.cell = self.client.execute(
            textwrap.dedent(code), allow_stdin=allow_stdin, stop_on_error=False
        )
        self.output = ""

    def question(self):
        asked = self.client.get_stdin_msg(timeout=WAIT)
        assert asked["parent_header"]["msg_id"] == self.cell
        return asked

    def reply(self, asked, line):
        message = self.client.session.msg("input_reply", {"value": line}, parent=asked)
        self.client.stdin_channel.send(message)

    def answer(self, *lines):
        for line in lines:
            self.reply(self.question(), line)

    def finish(self):
        """What the cell showed."""
        while True:
            message = self.client.get_iopub_msg(timeout=WAIT)
            content = message["content"]
            if message["parent_header"].get("msg_id") != self.cell:
                continue
            self.output += content.get("text", "") + content.get("ename", "")
            if content.get("execution_state") == "idle":
                return self.output


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(connection_file=str(folder / "connection.json"))
    manager.start_kernel(
        cwd=folder, env=environment(IPYTHONDIR=str(folder), GATEWAY_STORE=str(folder / "store.db"))
    )
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(WAIT)
        notebook = Notebook(client)
        notebook.manager = manager
        notebook.start(PRELUDE)
        assert notebook.finish() == ""
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_call_appears_in_the_cell_even_when_print_is_captured(notebook):
    notebook.start("""
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()):
            answer = default_approver()(request(args={"city": "臺北市\\x1b"}))
        print(answer)
    """)
    asked = notebook.question()
    assert "1 of 1" in asked["content"]["prompt"]
    notebook.reply(asked, "")
    notebook.answer("e 1", "臺中市", "y")
    output = notebook.finish()
    assert r'city = "臺北市\u001b"' in output
    assert "Nothing was decided" in output
    assert "approved=True, reason=None, args={'city': '臺中市'}" in output


def test_a_front_end_that_takes_no_input_has_no_prompt(notebook):
    notebook.start("print(default_approver())", allow_stdin=False)
    assert notebook.finish() == "None\n"


@pytest.mark.slow
def test_the_box_of_a_closed_request_does_not_answer_the_next(notebook, tmp_path):
    cue = tmp_path / "close"
    notebook.start(f"""
        first = request()
        thread = threading.Thread(target=lambda: print("FIRST", default_approver()(first)))
        thread.start()
        while not os.path.exists({str(cue)!r}):
            time.sleep(0.02)
        first.closed.set()
        thread.join()
        print("SECOND", default_approver()(request()).approved)
    """)
    stale = notebook.question()
    cue.touch()
    current = notebook.question()
    notebook.reply(stale, "y")
    notebook.reply(current, "n no")
    output = notebook.finish()
    assert "Closed:" in output and "SECOND False" in output


def test_a_prompt_ends_with_its_cell(notebook, tmp_path):
    notebook.start(f"""
        answers = []
        thread = threading.Thread(target=lambda: answers.append(default_approver()(request())))
        thread.start()
        while not os.path.exists({str(tmp_path / "end")!r}):
            time.sleep(0.02)
    """)
    notebook.question()
    (tmp_path / "end").touch()
    notebook.finish()
    notebook.start("thread.join(); print(answers)")
    assert notebook.finish() == "[None]\n"


@pytest.mark.slow
@pytest.mark.parametrize("call", ["session.call", "await session.acall"])
def test_a_real_call_is_approved_in_its_cell(notebook, call):
    notebook.start(f"""
        session = shop().session()
        print("GOT", ({call}("refund", {{"order_id": "A7", "amount": 90}})).content)
    """)
    notebook.answer("y")
    output = notebook.finish()
    assert "amount = 90" in output and "GOT refunded 90 of A7" in output


@pytest.mark.slow
def test_interrupting_the_kernel_withdraws_the_request(notebook):
    notebook.start("""
        gateway = shop()
        gateway.session().call("refund", {"order_id": "B1", "amount": 5})
    """)
    notebook.question()
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.finish()
    notebook.start("print(gateway.approvals.list())")
    assert notebook.finish() == "[]\n"
