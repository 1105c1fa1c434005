"""The runner finds what it should, and turns off only what it is told to."""

import runpy
import shutil

import pytest

import gateway.base
from tests.mutation import checks, switch
from tests.support import ROOT

SOURCE = '''"""Who may enter."""
from __future__ import annotations

def enter(age, ticket):
    if age < 18 or not ticket:
        raise ValueError("entry")
    writes = ["count", "stamp"]
    writes.append("record")
    return writes
'''


def test_each_clause_and_write_is_a_check_of_its_own(tmp_path, monkeypatch):
    file = tmp_path / "core" / "entry.py"
    file.parent.mkdir()
    file.write_text(SOURCE)
    found, missing = checks.find(tmp_path)
    checks.install(found)
    monkeypatch.setattr(gateway.base, "switch", switch, raising=False)
    enter = runpy.run_path(file)["enter"]

    def behaviour(off):
        monkeypatch.setattr(switch, "off", off)
        seen = set()
        for name, visitor in {"adult": (18, 1), "child": (9, 1), "no ticket": (30, 0)}.items():
            try:
                seen |= {name, *enter(*visitor)}
            except ValueError:
                continue
        return seen

    usual = behaviour(-1)
    assert usual == {"adult", "count", "stamp", "record"}
    assert sorted(", ".join(sorted(behaviour(n) ^ usual)) for n in range(len(found))) == [
        *["adult, count, record, stamp"] * 2,
        "child",
        *["child, no ticket"] * 2,
        *("count", "no ticket", "record", "stamp"),
    ]
    assert "runtime.writer" in missing


@pytest.mark.slow
def test_every_listed_name_exists():
    assert checks.find(ROOT / "gateway")[1] == [], "bring tests/mutation/named.py up to date"


@pytest.mark.slow
def test_the_package_compiles_with_every_switch_in_place(tmp_path):
    found, _ = checks.find(shutil.copytree(ROOT / "gateway", tmp_path / "gateway"))
    checks.install(found)
    for path in {check.path for check in found}:
        assert "_switch" in compile(path.read_text(), path, "exec").co_names
