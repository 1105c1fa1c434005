"""What a file in setups/ says of a page's examples. Each names them by a piece of their text.

A hook is a function of the `Reader`, whose `example` is the one at hand and whose `output` is what
that printed. A function called `prepare` runs before the whole page.
"""

import importlib
import importlib.util
import re
from typing import NamedTuple


class Hook(NamedTuple):
    moment: str
    piece: str
    function: object


def _hook(moment):
    return lambda piece: lambda function: Hook(moment, piece, function)


before = _hook("before")
after = _hook("after")
# Uses the example in a way of its own. The text that it returns is compared with the page's.
instead = _hook("instead")


def setup_name(page):
    """docs/claude-code.md has claude_code.py, and audit/README.md has audit_readme.py."""
    return re.sub(r"\W", "_", page.removeprefix("docs/").removesuffix(".md")).lower()


def setup_of(page):
    name = f"tests.docs.setups.{setup_name(page)}"
    names = vars(importlib.import_module(name)) if importlib.util.find_spec(name) else {}
    hooks = [value for value in names.values() if isinstance(value, Hook)]
    return names.get("prepare", lambda reader: None), hooks
