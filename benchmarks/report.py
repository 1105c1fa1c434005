"""Figures as Markdown tables, each row with its ratio and whether its target held."""

import os
import platform
from collections import Counter
from typing import NamedTuple

from benchmarks.timing import Row

HELD, MISSED, NOT_RUN = "held", "**missed**", "**not run**"


class Table(NamedTuple):
    title: str
    rows: list[Row]
    against_itself: bool = False  # the ratio is then a cost, and the target is its ceiling


def heading(table):
    compared = ("Against", "Times as long") if table.against_itself else ("Peers", "Times faster")
    columns = ("Work", "Gateway", *compared, "Target")
    return f"### {table.title}\n\n{_cells(columns)}\n{'|---' * len(columns)}|"


def line(table, row, seconds):
    """The row's text, and its verdict if it has a target."""
    if seconds is None:
        return _cells((row.title, "", "", "", f"{NOT_RUN}: needs `{row.needs}`")), NOT_RUN
    ours, *others = seconds
    named = ", ".join(f"{n} {duration(t)}" for n, t in zip(row.others, others, strict=True))
    cells = [row.title, duration(ours), named, "", ""]
    if not others:
        return _cells(cells), None
    # Time added is a difference, which noise can bring to nothing.
    if min(seconds) <= 0:
        ratio, cells[3] = None, "too noisy"
    else:
        ratio = ours / others[0] if table.against_itself else min(others) / ours
        cells[3] = f"{ratio:.3g}×" if ratio >= 0.01 else f"1/{1 / ratio:,.0f}"
    if row.target is None:
        return _cells(cells), None
    held = ratio and (ratio <= row.target if table.against_itself else ratio >= row.target)
    verdict = HELD if held or (row.limit and ours < row.limit) else MISSED
    goal = f"at most {row.target:g}×" if table.against_itself else f"{row.target:g}×"
    if row.limit:
        goal += f" or under {duration(row.limit)}"
    cells[4] = f"{goal}: {verdict}"
    return _cells(cells), verdict


def summary(verdicts, seconds):
    counts = Counter(verdicts)
    not_run = f", and {counts[NOT_RUN]} rows were not run" if counts[NOT_RUN] else ""
    return (
        f"{counts[HELD]} of {counts[HELD] + counts[MISSED]} targets held{not_run}. "
        f"The run took {seconds:.0f} s on {os.cpu_count()} {platform.machine()} cores, "
        f"with Python {platform.python_version()}."
    )


def duration(seconds):
    if abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _cells(cells):
    return f"| {' | '.join(cells)} |"
