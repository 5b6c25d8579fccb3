"""Several ranks. They run on the CPU plugin whatever the platform, in processes of their own."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from examples.mingpt.model import GPT
from torch_tpu._distributed import groups

from .timing import WARM_UP_CALLS, Figure, Work, tpu

VOCABULARY, TOKENS, BATCH = 128, 128, 4
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _on_ranks(function: Callable[..., Any], ranks: int, rounds: int) -> Any:
    """What rank 0 returns."""
    variables = {"TORCH_TPU_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        mock.patch.dict(os.environ, variables),
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        jobs = [pool.submit(function, rank, f"{folder}/store", rounds) for rank in range(ranks)]
        return next(iter([job.result() for job in jobs]))


def _in_turns(
    rivals: Mapping[str, Work], rounds: int, calls: int, clock: Callable[[], float]
) -> dict[str, float]:
    """Median seconds a call. All ranks must make the same calls, so their number is fixed."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(-1, rounds):
        for name in list(rivals)[:: 1 if turn % 2 else -1]:
            dist.barrier()
            start = clock()
            for _ in range(calls if turn >= 0 else WARM_UP_CALLS):
                rivals[name]()
            tpu.synchronize()
            samples[name].append((clock() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _training(device: str, sharded_over: DeviceMesh | None) -> Work:
    torch.manual_seed(0)
    gpt = GPT(VOCABULARY, TOKENS, 4, 256, 4).to(device)
    model: nn.Module = gpt
    if sharded_over is None:
        model = nn.parallel.DistributedDataParallel(gpt)
    else:
        for module in (*gpt.blocks, gpt):
            fully_shard(module, mesh=sharded_over)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    ids, targets = torch.randint(VOCABULARY, (2, BATCH, TOKENS))

    def step() -> None:
        logits = model(ids.to(device))
        nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _time_two_ranks(rank: int, store: str, rounds: int) -> dict[str, float]:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::2] or cores)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=2)
    rivals = {}
    for device in ("cpu", "tpu"):
        rivals[f"{device} DDP"] = _training(device, None)
        rivals[f"{device} FSDP2"] = _training(device, init_device_mesh(device, (2,)))
    seconds = _in_turns(rivals, rounds, 2, time.perf_counter)
    dist.destroy_process_group()
    return seconds


def two_ranks(rounds: int) -> list[Figure]:
    seconds = _on_ranks(_time_two_ranks, 2, rounds)
    print("two ranks, ms a step: " + ", ".join(f"{k} {1e3 * v:.1f}" for k, v in seconds.items()))
    return [
        Figure(
            f"{strategy} on two ranks, speed over CPU with Gloo",
            seconds[f"cpu {strategy}"] / seconds[f"tpu {strategy}"],
            at_least=1.0,
        )
        for strategy in ("DDP", "FSDP2")
    ]


def _bytes_between_steps(ranks: int) -> int:
    gc.collect()
    before: int = tpu.memory_allocated()
    step = _training("tpu", DeviceMesh.from_group(dist.new_group(list(range(ranks))), "tpu"))
    step()
    gc.collect()
    after: int = tpu.memory_allocated()
    return after - before


def _collectives(x: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(x, group=group)
    _reduce_scatter(part, x, group=group)
    _all_gather(x, part, group=group)


def _stand_in(_rank: int, _store: str, rounds: int) -> tuple[dict[str, float], dict[int, int]]:
    groups.stand_in_for_world([(number, []) for number in range(256)])
    dist.init_process_group()
    rivals = {}
    for ranks in (2, 16, 256):
        x, part = torch.zeros(512, device="tpu"), torch.zeros(512 // ranks, device="tpu")
        group = dist.new_group(list(range(ranks)))
        rivals[str(ranks)] = functools.partial(_collectives, x, part, group)
    seconds = _in_turns(rivals, rounds, 200, time.thread_time)
    return seconds, {ranks: _bytes_between_steps(ranks) for ranks in (1, 2, 8, 64)}


def _compiled_steps(_rank: int, _store: str, rounds: int) -> dict[str, float]:
    from tools.llama_simple_fsdp import training

    groups.stand_in_for_world([(number, []) for number in range(256)])
    dist.init_process_group()
    rivals = {}
    for ranks in (8, 256):
        grid = torch.arange(ranks).view(-1, 2)
        mesh = DeviceMesh("tpu", grid, mesh_dim_names=("data", "tensor"))
        rivals[str(ranks)] = training("tiny", mesh)
    return _in_turns(rivals, rounds, 10, time.thread_time)


def large_worlds(rounds: int) -> list[Figure]:
    """One process stands for a rank: it records the XLA transport's programs, and has no peers."""
    seconds, held = _on_ranks(_stand_in, 1, rounds)
    print("host µs a collective: " + ", ".join(f"{k}: {v / 3e-6:.1f}" for k, v in seconds.items()))
    print("FSDP2's MB a rank: " + ", ".join(f"{k}: {v / 1e6:.2f}" for k, v in held.items()))
    steps = _on_ranks(_compiled_steps, 1, rounds)
    print("host ms a compiled step: " + ", ".join(f"{k}: {1e3 * v:.1f}" for k, v in steps.items()))
    growth = seconds["256"] / seconds["2"]
    return [
        Figure("A collective's host time, 256 ranks over 2", growth, at_most=1.1),
        Figure(
            "A compiled step's host time, 256 ranks over 8", steps["256"] / steps["8"], at_most=1.1
        ),
        *(
            Figure(
                f"FSDP2's memory on {n} ranks, times {n}, over 1",
                n * held[n] / held[1],
                at_most=1.05,
            )
            for n in (2, 8, 64)
        ),
    ]
