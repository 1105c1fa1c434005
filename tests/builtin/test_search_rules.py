"""A search of a folder shows no file that the policy keeps from being read."""

import pytest

from gateway import Gateway

VAULT = 'named(args.path, "*.vault")'


@pytest.fixture(autouse=True)
def files(work):
    (work / "hr").mkdir()
    for name in ("a.txt", "b.vault", "hr/c.txt"):
        (work / name).write_text("canary\n")


def guarded(read=(), search=(), sandbox="none"):
    tools = {
        "read_file": {"effect": "read", "rules": list(read)},
        "search_files": {"effect": "read", "rules": list(search)},
    }
    policy = {"version": 1, "name": "t", "sources": [{"builtin": "files"}], "tools": tools}
    return policy | {"defaults": {"sandbox": sandbox}}


def found(gateway, path="."):
    result = gateway.session().call("search_files", {"pattern": "canary", "path": path})
    return [line.split(":")[0] for line in result.content.splitlines() if ":1:canary" in line]


@pytest.mark.parametrize("tool", ["read", "search"])
@pytest.mark.parametrize(
    ("rule", "shown"),
    [
        ({"deny": VAULT}, ["a.txt", "hr/c.txt"]),
        ({"ask": f'{VAULT} || inside(args.path, ["hr"])'}, ["a.txt"]),
        ({"require": f'inside(args.path, ".") && !{VAULT}'}, ["a.txt", "hr/c.txt"]),
        ({"deny": 'inside(args.path, "hr") && named(args.path, "*.txt")'}, ["a.txt", "b.vault"]),
        ({"deny": '!inside(args.path, ".") || session.tainted'}, ["a.txt", "b.vault", "hr/c.txt"]),
    ],
)
def test_rules_on_paths_hold_for_each_file(tool, rule, shown):
    with Gateway(guarded(**{tool: [rule]})) as gateway:
        assert found(gateway) == shown


def test_a_search_that_a_person_approved_shows_what_they_were_asked_about():
    rules = [{"ask": 'inside(args.path, "hr")'}]
    with Gateway(guarded(rules, rules), approver=lambda request: True) as gateway:
        assert (found(gateway), found(gateway, "hr")) == (["a.txt", "b.vault"], ["hr/c.txt"])


@pytest.mark.slow
def test_a_reload_reaches_the_confined_search():
    with Gateway(guarded(sandbox={"read": ["."]})) as gateway:
        assert found(gateway, "b.vault") == ["b.vault"]
        gateway.reload(guarded([{"deny": VAULT}], sandbox={"read": ["."]}))
        assert (found(gateway), found(gateway, "b.vault")) == (["a.txt", "hr/c.txt"], [])
