"""`gateway learn`: its diffs are applied with git, and the result is given to a real gateway."""

import contextlib
import json
import shutil
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Answer, Gateway, GatewayError, Tool
from gateway.audit.search import Filter
from gateway.store import Store
from gateway.workbench.dry import HostInputs
from gateway.workbench.learn import learn
from gateway.workbench.replay_log import PolicyLog
from gateway.workbench.yaml_writer import diff
from tests.support import policy
from tests.workbench.replaying import command

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

TOOLS = """
from pathlib import Path

def look(id: str): return {"id": id}
def pay(amount: float, to: str, memo: str | None = None, password: str | None = None): pass
def wipe(): pass
def rates(): return (Path(__file__).parent / "rates.txt").read_text()
def page(name: str): return (Path(__file__).parent / name).read_text()
"""
POLICY = """\
# The shop's policy.
version: 1
name: test
sources: [{python: tools.py}]
principals:
  agent: {scopes: [money, admin]}
budgets:
  wipes: {limit: 1, per: day}
  money: {limit: 1000, per: day}
defaults: {sandbox: none}

tools:
  # Dangerous.
  wipe:
    effect: write
    scopes: [admin]
    spend: {wipes: 1}
    rules: &open
      - {id: closed, deny: has(context.closed)}

  look:
    effect: read  # harmless
    remember: [{fact: order}]

  pay:
    effect: irreversible
    scopes: [money]
    spend: {money: args.amount}
    rules:
      - deny: args.amount > 500  # a manager's job
"""
SAME = [("pay", {"amount": amount, "to": "ann@example.com"}) for amount in (10, 20.5, 30, 40, 50)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "policy.yaml").write_text(POLICY)
    return tmp_path / "policy.yaml"


def log(path, calls, approver=lambda _: True, **options):
    with Gateway(path, approver=approver, **options) as gateway:
        principal = next(iter(gateway.policy.principals), None)
        return [gateway.session(principal).call(*call).status for call in calls]


def apply(path, patch):
    patch = patch.replace(f" {path}\n", f" {path.name}\n")
    subprocess.run(["git", "apply", "-p0"], input=patch.encode(), cwd=path.parent, check=True)


def adopt(path, store=None, tools=()):
    with contextlib.closing(Store(store, create=False)) as source, source.snapshot() as snapshot:
        learned = learn(path, PolicyLog(source, snapshot, "test"), HostInputs(tools), Filter(), 5)
    if patch := diff(path, learned.before, learned.draft):
        apply(path, patch)
    return learned


def verdicts(path, *calls):
    with Gateway(path) as gateway:
        return [gateway.session("agent").check(*call).verdict for call in calls]


def test_the_command_prints_a_diff_that_allows_what_ran_and_no_more(path):
    log(path, [*SAME, ("look", {"id": "A7"}), ("pay", {"amount": 900, "to": "x"})])
    done = command("learn", path)
    assert (done.exit_code, path.read_text()) == (0, POLICY)
    assert "Learnt from 6 calls to 2 tools." in done.stderr
    apply(path, done.stdout)
    assert verdicts(path, *SAME, ("look", {"id": "B12"})) == ["allow"] * 6
    usual = SAME[0][1]
    wider = [
        usual | change for change in ({"amount": 51}, {"to": "eve@example.org"}, {"memo": "x"})
    ]
    assert verdicts(path, ("wipe", {}), *[("pay", args) for args in wider]) == [
        *("deny", "deny", "ask", "ask")
    ]
    text = path.read_text()
    assert all(kept in text for kept in ("# The shop's policy.", "# harmless", "# a manager's job"))
    assert "wipe" not in text and "admin" not in text
    assert command("learn", path).stdout == ""


@pytest.mark.parametrize("last", [False, Answer(True, args={"amount": 1, "to": "x"})])
def test_one_objection_means_no_allow_rule(path, last):
    log(path, SAME)
    log(path, SAME[:1], lambda _: last)
    adopt(path)
    assert verdicts(path, SAME[1]) == ["ask"]


def test_addresses_that_vary_are_not_thrown_open(path):
    log(path, [("pay", {"amount": 5, "to": f"{number}@example.com"}) for number in range(11)])
    assert "`to` varied too much" in adopt(path).notes[0]
    assert verdicts(path, ("pay", {"amount": 5, "to": "eve@example.org"})) == ["ask"]


def test_nothing_is_learnt_from_a_masked_value(path):
    calls = [("pay", args | {"password": "long-secret" * 9}) for _, args in SAME * 2]
    log(path, calls)
    adopt(path)
    assert verdicts(path, calls[0]) == ["ask"] and "masked" not in path.read_text()


def test_an_unused_tool_that_rules_need_is_kept_and_denied(path):
    path.write_text(POLICY + '      - deny: known("order") || history("wipe") > 0\n')
    log(path, SAME[:1])
    adopt(path)
    assert verdicts(path, ("look", {"id": "A"}), ("wipe", {}), SAME[0]) == ["deny", "deny", "ask"]


def test_calls_that_the_policy_now_denies_teach_nothing(path):
    log(path, SAME)
    path.write_text(POLICY.replace("> 500", "> 30"))
    learned = adopt(path)
    assert learned.policy["tools"]["pay"]["schema"]["properties"]["amount"]["maximum"] == 30
    assert learned.notes[0].startswith("Left out")


def test_a_log_in_which_nothing_ran_does_not_empty_the_policy(path):
    log(path, SAME[:1], lambda _: False)
    with pytest.raises(GatewayError, match="nothing to learn"):
        adopt(path)


@pytest.mark.slow
def test_a_grant_is_drafted_only_where_the_tool_chose_the_file(path):
    for name in ("rates.txt", "canary.txt"):
        (path.parent / name).write_text("7")
    confined = "  rates: {effect: read, sandbox: {}}\n  page: {effect: read, sandbox: {}}\n"
    path.write_text(POLICY + confined)
    calls = [("rates", {}), ("page", {"name": "canary.txt"})]
    assert log(path, calls) == ["error", "error"]
    (note,) = adopt(path).notes
    assert "canary.txt" in note and "arguments chose it" in note
    assert "read: [rates.txt]" in path.read_text() and log(path, calls) == ["ok", "error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + POLICY.replace("\n", "\r\n"),
        POLICY.rstrip(),
        POLICY.replace("    remember:", "    rules: *open\n    remember:"),
        POLICY.replace("  look:", "  look: &look") + "  page:\n    <<: *look\n    timeout: 5s\n",
        POLICY.replace("      - deny: args", "    - deny: args"),
        json.dumps(yaml.safe_load(POLICY)),
    ],
    ids=["windows", "no last newline", "alias", "merge", "flush list", "json"],
)
def test_however_the_file_was_written(path, saved):
    path.write_bytes(saved.encode())
    log(path, [*SAME, ("look", {"id": "A"}), ("page", {"name": "tools.py"})])
    learned = adopt(path)
    with Gateway(path) as gateway:
        assert gateway.policy.document.data == learned.policy
    assert ("# harmless" in path.read_text()) == ("# harmless" in saved)


TEXTS = st.sampled_from(["a", "臺北", "no", 'say "hi"', "a: b #c", "x@y.z", "\\b", "\n", "😀", ""])
VALUES = st.one_of(
    TEXTS,
    st.integers(-(10**20), 10**20),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from([None, True, {"k": 1}]),
    st.lists(TEXTS, max_size=2),
)
COLUMNS = st.dictionaries(
    st.sampled_from(["a", "in", "two words", "名"]),
    st.lists(VALUES, min_size=1, max_size=2),
    min_size=1,
)


@pytest.mark.slow
@settings(max_examples=10)
@given(COLUMNS)
def test_a_learnt_policy_lets_every_call_run_again(tmp_path_factory, columns):
    folder = tmp_path_factory.mktemp("learn")
    path, store = folder / "policy.yaml", folder / "gateway.db"
    schema = {"type": "object", "properties": {name: {} for name in columns}}
    tools = [Tool({"name": name, "input_schema": schema}, lambda **_: 1) for name in ("do", "idle")]
    entries = {"do": {"effect": "irreversible"}, "idle": {"effect": "read"}}
    path.write_text(yaml.safe_dump(policy(entries)))
    calls = [("do", {k: v[n % len(v)] for k, v in columns.items()}) for n in range(10)]
    assert set(log(path, calls, tools=tools, store=store)) == {"ok"}
    has_rule = "rules" in adopt(path, store, tools).policy["tools"]["do"]
    again = log(path, [*calls[:2], ("idle", {})], lambda _: not has_rule, tools=tools, store=store)
    assert again == ["ok", "ok", "denied"]


def test_no_allow_rule_leaves_an_argument_free(path):
    log(path, [("pay", {"amount": 5, "to": f"DE89 3704 00{number}"}) for number in range(11)])
    note = adopt(path).notes[0]
    assert "`to` varied too much" in note and "args.amount <= 5" in note
    assert verdicts(path, ("pay", {"amount": 5, "to": "GB29 6016 1331"})) == ["ask"]
