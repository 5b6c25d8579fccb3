"""The benchmark's parts, the JSON that a run writes, and the tables that are made from it."""

from __future__ import annotations

import json
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import checkpointing, cold_start, real_models, single_ops, speed, whole_jobs
from .alone import PROJECT
from .cuda import race
from .parts import Row, Rows
from .timing import Figure, tpu

# Of the JSON. It goes up when a field changes its name or its meaning.
VERSION = 1
RESULTS = PROJECT / "build" / "bench" / "results.json"
PARTS = {
    "training": speed.TRAINING,
    "training_no_kernels": speed.TRAINING_NO_KERNELS,
    "training_bf16": speed.TRAINING_BF16,
    "inference": speed.INFERENCE,
    "inference_bf16": speed.INFERENCE_BF16,
    "generate": speed.GENERATE,
    "compiled": speed.COMPILED,
    "ops": single_ops.SINGLE_OPS,
    "factorisations": single_ops.MATRIX_FACTORISATIONS,
    "first_step": cold_start.FIRST_STEP,
    "loops": cold_start.LOOPS,
    "jobs": whole_jobs.JOBS,
    "irregular": whole_jobs.IRREGULAR,
    "job_memory": whole_jobs.JOB_MEMORY,
    "checkpointing": checkpointing.CHECKPOINTING,
    "peak_memory": real_models.PEAK_MEMORY,
    "six_models": real_models.SIX_MODELS,
    "cuda": race.TRAINING,
}


def machine() -> dict[str, Any]:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    describe = ["git", "-C", str(PROJECT), "describe", "--always", "--dirty", "--exclude=*"]
    return {
        "processor": processors[0] if processors else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": len(os.sched_getaffinity(0)),
        "device": tpu.get_device_name(),
        "torch": torch.__version__,
        "commit": subprocess.run(describe, capture_output=True, text=True).stdout.strip(),
    }


def read(path: Path) -> dict[str, Any]:
    run = json.loads(path.read_text())
    if not isinstance(run, dict) or run.get("version") != VERSION:
        raise ValueError(f"it is not version {VERSION} of the results; run `make bench` again")
    return run


def as_json(figure: Figure) -> dict[str, Any]:
    """JSON has no infinity and no NaN, so those fields are left out."""
    fields = figure._asdict().items()
    return {key: value for key, value in fields if key == "name" or math.isfinite(value)}


def measured(rows: Rows) -> Rows:
    return {name: row for name, row in rows.items() if "failed" not in row}


def figures_of(part: str, rows: Rows) -> list[Figure]:
    good = measured(rows)
    fallbacks = sum(count for row in good.values() for count in row.get("fallbacks", {}).values())
    return [
        *(PARTS[part].figures(good) if good else ()),
        Figure("Rows that failed", len(rows) - len(good), at_most=0),
        Figure("CPU fallbacks", fallbacks, at_most=0),
    ]


def is_met(figure: Figure) -> bool:
    return figure.at_least <= figure.value <= figure.at_most


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _head(cells: Sequence[str]) -> list[str]:
    return [_line(cells), "|---" * len(cells) + "|"]


def table_head(part: str) -> list[str]:
    return _head(["Row", *PARTS[part].columns])


def table_row(part: str, name: str, row: Row) -> str:
    columns = PARTS[part].columns.values()
    if "failed" in row:
        return _line([name, f"Failed: {row['failed']}", *[""] * (len(columns) - 1)])
    if fallbacks := row.get("fallbacks", {}).items():
        name += f" (on the CPU: {', '.join(f'{count} of `{op}`' for op, count in fallbacks)})"
    return _line([name, *(cell.format(**row) for cell in columns)])


def _value(figure: Figure) -> str:
    return f"{figure.value:.{0 if isinstance(figure.value, int) else 2}f}"


def figure_table(figures: Iterable[Figure]) -> list[str]:
    return [*_head(["Figure", "Measured"]), *(_line([f.name, _value(f)]) for f in figures)]


def target_table(figures: Iterable[Figure]) -> list[str]:
    lines = _head(["Figure", "Measured", "Target"])
    for figure in figures:
        bounds = (("at least", figure.at_least), ("at most", figure.at_most))
        target = " and ".join(f"{words} {x}" for words, x in bounds if math.isfinite(x))
        verdict = target + ("" if is_met(figure) else ", MISSED")
        lines.append(_line([figure.name, _value(figure), verdict]))
    return lines
