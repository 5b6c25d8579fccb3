"""The training loop. It is the one that you would write for CUDA."""

from __future__ import annotations

import contextlib
import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from tqdm import tqdm, trange

from .checkpoint import Checkpoint
from .errors import fail

WARM_UP_STEPS = 3


def autocast(options: Namespace) -> torch.autocast:
    return torch.autocast(options.device.type, torch.bfloat16, options.dtype == "bfloat16")


@contextlib.contextmanager
def inference(model: nn.Module, options: Namespace) -> Iterator[None]:
    model.eval()
    with torch.no_grad(), autocast(options):
        yield


def train(
    model: nn.Module,
    loss_of: Callable[..., Tensor],
    batch_of: Callable[[int], Sequence[Tensor]],
    options: Namespace,
    **about: object,
) -> None:
    """Moves the model to the device, resumes if there is a checkpoint, and trains to `--steps`.

    `batch_of(size)` gives the arguments of `loss_of`, on the CPU. A checkpoint resumes only if it
    was saved with the same `about`.
    """
    model.to(options.device).train()
    if options.compile:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    done, checkpoint = 0, None
    if options.checkpoint:
        about = {"example": options.example, "size": options.size} | about
        checkpoint = Checkpoint(options.checkpoint, about, model, optimizer, options.device)
        if done := checkpoint.resume():
            print(f"resumed from {options.checkpoint} at step {done}")
    if done >= options.steps:
        return
    if checkpoint:
        checkpoint.check_writable()

    warm_from = min(done + WARM_UP_STEPS, options.steps - 1)
    title = f"training on {options.device}"
    progress = trange(done, options.steps, initial=done, total=options.steps, desc=title)
    for step in progress:
        if step == warm_from:
            warm_time, warm_compiles = settle(options.device)
        for group in optimizer.param_groups:
            group["lr"] = options.lr * (1 + math.cos(math.pi * step / options.steps)) / 2
        batch = [part.to(options.device) for part in batch_of(options.batch)]
        with autocast(options):
            loss = loss_of(*batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

        done = step + 1
        if step % 25 == 0:
            progress.set_postfix(loss=f"{finite(loss):.3f}", refresh=False)
        if options.log_every and done % options.log_every == 0:
            tqdm.write(f"step {done}: loss {loss.item():.6f}")
        if checkpoint and (done % options.save_every == 0 or done == options.steps):
            finite(loss)
            require_finite(all_finite(model, optimizer))
            checkpoint.save(done)

    end_time, compiles = settle(options.device)
    milliseconds = 1e3 * (end_time - warm_time) / (options.steps - warm_from)
    late = (
        f", {compiles - warm_compiles} compiles once warm" if options.device.type == "tpu" else ""
    )
    print(f"loss {finite(loss):.3f}, {milliseconds:.1f} ms a step on {options.device}{late}")


def finite(loss: Tensor) -> float:
    """Stops a run that has diverged, before it can replace a good checkpoint."""
    if not math.isfinite(value := loss.item()):
        fail(f"the loss is {value}. Try a lower --lr.")
    return value


def all_finite(model: nn.Module, optimizer: torch.optim.Optimizer) -> bool:
    """A finite loss does not show this, since it is from before the update."""
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    tensors = [*model.parameters(), *state]
    # Of a tensor that is spread over ranks, each checks its own part.
    parts = [x.to_local() if isinstance(x, DTensor) else x for x in tensors]
    # A buffer may hold infinities on purpose, as a mask does.
    flags = [x.isfinite().all() for x in parts] + [~x.isnan().any() for x in model.buffers()]
    return all(map(bool, flags))


def require_finite(is_finite: bool) -> None:
    if not is_finite:
        fail(
            "the weights or the optimizer's state are no longer finite, so they were not saved. "
            "Try a lower --lr."
        )


def settle(device: torch.device) -> tuple[float, int]:
    """Waits for the device, and returns the time and the number of programs so far."""
    module = torch.get_device_module(device)
    module.synchronize(device)
    totals = module.metrics() if device.type == "tpu" else {}
    return time.perf_counter(), totals.get("compiles", 0) + totals.get("disk_hits", 0)


def report(options: Namespace) -> None:
    if options.device.type == "tpu":
        tpu = torch.get_device_module("tpu")
        totals = tpu.metrics()
        print(
            f"{totals['compiles']} compiles in {totals['compile_seconds']:.1f} s, "
            f"{sum(totals['fallbacks'].values())} CPU fallbacks, "
            f"XLA device: {tpu.get_device_name()}"
        )
