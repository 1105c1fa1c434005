"""A faulty policy does not load, and the error gives the file, the line and the fix."""

import codecs
import json
from typing import Literal

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gateway import Gateway, PolicyError, Tool
from gateway.base.units import parse_duration, parse_size
from gateway.policy import document
from gateway.policy.reading import read_policy
from tests.support import ROOT, cli, policy, records

CLEAN = """\
version: 1
name: 商店
principals:
  support: {scopes: ["refunds:write"]}
budgets:
  refunds: {limit: 1000, per: day}
tools:
  refund:
    effect: irreversible
    scopes: ["refunds:write"]
    sandbox: none
    timeout: 90s
    spend: {refunds: args.amount}
    rules:
      - {id: too-large, deny: args.amount > 500, reason: 金額太大}
      - allow: args.amount <= 100
"""


def refund(
    order_id: str,
    amount: float,
    ok: bool = True,
    speed: Literal["slow", "fast"] = "slow",
    tags: list[str] = [],  # noqa: B006
):
    return "done"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Gateway(path, tools=[refund])

    return load


@pytest.fixture
def problem(load):
    def problem(content):
        with pytest.raises(PolicyError) as caught:
            load(content)
        assert caught.value.file.endswith("policy.yaml")
        return caught.value

    return problem


def test_one_broken_rule_among_good_ones_stops_the_start(problem):
    good = "".join(f"      - deny: args.amount == {n}\n" for n in range(5))
    error = problem(CLEAN + good + "      - deny: (args.amount > 7\n")
    assert (error.line, error.suggestion) == (22, "Close the bracket.")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("deny: args.amout > 100", "Did you mean `amount`?"),
        ("deny: has(args.amout)", "Did you mean `amount`?"),
        ("deny: args['amout'] > 100", "Did you mean `amount`?"),
        ("deny: amount > 100", "`args.amount`"),
        ("deny: !args.ok", "in quotes"),
        ("deny: ! args.ok", "in quotes"),
        ("deny: !(args.ok || args.amount > 1)", "in quotes"),
        ('deny: args.amount > "100"', "can never match"),
        ("deny: args.order_id == 7", "can never match"),
        ("deny: args.order_id in [1, 2]", "can never match"),
        ('deny: args.ok == "false"', "can never match"),
        ("deny: args.tags.exists(t, t == 1)", "can never match"),
        ('deny: args.speed == "fats"', "Did you mean `fast`?"),
        ('deny: args.speed in ["slow", "quick"]', "never holds 'quick'"),
        ('deny: session.principal == "suport"', "Did you mean `support`?"),
        ("deny: args.amount", "not true or false"),
        ("deny: args.order_id * 2 > 1", "Convert it"),
        ('deny: args.order_id.startswith("A")', "Did you mean `startsWith`?"),
        ('deny: args.amount.startsWith("A")', "Check the types"),
        ("deny: len(args.tags) > 1", "Did you mean `size`?"),
        ('deny: args.order_id.matches("(")', "regular expression"),
        ('deny: now.getHours("Asia/Taipe") > 1', "Asia/Taipe"),
        ("deny: args.amount > 1 and args.ok", "&&"),
        ("deny: args.amount = 1", "=="),
        ("deny: args.ok == True", "`true`"),
        ("deny: args.amount > 1,000", "Write numbers like"),
        ("deny: args.order_id == “A7”", "straight quotes"),
        ('deny: args.order_id == "a #b"', "Close the quote"),
        ("deny: result.ok", "`result` is not known"),
        ("deny: args.amount // 100 > 1", "a comment"),
        ("deny: args.amount in [1,000]", "leading zero"),
        (r'deny: args.order_id.matches("\bx\b")', 'r"…"'),
        (r'deny: args.order_id.matches("\d")', 'r"…"'),
        (r'deny: args.order_id == "C:\temp"', 'r"…"'),
        ("""deny: '"refund:write" in session.scopes'""", "Did you mean `refunds:write`?"),
        ("{id: store, deny: args.ok}", "Choose another."),
        ("deny:", "has no value"),
        ("denny: args.ok", "Did you mean `deny`?"),
        ("{deny: args.ok, ask: args.ok}", "exactly one"),
        ("{id: too-large, deny: args.ok}", "Two rules"),
        ('require: known("order")', "No tool remembers `order`"),
        ("ask: session.taintd", "Did you mean `tainted`?"),
        ('deny: history("refnd") > 0', "Did you mean `refund`?"),
        ('deny: history("refund", "order", 1) > 0', "Did you mean `order_id`?"),
        ("deny: history(args.order_id) > 0", "written out"),
    ],
)
def test_faulty_rule(problem, rule, expected):
    error = problem(f"{CLEAN}      - {rule}\n")
    assert error.line == 17
    assert expected in str(error)


@pytest.mark.parametrize(
    ("old", "new", "line", "expected"),
    [
        ("effect:", "efect:", 9, "Did you mean `effect`?"),
        ("    effect: irreversible\n", "", 8, "read, write or irreversible"),
        ("irreversible", "irreversable", 9, "Did you mean `irreversible`?"),
        ("irreversible", "write", 16, "Use `require`."),
        ('    scopes: ["refunds:write"]', '    scopes: ["refund:write"]', 10, "`refunds:write`"),
        ("{refunds: args", "{refund: args", 13, "Did you mean `refunds`?"),
        ("args.amount}", "args.order_id}", 13, "not a number"),
        ("  refund:", "  refnd:", 8, "Did you mean `refund`?"),
        ("    timeout: 90s", "    timeout: 90s\n    timeout: 1s", 13, "on line 12"),
        ("sandbox: none", "sandbox:", 11, "has no value"),
        ("sandbox: none", "sandbox: false", 11, "the word `none`"),
        ("sandbox: none", "sandbox: {raed: [.]}", 11, "Did you mean `read`?"),
        ("sandbox: none", "sandbox: {write: [.]}", 11, "the policy itself"),
        ("sandbox: none", "sandbox: {write: [./missing]}", 11, "does not exist"),
        ("sandbox: none", "sandbox: {read: [/], mode: warm}", 11, "the store"),
        ("sandbox: none", "sandbox: {}", 11, "mode: warm"),
        ("sandbox: none", "sandbox: {mode: warm, memory: 512}", 11, "512MiB"),
        ("timeout: 90s", "timeout: 1,5s", 12, "comma"),
        ("timeout: 90s", "timeout: 1:30", 12, "not a duration"),
        ("timeout: 90s", "timeout: 0", 12, "out of range"),
        ("timeout: 90s", "timeout: 090", 12, "leading zero"),
        ("timeout: 90s", "returns: trusty", 12, "Did you mean `trusted`?"),
        ("timeout: 90s", "bind: {order: context.order}", 12, "Did you mean `order_id`?"),
        ("timeout: 90s", "schema: {properties: {amout: {}}}", 12, "Did you mean `amount`?"),
        ("timeout: 90s", "schema: {properties: {amount: {maximun: 1}}}", 12, "`maximum`"),
        ("timeout: 90s", "schema: {properties: {amount: {maxLength: 1}}}", 12, "does nothing"),
        ("timeout: 90s", "schema: {amount: {maximum: 1}}", 12, "under `properties`"),
        ("timeout: 90s", "schema: {properties: {amount: {maximum: x}}}", 12, "faulty"),
        ("limit: 1000", "limit: 1,000", 6, "comma"),
        ("limit: 1000", "limit: 1,50", 6, "comma"),
        ("limit: 1000", 'limit: "1,000"', 6, "not a plain number"),
        ("limit: 1000", "limit: $1000", 6, "not a plain number"),
        ("limit: 1000", "limit: 1 000", 6, "not a plain number"),
        ("timeout: 90s", "schema: {$defs: {a: {maximun: 1}}}", 12, "`maximum`"),
        ("timeout: 90s", "schema: {dependentRequired: {amout: [ok]}}", 12, "`amount`"),
        ("timeout: 90s", "redact: [order_di]", 12, "Did you mean `order_id`?"),
        ("timeout: 90s", "redact: order_id, amount", 12, "[a, b]"),
        ("version: 1", "version: '1'", 1, "no quotes"),
        ("version: 1", "```yaml\nversion: 1", 1, "backticks"),
        ("limit: 1000", "limit: 1.000", 6, "Write 1 or 1000."),
        ("limit: 1000", "limit: 1k", 6, "not a plain number"),
        ("limit: 1000", "limit: -5", 6, "negative"),
        ("limit: 1000", "limit: 1e999", 6, "finite"),
        ("per: day", "per: day, timezone: Mars/Base", 6, "not a time zone"),
        ("version: 1", "version: 2", 1, "upgrade"),
        ("    timeout", "\ttimeout", 12, "tabs"),
        ("    timeout", "    \u00a0timeout", 12, "no-break"),
        ("timeout: 90s", "timeout：90s", 12, "wide colon"),
        ("per: day}", "per: day", 6, "Close the bracket"),
        ("tools:", "---\ntools:", 8, "second document"),
    ],
)
def test_faulty_setting(problem, old, new, line, expected):
    error = problem(CLEAN.replace(old, new, 1))
    assert expected in str(error)
    assert error.line == line


@pytest.mark.parametrize("content", ["", "\n\n", "# nothing yet\n", "---\n", "\ufeff"])
def test_an_empty_file_does_not_load(problem, content):
    assert "is empty" in str(problem(content))


def test_a_policy_with_no_tools_runs_nothing(load):
    session = load("version: 1\nname: shop\n").session()
    assert session.call("refund", {"order_id": "A", "amount": 1}).status == "denied"


def test_every_problem_is_reported_at_once(problem):
    error = problem(CLEAN + "      - deny: args.amout > 1\n      - ask: args.okay\n")
    assert [one.line for one in error.problems] == [17, 18]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN}...\n",
        CLEAN.rstrip(),
        json.dumps(yaml.safe_load(CLEAN), ensure_ascii=False),
        *(CLEAN.replace("1000", n) for n in ("1e3", "1_000", "1000.00", '"1000"', "+1000")),
        *(
            CLEAN.replace("90s", spelling)
            for spelling in (
                "90",
                "90 s",
                "1.5m",
                "1m30s",
                "1 min 30 sec",
                "90S",
                "PT1M30S",
                "９０s",
            )
        ),
        CLEAN.replace('    scopes: ["refunds:write"]', "    scopes: refunds:write"),
        CLEAN.replace("sandbox: none", "sandbox: None"),
    ],
)
def test_a_file_as_people_save_it_loads_like_a_clean_one(load, content):
    assert load(content).policy.file == load(CLEAN).policy.file


def test_another_encoding_is_named(problem):
    assert "UTF-8" in str(problem(CLEAN.encode("big5")))


def test_yaml_words_stay_words(load):
    overlay = "schema: {properties: {order_id: {enum: [NO, on, 1:30, 2027-01-02]}}}"
    session = load(CLEAN.replace("timeout: 90s", overlay)).session("support")
    for word in ("NO", "on", "1:30", "2027-01-02"):
        assert session.call("refund", {"order_id": word, "amount": 1}).status == "ok"


def test_anchors_and_merges_work(load):
    text = "version: 1\nname: a\ndefaults: &base {sandbox: none, timeout: 2s}\n"
    gateway = load(text + "tools:\n  refund: {<<: *base, effect: read, timeout: 3s}\n")
    assert gateway.policy.tools["refund"].entry.timeout == 3


def test_a_bomb_of_aliases_or_nesting_is_refused(problem):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "aliases expanded" in str(problem("\n".join(["a0: &a0 [x]", *levels])))
    assert "Nesting" in str(problem("a: " + "[" * 60 + "]" * 60))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PolicyError, match=r"none\.yaml.*No such file"):
        Gateway(tmp_path / "none.yaml")


def test_a_handler_that_does_not_fit_its_schema_is_found_at_load():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = Tool({"name": "weather", "input_schema": schema}, lambda args: args)
    with pytest.raises(PolicyError, match="does not fit its schema"):
        Gateway(policy({"weather": {"effect": "read"}}), tools=[tool])


def test_a_schema_cannot_reach_outside_itself(tmp_path):
    (tmp_path / "outside.json").write_text('{"type": "string"}')
    schema = {"properties": {"a": {"$ref": (tmp_path / "outside.json").as_uri()}}}
    tool = Tool({"name": "t", "input_schema": schema}, lambda **a: a)
    with pytest.raises(PolicyError, match="only inside the schema"):
        Gateway(policy({"t": {"effect": "read"}}), tools=[tool])


def test_a_listed_tool_that_was_not_given_is_denied_and_named(capsys):
    session = Gateway(policy({"absent": {"effect": "read"}})).session()
    assert session.tools("anthropic") == []
    assert "No tool named `absent`" in capsys.readouterr().err
    assert session.call("absent").status == "denied"


def test_sources_find_functions_beside_the_policy(tmp_path, monkeypatch):
    (tmp_path / "kit.py").write_text("def add(a: int, b: int):\n    return a + b\n")
    entries = policy({"add": {"effect": "read"}}, sources=[{"python": "kit.py"}])
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(entries))
    monkeypatch.chdir("/")
    assert Gateway(tmp_path / "p.yaml").session().call("add", {"a": 1, "b": 2}).value == 3


@pytest.mark.slow
def test_the_published_schema_is_current_and_accepts_the_shipped_policies():
    published = json.loads((ROOT / "policies/policy.schema.json").read_text())
    assert published == json.loads(cli("schema").stdout)
    for text in [CLEAN, *(path.read_text() for path in ROOT.glob("policies/*.yaml"))]:
        jsonschema.validate(yaml.safe_load(text), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("effect", "efect")), published)


def test_sizes_and_durations():
    assert [parse_size(s) for s in ("512MiB", "1.5 kB", "2G")] == [2**29, 1500, 2**31]
    assert [parse_duration(d) for d in ("250ms", "2 hours", 0.5)] == [0.25, 7200, 0.5]


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("{}[]:,-!&*#|>'\"\n\t ?%a1", max_size=4)
)
def test_any_slip_gives_a_policy_or_a_policy_error(tmp_path, at, removed, typed):
    path = tmp_path / "slipped.yaml"
    path.write_text(CLEAN[:at] + typed + CLEAN[at + removed :])
    try:
        assert read_policy(document.from_file(path, "slipped.yaml")).version == 1
    except PolicyError as error:
        assert error.file == "slipped.yaml"


class TestReload:
    def test_a_changed_file_takes_effect_and_is_recorded(self, load, tmp_path):
        gateway = load(CLEAN)
        session, call = gateway.session("support"), {"order_id": "A", "amount": 50}
        assert session.check("refund", call).verdict == "allow"
        (tmp_path / "policy.yaml").write_text(CLEAN.replace("> 500", "> 10"))
        assert session.call("refund", call).rule == "too-large"
        digests = [record["policy_digest"] for record in records("policy")]
        assert len(set(digests)) == 2
        assert records("decision")[0]["policy_digest"] == digests[1] == gateway.policy.digest

    @pytest.mark.parametrize("text", [CLEAN + "      - deny: (", "", CLEAN.replace("商店", "x")])
    def test_a_failed_reload_is_loud_and_keeps_the_old_policy(self, load, tmp_path, capsys, text):
        gateway = load(CLEAN)
        session, digest = gateway.session("support"), gateway.policy.digest
        (tmp_path / "policy.yaml").write_text(text)
        assert session.call("refund", {"order_id": "A", "amount": 900}).rule == "too-large"
        assert session.call("refund", {"order_id": "A", "amount": 9}).status == "ok"
        assert capsys.readouterr().err.count("the old one stays") == 1
        with pytest.raises(PolicyError):
            gateway.reload()
        assert gateway.policy.digest == digest

    def test_a_scope_taken_from_a_principal_is_gone_from_its_sessions(self):
        entries = {"refund": {"effect": "read", "scopes": ["pay"]}}
        principals = {"a": {"scopes": ["pay"]}, "b": {"scopes": ["pay"]}}
        gateway = Gateway(policy(entries, principals=principals), tools=[refund])
        session = gateway.session("a")
        gateway.reload(policy(entries, principals=principals | {"a": {}}))
        assert session.call("refund", {"order_id": "A", "amount": 1}).rule == "scopes"
