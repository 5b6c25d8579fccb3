"""Writes the support page from a full run's file, or from several, of which the last counts."""

import collections
import sys
from pathlib import Path

from .expected import reason_for
from .outcomes import latest_outcomes, read_run

INTRODUCTION = """\
# Supported ops

Generated from a run of the [conformance cases](testing.md#conformance) at commit {commit}, with
torch {torch} on {plugin}.{again}

**Native** is right and done by XLA. A **fallback** is right, but ran on the CPU for at least one
sample. A case **fails** if any one sample raises or is out of tolerance. The {empty} cases
for which the CPU itself takes no sample are left out. Every op that is not listed below is native.

The row `forward, float32` ran with the compile options that users get. {libtpu}
"""
WITH_LIBTPU = """\
In the row `tpu`, the
lowerings for a TPU gave their values on that plugin, and libtpu compiled them for v6e."""
WITHOUT_LIBTPU = """\
In the row `tpu`, the
lowerings for a TPU gave their values on that plugin. libtpu was not installed, so **nothing was
compiled for a TPU**, and the cases that only libtpu refuses count as right."""


def introduction(paths, outcomes):
    runs = [read_run(path) for path in paths]
    first = runs[0][0]
    if len(outcomes) < first["cases"]:
        sys.exit(f"Only {len(outcomes)} of {first['cases']} cases have an outcome. Use --resume.")
    later = [(build, cases) for build, cases in runs if build["digest"] != first["digest"]]
    count = len({case for _, cases in later for case in cases})
    commits = " and ".join(dict.fromkeys(build["commit"] for build, _ in later))
    platform = first["platform"]
    return INTRODUCTION.format(
        commit=first["commit"],
        torch=first["torch"],
        plugin="XLA's CPU plugin" if platform == "cpu" else f"the platform {platform}",
        again=f" {count} cases were run again at {commits}." if later else "",
        empty=sum(outcome["status"] == "empty" for outcome in outcomes),
        libtpu=WITH_LIBTPU if all(build["libtpu"] for build, _ in runs) else WITHOUT_LIBTPU,
    )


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


def main(paths):
    everything = list(latest_outcomes(paths).values())
    outcomes = [outcome for outcome in everything if outcome["status"] != "empty"]
    fallbacks = [outcome for outcome in outcomes if outcome["status"] == "fallback"]
    failures = [outcome for outcome in outcomes if outcome["status"] in ("failed", "crashed")]
    columns = ["Ops", "Suites", "Dtypes"]
    sections = [
        introduction(paths, everything),
        table(
            ["Suite", "Cases", "Native", "Fallback", "Fail", "Right", "Native"], summary(outcomes)
        ),
        "\n## Fallbacks\n",
        table([*columns, "On the CPU"], listing(fallbacks, lambda o: ", ".join(o["fallbacks"]))),
        "\n## Unsupported or different\n",
        table([*columns, "Reason"], listing(failures, lambda o: reason_for(o) or "unknown")),
    ]
    print("\n".join(sections))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
