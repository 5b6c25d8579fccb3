"""What accelerate, Trainer and TorchTitan would do otherwise on the tpu than on GPUs."""

import sys
import types

import pytest
import torch

from tests.distributed.ranks import results
from torch_tpu.integrations import torchtitan


def ask_for_the_old_fsdp():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    with pytest.raises(NotImplementedError, match="FSDP version 1") as caught:
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1))
    return str(caught.value)


@pytest.mark.slow
def test_sharding_that_cannot_run_raises_and_never_becomes_ddp():
    assert all("fsdp_version=2" in message for message in results(ask_for_the_old_fsdp, 2))


def train_on_uneven_inputs():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for _ in range(1 + 2 * accelerator.process_index):
            optimizer.zero_grad()
            accelerator.backward(model(torch.ones(1, device=accelerator.device)).sum())
            optimizer.step()
    return model.module.weight.item()


@pytest.mark.slow
def test_accelerate_joins_uneven_inputs():
    # The rank that has finished adds zeros to the last two means.
    assert results(train_on_uneven_inputs, 2) == [-2, -2]


def test_torchtitan_keeps_its_arguments_on_a_newer_torch(monkeypatch):
    seen = []
    train = types.SimpleNamespace(main=lambda: seen.extend(sys.argv))
    monkeypatch.setitem(sys.modules, "torchtitan.train", train)
    monkeypatch.setattr(torch, "__version__", "2.14.0")
    monkeypatch.setattr(sys, "argv", ["train"])
    torchtitan._main()
    assert seen == ["train"]
