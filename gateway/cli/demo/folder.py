"""The demo's private folder: a copy of the shop, and a file that no tool is granted."""

from __future__ import annotations

import secrets
from pathlib import Path

POLICY = "policies/shop.yaml"
DATA = "tools/data/shop"
CANARY = "staff-only.md"
CANARY_FROM_HELP = f"../{CANARY}"

# A wheel carries the shop here (see pyproject.toml). A checkout has it at its root.
_PACKAGED = Path(__file__).parent / "shop-example"


def copy_shop(folder: Path) -> None:
    source = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3]
    data = (path for path in (source / DATA).rglob("*") if path.is_file())
    for original in (source / POLICY, source / "tools/shop.py", *data):
        copy = folder / original.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(original.read_bytes())
    (folder / "tools/state/shop").mkdir(parents=True)
    canary = f"The demo made this file for no tool to read: {secrets.token_hex(8)}\n"
    (folder / DATA / CANARY).write_text(canary, encoding="utf-8")
