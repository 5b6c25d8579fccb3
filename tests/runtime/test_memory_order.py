"""A program needs about the memory that its ops would need one after another.

The device refuses a program whose scratch memory, as the compiler reports it, does not fit, and
splits it. So these tests leave little room, and count the splits.
"""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.environment import IS_SIMULATED
from tests.support import on_both, resident_mib, spare_memory, total
from torch_tpu import _settings

pytestmark = pytest.mark.skipif(IS_SIMULATED, reason="it has no compiler that minds its memory")
MIB = 1 << 20


@contextlib.contextmanager
def whole_within(size):
    before = total("splits")
    with spare_memory(size):
        yield
        assert total("splits") == before


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointing_holds_one_block(compiled):
    """Each of the eight blocks has two activations of 8 MiB."""

    def gradients(device):
        blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)) for _ in range(8)
        ).to(device)

        def loss(x):
            for block in blocks:
                x = x + checkpoint(block, x, use_reentrant=False)
            return x.square().mean()

        run = torch.compile(loss) if compiled and device.type == "tpu" else loss
        with whole_within(44 * MIB):
            run(torch.randn(4096, 8).to(device)).backward()
        return [weight.grad for weight in blocks.parameters()]

    assert_close(*on_both(gradients))


ROUNDS = (
    lambda total, x, w, i: total + (x + i).softmax(-1).amax(0),
    lambda total, x, w, i: total + (x[:, :8].roll(i, 0) @ w).relu(),
    lambda total, x, w, i: total + ((x[:, :8] + i) @ w).logsumexp(0),
)


@pytest.mark.parametrize("seed", range(4))
def test_a_loop_holds_one_round(seed):
    """Each of twenty rounds makes 4 MiB, or twice that. The last loop mixes their kinds."""
    rounds = [ROUNDS[seed]] * 20 if seed < 3 else random.Random(0).choices(ROUNDS, k=20)

    def result(device):
        x, w, total = torch.randn(1024, 1024).to(device), torch.randn(8, 1024).to(device), 0
        with whole_within(28 * MIB):
            for i, one_round in enumerate(rounds):
                total = one_round(total, x, w, i)
        return total

    assert_close(*on_both(result), rtol=1e-4, atol=1e-3)


def test_empty_cache_gives_memory_back():
    if not _settings.current().lowered_for.shares_host:
        pytest.skip("the device has memory of its own")
    torch.tpu.empty_cache()
    before = resident_mib()
    x = torch.ones(96 * MIB, dtype=torch.uint8, device="tpu")
    torch.tpu.synchronize()
    assert resident_mib() > before + 64
    del x
    torch.tpu.empty_cache()
    assert resident_mib() < before + 32
