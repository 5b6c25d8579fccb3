"""The whole time and the peak memory of the real jobs and of irregular programs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
import tempfile
import time
from collections.abc import Iterator

import torch

from . import alone, irregular, jobs
from .parts import Options, Part, Row, Rows, checked_error, highest
from .steps import HUGE_PAGES, keep_freed_memory
from .timing import Figure, programs, tpu

# Rounding sends long runs apart. The tests compare short ones whole.
COMPARED = 8
# A job's peak does not grow with its length.
MEMORY_SCALE = 0.2
# Where sizes vary, Strict compiles each op for each size, and could take hours.
STRICT_PATIENCE = 2


class _OutOfTime(BaseException):
    """No library's handler of errors catches it."""


def _stop(*_: object) -> None:
    raise _OutOfTime


def _run(name: str, mode: str, scale: float, most_seconds: float = 0) -> Row:
    """A job that is stopped after `most_seconds` has no results."""
    job = jobs.load(name) if name in jobs.JOBS else irregular.job(int(name))
    # The first optimizer would import it, inside the timing.
    importlib.import_module("torch._dynamo")
    if mode == "cpu":
        keep_freed_memory()
    with tpu.set_eager_mode("fused" if mode == "cpu" else mode):
        start, results = time.perf_counter(), []
        signal.signal(signal.SIGALRM, _stop)
        signal.setitimer(signal.ITIMER_REAL, most_seconds)
        with contextlib.suppress(_OutOfTime):
            results = job("cpu" if mode == "cpu" else "tpu", scale)
            signal.setitimer(signal.ITIMER_REAL, 0)
        seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "note": "" if results else ", stopped",
        "mib": alone.high_water_bytes() / 2**20,
        "programs": programs(),
        "fallbacks": tpu.metrics()["fallbacks"],
        "results": results[:COMPARED],
    }


def _download(name: str) -> None:
    if name in jobs.PRETRAINED:
        alone.call(_run, name, "cpu", 0)


def _whole_time(name: str, options: Options) -> Row:
    _download(name)
    run = functools.partial(alone.call, _run, name, HF_HUB_OFFLINE="1", **HUGE_PAGES)
    cpu, fused = (run(mode, options.scale) for mode in ("cpu", "fused"))
    strict = run("strict", options.scale, STRICT_PATIENCE * fused["seconds"])
    results = [row.pop("results") for row in (cpu, fused, strict)]
    want, *got = map(torch.tensor, results[:2] if strict["note"] else results)
    if name not in jobs.SAMPLING:
        checked_error(got, [want] * len(got), 1e-3)
    elif not torch.cat(got).isfinite().all():
        raise ValueError(f"wrong results: {got}")
    return {
        "cpu": cpu,
        "fused": fused,
        "strict": strict,
        "over_cpu": fused["seconds"] / cpu["seconds"],
        "over_strict": fused["seconds"] / strict["seconds"],
        "fallbacks": fused["fallbacks"],
    }


def _warm_peaks(name: str, options: Options) -> Row:
    _download(name)
    row, scale = {}, options.scale * MEMORY_SCALE
    for mode in ("strict", "fused"):
        with tempfile.TemporaryDirectory() as caches:
            for _ in ("cold", "warm"):
                warm = alone.call(_run, name, mode, scale, caches=caches, HF_HUB_OFFLINE="1")
        row[mode] = warm["mib"]
    return row | {"over_strict": row["fused"] / row["strict"], "fallbacks": warm["fallbacks"]}


def _over_strict(rows: Rows) -> Iterator[Figure]:
    yield highest("Whole time from cold over Strict's", rows, "over_strict", 1.25)


def _over_both(rows: Rows) -> Iterator[Figure]:
    yield highest("Whole time from cold over the CPU's", rows, "over_cpu", 2)
    yield from _over_strict(rows)


_SEEDS = tuple(map(str, range(8)))
_TIMES = {
    "CPU, s": "{cpu[seconds]:.1f}",
    "Strict, s": "{strict[seconds]:.1f}{strict[note]}",
    "Fused, s": "{fused[seconds]:.1f}",
    "Strict's programs": "{strict[programs]}",
    "Fused's programs": "{fused[programs]}",
    "Over CPU": "{over_cpu:.2f}",
    "Over Strict": "{over_strict:.2f}",
}
JOBS = Part(jobs.JOBS, ("graphs",), _whole_time, _TIMES, _over_both)
IRREGULAR = Part(_SEEDS, _SEEDS[:1], _whole_time, _TIMES, _over_strict)
JOB_MEMORY = Part(
    jobs.JOBS + _SEEDS,
    (),
    _warm_peaks,
    {"Strict, MiB": "{strict:.0f}", "Fused, MiB": "{fused:.0f}", "Ratio": "{over_strict:.2f}"},
    lambda rows: [highest("Peak memory over Strict's, warm", rows, "over_strict", 1.25)],
)
