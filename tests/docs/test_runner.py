"""A wrong example does fail."""

import contextlib
import os

import pytest

from tests.docs.output import compare
from tests.docs.pages import examples
from tests.docs.reader import Reader
from tests.mcp.harness import is_running
from tests.support import eventually

TOOL = "tools: {get_order: {effect: read, rules: [{deny: args.%s == 'A7'}]}}\n"
TEST = "tests: [{call: get_order, args: {order_id: A7}, expect: allow}]\n"


@pytest.fixture
def follow(tmp_path):
    with contextlib.ExitStack() as stack:
        reader = Reader(tmp_path, stack)

        def follow(markdown):
            (tmp_path / "page.md").write_text(markdown)
            for example in examples(tmp_path / "page.md"):
                reader.follow(example)
            return reader.output

        yield follow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```python\nassert False, 'it ran'\n```", "it ran"),
        ("- In a list:\n\n  ~~~sh\n  false | true\n  ~~~", "exited with 1"),
        ("    indented", "Nothing runs a `text` block"),
        ("```toml\na = 1\n```", "Nothing runs a `toml` block"),
        ("```sh\ngateway audit lsit\n```", "exited with 2"),
        ("```sh\nmake tset\n```", "exited with"),
        ("```sh\npip install '.[no-such-extra]'\n```", "no-such-extra"),
        ("```sh\necho http://127.0.0.1:9/\n```", "a server of the test's own"),
        ("```sh\necho localhost:9\n```", "a server of the test's own"),
        ("```console\n$ echo one\ntwo\n```", "The page shows"),
        (f"```yaml\n{TOOL % 'order'}```", "order_id"),
        (f"```yaml\n{TOOL % 'order_id'}{TEST}```", "Expected allow"),
        ("```yaml\ntools: {nowhere: {effect: read}}\n```", "no definition"),
    ],
)
def test_a_faulty_block_fails(follow, block, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(block)


def test_a_shell_keeps_its_state_and_joins_long_commands(follow):
    block = "cd data\nWORD=one\ncat >f <<END\n$WORD\n\nEND\nprintf '%s' \\\n  $(cat f)"
    assert follow(f"```sh\n{block}\n```") == "one"
    assert os.path.basename(os.getcwd()) == "data"


def test_a_background_job_lasts_as_long_as_its_page(tmp_path):
    with contextlib.ExitStack() as stack:
        pid = int(Reader(tmp_path, stack).sh("sleep 100 & echo $!"))
        assert is_running(pid)
    eventually(lambda: not is_running(pid))


def test_only_ids_times_and_elided_parts_may_differ():
    shown = "b629fc99  01-02 12:27:32  ok\n…\n3 calls"
    assert compare(shown, "0a1b2c3d 11-30 01:02:03 ok and so on 3 calls") == {
        "b629fc99": "0a1b2c3d"
    }
    with pytest.raises(AssertionError):
        compare(shown, "0a1b2c3d 11-30 01:02:03 ok 4 calls")
