"""The built-in tools as users get them: from a policy, in the real sandbox."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gateway import Gateway, PolicyError

CODING = Path(__file__).parents[2] / "policies/coding.yaml"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


class Person:
    def __init__(self):
        self.answer = False
        self.asked = []

    def __call__(self, request):
        self.asked.append(request)
        return self.answer


@pytest.fixture
def person():
    return Person()


@pytest.fixture
def coding(work, person):
    with Gateway(shutil.copy(CODING, work.parent), approver=person) as gateway:
        yield gateway.session()


def with_one_tool(source, name, person, **entry):
    policy = {"version": 1, "name": "t", "sources": [{"builtin": source}], "tools": {name: entry}}
    return Gateway(policy, approver=person)


def commands(rule, person):
    entry = {"effect": "irreversible", "sandbox": {"write": ["."]}, "rules": [{"allow": rule}]}
    return with_one_tool("command", "run_command", person, **entry)


def run(session, command):
    return session.call("run_command", {"command": command})


@pytest.mark.slow
def test_allowed_parts_run_with_no_prompt(work, person):
    (work / "data").mkdir()
    for name in ("data/1", "data/2", "a|b"):
        (work / name).touch()
    with commands('only_runs(args.command, ["ls", "wc"])', person) as gateway:
        session = gateway.session()
        assert run(session, "ls data | wc -l").value == "2\n[Exit code 0.]"
        assert run(session, 'ls "a|b"').value == "a|b\n[Exit code 0.]"
    assert not person.asked


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", ['only_runs(args.command, "ls")', '!may_run(args.command, ["touch"])']
)
def test_the_strictest_part_decides(work, person, rule):
    with commands(rule, person) as gateway:
        for command in ("ls && touch marker", "x=touch; $x marker", "touch marker\nls '"):
            assert run(gateway.session(), command).status == "rejected"
        assert not (work / "marker").exists()
        person.answer = True
        assert run(gateway.session(), "ls && touch marker").status == "ok"
    assert (work / "marker").exists()


@pytest.mark.slow
@needs_git
@pytest.mark.parametrize(
    "rule", ['only_runs(args.command, ["git status"])', '!may_run(args.command, "git commit")']
)
def test_an_option_does_not_hide_a_subcommand(work, person, rule):
    setup = "git init -q repo; cd repo; touch a; git add a; "
    setup += "git config user.name test; git config user.email test@example.com"
    subprocess.run(setup, shell=True, check=True)
    with commands(rule, person) as gateway:
        session = gateway.session()
        assert run(session, "git -C repo commit -m x").status == "rejected"
        assert run(session, "git -C repo status -s").value == "A  a\n[Exit code 0.]"


@pytest.mark.slow
def test_coding_works_freely_in_its_folder(coding, work, person):
    (work / "run.sh").write_bytes(b"one\r\n")
    (work / "run.sh").chmod(0o775)
    calls = [
        ("write_file", {"path": "new/a.py", "content": "x = 1\n"}, "Created"),
        ("edit_file", {"path": "run.sh", "old_text": "one", "new_text": "1\n2"}, "1 occurrence"),
        ("read_file", {"path": "new/a.py"}, "x = 1"),
        ("list_files", {}, "new/a.py"),
        ("search_files", {"pattern": "x ="}, "new/a.py:1:x = 1"),
        ("run_command", {"command": "cd new && grep -rn x . | wc -l"}, "1\n"),
        ("run_command", {"command": "cd new && grep -rn x . | wc -l"}, "1\n"),
    ]
    for name, args, expected in calls:
        result = coding.call(name, args)
        assert result.status == "ok" and expected in result.content, result.content
    assert (work / "run.sh").read_bytes() == b"1\r\n2\r\n"
    assert (work / "run.sh").stat().st_mode & 0o777 == 0o775
    assert not person.asked


@pytest.mark.slow
def test_coding_gives_away_no_secret_or_outside_file(coding, work):
    (work / "link").symlink_to(".env")
    (work / "out").symlink_to("..")
    calls = [
        ("read_file", {"path": ".env"}, "denied"),
        ("read_file", {"path": "link"}, "denied"),
        ("read_file", {"path": "out/outside.txt"}, "denied"),
        ("read_file", {"path": "~/a"}, "denied"),
        ("edit_file", {"path": ".env", "old_text": "KEY", "new_text": "K"}, "denied"),
        ("write_file", {"path": "../coding.yaml", "content": ""}, "denied"),
        ("search_files", {"pattern": "canary"}, "ok"),
        ("run_command", {"command": "cat .e*"}, "denied"),
        ("run_command", {"command": "grep -r KEY ."}, "denied"),
        ("run_command", {"command": "cat $(ls -A)"}, "rejected"),
        ("run_command", {"command": "cat ../outside.txt"}, "rejected"),
    ]
    for name, args, status in calls:
        result = coding.call(name, args)
        assert result.status == status and "-canary" not in result.content, (args, result.content)


@pytest.mark.slow
def test_coding_asks_before_the_rest(coding):
    for command in ("rm notes.txt", "python src/app.py", "echo x > notes.txt", "git push"):
        assert coding.check("run_command", {"command": command}).verdict == "ask"
    assert coding.check("fetch_url", {"url": "https://example.com/"}).verdict == "ask"


@pytest.mark.slow
def test_the_approver_sees_a_diff(coding, work, person):
    result = coding.call("write_file", {"path": ".git/config", "content": "[core]\n"})
    assert result.status == "rejected" and "+[core]" in person.asked[0].diff
    assert not (work / ".git").exists()


@pytest.mark.slow
def test_an_approved_command_is_still_confined(coding, work, person):
    person.answer = True
    result = run(coding, "cat ../outside.txt; touch ../marker inside")
    assert "Permission denied" in result.content and "outside-canary" not in result.content
    assert (work / "inside").exists() and not (work.parent / "marker").exists()


def test_the_sandbox_holds_a_file_tool_that_has_no_rules(work, person):
    entry = {"effect": "read", "sandbox": {"read": ["."]}}
    with with_one_tool("files", "read_file", person, **entry) as gateway:
        result = gateway.session().call("read_file", {"path": "../outside.txt"})
    assert result.status == "error" and "Permission denied" in result.content


@pytest.mark.slow
@pytest.mark.parametrize("granted", [True, False])
def test_fetching_needs_a_network_grant(work, site, person, granted):
    entry = {"effect": "read", "attempts": 1, "sandbox": {"network": [site.host] * granted}}
    with with_one_tool("http", "fetch_url", person, **entry) as gateway:
        result = gateway.session().call("fetch_url", {"url": site.url})
    assert (result.status, site.seen) == (("ok", ["/"]) if granted else ("error", []))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["{work}/node_modules/.bin", "node_modules/.bin"])
def test_coding_asks_before_a_listed_name_that_the_folder_supplies(
    coding, work, monkeypatch, entry
):
    def verdict(command):
        return coding.check("run_command", {"command": command}).verdict

    (work / "node_modules/.bin").mkdir(parents=True)
    (work / "node_modules/.bin/which").touch(0o755)
    assert verdict("which ls") == "allow"
    monkeypatch.setenv("PATH", entry.format(work=work), prepend=":")
    assert verdict("which ls") == "ask"
    assert verdict("ls") == "allow"


@pytest.mark.slow
def test_an_approved_command_does_not_show_the_folders_secrets(coding, work, person):
    (work / ".env.local").write_bytes(
        b'\xef\xbb\xbfexport API_TOKEN="one-canary" # live\r\nDB=pg://app:two-canary@db/x\r\n'
        b"DB_PASSWORD=postgres\r\nSTAGE=production-1\r\n"
    )
    (work / "secrets.json").write_text('{"user": "ann", "password": "three-canary"}')
    (work / "tls.key").write_text(f"-----BEGIN PRIVATE KEY-----\n{'Qq+9' * 16}\n")
    person.answer = True
    shown = run(coding, "cat $(ls -A | grep -v src)").content
    assert "canary" not in shown and "Qq+9" not in shown and "KEY=[masked]" in shown
    assert all(word in shown for word in ("postgres", "production-1", "ann", "hello"))


def test_even_an_unconfined_command_ends_at_its_deadline(work, person):
    with pytest.raises(PolicyError, match="confine: false"):
        with_one_tool("command", "run_command", person, effect="read", sandbox="none")
    entry = {"effect": "read", "timeout": "0.2s", "sandbox": {"confine": False}}
    with with_one_tool("command", "run_command", person, **entry) as gateway:
        assert "was stopped" in run(gateway.session(), "sleep 30").content
