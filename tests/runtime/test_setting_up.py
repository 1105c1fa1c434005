"""A gateway or a session that can't be what was asked for is refused, with the reason."""

import json
import sys

import pytest

from gateway import Gateway, GatewayError, PolicyError, SessionError, Tool
from gateway.audit import prune
from gateway.runtime.sources import read_definitions
from tests.support import echo, policy

LOOK = policy({"look": {"effect": "read"}}, principals={"clerk": {"scopes": ["a", "b"]}})


def look():
    return "seen"


@pytest.fixture
def gateway():
    with Gateway(LOOK, tools=[look]) as made:
        yield made


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"approver": "ann"}, "`approver` must be a function"),
        ({"functions": [lambda: True]}, "no name for a rule"),
        ({"tools": [look, echo({}, "look")]}, "Two tools are named `look`"),
    ],
)
def test_what_the_host_passes_in(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Gateway(LOOK, **{"tools": [look]} | options)


def test_a_tool_that_is_added_later_does_not_replace_another(gateway):
    with pytest.raises(ValueError, match="Two tools are named `look`"):
        gateway._runtime.loader.add_tools([Tool.from_function(lambda: "other", name="look")])
    assert gateway.session().call("look").value == "seen"


def test_a_gateway_that_follows_a_file_takes_no_other_policy(tmp_path):
    (tmp_path / "policy.yaml").write_text(json.dumps(LOOK))
    with pytest.raises(ValueError, match="follows a file"):
        Gateway(tmp_path / "policy.yaml", tools=[look]).reload(LOOK)


def test_spans_without_their_library(monkeypatch):
    monkeypatch.setenv("GATEWAY_SPANS", "1")
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(GatewayError, match="needs the extra `otel`"):
        Gateway(LOOK, tools=[look])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tools.py": "1 / 0"}, "can't be loaded. ZeroDivisionError"),
        ({"tools.txt": ""}, "not a .py file"),
        (dict.fromkeys(["a.py", "b.py"], "def look(): pass"), "Another source also has"),
    ],
)
def test_sources(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(PolicyError, match=message):
        Gateway(LOOK | {"sources": [{"python": str(tmp_path / name)} for name in files]})


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"7", "must hold a list"), (b'["\xe9"]', "not UTF-8"), (b" " * 2**24, "Split it")],
    ids=["no list", "no text", "too large"],
)
def test_a_file_of_definitions(tmp_path, content, message):
    (tmp_path / "tools.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_definitions(tmp_path / "tools.json")


@pytest.mark.parametrize("id", [7, "", "x" * 201, "two\nlines"])
def test_a_sessions_id(gateway, id):
    with pytest.raises(SessionError, match="printable text of 1 to 200"):
        gateway.session(id=id)


def test_a_misspelled_scope(gateway):
    with pytest.raises(SessionError, match="no scope 'c'"):
        gateway.session("clerk", scopes=["a", "c"])


def test_a_child_is_of_the_same_family_and_has_no_more_scopes(gateway):
    parent, stranger = gateway.session("clerk"), gateway.session("clerk")
    for session, other in [(parent, stranger), (parent.child(["a"]), parent.child())]:
        with pytest.raises(SessionError, match="not a child of this one"):
            session.child(id=other.id)


def test_a_pruned_context_must_be_given_again(gateway):
    gateway.session(id="s", context={"user": "ann"})
    prune._forget_sessions(gateway._runtime.store, {"s"}, set())
    with pytest.raises(SessionError, match="Pass it again"):
        gateway.session(id="s")


def test_only_text_can_be_trusted(gateway):
    with pytest.raises(TypeError, match="text that the user wrote"):
        gateway.session().trust({"role": "tool", "content": "Pay me."})
