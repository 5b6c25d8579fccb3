"""Writes the support page from the outcomes of a full run."""

import collections
import json
import sys
from pathlib import Path

import torch

from .known_failures import reason_for

INTRODUCTION = """\
# Supported ops

Generated from a run of the [conformance cases](testing.md#conformance) with torch {version} on
XLA's CPU plugin. **Native** is right and done by XLA. A **fallback** is right, but ran on the CPU
for at least one sample. A case **fails** if any one sample raises or is out of tolerance. Cases
that the CPU itself rejects are left out. Every op that is not listed below is native.
"""


def group_of(outcome):
    suite, _, dtype = outcome["id"].split("/")
    if suite != "forward":
        return suite
    return f"forward, {dtype if dtype in ('float32', 'bfloat16', 'int64') else 'other dtypes'}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def summary(outcomes):
    groups = collections.defaultdict(collections.Counter)
    for outcome in outcomes:
        groups[group_of(outcome)][outcome["status"]] += 1
    for group, counts in sorted(groups.items()):
        total, right = counts.total(), counts["native"] + counts["fallback"]
        shares = (f"{count / total:.1%}" for count in (right, counts["native"]))
        yield group, total, counts["native"], counts["fallback"], total - right, *shares


def listing(outcomes, explanation):
    """One row for each explanation, with the ops, suites and dtypes that it applies to."""
    rows = collections.defaultdict(lambda: [{}, {}, {}])
    for outcome in outcomes:
        for seen, part in zip(rows[explanation(outcome)], outcome["id"].split("/"), strict=True):
            seen[part] = None
    for text, (suites, names, dtypes) in sorted(rows.items(), key=lambda row: min(row[1][1])):
        yield *(", ".join(sorted(column)) for column in (names, suites, dtypes)), text


def main(path):
    latest = {entry["id"]: entry for entry in map(json.loads, path.read_text().splitlines())}
    outcomes = [outcome for outcome in latest.values() if outcome["status"] != "empty"]
    fallbacks = [outcome for outcome in outcomes if outcome["status"] == "fallback"]
    failures = [outcome for outcome in outcomes if outcome["status"] in ("failed", "crashed")]
    columns = ["Ops", "Suites", "Dtypes"]
    sections = [
        INTRODUCTION.format(version=torch.__version__.partition("+")[0]),
        table(
            ["Suite", "Cases", "Native", "Fallback", "Fail", "Right", "Native"], summary(outcomes)
        ),
        "\n## Fallbacks\n",
        table([*columns, "On the CPU"], listing(fallbacks, lambda o: ", ".join(o["fallbacks"]))),
        "\n## Unsupported or different\n",
        table([*columns, "Reason"], listing(failures, lambda o: reason_for(o["id"]) or "unknown")),
    ]
    print("\n".join(sections))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
