"""Attention on sequences that are long enough to be computed in blocks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.for_tpu import compiling_for_tpu, topology
from tests.support import compiles, on_both, poisoned_padding, spare_memory, to_cpu
from torch_tpu import _C


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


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


@pytest.fixture(params=["blocks", "flash"])
def form(request):
    """The kernel for a TPU runs here in Pallas's interpreter."""
    if request.param == "blocks":
        yield
        return
    with compiling_for_tpu() as texts:
        yield
    assert any("flash_forward" in text for text in texts)


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"),
    [
        (1024, 1536, False),
        (1100, 1030, True),
        slow(700, 1601, True),
        slow(1601, 700, True),
        slow(130, 8200, False),
    ],
)
def test_values_and_gradients(form, queries, keys, is_causal):
    def program(device):
        inputs = operands(device, queries, keys, heads=(4, 2))
        return with_gradients(attend(*inputs, is_causal=is_causal, scale=0.4), inputs)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "learned"),
    [
        ((2, 1, 1, 1030), True),
        slow((1100, 1030), True),
        slow((1, 4, 1100, 1), True),
        slow((2, 1, 1, 1030), False),
        slow((1, 4, 1100, 1), False),
    ],
)
def test_a_bias(form, shape, learned):
    def program(device):
        inputs = operands(device, 1100, 1030, batch=2, heads=(4, 2))
        bias = torch.randn(shape).to(device).requires_grad_(learned)
        return with_gradients(attend(*inputs, bias), inputs + [bias] * learned)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_masks_that_hide_whole_blocks_and_whole_rows(form, hidden):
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
    kept = F.dropout(torch.ones(1, 2, 1100, 1030, device="tpu"), 0.3).cpu() > 0
    torch.manual_seed(1)
    actual = with_gradients(attend(*inputs, dropout_p=0.3), inputs)
    query, key, value = inputs = [x.requires_grad_() for x in to_cpu(inputs)]
    torch.manual_seed(1)
    expected = ((query @ key.mT / math.sqrt(8)).softmax(-1) * kept / 0.7) @ value
    assert_close(to_cpu(actual), with_gradients(expected, inputs), rtol=1e-4, atol=1e-5)


def test_bfloat16_under_torch_compile(form):
    def program(device):
        on_tpu = device.type == "tpu"
        inputs = operands(device, 1152, 1152, torch.bfloat16 if on_tpu else torch.float32)
        function = torch.compile(attend, fullgraph=True) if on_tpu else attend
        return [x.float() for x in with_gradients(function(*inputs, is_causal=True), inputs)]

    assert_close(*on_both(program), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(("queries", "keys"), [(1024, 1024), (128, 9000)])
def test_short_sequences_have_no_loop(program_of, queries, keys):
    inputs = operands("tpu", queries, keys)
    assert "stablehlo.while" not in program_of(lambda: attend(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_many_short_heads_need_less_memory_than_their_scores(dropout):
    """The scores take 160 MB."""
    inputs = operands("tpu", 400, 390, batch=8, heads=(32, 32), features=(2, 2))
    torch.tpu.synchronize()
    with spare_memory(120 << 20):
        torch.manual_seed(1)
        got = to_cpu(with_gradients(attend(*inputs, dropout_p=dropout, is_causal=True), inputs))
    torch.manual_seed(1)
    kept = F.dropout(torch.ones(1, 32, 400, 390, device="tpu"), dropout).cpu() > 0
    query, key, value = inputs = [x.requires_grad_() for x in to_cpu(inputs)]
    hidden = torch.full((400, 390), -math.inf).triu(1)
    weights = (query[:1] @ key[:1].mT / math.sqrt(2) + hidden).softmax(-1) * kept / (1 - dropout)
    # Only the first of the batch is compared, which saves the CPU's time.
    want = with_gradients(F.pad(weights @ value[:1], (0, 0) * 3 + (0, 7)), inputs)
    assert_close([x[:1] for x in got], [x[:1] for x in want], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_many_short_heads_are_bounded():
    counts = []
    with poisoned_padding():
        for length in (370, 365, 375, 380):
            inputs = operands("tpu", length, length, batch=8, heads=(32, 32), features=(2, 2))
            assert_close(attend(*inputs).cpu(), attend(*to_cpu(inputs)), rtol=1e-4, atol=1e-5)
            counts.append(compiles())
    assert counts[-1] == counts[1]


def program_for_tpu(length, dtype=torch.bfloat16, width=128, mask=None, batch=2):
    """Forward and backward with Llama's grouping of heads, lowered but not run."""
    aten = torch.ops.aten

    def step(inputs):
        query, key, value, bias = *inputs[:3], inputs[3] if mask else None
        forward = aten._scaled_dot_product_fused_attention_overrideable
        backward = aten._scaled_dot_product_fused_attention_overrideable_backward
        out, logs, *_, low, high, _ = forward(query, key, value, bias, 0.0, not mask)
        wanted = [True, True, True, False]
        saved = out, logs, None, None, length, length, 0.0, not mask, low, high
        return list(backward(out, query, key, value, bias, wanted, *saved)[:3])

    shapes = [(batch, heads, length, width) for heads in (8, 2, 2)] + ([mask] if mask else [])
    with compiling_for_tpu():
        return _C.capture_text(step, [torch.empty(s, dtype=dtype, device="tpu") for s in shapes])


def bytes_needed(text, generation="v5e"):
    return topology(generation).compile(text, _C.Target.named("tpu").options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_a_tpu_gets_the_flash_kernels_for_the_dtypes_that_they_take(dtype):
    calls = program_for_tpu(8192, dtype).count("@tpu_custom_call")
    assert calls == (3 if dtype == torch.bfloat16 else 0)


def test_a_large_batch_of_short_sequences_has_no_whole_scores():
    text = program_for_tpu(500, width=8, batch=32)
    assert "500x500x" not in text
    assert "@tpu_custom_call" not in text


@pytest.mark.slow
def test_a_large_batch_of_whole_tiles_gets_the_flash_kernels():
    assert program_for_tpu(512, width=8, batch=32).count("@tpu_custom_call") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "dtype", "width", "mask"),
    [
        (2048, torch.float32, 256, (2, 8, 2048, 2048)),
        (1100, torch.bfloat16, 80, (2, 1, 1, 1100)),
        (1100, torch.bfloat16, 7, (1100, 1)),
        (1100, torch.float32, 64, None),
    ],
)
def test_mosaic_compiles_the_flash_kernels(generations, length, dtype, width, mask):
    text = program_for_tpu(length, dtype, width, mask)
    assert "flash_by_key_and_value" in text
    assert all(bytes_needed(text, generation) > 0 for generation in generations)
