"""The six models against PyTorch on the CPU: speed, first step, memory and how they grow."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from . import alone
from .alone import Usage
from .models import MODES, SIX, step_of
from .parts import Options, Part, Row, Rows, highest, summary
from .timing import Figure, interleaved, tpu


def step_seconds(model: str, modes: list[str], rounds: int, sizes: dict[str, int]) -> Row:
    rivals = {}
    for mode in modes:
        device, eager_mode, transform = MODES[mode]
        rivals[f"{eager_mode} {mode}"] = step_of(model, device, transform, **sizes)
    seconds = interleaved(rivals, rounds, least_calls=2)
    if fallbacks := tpu.metrics()["fallbacks"]:
        raise RuntimeError(f"{model} ran these on the CPU: {fallbacks}")
    return dict(zip(modes, seconds.values(), strict=True))


def _measure(
    model: str, modes: Sequence[str], rounds: int, **sizes: int
) -> tuple[dict[str, float], dict[str, Usage]]:
    """Each mode alone, and then all in turns from what that compiled."""
    with tempfile.TemporaryDirectory() as folder:
        usage = {mode: alone.usage(model, mode, folder, **sizes) for mode in modes}
        return alone.call(step_seconds, model, modes, rounds, sizes, caches=folder), usage


def _in_every_mode(model: str, options: Options) -> Row:
    seconds, usage = _measure(model, list(MODES), options.rounds)
    return {
        "ms": {mode: seconds[mode] * 1e3 for mode in MODES},
        "first_seconds": {mode: usage[mode].first_step_seconds for mode in MODES},
        "mib": {mode: usage[mode].peak_bytes >> 20 for mode in MODES},
        "over_strict": seconds["Strict"] / seconds["Fused"],
        "over_cpu": seconds["CPU eager"] / seconds["Fused"],
        "over_inductor": seconds["Inductor"] / seconds["Compiled"],
    }


def _speeds(rows: Rows) -> Iterator[Figure]:
    yield from summary("Fused speed over Strict", rows, "over_strict", 2, 1.1)
    yield from summary("Fused speed over default CPU eager", rows, "over_cpu", 1.2, 0.8)
    yield from summary("Compiled speed over Inductor", rows, "over_inductor", 1.1)


SIX_MODELS = Part(
    SIX,
    (),
    _in_every_mode,
    {
        mode: f"{{ms[{mode}]:.0f}} ms, {{first_seconds[{mode}]:.1f}} s, {{mib[{mode}]}} MiB"
        for mode in MODES
    },
    _speeds,
)


def _peaks(model: str, _options: Options) -> Row:
    mib = {"cpu": alone.usage(model, "CPU eager", "").peak_bytes / 2**20}
    for mode in ("Fused", "Strict"):
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                mib[f"{mode} {cache}"] = alone.usage(model, mode, folder).peak_bytes / 2**20
    return {
        "mib": mib,
        "over_cpu": mib["Fused cold"] / mib["cpu"],
        "over_strict": mib["Fused warm"] / mib["Strict warm"],
    }


def _peak_figures(rows: Rows) -> Iterator[Figure]:
    mean = geometric_mean(row["over_cpu"] for row in rows.values())
    yield Figure("Peak memory over CPU eager's, cold, mean", mean, at_most=1.15)
    yield highest("Peak memory over Strict's, warm", rows, "over_strict", 1.25)


PEAK_MEMORY = Part(
    SIX,
    ("mingpt",),
    _peaks,
    {
        "CPU, MiB": "{mib[cpu]:.0f}",
        "Fused, cold": "{mib[Fused cold]:.0f}",
        "Fused, warm": "{mib[Fused warm]:.0f}",
        "Strict, warm": "{mib[Strict warm]:.0f}",
        "Cold over CPU": "{over_cpu:.2f}",
        "Warm over Strict": "{over_strict:.2f}",
    },
    _peak_figures,
)


def smollm2(device: str, dtype: torch.dtype = torch.float32) -> Any:
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device)


def generation(
    device: str, tokens: int, batch: int = 1, dtype: torch.dtype = torch.float32, **options: Any
) -> Callable[[], Tensor]:
    """SmolLM2's greedy continuation of prompts of 16 tokens."""
    model, prompts = smollm2(device, dtype), torch.arange(1000, 1000 + 16 * batch).view(batch, -1)
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return lambda: model.generate(prompts.to(device), **options)


def decoding(rounds: int) -> Iterator[Figure]:
    """On "tpu", transformers compiles the step by itself unless it is told not to."""
    tokens = 24
    static = functools.partial(generation, tokens=tokens, cache_implementation="static")
    rivals = {
        "cpu": static("cpu", disable_compile=True),
        "fused uncompiled": static("tpu", disable_compile=True),
        "fused": static("tpu"),
    }
    seconds = interleaved(rivals, rounds, least_calls=1)
    print(
        "SmolLM2, ms a token:", ", ".join(f"{m} {s / tokens * 1e3:.1f}" for m, s in seconds.items())
    )
    yield Figure("SmolLM2 decoding speed over CPU", seconds["cpu"] / seconds["fused"], at_least=1.2)


def compile_by_depth(_rounds: int) -> Iterator[Figure]:
    def seconds(layers: int) -> float:
        return alone.usage("llama", "Fused", "", layers=layers).compile_seconds

    shallow, deep = seconds(6), seconds(24)
    print(f"llama, cold compile: {shallow:.1f} s for 6 layers, {deep:.1f} s for 24")
    yield Figure("compile time of 24 layers over 6", deep / shallow, at_most=2)


def bytes_moved(_rounds: int) -> Iterator[Figure]:
    """libtpu's estimates for a v6e. Nothing is run on one."""

    def estimate(model: str, mode: str) -> float:
        command = [sys.executable, "-m", "_systole.cli", "preflight", "--target", "v6e-1"]
        command += ["--shapes-only", "--json", *alone.arguments(model, mode)]
        report = json.loads(subprocess.check_output(command, env=alone.ENVIRONMENT))
        return float(report["step_estimate"]["bytes_moved"])

    name = "bytes moved on v6e, Fused over Strict, mean"
    if importlib.util.find_spec("libtpu") is None:
        print("The bytes moved cannot be measured: libtpu is not installed")
        yield Figure(name, math.nan, at_most=0.5)
        return
    ratios = []
    for model in SIX:
        strict, fused = estimate(model, "Strict"), estimate(model, "Fused")
        print(f"{model}, MB a step on v6e: Strict {strict / 1e6:.0f}, Fused {fused / 1e6:.0f}")
        ratios.append(fused / strict)
    yield Figure(name, geometric_mean(ratios), at_most=0.5)


def ten_times(rounds: int) -> Iterator[Figure]:
    modes = ("CPU eager", "Fused")
    for what, model, sizes in (
        ("the batch", "llama", {"batch": 40}),
        ("the depth", "llama", {"layers": 60}),
        ("the live tensors", "ensemble", {"members": 500}),
    ):
        seconds, usage = _measure(model, modes, max(rounds // 3, 2), **sizes)
        (cpu, fused), (theirs, ours) = seconds.values(), (u.peak_bytes for u in usage.values())
        print(
            f"ten times {what}: CPU {cpu * 1e3:.0f} ms in {theirs >> 20} MiB,",
            f"Fused {fused * 1e3:.0f} ms in {ours >> 20} MiB",
        )
        yield Figure(f"ten times {what}, Fused speed over CPU", cpu / fused, at_least=0.8)
        yield Figure(f"ten times {what}, peak memory over CPU's", ours / theirs, at_most=1.2)
