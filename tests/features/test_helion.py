"""Helion's Pallas back end, through our bridge to JAX."""

import pytest
import torch
from torch.testing import assert_close

from tests.for_tpu import compiling_for_tpu
from tests.support import dumped_programs, moved

helion = pytest.importorskip("helion", reason="`make setup-bench` installs it")
hl = pytest.importorskip("helion.language")
pytestmark = pytest.mark.slow


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[8, 128]))
def swish(x):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size()):
        out[tile] = x[tile] * torch.sigmoid(x[tile])
    return out


@helion.kernel(backend="pallas", config=helion.Config(block_sizes=[8, 128]))
def add_to(total, x):
    for tile in hl.tile(x.size()):
        total[tile] = total[tile] + x[tile]


def test_a_kernel_is_part_of_a_program():
    x = torch.randn(16, 256)
    with dumped_programs() as texts:
        got = swish(x.to("tpu").cos()).cpu()
    assert_close(got, torch.nn.functional.silu(x.cos()))
    assert any("spliced_" in text and "cosine" in text for text in texts)


def test_a_kernel_writes_to_its_argument():
    total, x = moved(torch.randn(2, 16, 256).unbind(), "tpu")
    want = total.cpu() + 2 * x.cpu()
    for _ in range(2):
        add_to(total, x)
    assert_close(total.cpu(), want)


def test_a_kernel_is_lowered_for_mosaic(generations):
    x = torch.randn(24, 256)
    with compiling_for_tpu(*generations) as texts:
        assert_close(swish(x.to("tpu")).cpu(), torch.nn.functional.silu(x))
    assert any("tpu_custom_call" in text for text in texts)
