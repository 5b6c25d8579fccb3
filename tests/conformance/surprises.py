"""Judges the outcomes in some runs' files by today's tables, and prints the rows that they lack."""

import collections
import sys
from pathlib import Path

from .expected import missing_rows, surprise
from .outcomes import latest_outcomes


def main(paths):
    surprising = [outcome for outcome in latest_outcomes(paths).values() if surprise(outcome)]
    tables = collections.defaultdict(list)
    for outcome in surprising:
        print("FAILED", outcome["id"], surprise(outcome))
        for table, row in missing_rows(outcome):
            tables[table].append(row)
    for table, rows in tables.items():
        print(f"\n# {table}", *rows, sep="\n")
    return 1 if surprising else 0


if __name__ == "__main__":
    sys.exit(main(map(Path, sys.argv[1:])))
