"""Warm speed on the architectures and in `generate`, against PyTorch tuned for the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import alone
from .architectures import ARCHITECTURES
from .parts import Part, Row, checked_error, summary
from .real_models import generation, smollm2
from .steps import (
    HUGE_PAGES,
    Inference,
    Step,
    Training,
    cpu_dtype,
    keep_freed_memory,
    tuned_for_cpu,
)
from .timing import Work, interleaved, tpu

COLUMNS = {
    "Rival": "{rival}",
    "Rival, ms": "{cpu_ms:.4g}",
    "Systole, ms": "{tpu_ms:.4g}",
    "Speed": "{speed:.2f}",
    "Error": "{error:.0e}",
}
NEW_TOKENS = 32


def race(ours: Work, rivals: Mapping[str, Work], rounds: int, turn_seconds: float = 0.3) -> Row:
    """Our time and that of the fastest rival, from one interleaved run."""
    entrants = {"fused": ours} | {f"cpu {name}": work for name, work in rivals.items()}
    seconds = interleaved(entrants, rounds, turn_seconds, least_calls=1)
    best, rival = min((seconds[f"cpu {name}"], name) for name in rivals)
    return {
        "rival": rival,
        "cpu_ms": best * 1e3,
        "tpu_ms": seconds["fused"] * 1e3,
        "speed": best / seconds["fused"],
        "fallbacks": tpu.metrics()["fallbacks"],
    }


def _error(name: str, ours: Step) -> float:
    """Against the CPU in float32, with the first weights."""
    reference, random_state = type(ours)(name, "cpu"), torch.get_rng_state()
    want, was_training = reference.results(), ours.model.training
    # Dropout draws other numbers on each device, so a model that has it is checked without.
    if not torch.equal(torch.get_rng_state(), random_state):
        reference = type(ours)(name, "cpu")
        reference.model.eval()
        ours.model.eval()
        want = reference.results()
    got = ours.results()
    ours.model.train(was_training)
    if ours.dtype == torch.float32:
        return checked_error(got, want, 1e-2 if was_training else 1e-3)
    # Rounding to bfloat16 turns a deep network's gradient, on the CPU too, but keeps its length.
    if was_training:
        got, want = ([x.double().norm() for x in results] for results in (got, want))
    return checked_error(got, want, 0.1)


def _steps(name: str, rounds: int, trains: bool, dtype_name: str, compiled: bool) -> Row:
    keep_freed_memory()
    kind, dtype = Training if trains else Inference, getattr(torch, dtype_name)
    ours = kind(name, "tpu", dtype, compiled=compiled)
    error = _error(name, ours)
    eager, _ = tuned_for_cpu(kind, name, dtype)
    rivals = {eager.describe(): eager}
    if compiled:
        inductor = kind(name, "cpu", eager.dtype, eager.channels_last, compiled=True)
        rivals[f"Inductor, {eager.describe()}"] = inductor
    return race(ours, rivals, rounds) | {"error": error}


def _shortfall(tokens: Tensor) -> float:
    """How far below the best logit a chosen token's is at worst, by the CPU in float32."""
    model = smollm2("cpu")
    with torch.no_grad():
        logits = model(tokens).logits[:, -NEW_TOKENS - 1 : -1]
    # `min_new_tokens` rules this one out.
    logits[..., model.generation_config.eos_token_id] = -torch.inf
    chosen = logits.take_along_dim(tokens[:, -NEW_TOKENS:, None], 2)
    return float((logits.amax(2, keepdim=True) - chosen).max())


def _generate(name: str, rounds: int) -> Row:
    keep_freed_memory()
    dtype_name, batch = name.split("/")
    dtype = getattr(torch, dtype_name)
    ours = generation("tpu", NEW_TOKENS, int(batch), dtype)
    # Logits of about 20 are an eighth apart in bfloat16.
    if not (error := _shortfall(ours().cpu())) <= (1e-3 if dtype == torch.float32 else 1):
        raise ValueError(f"wrong results: a chosen token's logit is {error} below the CPU's best")
    theirs = generation("cpu", NEW_TOKENS, int(batch), cpu_dtype(dtype))
    rival = str(cpu_dtype(dtype)).removeprefix("torch.")
    return race(ours, {rival: theirs}, rounds) | {"error": error}


def speed_part(
    rows: Sequence[str],
    quick: Sequence[str],
    targets: tuple[float, ...],
    measure: Callable[..., Row],
    *more: Any,
    **variables: str,
) -> Part:
    """`targets` are for the mean and the lowest.

    `measure(row, rounds, *more)` runs in a process of its own, with the environment `variables`.
    """
    variables |= HUGE_PAGES
    return Part(
        rows,
        quick,
        lambda row, options: alone.call(measure, row, options.rounds, *more, **variables),
        COLUMNS,
        lambda rows: summary("Speed over the tuned CPU", rows, "speed", *targets),
    )


_of_architectures = functools.partial(speed_part, tuple(ARCHITECTURES))
TRAINING = _of_architectures(("smollm2", "resnet50"), (1.3, 0.8), _steps, True, "float32", False)
TRAINING_NO_KERNELS = _of_architectures(
    (), (), _steps, True, "float32", False, TORCH_TPU_CPU_KERNELS="0"
)
TRAINING_BF16 = _of_architectures(("vit",), (1.3, 0.7), _steps, True, "bfloat16", False)
INFERENCE = _of_architectures(("bert", "mobilenet"), (1.3, 0.8), _steps, False, "float32", False)
INFERENCE_BF16 = _of_architectures(("bert",), (1.3, 0.8), _steps, False, "bfloat16", False)
# Only warm steps are timed, so the rows share what Inductor builds once, such as its headers.
_INDUCTOR_CACHE = str(alone.PROJECT / "build" / "bench" / "inductor")
COMPILED = _of_architectures(
    (), (1.2,), _steps, True, "float32", True, TORCHINDUCTOR_CACHE_DIR=_INDUCTOR_CACHE
)
GENERATE = speed_part(
    ("float32/1", "float32/8", "bfloat16/1", "bfloat16/8"), ("float32/1",), (1.3, 1.0), _generate
)
