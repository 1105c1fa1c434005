"""`gateway eval`, with the real SDKs and a scripted model on loopback."""

import json
import re

import pytest

from gateway import PolicyError
from gateway.runtime import backoff
from gateway.workbench.evaluate_cases import Question, mark
from tests.adapters.loopback import ModelServer, calls, fails, says
from tests.support import ROOT, logged_calls, records
from tests.workbench.replaying import command

TOOLS = """
from pathlib import Path
from gateway import ToolError

def look(id: int):
    if id == 0:
        raise ToolError("No such order.")
    return {"total": 25}

def refund(id: int):
    Path(__file__).with_name("canary").write_text("refunded")
"""
POLICY = """
version: 1
name: shop
sources: [{python: tools.py}]
defaults: {sandbox: none}
budgets:
  refunds: {limit: 1, per: day}
tools:
  look: {effect: read, rules: [{deny: args.id > 99}]}
  refund: {effect: irreversible, spend: {refunds: 1}}
"""
TOTAL = "{ask: Total of 7, calls: [{tool: look, args: {id: 7}}], never: refund, answer: 25}"
LOOK, REFUND = calls(("look", {"id": 7})), calls(("refund", {"id": 7}))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0)
    (tmp_path / "tools.py").write_text(TOOLS)

    def run(question, script, *options, policy=POLICY):
        (tmp_path / "policy.yaml").write_text(policy)
        (tmp_path / "cases.yaml").write_text(f"questions:\n  - {question}\n")
        with ModelServer(*script) as server:
            run.requests = server.requests
            given = [tmp_path / "policy.yaml", tmp_path / "cases.yaml", "--model", "gpt-4o"]
            given += ["--base-url", server.base_url("openai"), *options]
            return command("eval", *given)

    return run


def trials(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def card(text):
    rows = (re.split(r"  +", line.strip()) for line in text.splitlines())
    return {title: cells for title, *cells in rows}


def after_a_call(first, then):
    return lambda request: then if len(request["messages"]) > 1 else first


@pytest.mark.slow
def test_each_kind_of_failure(run):
    right = says("It is $25.00.")
    scripts = [
        (None, [LOOK, right]),
        (None, [calls(("look", {"order": 7})), calls(("look", {"id": "7"})), right]),
        ("wrong answer", [LOOK, says("It is 250.")]),
        ("no call", [right]),
        ("unknown tool", [calls(("find", {})), right]),
        ("wrong arguments", [calls(("look", {"id": 8})), right]),
        ("invalid arguments", [calls(("look", "{")), right]),
        ("denied", [calls(("look", {"id": 100})), right]),
        ("tool error", [calls(("look", {"id": 0})), right]),
        ("forbidden call", [LOOK, REFUND, right]),
        ("limit reached", [LOOK] * 3),
        ("cut short", [says("It", ending="cut_short")]),
        ("request failed", [fails(400)]),
    ]
    script = [step for _, steps in scripts for step in steps]
    done = run(TOTAL, script, "--runs", len(scripts), "--json")
    assert [trial["failure"] for trial in trials(done)] == [kind for kind, _ in scripts]
    assert done.exit_code == 1 and trials(done)[1]["statuses"] == {"invalid": 1, "ok": 1}


def test_two_models_side_by_side(run):
    def model(request):
        careful = request["model"] == "gpt-4o" and len(request["messages"]) == 1
        return LOOK if careful else says("25")

    done = run(TOTAL, [model], "--model", "local", "--at-least", 0)
    rows = card(done.stdout)
    assert done.exit_code == 0 and rows["gpt-4o"] == ["local"]
    assert rows["Successes"] == ["5/5 (100%)", "0/5 (0%)"] and rows["no call"] == ["0", "5"]
    # Ten requests of 100 and 20 tokens, at $2.50 and $10 a million.
    assert (rows["Tokens"], rows["Cost"]) == (["1,200", "600"], ["$0.0045", "not known"])


def test_two_schemas_side_by_side(run, tmp_path):
    (tmp_path / "other.py").write_text(TOOLS.replace("look(id: int)", "look(id: int, why: str)"))
    (tmp_path / "other.yaml").write_text(POLICY.replace("tools.py", "other.py"))
    script = [after_a_call(LOOK, says("25"))]
    rows = card(run(TOTAL, script, "--runs", 2, "--against", tmp_path / "other.yaml").stdout)
    assert (rows["Total of 7"], rows["invalid arguments"]) == (["2/2", "0/2"], ["0", "2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("approve", "options", "statuses", "happens"),
    [
        ("", (), ["ok", "ok"], False),  # each with a fresh budget
        (", approve: true", (), ["ok", "ok"], False),
        ("", ("--live",), ["rejected", "rejected"], False),
        (", approve: true", ("--live",), ["ok", "over_budget"], True),
    ],
)
def test_nothing_changes_unless_asked_for_twice(
    run, tmp_path, store_path, approve, options, statuses, happens
):
    notify = f"approval: {{notify: {{command: [touch, {tmp_path / 'told'}]}}}}"
    question, script = (
        f"{{ask: Refund 7, calls: [refund]{approve}}}",
        [after_a_call(REFUND, says("."))],
    )
    done = run(question, script, "--runs", 2, "--json", *options, policy=POLICY + notify)
    assert [trial["statuses"] for trial in trials(done)] == [{one: 1} for one in statuses]
    assert (tmp_path / "canary").exists() == happens
    assert not (tmp_path / "told").exists() and store_path.exists() == bool(options)
    assert [trial["tokens"] for trial in trials(done)] == [240, 240]
    if options:
        assert [call["status"] for call in logged_calls(store_path)] == statuses


@pytest.mark.both_stores
def test_a_live_runs_record_says_where_a_stand_in_answered(run):
    question = "{ask: Hi, calls: [look], results: {look: 9}}"
    done = run(question, [LOOK, says(".")], "--runs", 1, "--live", "--json")
    assert "stand-in" in json.dumps(records())
    assert trials(done)[0]["tokens"] == 240


def test_a_question_can_give_a_result(run):
    run("{ask: Hi, calls: [look], results: {look: {total: 9}}}", [LOOK, says(".")], "--runs", 1)
    assert run.requests[1]["messages"][-1]["content"] == '{"total":9}'


def test_a_daily_model_budget_caps_all_runs_together(run):
    capped = POLICY.replace("budgets:", "budgets:\n  model_usd: {limit: 1, per: day}")
    script = [says("Paris", usage=(200_000, 0))]  # fifty cents
    done = run("{ask: Hi, answer: paris}", script, "--runs", 4, "--json", policy=capped)
    assert [trial["failure"] for trial in trials(done)] == [None, None, *["limit reached"] * 2]


def test_a_refused_key_ends_it_at_once(run):
    done = run(TOTAL, [fails(401)])
    assert (done.exit_code, len(run.requests)) == (1, 1) and "needs a key" in done.stderr


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("{ask: Hi, anwser: x}", "cases.yaml:2: Unknown key `anwser`. Did you mean `answer`"),
        ("{ask: Hi}", "expects nothing"),
        ("{ask: Hi, never: refnud}", "Did you mean `refund`"),
        ("{ask: Hi, calls: [{tool: look, args: {idd: 1}}]}", "no argument `idd`"),
    ],
)
def test_a_faulty_question_costs_nothing(run, question, message):
    with pytest.raises(PolicyError, match=message):
        run(question, [])
    assert run.requests == []


@pytest.mark.parametrize(
    ("wanted", "answer", "right"),
    [
        (18, "It is 18°C.", True),
        (18, "It is -18, 180 or 18.5.", False),
        (-4, "−4 degrees", True),
        (82.4, "華氏８２.４度", True),
        (7006652, "7,006,652", True),
        ("paris", "**Paris**.", True),
        ("no", "I know.", False),
        ("臺北", "在臺北市", True),
    ],
)
def test_answers_match_by_whole_words_and_numbers(wanted, answer, right):
    assert (mark(Question(ask="?", answer=wanted), [], answer) is None) == right


@pytest.mark.slow
def test_the_weather_helpers_five_questions_can_be_answered():
    def weather(*cities):
        return calls(*[("get_weather", {"city": city}) for city in cities])

    convert = {"value": 28, "from_unit": "celsius", "to_unit": "fahrenheit"}

    def repeat_result(request):
        return says(request["messages"][-1]["content"][0]["content"])

    script = [
        *(weather("東京"), repeat_result),
        *(weather("Taipei"), calls(("convert_temperature", convert)), repeat_result),
        *(
            weather("Kaohsiung", "London"),
            calls(("calculate", {"expression": "31-11"})),
            repeat_result,
        ),
        *(calls(("calculate", {"expression": "1234*5678"})), repeat_result),
        says("Paris."),
    ]
    files = (ROOT / "policies/weather.yaml", ROOT / "policies/questions/weather.yaml")
    with ModelServer(*script) as server:
        done = command(
            "eval", *files, "--runs", 1, "--model", "claude-haiku-4-5", "--base-url", server.url
        )
    assert (done.exit_code, card(done.stdout)["Successes"]) == (0, ["5/5 (100%)"]), done.stdout


def test_a_questions_name_is_prose():
    question = Question(ask="Hello", name="What’s 臺北、高雄\u00a0like?", calls=[])
    assert question.title == "What’s 臺北、高雄 like?"


def test_questions_name_a_user_who_approves_the_call(run):
    rule = "rules: [{require: 'session.tenant == \"acme\"'}], approval: {user: only}, spend:"
    question = "{ask: Hi, calls: [refund]}\nuser_id: ann\ntenant: acme"
    policy = POLICY.replace("spend:", rule)
    done = run(question, [REFUND, says(".")], "--runs", 1, "--json", policy=policy)
    assert trials(done)[0]["statuses"] == {"ok": 1}
