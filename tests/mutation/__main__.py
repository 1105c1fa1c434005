"""Turn off each check in a copy of the last commit, and list those that no test notices."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.mutation import checks

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
LAST_RUN = ROOT / ".pytest_cache" / "mutation.json"
# With a check off, calls run that should not. So list only tests whose tools do no harm.
TESTS = [
    "tests/core",
    "tests/runtime",
    "tests/policy",
    "tests/store",
    "tests/approval/test_quorum.py",
    "tests/audit/test_secrets.py",
    "tests/adapters/test_meter.py",
]
# These go by weight of numbers: they take long, and notice a missing check only by luck.
STRESS = ["test_races", "race_for_one_budget", "fault_run", "ctrl_c_at_any_moment"]


def main():
    options = _options()
    last = json.loads(LAST_RUN.read_text()) if LAST_RUN.exists() else {}
    with tempfile.TemporaryDirectory(prefix="gateway-mutation-") as scratch:
        copy = _copy_of_last_commit(Path(scratch))
        found, stale = checks.find(copy / "gateway")
        chosen = [
            check
            for check in found
            if options.only in check.name and not (options.again and last.get(check.name))
        ]
        if options.list:
            print(*chosen, sep="\n")
            return 0
        checks.install(chosen)
        shutil.copy(HERE / "switch.py", copy / "gateway/base")
        plan = [(n, c.name, last.get(c.name)) for n, c in enumerate(chosen)]
        failing, verdicts = _try(copy, plan, options)
    LAST_RUN.parent.mkdir(exist_ok=True)
    LAST_RUN.write_text(json.dumps(last | verdicts))
    unnoticed = [check for check in chosen if not verdicts[check.name]]
    _section("Tests that do not pass with every check on, and so were not used", failing)
    _section("Names in tests/mutation/named.py that do not exist", stale)
    _section("Checks that no test noticed", unnoticed)
    kinds = Counter(check.kind for check in chosen).most_common()
    print(f"\n{len(chosen)} checks:", ", ".join(f"{count} {kind}" for kind, count in kinds))
    print(f"{len(unnoticed)} unnoticed")
    return 1 if unnoticed or stale or not chosen else 0


def _options():
    parser = argparse.ArgumentParser("python -m tests.mutation", description=__doc__)
    add = parser.add_argument
    add("tests", nargs="*", default=TESTS, help="the tests to use")
    add("--only", default="", metavar="TEXT", help="only the checks with this in their names")
    add("--again", action="store_true", help="only the checks that no run has noticed")
    add("--seconds", type=float, default=math.inf, help="give up on a check after this long")
    add("--quick", action="store_true", help="use no slow test, and so no PostgreSQL")
    add("--list", action="store_true", help="print the checks, and run nothing")
    add("--verbose", action="store_true", help="say which test notices each check")
    return parser.parse_args()


def _copy_of_last_commit(scratch):
    scratch.chmod(0o755)
    archive, copy = scratch / "commit.tar", scratch.resolve() / "copy"
    subprocess.run(["git", "archive", "--output", archive, "HEAD"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, copy, filter="data")
    shutil.copytree(HERE, copy / "tests/mutation", dirs_exist_ok=True)
    return copy


def _try(copy, plan, options):
    settings = {"checks": plan, "seconds": options.seconds, "verbose": options.verbose}
    (copy / "plan.json").write_text(json.dumps(settings))
    # On the path of every interpreter that a test starts, ahead of any installed gateway.
    environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": ""}
    command = ["nice", sys.executable, "-m", "pytest", "-p", "tests.mutation.trials", "-qq"]
    command += ["--tb=line", f"--basetemp={copy.parent / 'tests'}", *options.tests]
    command += ["-k", f"not ({' or '.join(STRESS)})", "-m", "not slow" if options.quick else ""]
    subprocess.run(command, cwd=copy, env=environment, stdin=subprocess.DEVNULL)
    if not (copy / "verdicts.json").exists():
        sys.exit("The tests could not be run. See above.")
    return json.loads((copy / "verdicts.json").read_text()).values()


def _section(title, lines):
    if lines:
        print(f"\n{title}:", *lines, sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())
