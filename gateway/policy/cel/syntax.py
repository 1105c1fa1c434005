"""Explains syntax errors, and refuses text that CEL would read differently from its author."""

from __future__ import annotations

import re

from gateway.base.text import shorten
from gateway.policy.cel.analysis import ExpressionFault

_STRINGS = re.compile(
    r"""[rR]('''.*?'''|\"\"\".*?\"\"\"|'[^']*'|"[^"]*")"""
    r"""|'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\""""
    r"""|'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\"""",
    re.DOTALL,
)
_RAW = 'For a pattern or a path, write the text as r"…".'


def refuse_misreadings(text: str) -> None:
    for string in _STRINGS.finditer(text):
        plain = "" if string[0][0] in "rR" else string[0].replace("\\\\", "")
        if escape := re.search(r"\\[abfv]|(?<=\b[A-Za-z]:)\\[tnr]|[\a\b\f\v]", plain):
            shown = escape[0] if len(escape[0]) == 2 else repr(escape[0])[1:-1]
            raise ExpressionFault(f"`{shown}` would be read as a control character.", _RAW)
    bare = _STRINGS.sub('""', text)
    if "//" in bare:
        fix = "Divide with /, and put remarks in a YAML comment or in `reason`."
        raise ExpressionFault("`//` would make the rest of the line a comment.", fix)
    if number := re.search(r"(?<![\w.])(?<!\d[eE][-+])0\d+", bare):
        raise ExpressionFault(f"`{number[0]}` has a leading zero.", "Write numbers like 1000.")


def too_deep() -> ExpressionFault:
    return ExpressionFault("It is nested too deeply: the limit is about 30 steps.", "Split it up.")


def syntax_fault(text: str, error: str) -> ExpressionFault:
    if "recursion limit" in error:
        return too_deep()
    found = re.search(r"<input>:-?\d+:(-?\d+): (?:Syntax error: )?(.*)", error)
    where = f" at character {found[1]}: {found[2]}" if found else f": {error.splitlines()[0]}"
    bare = _STRINGS.sub("", text)
    hints = (
        (re.search("[“”‘’]", bare), "Use straight quotes, not curly ones."),
        (not bare.isascii(), "Outside quotes, use plain ASCII spaces, digits and signs."),
        (re.search("['\"]", bare), "Close the quote. If the rule holds ` #`, quote all of it."),
        (any(bare.count(a) != bare.count(b) for a, b in ("()", "[]", "{}")), "Close the bracket."),
        (re.search(r"\b(and|or|not)\b", bare), "Write && for and, || for or, and ! for not."),
        (re.search(r"(?<![=!<>])=(?!=)", bare), "Write == to compare."),
        (re.search(r"\d[,_ ]\d|\$\d", bare), "Write numbers like 1000 or 1.50."),
        ("\\" in text, _RAW),
    )
    fix = next((hint for applies, hint in hints if applies), "Rules are written in CEL.")
    return ExpressionFault(f"Syntax error{shorten(where, 160)}.", fix)
