"""Plain Python works or raises. It never ends the process."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import fused_and_strict, on_both

# Each of these calls reads a tensor through its pointer, or raises where C++ allows no exception.
REFUSED = """
import pytest, torch

x = torch.arange(6.0).to("tpu").view(3, 2)
sizes, state = torch.tensor([2, 1]).to("tpu"), x[:2].view(1, 2, 2)
rows = [torch.ones(n, 2, device="tpu", requires_grad=True) for n in (1, 3)]
bits = torch.ones(2, 30, dtype=torch.long, device="tpu")

def recurrent(op, gates, state):
    return op(x, sizes, state, [x.new_ones(2 * gates, 2)] * 2, False, 1, 0.0, False, False)

for call in (
    lambda: torch.nested.as_nested_tensor(rows).unbind(),
    lambda: torch.nested.narrow(rows[1], 1, 0, 1, layout=torch.strided).unbind(),
    lambda: torch.choose_qparams_optimized(x.flatten(), 6, 4, 0.1, 4),
    lambda: torch.fbgemm_linear_quantize_weight(x),
    lambda: torch.fbgemm_pack_gemm_matrix_fp16(x),
    lambda: torch.fbgemm_pack_quantized_matrix(x.char()),
    lambda: torch._saturate_weight_to_fp16(x),
    lambda: torch._rowwise_prune(x, x[:, 0] > 0, torch.int32),
    lambda: torch._sobol_engine_initialize_state_(bits, 2),
    lambda: torch._sobol_engine_ff_(sizes, 2, bits, 2, 0),
    lambda: torch._grid_sampler_2d_cpu_fallback(x[None, None], x[None, None], 0, 0, False),
    lambda: torch._reshape_from_tensor(x[0], sizes),
    lambda: recurrent(torch.lstm, 4, [state, state]),
    lambda: recurrent(torch.gru, 3, state),
    lambda: recurrent(torch.rnn_tanh, 1, state),
    lambda: recurrent(torch.rnn_relu, 1, state),
):
    with pytest.raises(RuntimeError, match="CPU"):
        call()
print(x.sum().item())
"""


def test_what_needs_the_hosts_memory_says_so(python):
    assert python(REFUSED).endswith("15.0\n")


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32, torch.complex64])
@fused_and_strict
def test_byteswap(dtype):
    def program(device):
        x = torch.arange(6.0).to(device) + 1
        x.untyped_storage().byteswap(dtype)
        return x.view(torch.int32)

    assert_close(*on_both(program))


def test_ops_whose_composite_is_the_cpus_kernel():
    def program(device):
        x = torch.randn(3, 2).to(device)
        statistics = x[0], x[1].abs()
        return (
            torch.ops.aten._batch_norm_no_update(x, None, None, *statistics, 0.1, 1e-5)[0],
            torch.ops.aten.range.out_(1, 3, out=x.new_empty(0)),
        )

    assert_close(*on_both(program))


def test_a_cpu_tensor_is_filled_from_a_number_on_the_device():
    def program(device):
        value, x = torch.tensor(3.0).to(device) + 1, torch.zeros(3, 3)
        x[0].fill_(value)
        x[1].index_fill_(0, torch.tensor([1]), value)
        x[2][torch.tensor([True, False, True])] = value
        return x

    assert_close(*on_both(program))


@pytest.mark.parametrize("dtype, end", [(torch.float32, 2e38), (torch.float16, 4e4)])
@fused_and_strict
def test_uniform_wider_than_the_dtype(dtype, end):
    for device in ("cpu", "tpu"):
        with pytest.raises(RuntimeError, match="uniform_"):
            torch.empty(8, dtype=dtype, device=device).uniform_(-end, end)


@pytest.mark.parametrize("pool", [F.adaptive_max_pool2d, F.adaptive_max_pool3d])
@fused_and_strict
def test_the_gradient_of_pooling_to_nothing_is_refused(pool):
    x = torch.ones(2, 3, 4, 4, device="tpu", requires_grad=True)
    with pytest.raises(RuntimeError, match="non-zero size"):
        torch.autograd.grad(pool(x, 0).sum(), x)


@fused_and_strict
def test_threshold_in_place_on_an_expanded_tensor():
    def program(device):
        row = torch.tensor([-2.0, 3.0], device=device)
        F.threshold_(row.expand(4, 2), 0.0, -1.0)
        return row

    assert_close(*on_both(program))
