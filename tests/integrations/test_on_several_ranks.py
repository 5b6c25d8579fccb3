"""What accelerate, Trainer and TorchTitan would do otherwise on the tpu than on GPUs."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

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


def test_torchtitans_deterministic_mode_keeps_our_attention(monkeypatch):
    """Against a stand-in that has the two names which that mode involves."""

    class FlexAttention:
        @staticmethod
        def compiled_flex_attn(*args, **kwargs):
            return FlexAttention._compiled_flex_attn(*args, **kwargs)

    x, outputs = torch.randn(1, 2, 8, 4), []

    def main():
        FlexAttention._compiled_flex_attn = flex.flex_attention
        mask = flex.create_block_mask(lambda b, h, row, column: row >= column, 1, 1, 8, 8, "cpu")
        options = {"score_mod": None, "scale": None, "enable_gqa": False, "kernel_options": {}}
        output, _ = FlexAttention.compiled_flex_attn(
            *[x.tpu()] * 3, block_mask=mask, return_aux=flex.AuxRequest(), **options
        )
        outputs.append(output.cpu())

    attention = types.SimpleNamespace(FlexAttention=FlexAttention)
    monkeypatch.setitem(sys.modules, "torchtitan.models.common.attention", attention)
    monkeypatch.setitem(sys.modules, "torchtitan.train", types.SimpleNamespace(main=main))
    monkeypatch.setattr(torch, "__version__", "2.14.0")
    monkeypatch.setattr(sys, "argv", ["train"])
    torchtitan._main()
    assert_close(outputs, [F.scaled_dot_product_attention(x, x, x, is_causal=True)])
    assert sys.argv == ["train"]
