"""The helper that runs a command in this process can stand in for a real process."""

import os
import sys

import pytest

from tests.support import cli, cli_process


@pytest.mark.slow
@pytest.mark.parametrize("words", ["schema", "audit list --store absent.db", "nonsense"])
def test_both_helpers_give_the_same(words, tmp_path):
    here, apart = (run(*words.split(), cwd=tmp_path) for run in (cli, cli_process))
    assert here.returncode == apart.returncode
    assert (here.stdout, here.stderr) == (apart.stdout, apart.stderr)


def test_a_command_leaves_this_process_as_it_was(tmp_path):
    def state():
        return os.getcwd(), dict(os.environ), list(sys.path), sys.argv, sys.stdin, sys.stdout

    before = state()
    done = cli("audit", "list", cwd=tmp_path, env={"GATEWAY_STORE": "absent.db"})
    assert done.returncode == 2 and str(tmp_path / "absent.db") in done.stderr
    assert state() == before
