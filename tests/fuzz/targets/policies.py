"""What an author writes: YAML, settings, tools' definitions, rules and questions."""

import contextlib
import functools
import json
from types import SimpleNamespace

import yaml

from gateway.base.errors import GatewayError, PolicyError
from gateway.base.jsonvalue import dump
from gateway.core import wording
from gateway.core.identity import Identity
from gateway.policy import document, evaluate
from gateway.policy.build import build_policy
from gateway.policy.permissions import Protected
from gateway.policy.reading import read_policy
from gateway.runtime.sources import read_definitions
from gateway.workbench.evaluate_cases import mark, read_cases
from tests.fuzz.draw import CHARACTERS, KEYS
from tests.fuzz.scratch import saved
from tests.support import ROOT, echo, policy

YAML_PIECES = [
    *":-[]{},#'\"|>?!%@`~\t\n ",
    *("\n  ", ": ", "- ", "&a ", "*a", "<<: ", "<<: *a\n", "---\n", "...\n", "\r\n", "\r", "\x85"),
    *("!!str ", "%YAML 1.1\n", '"\\0"', '"\\ud800"', '"\\U99999999"', "1e999", "0x1", "007"),
    *("1_0", "1.500", "\ufeff", "\u00a0"),
]
YAML_SAMPLE = b"""\
a: &a {b: [1, 2.5, "x"], c: no}
d:
  <<: *a
  e: |
    text
  f:
    - 'g'
    - h: *a
"""
FIELDS = {
    "n": {"type": "number"},
    "i": {"type": "integer", "default": 1},
    "s": {"type": "string", "pattern": "^[a-z]*$"},
    "e": {"enum": ["a", "b"]},
    "l": {"type": "array", "items": {"$ref": "#/$defs/item"}, "uniqueItems": True},
    "o": {"anyOf": [{"type": "object", "properties": {"k": {}}}, {"type": "null"}]},
    "x": {},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": ["n"],
    "$defs": {"item": {"type": "integer"}},
}
CALL = {"n": 150, "i": 2, "s": "ab", "e": "a", "l": [1, 2], "o": {"k": 1}, "x": 3}
MEMORY = SimpleNamespace(now=lambda: 1.8e9, tainted=lambda: False)
SCHEMA_WORDS = """type properties required items prefixItems enum const default anyOf oneOf allOf
not if then else $ref $defs $schema $id $anchor pattern format minimum multipleOf uniqueItems
additionalProperties patternProperties dependentSchemas dependencies name input_schema description
function x k""".split()  # noqa: SIM905
SCHEMA_VALUES = [
    *("object", "array", "string", "integer", "null", "password", "#", "#/$defs/item", "#/x", "("),
    *("#/properties/l", "#/required", "#/required/0", "#/properties", "#/default", "(?=a)", "²"),
    *("http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"),
]
SETTINGS = policy(
    {
        "echo": {
            "effect": "irreversible",
            "scopes": ["pay"],
            "timeout": "5s",
            "schema": {"properties": {"n": {"minimum": 0}}},
            "rules": [{"id": "r", "allow": "args.n < 200", "reason": "Small."}],
            "spend": {"money": {"amount": "args.n", "actual": "result.n"}},
            "remember": [{"fact": "f", "key": "args.s", "max_age": "1h"}],
            "bind": {"x": "context.x"},
            "redact": ["s"],
            "errors": {"a.B": "transient"},
            "sandbox": {"read": ["data"], "network": ["a.test"], "env": ["A=b"], "memory": "1GB"},
        }
    },
    principals={"p": {"scopes": ["pay"]}},
    budgets={"money": {"limit": 500, "per": "day", "timezone": "UTC", "by": "context.x"}},
    limits={"argument_size": "1MiB", "argument_depth": 8},
    approval={"timeout": 60, "notify": {"webhook": "https://a.test/b"}},
    sources=[{"mcp": {"command": "a b", "sandbox": "none"}}, {"builtin": "files"}],
    tests=[{"call": "echo", "args": {}, "expect": "deny", "at": "2027-01-04T09:30:00"}],
)
SETTING_WORDS = [*SCHEMA_WORDS[:12], "deny", "ask", "steps", "sandbox", "write", "by", "[key]", ""]
SETTING_VALUES = [
    *("none", "read", "session", "args.n", "1", "9" * 20, "e999", "s", "GiB", "-", ".", ",", "~"),
    *("/", "*", "[", ":", "=", "٣", "²", "a" * 300, "\u00a0", "\n", "0001-01-01", "http://"),
]
TERMS = [
    *(f"args.{name}" for name in FIELDS),
    *("args.o.k", "args", "context.x", "session.id", "now", "null", "true", "1", "0", "2.5", "1u"),
    *("9223372036854775807", "1e308", "'a'", "''", "'1s'", "b'a'", "[]", "[1, 'a']", "{'a': 1}"),
]
FORMS = [
    *(f"(@ {sign} @)" for sign in ("+", "-", "*", "/", "%", "<", ">=", "==", "!=", "&&", "||")),
    *("(@ in @)", "!@", "-@", "(@ ? @ : @)", "@[@]", "[@]", "{@: @}", "@.k", "has(@.k)", "size(@)"),
    *(f"@.{name}(@)" for name in ("contains", "matches", "split", "indexOf", "join", "format")),
    *(f"{name}(@)" for name in ("int", "double", "string", "timestamp", "duration", "sum", "host")),
    *("@.replace(@, @)", "@.all(v, v == @)", "@.map(v, @)", "@.exists(v, v in @)", "@.sort()"),
    *("@.sortBy(v, @)", "@[?@].orValue(@)", "math.greatest(@, @)", "@.getHours(@)", "type(@)"),
]
RULE_PIECES = [*"()[]{}'\"\\.,?:!-@`#$ \n", "'''", "r'", "//", "\\u0000", "\\x", "0x", "é", "a{"]


def yaml_text(draw):
    """What is read is what PyYAML composes, however the file was saved."""
    value = {"k": draw.value(3, [*CHARACTERS, "<<", "1.000", "no"], [*KEYS, "no"])}
    written = json.dumps(value, ensure_ascii=False, indent=1).replace("\x7f", "\\x7f")
    written = written.replace("\u2028", "\\L").replace("\n", draw.pick(["\n", "\r\n", "\r"]))
    encoded = written.encode(draw.pick(["utf-8", "utf-8-sig", "utf-16"]))
    assert document.from_file(saved(encoded), "p").text == dump(value).decode()

    content = draw.retyped(YAML_SAMPLE, YAML_PIECES)
    try:
        data = document.from_file(saved(content), "p").data
    except PolicyError as error:
        _check_report(error)
        assert error.line is not None
        return
    nodes = list(yaml.compose_all(content, yaml.CBaseLoader))
    assert not nodes or any(_agrees(data, node) for node in nodes)


def _agrees(value, node):
    if isinstance(node, yaml.SequenceNode):
        return len(value) == len(node.value) and all(map(_agrees, value, node.value))
    if isinstance(node, yaml.MappingNode):
        members = _members(node)
        return value.keys() == members.keys() and all(_agrees(value[k], members[k]) for k in value)
    if isinstance(value, str) or node.style:
        return value == node.value
    if value is None or isinstance(value, bool):
        return node.value.lower() in {None: ("", "~", "null")}.get(value, [str(value).lower()])
    return value == type(value)(node.value)


def _members(mapping):
    members = {key.value: member for key, member in mapping.value}
    if merged := members.pop("<<", None):
        for base in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            members = _members(base) | members
    return members


def _check_report(error):
    for problem in error.problems:
        assert problem.message and str(problem).isprintable()


def built(settings, tool=None):
    """With no runtime, so that no source is imported or started."""
    text = document.from_mapping(settings)
    tools = {"echo": tool or echo(SCHEMA)}
    return build_policy(text, read_policy(text), tools, [], Protected({}, {}))


def _verdict(loaded, arguments):
    who = Identity("s", "s", "p", frozenset({"pay"}), {"x": 1})
    try:
        tool = evaluate.find_tool(loaded, who, "echo")
        sent = {name: value for name, value in arguments.items() if name not in tool.bind}
        frozen = evaluate.freeze(tool, sent, evaluate.bind(loaded, who, MEMORY, tool))
        asks, _, _ = evaluate.apply_rules(loaded, who, MEMORY, tool, frozen.json)
        return "ask" if asks else "allow"
    except evaluate.PolicyRefusal as error:
        assert wording.reason(error.refusal)
        return "broken" if error.refusal.is_policy_fault else error.refusal.status


def settings(draw):
    """A policy is refused with a report, or it decides, and in whatever order it was written."""
    data = draw.altered(SETTINGS, SETTING_VALUES, SETTING_WORDS)
    try:
        loaded = built(data)
    except PolicyError as error:
        _check_report(error)
        return
    reordered = built(json.loads(json.dumps(data, sort_keys=True)))
    assert _verdict(loaded, CALL) == _verdict(reordered, CALL)


def definitions(draw):
    """Any file of definitions is refused with a report, or gives tools that judge any call."""
    listed = draw.altered(
        [{"name": "echo", "input_schema": SCHEMA}], SCHEMA_VALUES, SCHEMA_WORDS, 3
    )
    try:
        tools = read_definitions(saved(dump(listed)))
    except (ValueError, TypeError):  # each becomes a PolicyError
        return
    entry = {"effect": "read", "rules": [{"deny": "has(args.n) && args.n == 1"}]}
    for tool in tools:
        try:
            loaded = built(policy({"echo": entry}), echo(tool.schema))
        except PolicyError as error:
            _check_report(error)
            continue
        assert _verdict(loaded, {"n": 1}) != "allow"
        _verdict(loaded, draw.altered(CALL))


def rules(draw):
    """`deny` and `require` are opposites, an error denies under both, and 150 is 150.0."""
    text = _expression(draw, 3)
    if draw.one_in(4):
        text = draw.retyped(text.encode(), RULE_PIECES).decode(errors="replace")
    entry = {"effect": "read", "rules": [{"deny": text}]}
    try:
        denying = built(policy({"echo": entry}))
    except PolicyError as error:
        _check_report(error)
        return
    requiring = built(policy({"echo": entry | {"rules": [{"require": text}]}}))
    for arguments in (CALL, CALL | {"x": draw.value(), "o": None}, {"n": 0}):
        verdicts = {_verdict(denying, arguments), _verdict(requiring, arguments)}
        assert verdicts in ({"allow", "denied"}, {"broken"})
    if not any(word in text for word in ("type", "format")):  # these ask how it was written
        assert _verdict(denying, CALL) == _verdict(denying, CALL | {"n": 150.0})


def _expression(draw, depth):
    if not depth or draw.one_in(3):
        return draw.pick(TERMS)
    first, *rest = draw.pick(FORMS).split("@")
    return first + "".join(_expression(draw, depth - 1) + part for part in rest)


@functools.cache
def _questions():
    data = yaml.safe_load((ROOT / "policies/questions/weather.yaml").read_bytes())
    data["questions"][2:] = [{"ask": "?", "never": "echo", "results": {"echo": 1}}]
    for question in data["questions"][:2]:
        question["calls"] = [{"tool": "echo", "args": {"n": 1}}, "echo"]
    return data, built(policy({"echo": {"effect": "read"}}))


def questions(draw):
    """A file of questions is refused with a report, or an answer in its own words is right."""
    data, loaded = _questions()
    words = ["ask", "calls", "answer", "never", "tool", "args", "as", "questions", "x"]
    content = dump(draw.altered(data, [*CHARACTERS, "echo", "17", "1,000"], words))
    with contextlib.suppress(GatewayError):
        for question in read_cases(saved(content), [loaded]).questions:
            answer = " ; ".join(wordings[0] for wordings in question.answer)
            failure = mark(question, [], answer)
            assert failure is None or failure[0] == "no call"
