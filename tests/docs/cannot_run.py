"""The only commands in the manual that the tests don't run. Each is checked as far as it can be."""

import re
import shlex
import subprocess
import tomllib

from tests.docs.pages import examples
from tests.support import ROOT


def _target_exists(words):
    target = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert target.returncode == 0, target.stderr


def _extras_exist(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"]), extras
    for word in words:
        assert not word.startswith(project["name"]) or " @ " in word, "It is on no package index."


def _script_exists(words):
    script = next(word for word in words if word.endswith(".py"))
    source = (ROOT / script).read_text(encoding="utf-8")
    assert all(f'"{word}"' in source for word in words if word.startswith("--"))


def _is_run_with_the_real_server(words):
    recipe = [one.text for one in examples("docs/mcp.md")[:3]]
    assert shlex.join(words) in recipe, "tests/mcp/test_reference_servers.py runs only that block."


CANNOT_RUN = [
    (r"gateway mcp install .* npx ", "tests/mcp runs it, slowly.", _is_run_with_the_real_server),
    (r"make (demo|test|lint|bench|lock)\b", "It installs packages.", _target_exists),
    (r"pip install ", "It needs the network. tests/install_check.py does the same.", _extras_exist),
    (r"python benchmarks/", "It takes minutes, or data that is not ours.", _script_exists),
]


def is_excused(command):
    for pattern, _reason, check in CANNOT_RUN:
        if re.match(pattern, command):
            check(shlex.split(command, comments=True))
            return True
    return False
