import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.sandbox import containment
from tests.sandbox.kit import NOBODY
from tests.support import ROOT

# A kernel may have these switched off, and then even the control can't do them.
OPTIONAL = {"multipath tcp", "tcp fast open", "xattr"}
USERS = ["root", "unprivileged"] if os.getuid() == 0 else ["unprivileged"]


def copy_tree(source, target, *ignored):
    def link_or_copy(old, new):
        try:
            os.link(old, new)
        except OSError:
            shutil.copy2(old, new)

    ignore = shutil.ignore_patterns(*ignored)
    shutil.copytree(source, target, symlinks=True, ignore=ignore, copy_function=link_or_copy)


def is_open_to_all(path):
    return all(folder.stat().st_mode & 0o001 for folder in (path, *path.parents))


@pytest.fixture(scope="module")
def as_nobody():
    """Python and the code, where another user can reach them: root's may lie under /root."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        python, base = Path(os.path.realpath(sys.executable)), Path(sys.base_prefix).resolve()
        packages = Path(sysconfig.get_paths()["purelib"])
        env = {"PATH": os.defpath, "HOME": name}
        if not is_open_to_all(python):
            copy_tree(base, folder / "python", "site-packages", "test", "include", "share")
            python = folder / "python" / python.relative_to(base)
            env["LD_LIBRARY_PATH"] = str(folder / "python/lib")
        if not is_open_to_all(packages):
            copy_tree(packages, folder / "site-packages")
            packages = folder / "site-packages"
        shutil.copytree(ROOT / "gateway", folder / "code/gateway")
        shutil.copy(containment.__file__, folder / "code")
        env["PYTHONPATH"] = str(packages)
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": env, "cwd": name}
        yield [python, folder / "code/containment.py"], user


@pytest.mark.slow
@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"landlock_abi": 4, "no_namespaces": True}, {"no_namespaces": True, "broker": False}],
    ids=["this kernel", "ABI 4 without namespaces", "no broker or namespaces"],
)
def test_nothing_gets_out(user, options, request):
    command, how = [sys.executable, containment.__file__], {}
    if user == "unprivileged" and os.getuid() == 0:
        command, how = request.getfixturevalue("as_nobody")
    done = subprocess.run([*command, json.dumps(options)], capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)

    def got_through(where):
        assert report[where].keys() > containment.ATTEMPTS.keys()
        return {name for name, worked in report[where].items() if worked}

    assert (report["uid"] == 0) == (user == "root")
    assert report["control"].keys() - got_through("control") <= OPTIONAL
    assert got_through("confined") == set()
    assert got_through("at import") <= set(containment.NOT_AT_IMPORT)
    assert report["canary"] == "canary"
