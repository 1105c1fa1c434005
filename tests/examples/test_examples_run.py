"""Each example through `gateway run`, from another folder, with a model on loopback."""

import json

import pytest

from tests.adapters.loopback import ModelServer, calls, says
from tests.examples.copies import NAMES, edit
from tests.support import ROOT, cli, cli_process

pytestmark = pytest.mark.slow

CITY = "臺北市"


def echo_result(request):
    content = request["messages"][-1]["content"]
    return says(f"結果：{content if isinstance(content, str) else content[0]['content']}")


def run(examples, name, call, provider="openai", model="no-known-price"):
    with ModelServer(calls(call), echo_result) as server:
        options = (
            "--provider",
            provider,
            "--model",
            model,
            "--base-url",
            server.base_url(provider),
        )
        done = cli_process(
            "run", examples / f"policies/{name}.yaml", f"我在{CITY}", *options, cwd="/"
        )
    assert done.returncode == 0, done.stderr
    assert server.requests[0]["messages"][0]["content"] == f"我在{CITY}"
    return done


@pytest.mark.parametrize(
    ("name", "call", "provider", "model"),
    [
        ("shop", ("get_order", {"order_id": "A7"}), "anthropic", "claude-haiku-4-5"),
        ("shop", ("get_order", {"order_id": "A7"}), "openai", "local"),
        ("weather", ("get_weather", {"city": CITY}), "openai", "no-known-price"),
        ("assistant", ("add_todo", {"text": f"去{CITY}"}), "anthropic", "no-known-price"),
    ],
)
def test_chinese_stays_readable_from_prompt_to_log(examples, name, call, provider, model):
    shown = run(examples, name, call, provider, model).stdout
    assert CITY in shown.partition("結果：")[0] and CITY in shown.partition("結果：")[2]
    as_json = cli("audit", "list", "--json").stdout
    logged = json.loads(as_json)
    assert (logged["tool"], logged["args"].items() >= call[1].items()) == (call[0], True)
    assert logged["status"] == "ok"
    table, story = cli("audit", "list").stdout, cli("audit", "show", logged["id"]).stdout
    assert CITY in as_json and CITY in story and (name == "shop" or CITY in table)
    assert "\\u" not in shown + as_json + table + story


def test_the_list_outlives_the_process(examples):
    run(examples, "assistant", ("add_todo", {"text": "買茶"}))
    assert "買茶" in run(examples, "assistant", ("list_todos", {})).stdout


@pytest.mark.parametrize("name", ["weather", "assistant"])
def test_the_budget_in_the_comment_works(examples, name):
    policy = examples / f"policies/{name}.yaml"
    if name == "weather":
        edit(policy, "# budgets:\n#   model_usd: {limit: 0.50", "budgets:\n  model_usd: {limit: 0")
    else:
        edit(policy, "# model_usd: {limit: 0.50", "model_usd: {limit: 0")
    with ModelServer() as server:
        done = cli_process(
            "run", policy, "Hello", "--model", "claude-haiku-4-5", "--base-url", server.url
        )
    assert "can't be afforded" in done.stderr and not server.requests


@pytest.mark.parametrize("name", NAMES)
def test_editors_find_the_schema(name):
    first_line = (ROOT / f"policies/{name}.yaml").read_text(encoding="utf-8").splitlines()[0]
    comment, _, schema = first_line.partition("=")
    assert comment == "# yaml-language-server: $schema" and (ROOT / "policies" / schema).is_file()
