"""The training loop for several ranks, which `torchrun` starts."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from .errors import fail
from .loop import WARM_UP_STEPS, all_finite, finite, require_finite, settle

# Ranks may hold different parameters, so each one's settings are stored by its name.
BY_NAME = states.StateDictOptions(flatten_optimizer_state_dict=True)


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    if "RANK" not in os.environ:
        fail("start this with `torchrun --nproc-per-node CHIPS`.")
    dist.init_process_group()
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    yield
    dist.destroy_process_group()


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def share(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """This rank's part of a batch."""
    if len(tensor) % (ranks := dist.get_world_size(group)):
        fail(f"--batch {len(tensor)} cannot be divided among {ranks} ranks.")
    return tensor.chunk(ranks)[dist.get_rank(group)]


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = states.get_state_dict(model, optimizer, options=BY_NAME)
    return {"model": weights, "optimizer": moments}


def saved_steps(folder: Path) -> list[int]:
    """A checkpoint's metadata is written last, so one that has it is whole."""
    return sorted(int(path.parent.suffix[1:]) for path in folder.glob("step.[0-9]*/.metadata"))


def resume(folder: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if folder is None or not (steps := saved_steps(folder)):
        return 0
    state = state_of(model, optimizer)
    load(state, checkpoint_id=folder / f"step.{steps[-1]}")
    states.set_model_state_dict(model, state["model"])
    states.set_optimizer_state_dict(model, optimizer, state["optimizer"], options=BY_NAME)
    say(f"resumed from {folder} at step {steps[-1]}")
    return steps[-1]


def mean(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return finite(total) / dist.get_world_size()


def train(
    model: nn.Module,
    loss_of: Callable[..., Tensor],
    batch_of: Callable[[int], Sequence[Tensor]],
    options: Namespace,
) -> None:
    """Every rank draws the same batch, from which `loss_of` takes what it needs.

    `--checkpoint` is a folder, and resumes with any number of ranks.
    """
    # One update cannot mix parameters that lie on different meshes.
    by_mesh: dict[object, list[Tensor]] = {}
    for weight in model.parameters():
        by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], options.lr)
    done = resume(options.checkpoint, model, optimizer)
    if done >= options.steps:
        return
    warm_from = min(done + WARM_UP_STEPS, options.steps - 1)
    for step in range(done, options.steps):
        if step == warm_from:
            warm_time, warm_compiles = settle(options.device)
        for group in optimizer.param_groups:
            group["lr"] = options.lr * (1 + math.cos(math.pi * step / options.steps)) / 2
        torch.default_generator.manual_seed(options.seed + step)
        loss = loss_of(*batch_of(options.batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        done = step + 1
        if step == 0 or done % (options.log_every or 25) == 0:
            say(f"step {done}: loss {mean(loss):.6f}")
        if options.checkpoint and (done % options.save_every == 0 or done == options.steps):
            mean(loss)
            healthy = torch.tensor(int(all_finite(model, optimizer)), dtype=torch.int32)
            dist.all_reduce(healthy := healthy.to(options.device), dist.ReduceOp.MIN)
            require_finite(bool(healthy))
            save(state_of(model, optimizer), checkpoint_id=options.checkpoint / f"step.{done}")
            for old in saved_steps(options.checkpoint)[:-1] if dist.get_rank() == 0 else ():
                shutil.rmtree(options.checkpoint / f"step.{old}")

    end_time, compiles = settle(options.device)
    milliseconds = 1e3 * (end_time - warm_time) / (options.steps - warm_from)
    say(
        f"loss {mean(loss):.3f}, {milliseconds:.1f} ms a step on {dist.get_world_size()} ranks, "
        f"{compiles - warm_compiles} compiles once warm"
    )
