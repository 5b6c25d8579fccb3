"""Writes the six models' figures as a table and a plot."""

from __future__ import annotations

from collections.abc import Mapping

from .alone import PROJECT, Usage
from .models import MODES
from .timing import tpu

FOLDER = PROJECT / "build" / "bench"
Seconds = Mapping[str, float]
_COLOURS = ("#9a9a9a", "#555555", "#a9c7e8", "#2b6cb0", "#dd6b20")


def rows(model: str, seconds: Seconds, usage: Mapping[str, Usage]) -> list[str]:
    cells = {
        f"{model} | Step, ms": [f"{seconds[mode] * 1e3:.0f}" for mode in MODES],
        "| First step, s": [f"{usage[mode].first_step_seconds:.1f}" for mode in MODES],
        "| Peak memory, MiB": [str(usage[mode].peak_bytes >> 20) for mode in MODES],
    }
    return [f"| {' | '.join([title, *values])} |" for title, values in cells.items()]


def write(seconds: Mapping[str, Seconds], usage: Mapping[str, Mapping[str, Usage]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    FOLDER.mkdir(parents=True, exist_ok=True)
    lines = [f"| Model | | {' | '.join(MODES)} |", "|---" * (len(MODES) + 2) + "|"]
    lines += [row for model in seconds for row in rows(model, seconds[model], usage[model])]
    (FOLDER / "models.md").write_text("\n".join(lines) + "\n")

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for position, (mode, colour) in enumerate(zip(MODES, _COLOURS, strict=True)):
        places = [i + (position - 2) * 0.17 for i in range(len(seconds))]
        speeds = [row["CPU eager"] / row[mode] for row in seconds.values()]
        axes.bar(places, speeds, 0.16, label=mode, color=colour)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(seconds)), list(seconds))
    axes.set_ylabel("Speed over CPU eager")
    axes.set_title(f"A training step, on the XLA device {tpu.get_device_name()!r}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(MODES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "systole"}):
        figure.savefig(FOLDER / "models.svg", metadata={"Date": None, "Creator": None})
    print(f"wrote models.md and models.svg in {FOLDER}")
