"""Attention on sequences that are long enough to be computed in blocks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.conformance.libtpu import compiling_for_tpu, topology
from tests.support import on_both, to_cpu
from torch_tpu import _C, _compiler


def operands(device, queries, keys, dtype=torch.float32, batch=1, heads=(2, 1), features=(8, 4)):
    """With the heads inside the positions, as a model's projections leave them."""
    shapes = [
        (batch, queries, heads[0], features[0]),
        (batch, keys, heads[1], features[0]),
        (batch, keys, heads[1], features[1]),
    ]
    # Exact in every dtype.
    values = [torch.randn(shape).bfloat16().to(device, dtype) for shape in shapes]
    return [value.transpose(1, 2).requires_grad_() for value in values]


def with_gradients(output, inputs):
    cotangent = torch.randn(output.shape).bfloat16().to(output.device, output.dtype)
    return output, *torch.autograd.grad(output, inputs, cotangent)


def attend(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"),
    [(1024, 1536, False), (1100, 1030, True), (700, 1601, True), (130, 8200, False)],
)
def test_values_and_gradients(queries, keys, is_causal):
    def program(device):
        inputs = operands(device, queries, keys, heads=(4, 2))
        return with_gradients(attend(*inputs, is_causal=is_causal, scale=0.4), inputs)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(1100, 1030), (2, 1, 1, 1030), (1, 4, 1100, 1)])
def test_a_learned_bias(shape):
    def program(device):
        inputs = operands(device, 1100, 1030, batch=2, heads=(4, 2))
        inputs.append(torch.randn(shape).to(device).requires_grad_())
        return with_gradients(attend(*inputs), inputs)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_masks_that_hide_whole_blocks_and_whole_rows(hidden):
    def program(device):
        inputs = operands(device, 1100, 1030)
        mask = torch.zeros(1100, 1030)
        mask[:, :600] = mask[5] = mask[1000] = hidden
        # The CPU's fused kernel loses the total of a row that is hidden by a finite number.
        with torch.nn.attention.sdpa_kernel(backend_for(device)):
            return with_gradients(attend(*inputs, mask.to(device)), inputs)

    def backend_for(device):
        backends = torch.nn.attention.SDPBackend
        return backends.MATH if device.type == "cpu" else backends.FLASH_ATTENTION

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


def test_dropout_has_the_mask_of_the_whole_matrix():
    inputs = operands("tpu", 1100, 1030)
    torch.tpu.manual_seed(1)
    kept = torch.rand(1, 2, 1100, 1030, device="tpu").cpu() >= 0.3
    torch.manual_seed(1)
    actual = with_gradients(attend(*inputs, dropout_p=0.3), inputs)
    query, key, value = inputs = [x.requires_grad_() for x in to_cpu(inputs)]
    torch.manual_seed(1)
    expected = ((query @ key.mT / math.sqrt(8)).softmax(-1) * kept / 0.7) @ value
    assert_close(to_cpu(actual), with_gradients(expected, inputs), rtol=1e-4, atol=1e-5)


def test_bfloat16_under_torch_compile():
    def program(device):
        on_tpu = device.type == "tpu"
        inputs = operands(device, 1152, 1152, torch.bfloat16 if on_tpu else torch.float32)
        function = torch.compile(attend, fullgraph=True) if on_tpu else attend
        return [x.float() for x in with_gradients(function(*inputs, is_causal=True), inputs)]

    assert_close(*on_both(program), rtol=2e-2, atol=2e-2)


@pytest.mark.libtpu
@pytest.mark.slow
def test_memory_on_a_tpu_is_linear():
    def needed(length):
        inputs = operands("tpu", length, length, torch.bfloat16, features=(16, 16))
        padding = torch.arange(length, device="tpu")[None] < 4000
        with compiling_for_tpu() as texts:
            results = with_gradients(attend(*inputs, padding, dropout_p=0.1), inputs)
        assert all(x.isfinite().all() for x in to_cpu(results))
        options = _compiler.default_options(_C.Target.tpu)
        return max(topology("v5e").compile(text, options) for text in texts)

    assert needed(8192) <= 2.5 * needed(4096)
