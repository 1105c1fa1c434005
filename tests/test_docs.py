"""The README's and the manual's examples work as printed."""

import json
import os
import re
import subprocess
import sys

import anthropic
import openai
import pydantic
import pytest

from gateway import Gateway
from tests.adapters.loopback import ModelServer, calls, says
from tests.support import ROOT, cli, logged_calls, session_for

SHOP = '''
import json
from pathlib import Path

def get_order(order_id: str):
    """Look an order up."""
    return json.loads(Path("data/orders.json").read_text())[order_id]

def refund(order_id: str, amount: float):
    """Refund an order."""
    Path("data/refunds.txt").write_text(f"{order_id} {amount}")
    return "Refunded."
'''


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/orders.json").write_text('{"A7": {"paid": 25, "city": "臺北市"}}')
    (tmp_path / "shop.py").write_text(SHOP)
    return tmp_path


def run_python(folder, code, **environment):
    (folder / "example.py").write_text(code)
    done = subprocess.run(
        [sys.executable, "example.py"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_readme_guards_a_loop_in_five_lines(project):
    lines = blocks("README.md", "diff")[0].splitlines()
    assert sum(line.startswith("+") for line in lines) <= 5
    (project / "policy.yaml").write_text(blocks("README.md", "yaml")[0])
    script = [
        calls(("get_order", {"order_id": "A7"}), ("refund", {"order_id": "A7", "amount": 900})),
        calls(("refund", {"order_id": "A7", "amount": 25})),
        says("Refunded 25."),
    ]
    with ModelServer(*script) as server:
        code = "\n".join(line[1:] for line in lines if not line.startswith("-"))
        printed = run_python(project, code, ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY="x")
    assert printed == "Refunded 25.\n"
    assert (project / "data/refunds.txt").read_text() == "A7 25.0"
    logged = [json.loads(line) for line in cli("audit", "list", "--json").stdout.splitlines()]
    assert [call["status"] for call in logged] == ["ok", "denied", "ok"]
    assert logged[0]["result"]["city"] == "臺北市"
    assert "landlock" in logged[2]["isolation"]


def test_the_api_pages_example(project):
    assert run_python(project, blocks("docs/api.md", "python")[0]) == ""


def test_the_agents_pages_recipes(monkeypatch, capsys):
    def get_order(order_id: str):
        return "delivered"

    own_loop, run, streaming, *_ = blocks("docs/agents.md", "python")
    look_up = calls(("get_order", {"order_id": "A7"}))
    answers = ["One.", "Two.", "Three.", "Streamed.", '{"delivered": true}']
    session = session_for(get_order)
    names = {"session": session, "model": "claude-haiku-4-5"}
    names |= {module.__name__: module for module in (anthropic, openai, pydantic)}
    with ModelServer(*(step for text in answers for step in (look_up, says(text)))) as server:
        for provider in ("anthropic", "openai"):
            monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.base_url(provider))
            monkeypatch.setenv(f"{provider.upper()}_API_KEY", "x")
        for recipe in (own_loop, run, streaming):
            exec(recipe, names)
    assert (names["later"].text, names["run"].output.delivered) == ("Three.", True)
    assert "".join(capsys.readouterr().out.split()) == "Streamed."
    assert [call["status"] for call in logged_calls()] == ["ok"] * 5


def test_the_policy_pages_examples_load(project):
    def get_order(order_id: str): ...
    def refund(order_id: str, amount: float): ...
    def search(query: str): ...

    whole, budgets, *_ = blocks("docs/policy.md", "yaml")
    for text in (whole, f"version: 1\nname: budgets\n{budgets}"):
        (project / "policy.yaml").write_text(text)
        with Gateway(project / "policy.yaml", tools=[get_order, refund, search]) as gateway:
            assert gateway.policy.tools and not gateway.policy.warnings


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("audit/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
