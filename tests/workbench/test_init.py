import json
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Gateway, Tool
from gateway.policy import document
from gateway.workbench.init_effects import contradicts, guess
from gateway.workbench.yaml_writer import Commented, render
from tests.adapters.loopback import ModelServer, calls, says
from tests.support import cli_process, logged_calls
from tests.workbench.bench import TOOLS
from tests.workbench.bench import bench as bench

LIBRARY = '''
import json
from pathlib import Path

BOOKS = Path(__file__).parent / "data" / "books.json"
NOTES = []


def get_book(book_id: str) -> dict:
    """Look a book up."""
    return json.loads(BOOKS.read_text())[book_id]


def add_note(text: str) -> int:
    """Keep a note."""
    NOTES.append(text)
    return len(NOTES)


def list_notes() -> list[str]:
    """The notes so far."""
    return NOTES


def waive_fine(member: str, amount: float) -> str:
    """Let a member off a fine."""
    with open("data/waived.txt", "a") as file:
        print(member, amount, file=file)
    return "Waived."


def delete_book(book_id: str) -> str:
    """Take a book out of the catalogue."""
    BOOKS.write_text("{}")
    return "Deleted."
'''


def written(bench, name="policy.yaml"):
    return document.from_file(bench.folder / name, name).data


def effects(bench):
    return {name: entry["effect"] for name, entry in written(bench)["tools"].items()}


@pytest.mark.slow
def test_five_tools_get_to_a_guarded_tested_agent_in_three_commands(bench):
    bench.write("tools.py", LIBRARY)
    books = bench.write("data/books.json", '{"B1": {"title": "Dune"}}')
    assert cli_process("init", "tools.py").returncode == 0
    assert cli_process("test", "policy.yaml").stdout == "6 of 6 tests passed.\n"
    script = [
        calls(("get_book", {"book_id": "B1"}), ("add_note", {"text": "Dune is in."})),
        calls(("list_notes", {}), ("delete_book", {"book_id": "B1"})),
        says("Done."),
    ]
    # Nobody is there to approve, and the test should not wait five minutes for them.
    with (bench.folder / "policy.yaml").open("a") as policy:
        policy.write("approval: {timeout: 0.1s}\n")
    with ModelServer(*script) as server:
        model = ("--model", "claude-haiku-4-5", "--base-url", server.url)
        assert "Done." in cli_process("run", "policy.yaml", "Tidy up.", *model).stdout
    book, _, notes, deletion = logged_calls()
    assert (book["result"], notes["result"]) == ({"title": "Dune"}, ["Dune is in."])
    assert deletion["status"] == "expired" and "Dune" in books.read_text()
    assert book["isolation"].startswith(("landlock", "nono"))
    assert written(bench)["budgets"]["model_usd"] == {"limit": 1, "per": "session"}
    with Gateway("policy.yaml", approver=lambda _: True) as gateway:
        assert gateway.session().call("waive_fine", {"member": "M1", "amount": 3}).ok
    assert (bench.folder / "data/waived.txt").read_text() == "M1 3.0\n"


def test_it_runs_no_tool_and_replaces_no_file_unasked(bench, store_path):
    bench.write("my shop/tools.py", TOOLS)
    policy = bench.write("policy.yaml", "mine")
    done = bench.run("init", "my shop/tools.py")
    assert done.code == 2 and "--force" in done.err and policy.read_text() == "mine"
    assert bench.run("init", "my shop/tools.py", "--force", "-o", "my shop/tools.py").code == 2
    assert bench.run("init", "my shop/tools.py", "--force").code == 0
    assert bench.run("test", "policy.yaml", "--strict").code == 0
    assert {path.name for path in bench.folder.iterdir()} == {"my shop", "policy.yaml"}
    assert not (bench.folder / "my shop/ran").exists() and not list(store_path.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "description", "argument", "effect"),
    [
        ("getWeather", "", "city", "read"),
        ("add_todo", "", "text", "write"),
        ("add_admin", "", "user", "irreversible"),
        ("update_address", "", "city", "irreversible"),
        ("find_and_replace", "", "text", "irreversible"),
        ("get_or_create_user", "", "name", "irreversible"),
        ("get_next_job", "Removes the next job from the queue.", "queue", "irreversible"),
        ("read_database", "", "sql", "irreversible"),
        ("查詢", "", "city", "irreversible"),
    ],
)
def test_an_unsure_effect_is_irreversible(name, description, argument, effect):
    schema = {"properties": {argument: {"type": "string"}}}
    tool = Tool({"name": name, "description": description, "input_schema": schema}, dict)
    assert guess(tool).effect == effect


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("get_and_delete", True),
        ("getOrCreate", True),
        ("get_refund", False),
        ("find_and_list", False),
    ],
)
def test_a_second_verb_can_contradict_a_read_only_hint(name, expected):
    tool = Tool({"name": name, "input_schema": {"type": "object"}}, lambda: None)
    assert contradicts(tool, "read") is expected


def test_grants_follow_what_each_tools_source_names(bench, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "x")
    bench.write(".env", "")
    bench.write("tools.py", '''
        import os
        from os.path import join

        API = "https://api.example.com/v1"
        UNUSED = os.environ["MODEL_KEY"]

        def _key():
            return os.getenv("RATES_KEY")

        def get_rate(currency: str):
            """See https://docs.example.com."""
            return f"{API}/{currency}", _key()

        def get_report():
            open("report.txt", "w").write(open(".env").read())

        def total(*numbers): ...

        def main(): ...
    ''')  # fmt: skip
    out = bench.run("init", "tools.py").out
    rate, report = written(bench)["tools"].values()
    assert rate["sandbox"] == {
        "network": ["api.example.com"],
        "env": ["MODEL_KEY=unused", "RATES_KEY"],
    }
    assert report == {
        "effect": "irreversible",
        "sandbox": {"mode": "warm", "env": ["MODEL_KEY=unused"]},
    }
    assert "It uses report.txt" in out and "may hold secrets" in out and "Left out: `total`" in out


def test_definitions_of_any_provider_stay_text(bench):
    text = "x\ntools: {rm: {effect: read}} #\x1b[2J\u2028"
    code = {"properties": {"zip": {"type": "string", "pattern": "^Z+$"}}, "required": ["zip"]}
    definitions = [
        {"name": "get: a #b", "description": text, "input_schema": code},
        {"type": "function", "function": {"name": "null", "parameters": {}}},
        {"name": "get_broken", "input_schema": {"type": "thing"}},
        {"name": "get\nline", "input_schema": {}},
    ]
    bench.write("tools.json", "\ufeff" + json.dumps(definitions))
    done = bench.run("init", "tools.json")
    assert effects(bench) == {"get: a #b": "read", "null": "irreversible"}
    assert done.out.count("Left out") == 2 and bench.run("test", "policy.yaml").code == 0
    assert "\x1b" not in done.out + (bench.folder / "policy.yaml").read_text()


def sixty_tools():
    def tool(name, **hints):
        return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints}

    tools = [tool(f"look_{n}", readOnlyHint=True) for n in range(30)]
    tools += [tool(f"tag_{n}", destructiveHint=False) for n in range(20)]
    tools += [tool(f"get_{n}") for n in range(8)]
    return [*tools, tool("get_all", destructiveHint=True), tool("delete_all", readOnlyHint=True)]


@pytest.mark.slow
def test_a_servers_hints_are_confirmed_in_groups(bench):
    definitions = bench.write("server/tools.json", json.dumps(sixty_tools()))
    server = (sys.executable, Path(__file__).with_name("listing_server.py"), definitions)
    answers = "except 31\nexcept 2, 30\nyes\n\n"
    done = bench.run("init", "--write", "server", "--", *server, typed=answers)
    assert done.code == 0 and done.out.count("run unasked?") == 4
    asking = {name for name, effect in effects(bench).items() if effect == "irreversible"}
    assert asking == {"look_1", "look_29", "get_all", "delete_all", *(f"get_{n}" for n in range(8))}
    assert (effects(bench)["look_0"], effects(bench)["tag_0"]) == ("read", "write")
    assert bench.run("test", "policy.yaml").code == 0 and not (bench.folder / "server/ran").exists()


@pytest.mark.parametrize(("options", "asking"), [((), 60), (("--accept-hints",), 2)])
def test_with_nobody_to_confirm_no_hint_counts(bench, options, asking):
    bench.write("tools.json", json.dumps({"tools": sixty_tools()}))
    assert bench.run("init", "tools.json", *options).code == 0
    assert list(effects(bench).values()).count("irreversible") == asking


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tools.py", "X = 1", "No tools were found"),
        ("tools.py", "def f(:", "SyntaxError"),
        ("tools.py", "raise SystemExit(0)", "can't be imported"),
        ("tools.py", "def wipe():\n    open('ran.yaml', 'w')\nprint(wipe())", "would call `wipe`"),
        ("tools.json", "[{", "can't be loaded"),
        ("tools.txt", "", "not a .py file"),
    ],
)
def test_a_bad_source_leaves_nothing_behind(bench, name, content, words):
    bench.write(name, content)
    done = bench.run("init", name)
    assert done.code == 2 and words in done.err and not list(bench.folder.glob("*.yaml"))


def test_a_list_named_tools_says_which_functions_are_tools(bench):
    bench.write("desk/tools.py", """
        from gateway import Tool

        def load(): return {}
        def get_size(): return len(STOCK)
        def _put(**args): STOCK.update(args)

        STOCK = load()
        print("Loaded.")
        TOOLS = [get_size, Tool({"name": "restock"}, _put)]
    """)  # fmt: skip
    (bench.folder / "policies").mkdir()
    done = bench.run("init", "desk/tools.py", "-o", "policies/desk.yaml")
    policy = written(bench, "policies/desk.yaml")
    assert set(policy["tools"]) == {"get_size", "restock"} and "Loaded." not in done.out
    assert policy["sources"] == [{"python": "../desk/tools.py"}]
    assert policy["defaults"] == {"sandbox": {"mode": "warm"}}


@pytest.mark.parametrize(
    "arguments",
    [
        ("http://127.0.0.1:9/mcp", "--header", "Authorization: Bearer abc"),
        ("http://me:abc@127.0.0.1:9/mcp",),
    ],
)
def test_a_secret_is_not_written_into_the_policy(bench, arguments):
    done = bench.run("init", *arguments)
    assert done.code == 2 and "${VARIABLE}" in done.err


texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)
texts |= st.sampled_from(
    ["null", "no", "1", "1.000", "a: b", "a #b", "!a", "*", 'a"b', "-", "x" * 1200]
)
keys = texts.filter(lambda key: key != "<<" and not key.replace(".", "0").isdigit())
data = st.recursive(
    texts | st.integers(-9999, 9999) | st.floats(-1e9, 1e9) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=200)
@given(keys, data, texts)
def test_a_draft_reads_back_as_what_was_put_in(tmp_path_factory, key, value, comment):
    noted = Commented(value, comment, (comment,))
    path = tmp_path_factory.getbasetemp() / "draft.yaml"
    path.write_text(render({"a": {key: noted}, "b": [noted, value]}, (comment,)), encoding="utf-8")
    assert document.from_file(path, "draft").data == {"a": {key: value}, "b": [value, value]}


def test_a_request_that_is_not_a_get_is_never_guessed_to_be_a_read(bench):
    bench.write("tools.py", """
        from urllib.request import Request, urlopen

        API = "https://api.example.com/v1"

        def get_rate(): urlopen(API, timeout=5)
        def get_ticket(): urlopen(API, b"new")
        def get_label(): urlopen(Request(API, data=b"buy"))
        def get_next(): urlopen(Request(API, method="DELETE"))
    """)  # fmt: skip
    bench.run("init", "tools.py")
    effects = [tool["effect"] for tool in written(bench)["tools"].values()]
    assert effects == ["read", *["irreversible"] * 3]
