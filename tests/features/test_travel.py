"""Tensors that leave the device for another process, library or program, and forward mode."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.testing import assert_close

from tests.support import on_both

slow = pytest.mark.slow
POOL = """
import multiprocessing, torch

def double(x):
    return 2 * x.detach(), x.device.type, x.requires_grad

if __name__ == "__main__":
    x = torch.arange(6.0, device="tpu").view(2, 3)[:, 1].requires_grad_()
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            result, *facts = pool.apply_async(double, (x,)).get(100)
            print(method, result.tolist(), result.device.type, *facts)
"""


@slow
def test_to_and_from_a_worker(python, tmp_path):
    (script := tmp_path / "pool.py").write_text(POOL)
    output = python([script])
    assert "spawn [2.0, 8.0] tpu tpu True" in output
    assert "fork [2.0, 8.0] cpu cpu True" in output and "arrives on the CPU" in output


def test_dlpack_copies():
    x = torch.arange(6.0).view(2, 3).T
    assert_close(
        [torch.from_dlpack(x.to("tpu")), torch.tensor(np.from_dlpack(x.to("tpu")))], [x, x]
    )
    with pytest.raises(BufferError, match="only copy"):
        np.from_dlpack(x.to("tpu"), copy=False)


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


MODULES = {
    "attention": (Attend, (1, 2, 5, 4)),
    "lstm": (lambda: nn.LSTM(4, 3), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3), (3, 2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 3), (2, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 3), (2, 4)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), (1, 2, 5, 4)),
}


@slow
@pytest.mark.parametrize("name", MODULES)
def test_an_exported_program_runs_on_the_cpu(name):
    module, x = MODULES[name][0]().eval(), torch.randn(MODULES[name][1])
    want = module(x)
    program = torch.export.export(module.to("tpu"), (x.to("tpu"),)).run_decompositions()
    assert_close(move_to_device_pass(program, "cpu").module()(x), want)


@pytest.mark.parametrize(
    "name", [x if x == "gru cell" else pytest.param(x, marks=slow) for x in MODULES]
)
def test_forward_mode(name):
    def program(device):
        module, x = MODULES[name][0]().eval().to(device), torch.randn(MODULES[name][1]).to(device)
        if device.type == "tpu":
            return torch.func.jvp(module, (x,), (x.cos(),))
        # The CPU's fast kernels for these have no forward mode either.
        with (
            torch.backends.mkldnn.flags(False),
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ):
            return torch.func.jvp(module, (x,), (x.cos(),))

    assert_close(*on_both(program))
