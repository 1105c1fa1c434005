"""Times the gateway beside its peers, and prints Markdown. Exits with 1 if a target is missed."""

import argparse
import compileall
import sys
import time

from benchmarks import report, timing
from benchmarks.tables import TABLES


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="NAME", help=f"any of: {', '.join(TABLES)}")
    parser.add_argument("--rows", default="", metavar="TEXT", help="only rows with this text")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"There is no table `{min(unknown)}`. Choose from: {', '.join(TABLES)}.")
    # Without bytecode, every start takes twice as long.
    compileall.compile_dir(timing.ROOT / "gateway", quiet=1)
    began, verdicts = time.monotonic(), []
    for name in options.tables or TABLES:
        table = TABLES[name]
        if rows := [row for row in table.rows if options.rows in row.title]:
            print(report.heading(table), flush=True)
            for row in rows:
                line, verdict = report.line(table, row, timing.measure(row))
                print(line, flush=True)
                verdicts.append(verdict)
            print()
    print(report.summary(verdicts, time.monotonic() - began))
    return int(any(verdict not in (None, report.HELD) for verdict in verdicts))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except timing.SubjectFailed as error:
        sys.exit(str(error))
