"""The six models against PyTorch on the CPU: speed, first step, memory and how they grow."""

from __future__ import annotations

import functools
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

import torch

from . import alone, publish
from .alone import Usage
from .models import MODES, SIX, step_of
from .timing import Figure, Work, interleaved, tpu


def step_seconds(model: str, modes: list[str], rounds: int, sizes: dict[str, int]) -> str:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    rivals = {}
    for mode in modes:
        device, eager_mode, transform = MODES[mode]
        rivals[f"{eager_mode} {mode}"] = step_of(model, device, transform, **sizes)
    seconds = interleaved(rivals, rounds, least_calls=2)
    if fallbacks := tpu.metrics()["fallbacks"]:
        raise RuntimeError(f"{model} ran these on the CPU: {fallbacks}")
    return json.dumps(dict(zip(modes, seconds.values(), strict=True)))


def _measure(
    model: str, modes: Sequence[str], rounds: int, **sizes: int
) -> tuple[dict[str, float], dict[str, Usage]]:
    """Each mode alone, and then all in turns from what that compiled."""
    with tempfile.TemporaryDirectory() as folder:
        usage = {m: Usage(*alone.run(alone.arguments(model, m, **sizes), folder)) for m in modes}
        call = f"step_seconds{(model, list(modes), rounds, sizes)!r}"
        program = f"from benchmarks.real_models import step_seconds; print({call})"
        return alone.run(["-c", program], folder), usage


def six_models(rounds: int) -> Iterator[Figure]:
    seconds, usage = {}, {}
    for model in SIX:
        seconds[model], usage[model] = _measure(model, list(MODES), rounds)
        print(*publish.rows(model, seconds[model], usage[model]), sep="\n", flush=True)
    publish.write(seconds, usage)

    for ours, theirs, mean, lowest in (
        ("Fused", "Strict", 2, 1.1),
        ("Fused", "CPU eager", 1.2, 0.8),
        ("Compiled", "Inductor", 1.1, None),
    ):
        speeds = [row[theirs] / row[ours] for row in seconds.values()]
        name = f"six models, {ours} speed over {theirs}"
        yield Figure(f"{name}, mean", geometric_mean(speeds), at_least=mean)
        if lowest is not None:
            yield Figure(f"{name}, lowest", min(speeds), at_least=lowest)
    memory = [row["Fused"].peak_bytes / row["CPU eager"].peak_bytes for row in usage.values()]
    yield Figure("six models, peak memory over CPU's, mean", geometric_mean(memory), at_most=1.2)


def generation(device: str, tokens: int, **options: Any) -> Work:
    """SmolLM2's greedy continuation of 16 tokens, in float32."""
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device)
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return lambda: model.generate(torch.arange(1000, 1016).view(1, -1).to(device), **options)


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
        with tempfile.TemporaryDirectory() as folder:
            arguments = alone.arguments("llama", "Fused", layers=layers)
            return Usage(*alone.run(arguments, folder)).compile_seconds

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
