"""Prints each figure beside its target. Exits with status 1 if one is missed."""

from __future__ import annotations

import argparse
import os
import sys

import torch

from .attention import long_attention
from .compilation import disk_cache, many_programs
from .distributed import large_worlds, two_ranks
from .dynamic_shapes import bounded_steps, growing_cache
from .eager_modes import memory, row_write, tiny_ops
from .real_models import bytes_moved, compile_by_depth, decoding, six_models, ten_times
from .serving import serving_speed, serving_step
from .timing import Figure, tpu

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        six_models,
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
        long_attention,
        two_ranks,
        large_worlds,
    )
}
# These need the engines' environments, so they run only when they are named.
NAMED = BENCHMARKS | {"serving_speed": serving_speed, "serving_step": serving_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMED))
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMED):
        parser.error(f"no benchmark {unknown.pop()!r}; there are {', '.join(NAMED)}")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"XLA device: {tpu.get_device_name()}; CPU baseline: {torch.get_num_threads()} threads")
    figures = [f for name in options.names or BENCHMARKS for f in NAMED[name](options.rounds)]
    figures.append(Figure("CPU fallbacks", sum(tpu.metrics()["fallbacks"].values()), at_most=0))

    print()
    met = [figure.at_least <= figure.value <= figure.at_most for figure in figures]
    for (name, value, at_least, at_most), is_met in zip(figures, met, strict=True):
        target = f"at least {at_least}" if at_least >= 0 else f"at most {at_most}"
        print(f"{name:52}{value:8.2f}   {target:14}{'' if is_met else 'MISSED'}")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
