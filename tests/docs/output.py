"""Comparing the output that a page shows with the real one."""

import re

_ID = r"\b(?=[0-9a-f]*\d)[0-9a-f]{8,}\b"
_MOMENT = r"(?:\d{4}-)?\d\d-\d\d[ T]\d\d:\d\d(?::\d\d)?|\b(?:\d+m )?\d+s left"
_VARYING = re.compile(f"(…|{_MOMENT}|{_ID})")


def compare(shown, printed):
    """`…` stands for anything, and ids, times and spacing may differ. Returns the real ids."""
    pattern, ids = "", []
    for part in _VARYING.split(re.sub(r" ?… ?", "…", " ".join(shown.split()))):
        if part == "…":
            pattern += ".*?"
        elif re.fullmatch(_ID, part):
            pattern += f"([0-9a-f]{{{len(part)}}})"
            ids.append(part)
        else:
            pattern += f"(?:{_MOMENT})" if re.fullmatch(_MOMENT, part) else re.escape(part)
    match = re.fullmatch(pattern, " ".join(printed.split()))
    assert match, f"The page shows:\n{shown}\nThe output is:\n{printed}"
    return dict(zip(ids, match.groups(), strict=True))
