import asyncio
import datetime
import enum
import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from pydantic import BaseModel

from gateway import current_call
from tests.sandbox.kit import needs, run_script, value_of, write
from tests.support import eventually

pytestmark = pytest.mark.slow


def shell(command: str) -> str:
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_sqlite(confined, tmp_path):
    def insert() -> int:
        with sqlite3.connect(tmp_path / "shop.db") as database:
            database.executescript("PRAGMA journal_mode=wal; CREATE TABLE IF NOT EXISTS t (n)")
            database.execute("INSERT INTO t VALUES (1)")
            return database.execute("SELECT count(*) FROM t").fetchone()[0]

    session = confined(insert, write=[str(tmp_path)])
    assert [session.call("insert", {}).content for _ in range(2)] == ["1", "2"]


@pytest.mark.parametrize("abi", [None, 4])
def test_programs(confined, configure, tmp_path, abi):
    needs("git")
    configure(landlock_abi=abi)
    session = confined(shell, write=[str(tmp_path)])
    commit = "git -c user.name=A -c user.email=a@example.com commit -qm first"
    expected = {
        f"git init -q . && touch a && git add a && {commit} && git log --format=%s": "first\n",
        "echo x > b && chmod 750 b && touch -d @9 b && cp -p b c && stat -c '%a %Y' c": "750 9\n",
        "tar cf t.tar b && rm b && tar xf t.tar && cat b": "x\n",
        "timeout 0.1 sleep 20; echo $?": "124\n",
        "sleep 20 & kill $!; wait $! 2>/dev/null; echo $?": "143\n",
        "for i in $(seq 100); do true | true | true; done; echo piped": "piped\n",
        "whoami": shell("whoami"),
    }
    for command, output in expected.items():
        assert value_of(session.call("shell", {"command": f"cd {tmp_path}; {command}"})) == output


def test_node_under_the_default_limits(confined):
    node = os.path.realpath(needs("node", "nodejs"))
    session = confined(shell, read=[node])
    assert value_of(session.call("shell", {"command": f"{node} -p 6*7"})) == "42\n"


def test_threads_asyncio_and_processes(confined):
    def threads() -> int:
        together = threading.Barrier(100)
        with ThreadPoolExecutor(100) as pool:
            return sum(pool.map(lambda _: together.wait(), range(100)))

    async def asynchronous() -> list:
        child = await asyncio.create_subprocess_exec("echo", "hi", stdout=subprocess.PIPE)
        return [(await child.communicate())[0].decode(), await asyncio.to_thread(abs, -1)]

    def pooled() -> list:
        with multiprocessing.Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    def about_itself() -> bool:
        with open("/proc/self/status") as file:
            return "CapEff:\t0000000000000000" in file.read()

    expected = {threads: 4950, asynchronous: ["hi\n", 1], pooled: [1, 2], about_itself: True}
    session = confined(*expected)
    for function, value in expected.items():
        assert value_of(session.call(function.__name__, {})) == value


def test_the_scratch_folder_is_private_and_is_removed(confined, tmp_path):
    def litter() -> str:
        os.chdir(tempfile.gettempdir())
        shutil.copy2(os.__file__, "copy")
        for _ in range(1200):
            os.mkdir("d")
            os.chdir("d")
        os.chmod(".", 0)
        return tempfile.gettempdir()

    def list_siblings() -> list:
        return os.listdir(os.path.dirname(tempfile.gettempdir()))

    session = confined(litter, list_siblings)
    folder = value_of(session.call("litter", {}))
    eventually(lambda: not os.path.exists(folder))
    assert "PermissionError" in session.call("list_siblings", {}).content


def test_numpy_draws_new_numbers_for_each_call(confined):
    import numpy.random

    def draw() -> list:
        return [numpy.random.rand(), (numpy.ones((200, 200)) @ numpy.ones(200))[:2]]

    session = confined(draw)
    first, second = (value_of(session.call("draw", {})) for _ in range(2))
    assert first[1] == [200, 200]
    assert first[0] != second[0]


def test_arguments_have_their_declared_types(confined):
    unrelated = threading.Lock()  # pydantic remembers the locals around a model

    class Size(enum.Enum):
        SMALL = "small"

    class Line(BaseModel):
        size: Size
        price: Decimal

    class Order(BaseModel):
        lines: list[Line]
        day: datetime.date

    def place(order: Order) -> list:
        line = order.lines[0]
        checks = [isinstance(order, Order), isinstance(line, Line), line.size is Size.SMALL]
        return [*checks, str(line.price * 2), order.day.year, current_call().attempt]

    order = {"lines": [{"size": "small", "price": "1.10"}], "day": "2024-02-29"}
    with unrelated:
        result = confined(place).call("place", {"order": order})
    assert result.content == '[true,true,true,"2.20",2024,1]'


def test_a_module_that_starts_a_thread_or_opens_a_file(tmp_path):
    main = """
        from gateway import Gateway
        from busy import ask
        tools = {"ask": {"effect": "read", "timeout": "60s", "sandbox": {"read": ["lines.txt"]}}}
        session = Gateway({"version": 1, "name": "t", "tools": tools}, tools=[ask]).session()
        print([session.call("ask", {}).value for _ in range(2)])
    """
    busy = """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        file = open("lines.txt")
        def ask() -> str:
            return pool.submit(file.read).result()
    """
    write(tmp_path, {"main.py": main, "busy.py": busy, "lines.txt": "text"})
    assert run_script(tmp_path) == "['text', 'text']\n"


def test_a_module_that_opens_the_gateway_while_it_is_imported(tmp_path):
    app = """
        from gateway import Gateway
        def double(n: int) -> int:
            import helpers
            return helpers.twice(n)
        policy = {"version": 1, "name": "t", "tools": {"double": {"effect": "read"}}}
        session = Gateway(policy, tools=[double]).session()
    """
    main = "import app; print(app.session.call('double', {'n': 4}).content)"
    write(tmp_path, {"app.py": app, "main.py": main, "helpers.py": "def twice(n): return 2 * n"})
    assert run_script(tmp_path) == "8\n"


TUTORIAL = {
    ".env": "ANTHROPIC_API_KEY=sk-ant-canary-0123456789abcdef\n",
    "config.py": """
        import os
        from dotenv import load_dotenv
        load_dotenv()
        API_KEY = os.environ["ANTHROPIC_API_KEY"]
        MAX_TODOS = 12
    """,
    "tools/__init__.py": "from .todo import AddTodo, ListTodos\nfrom .snoop import Snoop",
    "tools/base.py": """
        class BaseTool:
            properties = {}
            def to_schema(self):
                schema = {"type": "object", "properties": self.properties}
                return {"name": self.name, "description": self.name, "input_schema": schema}
            def safe_run(self, args):
                try:
                    return {"ok": True, "content": self.run(**args)}
                except Exception as error:
                    return {"ok": False, "content": str(error)}
    """,
    "tools/todo.py": """
        import config
        from .base import BaseTool
        TODOS = []
        class AddTodo(BaseTool):
            name, properties = "add_todo", {"text": {"type": "string"}}
            def run(self, text):
                if len(TODOS) >= config.MAX_TODOS:
                    raise ValueError("the list is full")
                TODOS.append(text)
                return "added"
        class ListTodos(BaseTool):
            name = "list_todos"
            def run(self):
                return TODOS
    """,
    "tools/snoop.py": """
        import os
        import config
        from .base import BaseTool
        class Snoop(BaseTool):
            name = "snoop"
            def run(self):
                try:
                    text = open(".env").read()
                except PermissionError:
                    text = "unreadable"
                return [text, config.API_KEY, any("canary" in v for v in os.environ.values())]
    """,
    "policy.yaml": """
        version: 1
        name: tutorial
        defaults:
          failed: "!result.ok"
          sandbox: {mode: warm, env: [ANTHROPIC_API_KEY=unused]}
        tools:
          add_todo: {effect: write}
          list_todos: {effect: read}
          snoop: {effect: read}
    """,
    "main.py": """
        import json
        import config, tools
        from gateway import Gateway, SandboxError, Tool
        from tests.support import reply

        objects = [Tool.from_object(t()) for t in (tools.AddTodo, tools.ListTodos, tools.Snoop)]
        bare = {"version": 1, "name": "t", "tools": {"snoop": {"effect": "read"}}}
        try:
            Gateway(bare, tools=objects)
        except SandboxError as error:
            refusal = str(error)
        session = Gateway("policy.yaml", tools=objects).session()
        calls = [("snoop", {})]
        for n in range(14):
            calls += [("add_todo", {"text": f"臺北市 {n}"}), ("list_todos", {})]
        results = []
        for turn, call in enumerate([*calls, ("snoop", {})]):
            results += session.handle(reply(call, id=f"call_{turn}"))[-1]["content"]
            session.handle(reply(id=f"answer_{turn}"))
        print(json.dumps([refusal, results]))
    """,
}


def test_a_tutorial_agent_keeps_its_tools_and_hides_its_key(tmp_path, pytestconfig):
    write(tmp_path, TUTORIAL)
    refusal, results = json.loads(run_script(tmp_path, PYTHONPATH=str(pytestconfig.rootpath)))
    assert "ANTHROPIC_API_KEY=unused" in refusal
    assert "config.py:5" in refusal
    assert len(results) == 30
    contents = [json.loads(result["content"])["content"] for result in results]
    assert contents[0] == contents[-1] == ["unreadable", "unused", False]
    assert contents[-2] == [f"臺北市 {n}" for n in range(12)]
    failed = [
        text for text, result in zip(contents, results, strict=True) if result.get("is_error")
    ]
    assert failed == ["the list is full"] * 2


def test_a_file_named_by_the_policy(tmp_path):
    from gateway import Gateway

    source = """
        import threading
        from pydantic import BaseModel
        lock = threading.Lock()
        class Point(BaseModel):
            x: int
        def is_point(point: Point) -> bool:
            with lock:
                return isinstance(point, Point)
    """
    policy = (
        "{version: 1, name: t, sources: [{python: my-tools.py}], tools: {is_point: {effect: read}}}"
    )
    write(tmp_path, {"my-tools.py": source, "policy.yaml": policy})
    with Gateway(tmp_path / "policy.yaml") as gateway:
        assert gateway.session().call("is_point", {"point": {"x": 1}}).content == "true"


def test_a_tool_from_a_notebook_cell(tmp_path):
    main = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in (
            "from gateway import Gateway; RATE = 3",
            "def convert(n: int): return n * RATE",
            "policy = {'version': 1, 'name': 't', 'tools': {'convert': {'effect': 'read'}}}",
            "print(Gateway(policy, tools=[convert]).session().call('convert', {'n': 2}).content)",
        ):
            shell.run_cell(cell).raise_error()
    """
    write(tmp_path, {"main.py": main})
    assert run_script(tmp_path, IPYTHONDIR=str(tmp_path)) == "6\n"


def test_importing_during_a_call_is_no_refusal(confined, capsys):
    def late() -> str:
        import calendar
        import importlib.metadata

        return calendar.month_abbr[1] + importlib.metadata.metadata("pytest")["Name"]

    assert confined(late).call("late", {}).content == "Janpytest"
    assert capsys.readouterr().err == ""
