"""Ranks may run different code; a job ends with a result or an error, never a hang."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import launch, seconds


def in_a_group(program, *arguments):
    dist.init_process_group("tpu_dist", timeout=seconds(60))
    value = program(torch.device("tpu"), dist.get_rank(), *arguments)
    dist.barrier()
    dist.destroy_process_group()
    return value


def two_ranks(program, *arguments):
    mode = torch.tpu.eager_mode.value
    return launch(in_a_group, 2, program, *arguments, TORCH_TPU_EAGER_MODE=mode)


def scalar_model(device):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 10.0)
    model = DistributedDataParallel(layer.to(device))
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def rank_zero_saves(device, rank, folder):
    model, opt = scalar_model(device)
    for step in range(4):
        opt.zero_grad()
        loss = model(torch.full((1, 1), rank + 1.0, device=device)).sum()
        loss.backward()
        opt.step()
        if rank == 0:
            print(f"step {step} loss {loss.item()}", flush=True)
            torch.save(model.module.state_dict(), folder / f"step{step}.pt")
    return model.module.weight.item()


def test_only_rank_zero_prints_and_saves(device, tmp_path):
    """Printing and saving on rank 0 alone stalls no DDP (pytorch/xla#4571, pytorch/xla#2439)."""
    first, second = two_ranks(rank_zero_saves, tmp_path)
    assert [(o.status, o.value) for o in (first, second)] == [(0, 7.0)] * 2, first.output
    assert "step 3 loss 7.75" in first.output
    saved = [torch.load(tmp_path / f"step{i}.pt", map_location="cpu") for i in range(4)]
    assert [state["weight"].item() for state in saved] == [9.25, 8.5, 7.75, 7.0]


def one_rank_raises(device, rank):
    total = torch.tensor([rank + 3.0], device=device)
    dist.all_reduce(total)
    print("first sum", total.item(), flush=True)
    dist.barrier()
    if rank == 0:
        raise ValueError("bad sample on rank zero")
    dist.all_reduce(total)
    print("unreachable sum", total.item(), flush=True)


def test_an_exception_on_one_rank_ends_the_job(device):
    """One rank raises while the other waits; both fail and show why (pytorch/xla#7974)."""
    for outcome in two_ranks(one_rank_raises):
        assert "first sum 7.0" in outcome.output
        assert outcome.status == 1
        assert "ValueError: bad sample on rank zero" in outcome.output
        assert not any(line.startswith("unreachable") for line in outcome.output.splitlines())


def uneven_batch_counts(device, rank):
    model, opt = scalar_model(device)
    with model.join():
        for _ in range(5 if rank else 2):
            opt.zero_grad()
            model(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
            opt.step()
    return model.module.weight.item()


def test_uneven_batch_counts_under_join(device):
    """Ranks with 2 and 5 batches end DDP's join() with equal weights (intel/ipex-llm#3626)."""
    outcomes = two_ranks(uneven_batch_counts)
    assert [(o.status, o.value) for o in outcomes] == [(0, 7.0)] * 2, outcomes[0].output
