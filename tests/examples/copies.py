"""Copies of the examples, so that no test reads or changes what a user has stored in them."""

import shutil

from tests.support import ROOT

NAMES = ("shop", "weather", "assistant")


def copy_examples(folder):
    written = shutil.ignore_patterns("__pycache__", "*.db", "*.db-journal")
    shutil.copytree(ROOT / "tools", folder / "tools", ignore=written)
    shutil.copytree(ROOT / "policies", folder / "policies", ignore=written)
    return folder


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
