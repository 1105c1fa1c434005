"""An agent's script is never run in order to find its tools."""

import pytest

from tests.workbench.bench import bench as bench

HEAD = "open('ran', 'w').close()\ndef get_order(order_id: str): 'Look it up.'\n"
POLICY = "version: 1\nname: shop\ntools: {get_order: {effect: read}}"


@pytest.mark.parametrize("command", ["init agent.py -o new.yaml", "check p.yaml --tools agent.py"])
@pytest.mark.parametrize(
    "ending",
    [
        "while True:\n    reply = client.messages.create()",
        "print(OpenAI().chat.completions.create())",
        "create_agent().invoke({})",
        "Runner.run_sync(clerk, 'Hello')",
        "async def _chat():\n    await _chat()\n    await agent.run('Hi')\nasyncio.run(_chat())",
        "question = input()",
    ],
)
def test_a_script_is_refused_unrun(bench, command, ending):
    bench.write("agent.py", HEAD + ending)
    bench.write("p.yaml", POLICY)
    done = bench.run(*command.split())
    assert done.code == 2 and "would run its agent" in done.err and "__main__" in done.err
    assert not (bench.folder / "ran").exists()


def test_a_script_with_a_main_guard_supplies_its_tools(bench):
    ending = "def _chat(): client.messages.create()\nif __name__ == '__main__':\n    _chat()"
    bench.write("agent.py", HEAD + ending)
    assert bench.run("init", "agent.py").code == 0
    assert "get_order" in (bench.folder / "policy.yaml").read_text()


def test_a_bare_argument_in_a_rule_is_explained_without_the_tools(bench):
    bench.write("p.yaml", POLICY.replace("read", "read, rules: [{deny: amount > 4}]"))
    assert "`args.amount`" in bench.run("check", "p.yaml").out
