import os
import signal

from gateway.builtin import tools

(run_command,) = tools("command")


def test_output_and_exit_code(work):
    assert run_command("cat notes.txt; printf oops >&2; exit 3") == "hello\noops\n[Exit code 3.]"
    assert run_command("cat") == "[Exit code 0.]"
    assert run_command(r"printf '\377\0'") == "\ufffd\\0\n[Exit code 0.]"


def test_long_output_keeps_both_ends(work):
    output = run_command("seq 200000")
    assert output.startswith("1\n2\n") and output.endswith("200000\n[Exit code 0.]")
    assert "[Cut: 1,238,895 bytes" in output and len(output) < 51_000


def test_a_child_that_holds_the_output_open_does_not_hold_the_call(work):
    child = int(run_command("sleep 170 & echo $!").split()[0])
    os.kill(child, signal.SIGKILL)  # raises if the call had waited for it


def test_the_environment_cannot_add_to_the_command(work, monkeypatch):
    (work / "start.sh").write_text("echo from-file")
    monkeypatch.setenv("BASH_ENV", "start.sh")
    monkeypatch.setenv("BASH_FUNC_ls%%", "() { echo from-function; }")
    assert run_command("ls src") == "app.py\n[Exit code 0.]"
