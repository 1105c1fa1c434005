"""policies/claude-code.yaml, kept inside the project as users will keep it."""

import shutil

import pytest

from tests.hook.stage import verdict
from tests.support import ROOT


def write(path):
    return "Write", {"file_path": path, "content": ""}


def bash(command):
    return "Bash", {"command": command}


CASES = {
    "pass": [
        ("Read", {"file_path": "src/app.py"}),
        ("Read", {"file_path": "policy.yaml"}),
        ("Glob", {"pattern": "**/*.py"}),
        ("Grep", {"pattern": "x", "path": "src"}),
        ("Grep", {"pattern": "x", "glob": "*.py"}),
        ("Edit", {"file_path": "src/app.py", "old_string": "a", "new_string": "b"}),
        ("NotebookEdit", {"notebook_path": "a.ipynb", "new_source": ""}),
        ("TaskCreate", {"subject": "Plan"}),
        write("src/new.py"),
        bash("ls src | wc -l"),
        bash("cat policy.yaml"),
        bash("nl policy.yaml | tr a b"),
        ("Agent", {"prompt": "Help."}),
    ],
    "ask": [
        bash("cp src/app.py ."),
        ("Read", {"file_path": "{home}/notes.txt"}),
        ("Glob", {"pattern": "../*"}),
        ("Glob", {"pattern": "/etc/*"}),
        ("Grep", {"pattern": "x"}),
        ("Grep", {"pattern": "x", "glob": "*.env"}),
        ("Grep", {"pattern": "x", "path": "src' 'src"}),
        ("WebFetch", {"url": "https://example.com", "prompt": "Read it."}),
        ("Monitor", {"command": "ls"}),
        write("../elsewhere.txt"),
        write(".git/hooks/pre-commit"),
        write(".mcp.json"),
        write("src/HEAD"),
        write(".bashrc"),
        write(".gitconfig"),
        write(".claude/scheduled_tasks.json"),
        ("Agent", {"prompt": "Help.", "isolation": "remote"}),
        ("Glob", {"pattern": "*", "path": " {home}"}),
        ("Grep", {"pattern": "x", "path": "\ufeff{home}"}),
        ("NotebookEdit", {"notebook_path": "\n{home}/a.ipynb"}),
        bash("pytest"),
        bash("rm src/app.py"),
        bash("ls && touch marker"),
        bash("mkdir build"),
    ],
    "deny": [
        bash("cp src/policy.yaml ."),
        bash("cp -r src/. ."),
        ("Read", {"file_path": ".env"}),
        ("Read", {"file_path": "{store}"}),
        ("Grep", {"pattern": "x", "path": ".env"}),
        ("Edit", {"file_path": "policy.yaml", "old_string": "a", "new_string": "b"}),
        ("mcp__github__create_issue", {}),
        ("Grep", {"pattern": "x", "path": ".env "}),
        write("policy.yaml"),
        write("policy.yaml\u2003"),
        write("link"),
        write("{store}-wal"),
        write(".claude/settings.json"),
        write(".claude/settings.local.json"),
        write("src/.claude/settings.json"),
        write("{home}/.claude/settings.json"),
        write("{root}/gateway/adapters/hook/client.py"),
        bash("cat .env"),
        bash("cat {store}"),
        bash("rm policy.yaml"),
        bash("cd src && echo > ../policy.yaml"),
        bash("rm -rf .claude"),
        bash("sed -i s/deny/ask/ {project}/policy.yaml"),
        bash("sed -i d .claude/settings.local.json"),
        bash("gateway approvals approve 123456"),
        bash("gateway mcp accept servers.yaml"),
        bash("gateway tokens create me --role approver"),
        bash("gateway audit prune --before 1s"),
        bash("gateway hook uninstall"),
    ],
}


@pytest.mark.parametrize("expected", CASES)
def test_verdicts(stage, store_path, expected):
    project = stage.project
    stage.policy = shutil.copy(ROOT / "policies/claude-code.yaml", project / "policy.yaml")
    for name in ("src/app.py", ".env", ".claude/settings.local.json"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    (project / "link").symlink_to("policy.yaml")
    places = {"home": stage.home, "store": store_path, "project": project, "root": ROOT}
    wrong = []
    for tool, args in CASES[expected]:
        response = stage.send(stage.pre(tool, {k: v.format(**places) for k, v in args.items()}))
        if verdict(response) != expected or "could not be checked" in response.stderr:
            wrong.append((tool, args, response))
        assert "until this is fixed" not in response.stderr
    assert wrong == []
