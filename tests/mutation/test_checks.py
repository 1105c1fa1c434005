"""The runner finds what it should, and turns off only what it is told to."""

import runpy

import gateway.base
from tests.mutation import checks, switch
from tests.support import ROOT

DOOR = '''"""A door."""
from __future__ import annotations

def check_age(age) -> None:
    if not 18 <= age < 130:
        raise ValueError("age")

def enter(age, ticket, barred):
    check_age(age)
    if barred or not ticket:
        raise ValueError("entry")
    return True
'''
VISITORS = {
    "guest": (30, True, False),
    "young": (9, True, False),
    "ancient": (200, True, False),
    "no ticket": (30, False, False),
    "barred": (30, True, True),
}


def test_each_clause_is_a_check_of_its_own(tmp_path, monkeypatch):
    file = tmp_path / "pipeline" / "door.py"
    file.parent.mkdir()
    file.write_text(DOOR)
    found, stale = checks.find(tmp_path)
    checks.install(found)
    monkeypatch.setattr(gateway.base, "switch", switch, raising=False)
    enter = runpy.run_path(file)["enter"]

    def gets_in(visitor):
        try:
            return enter(*VISITORS[visitor])
        except ValueError:
            return False

    def let_in(off):
        monkeypatch.setattr(switch, "off", off)
        return ", ".join(filter(gets_in, VISITORS))

    assert let_in(-1) == "guest"
    assert sorted(let_in(number).removeprefix("guest, ") for number in range(len(found))) == [
        *("ancient", "barred", "no ticket", "no ticket, barred", "young"),
        *["young, ancient"] * 2,
    ]
    assert "pipeline/life.py: self._recall()" in stale


def test_every_named_check_is_still_in_the_source():
    assert checks.find(ROOT / "gateway")[1] == [], "bring tests/mutation/named.py up to date"
