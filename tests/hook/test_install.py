"""Merging the hook into settings."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Answer, GatewayError
from gateway.adapters.hook import settings as editing
from tests.hook.stage import answering, verdict
from tests.support import logged_calls, records

COMMAND = editing.hook_command(["/a b/it's.yaml"])
THEIRS = {
    "env": {"GREETING": "héllo 世界"},
    "hooks": {
        "PreToolUse": [{"matcher": "Bash", "hooks": [{"type": "command", "command": "lint"}]}],
        "Notification": [],
    },
    "permissions": {"deny": ["Read(.env)"]},
}


def test_the_rest_stays_and_a_second_install_replaces_the_first(tmp_path):
    path = tmp_path / "settings.json"
    before = json.dumps(THEIRS, indent="\t", ensure_ascii=False) + "\n"
    path.write_text(before)
    editing.install(path, editing.hook_command(["old.yaml"]))
    editing.install(path, COMMAND)
    theirs, ours = json.loads(path.read_text())["hooks"]["PreToolUse"]
    assert theirs == THEIRS["hooks"]["PreToolUse"][0]
    assert "matcher" not in ours
    assert ours["hooks"][0]["onFailure"] == "block"
    assert "old.yaml" not in path.read_text()
    assert editing.uninstall(path)
    assert path.read_text() == before
    assert not editing.uninstall(path)


def test_a_link_its_mode_and_its_line_ends_are_kept(tmp_path):
    target, link = tmp_path / "dotfiles.json", tmp_path / "settings.json"
    target.write_bytes(b'\xef\xbb\xbf{\r\n    "model": "opus"\r\n}\r\n')
    target.chmod(0o600)
    link.symlink_to(target)
    editing.install(link, COMMAND)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert target.read_bytes().startswith(b'{\r\n    "model": "opus",\r\n    "hooks"')
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "content",
    [
        b'{"a": 1,}',
        b'{"a": 1} // note',
        b'{"a": 1, "a": 2}',
        b"[]",
        b'{"hooks": []}',
        b'{"hooks": {"Stop": [{"command": "x"}]}}',
        b'{"disableAllHooks": true}',
        b'{"env": {"CLAUDE_CODE_SIMPLE": "1"}}',
        b'{"a": "\xe9"}',
    ],
)
def test_settings_that_are_not_understood_are_left_alone(tmp_path, content):
    path = tmp_path / "settings.json"
    path.write_bytes(content)
    with pytest.raises(GatewayError, match=r"settings\.json"):
        editing.install(path, COMMAND)
    assert path.read_bytes() == content


def test_install_then_uninstall_changes_no_value(tmp_path):
    words = st.text(st.characters(exclude_categories=("Cs", "Cc")), max_size=6)
    values = words | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.lists(words)

    @settings(max_examples=25)
    @given(st.dictionaries(words.filter(lambda key: key != "hooks"), values, max_size=4))
    def check(theirs):
        path = tmp_path / "settings.json"
        path.write_text(json.dumps(theirs))
        editing.install(path, COMMAND)
        editing.uninstall(path)
        assert json.loads(path.read_text()) == theirs

    check()


def test_a_gateway_that_is_gone_blocks_even_without_on_failure(tmp_path):
    path = tmp_path / "settings.json"
    editing.install(path, f"{tmp_path}/gateway hook claude-code policy.yaml")
    (gate,) = json.loads(path.read_text())["hooks"]["PreToolUse"][0]["hooks"]
    assert subprocess.run(["sh", "-c", gate["command"]], capture_output=True).returncode == 2


def test_a_report_that_fails_never_holds_up_the_user(tmp_path):
    path = tmp_path / "settings.json"
    editing.install(path, "sh -c 'exit 2'")
    (report,) = json.loads(path.read_text())["hooks"]["Stop"][0]["hooks"]
    assert subprocess.run(["sh", "-c", report["command"]]).returncode == 1


@pytest.mark.slow
def test_the_command_checks_the_policy_first_and_pins_the_store(stage, store_path):
    path = stage.home / ".claude/settings.json"
    stage.write_policy({"Bash": {"effect": "write", "timeout": 5}})
    refused = stage.gateway("hook", "install", stage.policy, "--user")
    assert (refused.returncode, path.exists()) == (2, False)
    assert "`timeout` can't be enforced" in refused.stderr
    stage.write_policy({"Bash": {"effect": "write"}})
    assert stage.gateway("hook", "install", "../policy.yaml", "--user").returncode == 0
    assert f"claude-code {stage.policy} --store {store_path.resolve()}" in path.read_text()
    assert stage.gateway("hook", "uninstall", "--user").returncode == 0
    assert json.loads(path.read_text()) == {}


@pytest.mark.slow
def test_the_installed_hook_acts_for_its_user_and_tenant(stage):
    rules = [{"require": 'session.tenant == "acme"'}]
    budgets = {"runs": {"limit": 1, "per": "day", "by": "session.user"}}
    entry = {"effect": "write", "rules": rules, "spend": {"runs": 1}}
    stage.write_policy({"Bash": entry}, budgets=budgets)
    codes = []
    for user, tenant in [("ann", "acme"), ("bob", "acme"), ("ann", "acme"), ("eve", "other")]:
        options = ("--end-user", user, "--tenant", tenant)
        assert stage.gateway("hook", "install", stage.policy, *options).returncode == 0
        settings = json.loads((stage.project / ".claude/settings.local.json").read_text())
        command = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
        event = stage.pre("Bash", {"command": f"ls {len(codes)}"}, session_id=user)
        done = subprocess.run(["sh", "-c", command], input=json.dumps(event), text=True)
        codes.append(done.returncode)
    assert codes == [0, 0, 2, 2]
    assert [record["user"] for record in records("decision")] == ["ann", "bob", "ann", "eve"]


@pytest.mark.parametrize("folder", ["home", "project"])
def test_a_person_answers_where_another_hook_could_answer_the_prompt(stage, folder):
    stage.write_policy({"Bash": {"effect": "irreversible"}})
    assert stage.play("Bash", {"command": "ls"}) == "ask"
    path = getattr(stage, folder) / ".claude/settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"hooks": {"PermissionRequest": THEIRS["hooks"]["PreToolUse"]}}))
    answering(Answer(True, by="ann"))
    assert verdict(stage.send(stage.pre("Bash", {"command": "pwd"}))) == "allow"
    assert logged_calls()[1]["approver"] == "ann"
