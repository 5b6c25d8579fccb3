"""The forms that only arrays of some size take on the CPU plugin, where no kernel stands in."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import dumped_programs, on_both
from torch_tpu import _C, _settings

pytestmark = pytest.mark.skipif(
    not _settings.current().lowered_for.shares_host, reason="they are the CPU's"
)


@pytest.fixture(autouse=True)
def without_kernels():
    with _settings.within(lowered_for=_C.Target.named("plain_cpu")):
        yield


def count_of(instruction, texts):
    return len(re.findall(rf"stablehlo\.{instruction}\b", "\n".join(texts)))


def results_of(instruction, texts):
    """The type of each such instruction's result, as in "2x3xf32"."""
    return re.findall(
        rf"stablehlo\.{instruction}\b.*tensor<(\w+)>\)$", "\n".join(texts), re.MULTILINE
    )


def assert_same_with_gradients(function, *shapes):
    """Returns the programs' texts."""

    def program(device):
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        result = function(*inputs)
        return result, torch.autograd.grad(result, inputs, torch.randn(result.shape).to(device))

    with dumped_programs() as texts:
        torch.testing.assert_close(*on_both(program), rtol=1e-4, atol=1e-4)
    return texts


@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(16, 8, 128), (67, 3, 211), (1, 4099, 1)])
def test_sums_in_stages(shape, dims):
    x = torch.randint(-9, 10, shape).float()
    with dumped_programs() as texts:
        assert torch.equal(x.to("tpu").sum(dims).cpu(), x.sum(dims))
    can_be_folded = any(shape[dim] >= 4 for dim in dims)
    assert (count_of("reduce", texts) > 1) == can_be_folded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("name", ["max", "min"])
def test_extremes_in_stages(name, dtype, exact_sizes):
    x = torch.randint(-999, 1000, (9, 4099)).to(dtype)
    x[0, -1], x[1, -1] = 1000, -1000
    if dtype.is_floating_point:
        x[2, 7] = x[2, 3000] = x[3, -1] = torch.nan
    with dumped_programs() as texts:
        got = [part.cpu() for part in getattr(x.to("tpu"), name)(1)]
    torch.testing.assert_close(got, list(getattr(x, name)(1)), rtol=0, atol=0, equal_nan=True)
    assert count_of("reduce", texts) > 2


def test_softmax_in_stages_of_huge_scaled_numbers():
    x = torch.randn(8, 1031) * 1e12
    with dumped_programs() as texts:
        torch.testing.assert_close((x.to("tpu") * 0.3).softmax(1).cpu(), (x * 0.3).softmax(1))
    assert count_of("reduce", texts) > 2


def test_an_image_keeps_its_values_between_convolutions():
    def block(x, w, shift):
        y = F.conv2d(x, w, padding=1)
        z = F.silu(F.group_norm(y, 2)) + shift[:, :, None, None]
        z = F.interpolate(torch.cat([z, y.transpose(2, 3)], 1)[:, 2:6], scale_factor=2)
        z = F.conv2d(F.pad(z, (0, 1, 2, 0)), w, stride=2)
        return torch.cat([z.flatten(1), z.amax(2).flatten(1), z.flatten(2).sum(1)], 1)

    texts = assert_same_with_gradients(block, (2, 4, 6, 6), (4, 4, 3, 3), (2, 4))
    assert "2x6x6x8xf32" in results_of("concatenate", texts), "the channels should stay last"


def test_adam_on_a_convolution_weight():
    def program(device):
        weight = nn.Parameter(torch.randn(32, 16, 3, 3).to(device))
        weight.grad = torch.randn(weight.shape).to(device)
        for fused in (False, True):
            torch.optim.Adam([weight], lr=0.1, fused=fused).step()
        return weight

    with dumped_programs() as texts:
        torch.testing.assert_close(*on_both(program))
    assert "4608xf32" in results_of("optimization_barrier", texts), "it should be one flat loop"
