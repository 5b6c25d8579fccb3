"""What work costs the first time: a training step, and a long loop of tiny steps."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean

import torch
from torch import Tensor

from . import alone
from .architectures import ARCHITECTURES
from .parts import Options, Part, Row, Rows, checked_error, highest
from .steps import HUGE_PAGES, Training, keep_freed_memory, tuned_for_cpu
from .timing import Figure, open_device, programs, seconds_per_call, tpu


def _first_steps(name: str, count: int) -> list[Row]:
    open_device()
    step, steps = Training(name, "tpu"), []
    tpu.synchronize()
    for _ in range(count):
        before, start = programs(), time.process_time()
        seconds = seconds_per_call(step, "fused", 1)
        spent = time.process_time() - start
        steps.append({"seconds": seconds, "cpu_time": spent, "programs": programs() - before})
    return steps


def _cold(name: str) -> Row:
    """The second step shows whether the first only put its compiles off."""
    first, second = _first_steps(name, 2)
    return {"cold": first, "second": second, "fallbacks": tpu.metrics()["fallbacks"]}


def _warm_and_cpu(name: str) -> Row:
    (warm,) = _first_steps(name, 1)
    keep_freed_memory()
    return {"warm": warm, "cpu_seconds": tuned_for_cpu(Training, name, torch.float32)[1]}


def _first_step(name: str, _options: Options) -> Row:
    with tempfile.TemporaryDirectory() as caches:
        row: Row = alone.call(_cold, name, caches=caches, **HUGE_PAGES)
        row |= alone.call(_warm_and_cpu, name, caches=caches, **HUGE_PAGES)
    return row | {
        f"{key}_steps": row[key]["seconds"] / row["cpu_seconds"] for key in ("cold", "warm")
    }


def _first_step_figures(rows: Rows) -> Iterator[Figure]:
    cold, warm = (geometric_mean(r[k] for r in rows.values()) for k in ("cold_steps", "warm_steps"))
    yield Figure("First step in tuned CPU steps, cold, mean", cold, at_most=25)
    yield highest("First step in tuned CPU steps, cold", rows, "cold_steps", 100)
    yield Figure("First step in tuned CPU steps, warm disk cache, mean", warm, at_most=5)


FIRST_STEP = Part(
    tuple(ARCHITECTURES),
    ("bert", "convnext", "lstm"),
    _first_step,
    {
        "CPU step, s": "{cpu_seconds:.2f}",
        "Cold, s": "{cold[seconds]:.1f}",
        "Programs": "{cold[programs]}",
        "Cold, in CPU steps": "{cold_steps:.0f}",
        "Warm disk cache, in CPU steps": "{warm_steps:.1f}",
        "Second step, s": "{second[seconds]:.1f}",
        "Its new programs": "{second[programs]}",
    },
    _first_step_figures,
)


def _returns(rewards: Tensor) -> Tensor:
    running, returns = torch.zeros_like(rewards[0]), []
    for reward in rewards.flip(0):
        running = reward + 0.99 * running
        returns.append(running)
    return torch.stack(returns)


def _in_place(x: Tensor) -> Tensor:
    for row in range(1, len(x)):
        x[row] += 0.5 * x[row - 1]
    return x


def _chain(x: Tensor) -> Tensor:
    position, speed = x[0], x[1]
    for _ in range(len(x)):
        speed = 0.99 * speed - 0.01 * position.sin()
        position = position + 0.01 * speed
    return position


_LOOPS: dict[str, Callable[[Tensor], Tensor]] = {
    "returns": _returns,
    "in_place": _in_place,
    "chain": _chain,
}


def _run_loop(name: str, steps: int) -> Row:
    open_device()
    torch.manual_seed(0)
    x, before, start = torch.randn(steps, 16), programs(), time.process_time()
    got = _LOOPS[name](x.to("tpu")).cpu()
    row = {"cpu_time": time.process_time() - start, "programs": programs() - before}
    error = checked_error([got], [_LOOPS[name](x)], 1e-3)
    return row | {"error": error, "fallbacks": tpu.metrics()["fallbacks"]}


def _loop(row: str, _options: Options) -> Row:
    name, steps = row.split("/")
    result: Row = alone.call(_run_loop, name, int(steps))
    return result


def _loop_figures(rows: Rows) -> Iterator[Figure]:
    for name in _LOOPS:
        if short := rows.get(f"{name}/500"):
            yield Figure(f"{name}, CPU seconds for 500 steps", short["cpu_time"], at_most=3)
            if long := rows.get(f"{name}/5000"):
                growth = long["cpu_time"] / short["cpu_time"]
                yield Figure(f"{name}, 5,000 steps over 500", growth, at_most=10)


LOOPS = Part(
    tuple(f"{name}/{steps}" for name in _LOOPS for steps in (500, 5000)),
    ("returns/500", "returns/5000"),
    _loop,
    {"CPU time, s": "{cpu_time:.2f}", "Programs": "{programs}"},
    _loop_figures,
)
