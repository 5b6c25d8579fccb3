"""Prints each figure beside its target, and writes JSON. Exits with status 1 if one is missed."""

from __future__ import annotations

import argparse
import fnmatch
import json
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import alone, report
from .attention import long_attention
from .compilation import disk_cache, many_programs
from .distributed import large_worlds, two_ranks
from .dynamic_shapes import bounded_steps, growing_cache
from .eager_modes import memory, row_write, tiny_ops
from .features import flex_attention, fused_loss, int8_weights, sparse_steps
from .parts import Options, Part, Row, Rows
from .pipeline import pipeline
from .real_models import bytes_moved, compile_by_depth, decoding, ten_times
from .report import PARTS
from .serving import serving_drafts, serving_memory, serving_speed, serving_step
from .serving_overlap import serving_overlap
from .timing import Figure, tpu

# Unlike the parts, these have figures but no rows.
BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        decoding,
        compile_by_depth,
        bytes_moved,
        ten_times,
        growing_cache,
        bounded_steps,
        tiny_ops,
        memory,
        row_write,
        disk_cache,
        many_programs,
        pipeline,
        long_attention,
        flex_attention,
        sparse_steps,
        int8_weights,
        fused_loss,
        two_ranks,
        large_worlds,
    )
}
# These need the engines' environments, so they run only when they are named.
SERVING = serving_speed, serving_step, serving_drafts, serving_memory, serving_overlap
NAMED = BENCHMARKS | {benchmark.__name__: benchmark for benchmark in SERVING}

# As many as a GPU of 80 GB holds.
_ROWS_TOGETHER = 3


def selected(words: Sequence[str], quick: bool) -> dict[str, list[str]]:
    """The rows to measure, by part. A word is a name, or as in "ops:linear/*,sort/*"."""
    chosen: dict[str, list[str]] = {}
    # The part for a GPU runs only when it is named.
    usual = [name for name in PARTS if name != "cuda"]
    for word in words or (
        [name for name in usual if PARTS[name].quick] if quick else [*usual, *BENCHMARKS]
    ):
        name, _, patterns = word.partition(":")
        if name not in PARTS and name not in NAMED:
            raise ValueError(f"no benchmark {name!r}; there are {', '.join([*PARTS, *NAMED])}")
        known = PARTS[name].rows if name in PARTS else ()
        rows = chosen.setdefault(name, [])
        if not patterns and name in PARTS:
            rows += (quick and PARTS[name].quick) or known
        for pattern in filter(None, patterns.split(",")):
            if not (matches := fnmatch.filter(known, pattern)):
                raise ValueError(
                    f"{name} has no row {pattern!r}; it has {', '.join(known) or 'none'}"
                )
            rows += matches
    return {name: list(dict.fromkeys(rows)) for name, rows in chosen.items()}


def _waves(part: Part, rows: list[str]) -> list[list[str]]:
    size = _ROWS_TOGETHER if part.measure_together else 1
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _measure(part: Part, wave: list[str], options: Options, limit: int) -> Rows:
    """A row that fails is recorded as that, and does not cost the others."""

    def give_up(*_: object) -> None:
        raise TimeoutError(f"it took over {limit} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit)
    try:
        if part.measure_together:
            return part.measure_together(wave, options)
        return {row: part.measure(row, options) for row in wave}
    except (ChildProcessError, TimeoutError, ValueError) as error:
        return {row: {"failed": str(error)} for row in wave}
    finally:
        signal.alarm(0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join([*PARTS, *NAMED])}. first_step:bert,gpt2 or 'ops:conv*' picks rows"
    parser.add_argument("names", nargs="*", metavar="name", help=names)
    parser.add_argument("--list", action="store_true", help="print the rows, and measure nothing")
    parser.add_argument("--quick", action="store_true", help="a few rows of most parts")
    parser.add_argument("--rounds", type=int, help="12, or 3 with --quick")
    parser.add_argument("--scale", type=float, help="the jobs' length: 1, or 0.2 with --quick")
    parser.add_argument("--timeout", type=int, default=1800, help="the seconds that a row may take")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the JSON file")
    return parser


def main(command_line: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_intermixed_args(command_line)
    rounds, scale = (3, 0.2) if given.quick else (12, 1.0)
    options = Options(
        rounds if given.rounds is None else given.rounds,
        scale if given.scale is None else given.scale,
    )
    if options.rounds < 1 or given.timeout < 1 or not 0 <= options.scale < math.inf:
        parser.error("--rounds and --timeout must be positive, and --scale a number from 0 up")
    try:
        chosen = selected(given.names, given.quick)
    except ValueError as error:
        parser.error(str(error))
    if given.list:
        print(*(f"{name}: {' '.join(rows)}" for name, rows in chosen.items()), sep="\n")
        return

    # A process of its own, since an accelerator that this one opened would be closed to the rows'.
    try:
        machine = alone.call(report.machine)
    except ChildProcessError:
        sys.exit("The device could not be opened, for the reason above.")
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    run: dict[str, Any] = {"version": report.VERSION, "machine": machine, **options._asdict()}
    run |= {"parts": {}, "figures": []}
    figures: list[Figure] = []

    def save() -> None:
        run["figures"] = list(map(report.as_json, figures))
        given.output.parent.mkdir(parents=True, exist_ok=True)
        given.output.write_text(json.dumps(run, indent=1, allow_nan=False) + "\n")

    for name, rows in chosen.items():
        if name in PARTS:
            print(f"\n{name}", *report.table_head(name), sep="\n", flush=True)
            table: dict[str, Row] = {}
            run["parts"][name] = table
            for wave in _waves(PARTS[name], rows):
                table |= _measure(PARTS[name], wave, options, given.timeout)
                print(*(report.table_row(name, r, table[r]) for r in wave), sep="\n", flush=True)
                save()
            figures += [
                f._replace(name=f"{name}: {f.name}") for f in report.figures_of(name, table)
            ]
        else:
            torch.set_num_threads(machine["cores"])
            figures += NAMED[name](options.rounds)
        save()
    if chosen.keys() & NAMED:
        figures.append(Figure("CPU fallbacks", sum(tpu.metrics()["fallbacks"].values()), at_most=0))
        save()
    print("", *report.target_table(figures), f"\nwrote {given.output}", sep="\n")
    sys.exit(0 if all(map(report.is_met, figures)) else 1)


if __name__ == "__main__":
    main()
