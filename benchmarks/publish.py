"""Writes the tables and the plot of docs/performance.md from the JSON of `make bench`.

A part replaces what is between its two marks in the page. Those that no file holds are left alone.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import report
from .alone import PROJECT

Run = Mapping[str, Any]
# The parts that have a plot, with the field that it shows and what that means.
_PLOTS = {
    "training": ("speed", "Training speed in float32, over the tuned CPU's"),
    "first_step": ("cold_steps", "The first training step from cold, in tuned CPU steps"),
}


def _source(part: str, run: Run) -> str:
    rows, machine = run["parts"][part], run["machine"]
    return (
        "Measured on {cores} cores of {processor} ({vectors}) and the XLA device `{device}`, "
        "with torch {torch}, at commit {commit},\n".format(**machine)
        + f'by `make bench ARGS="{part} --rounds {run["rounds"]} --scale {run["scale"]:g}"`: '
        + f"{len(rows)} of its {len(report.PARTS[part].rows)} rows."
    )


def _plot(values: Mapping[str, float], meaning: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(values, key=values.__getitem__)
    figure = Figure(figsize=(7, 1 + 0.22 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, [values[n] for n in names], color="#2b6cb0"), fmt=" %.3g")
    axes.axvline(1, color="black", linewidth=0.5)
    axes.set_xlabel(meaning)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "systole"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _section(part: str, run: Run, folder: Path) -> str:
    rows = run["parts"][part]
    blocks = [
        [_source(part, run)],
        report.figure_table(report.figures_of(part, rows)),
        report.table_head(part) + [report.table_row(part, *item) for item in rows.items()],
    ]
    if part in _PLOTS and (good := report.measured(rows)):
        field, meaning = _PLOTS[part]
        _plot({name: row[field] for name, row in good.items()}, meaning, folder / f"{part}.svg")
        blocks.insert(2, [f"![{meaning}]({part}.svg)"])
    return "\n\n".join("\n".join(block) for block in blocks)


def publish(runs: Sequence[Run], page: Path) -> list[str]:
    """Returns the parts that it wrote. A part comes from the last run that has it."""
    latest = {part: run for run in runs for part in run["parts"]}
    text = page.read_text()
    for part, run in latest.items():
        marks = re.search(f"<!-- {part} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if marks is None:
            raise ValueError(f"{page} needs the lines <!-- {part} --> and <!-- end -->")
        section = _section(part, run, page.parent)
        text = f"{text[: marks.start(1)]}{section}\n\n{text[marks.end(1) :]}"
    page.write_text(text)
    return list(latest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[report.RESULTS])
    parser.add_argument("--page", type=Path, default=PROJECT / "docs" / "performance.md")
    options, runs = parser.parse_args(), []
    for path in options.files:
        try:
            runs.append(report.read(path))
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path}: {error}")
    print(f"{options.page}: wrote {', '.join(publish(runs, options.page)) or 'no part'}")


if __name__ == "__main__":
    main()
