"""Trains one model in a process of its own, for what only a fresh process can show."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.models import MODES, step_of
from benchmarks.timing import resident_bytes, tpu

PROJECT = Path(__file__).resolve().parents[1]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")])),
    "PYTHONWARNINGS": "ignore",
}
STEPS = 6


class Usage(NamedTuple):
    first_step_seconds: float
    compile_seconds: float
    # Of the whole process, compilation included, less what the plugin takes for one small op.
    peak_bytes: int


def _high_water_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


def _train(model: str, mode: str, sizes: dict[str, int]) -> Usage:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    device, eager_mode, transform = MODES[mode]
    before = resident_bytes()
    if device == "tpu":
        torch.ones(64, 64, device=device).exp().sum().item()
    fixed_bytes, fixed_seconds = resident_bytes() - before, tpu.metrics()["compile_seconds"]
    with tpu.set_eager_mode("fused" if device == "cpu" else eager_mode):
        step = step_of(model, device, transform, **sizes)
        start = time.perf_counter()
        for number in range(STEPS):
            loss = step()
            if number in (0, STEPS - 1):
                tpu.synchronize()
            if number == 0:
                first_step = time.perf_counter() - start
    del loss
    compile_seconds = tpu.metrics()["compile_seconds"] - fixed_seconds
    return Usage(first_step, compile_seconds, _high_water_bytes() - fixed_bytes)


def arguments(model: str, mode: str, **sizes: int) -> list[str]:
    return [__file__, model, mode, json.dumps(sizes)]


def run(arguments: list[str], caches: str) -> Any:
    """What Python prints as JSON, with our compiled code and Inductor's in the folder `caches`."""
    folders = {
        "TORCH_TPU_CACHE_DIR": f"{caches}/systole",
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
    }
    command = [sys.executable, *arguments]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT | folders))


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
