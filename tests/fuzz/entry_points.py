"""Hands an input to the gateway as a user would, and returns what the gateway says."""

import json
from pathlib import Path

from gateway import Gateway, PolicyError
from tests.support import echo, session_for


def call(tool, arguments, entry=None):
    session = session_for(tool, entry)
    result = session.call(getattr(tool, "name", None) or tool.__name__, arguments)
    return f"{result.status}: {result.content[:2000]}"


def send(schema, x, rule=None, **more):
    """`x` is the argument that `schema` describes."""
    tool = echo({"type": "object", "properties": {"x": schema, **dict.fromkeys(more, True)}})
    return call(tool, {"x": x, **more}, {"rules": [{"deny": rule}]} if rule else None)


def load(text, tools=()):
    Path("policy.yaml").write_text(f"version: 1\nname: a\ndefaults: {{sandbox: none}}\n{text}")
    try:
        Gateway("policy.yaml", tools=tools).close()
    except PolicyError as error:
        return "\n".join(str(problem)[-400:] for problem in error.problems)
    return "loads"


def load_rule(text):
    return load(f"tools:\n  a:\n    effect: read\n    rules: [{{deny: {json.dumps(text)}}}]")


def list_of(items):
    return {"type": "array", "items": items}


def nested(levels, wrap, value):
    for _ in range(levels):
        value = wrap(value)
    return value
