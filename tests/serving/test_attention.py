"""Paged attention, against PyTorch's attention on each whole sequence."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.for_tpu import compiling_for_tpu
from torch_tpu._serving.attention import Attention, CacheShape, Layer
from torch_tpu._serving.batches import Chunk, Layout
from torch_tpu._serving.buckets import upload

PAGE, PAGES = 16, 64
# The tokens that each step takes of each sequence. Prefill and decode mix, and tiles share blocks.
STEPS = [(50, 1, 0, 9), (1, 40, 21, 1), (0, 64, 0, 0), (1, 60, 2, 1), (1, 1, 1, 1)]


@contextlib.contextmanager
def lowered_as(form, *generations):
    """The kernel for a TPU runs here in Pallas's interpreter."""
    if form == "portable":
        yield
        return
    with compiling_for_tpu(*generations) as texts:
        yield
    assert any("tpu_custom_call" in text and "paged_attention" in text for text in texts)


def reference(query, key, value, scale, window, soft_cap, is_causal=True):
    query, key, value = (x.double().transpose(0, 1) for x in (query, key, value))
    distance = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    visible = ((distance >= 0) | (not is_causal)) & (distance < (window or torch.inf))
    bias = torch.zeros(())
    if soft_cap:
        scores = query @ key.repeat_interleave(len(query) // len(key), 0).mT * scale
        bias = torch.tanh(scores / soft_cap) * soft_cap - scores
    mask = torch.where(visible, bias, -torch.inf).double()
    mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1)


def attend(layout, chunks, cache, stored, layer, operands):
    batch = layout.fields_of(upload(layout.pack(chunks)))
    padded = [F.pad(x, (0, 0, 0, 0, 0, layout.tokens - len(x))).to("tpu") for x in operands]
    return Attention(layout, batch, [cache], stored)(layer, *padded).cpu()


def check(dtype, heads, features, window=0, soft_cap=0.0, stored=None):
    lengths = [sum(counts) for counts in zip(*STEPS, strict=True)]
    sequences = [
        [torch.randn(length, count, features).to(dtype) for count in (heads[0], heads[1], heads[1])]
        for length in lengths
    ]
    options = {"scale": features**-0.5, "window": window, "soft_cap": soft_cap}
    layer, stored = Layer(0, **options, key_scale=0.5, value_scale=4.0), stored or dtype
    scales = (0.5, 4.0) if stored != dtype else (1, 1)
    expected = [
        reference(
            q,
            *((x / by).to(stored).double() * by for x, by in zip(rest, scales, strict=True)),
            **options,
        )
        for q, *rest in sequences
    ]
    order = torch.randperm(PAGES - 1) + 1
    tables, spare = order[:48].view(4, 12).tolist(), int(order[48])
    (cache,) = CacheShape(1, PAGE, heads[1], features, stored).allocate(PAGES)
    # As if earlier requests had overflowed in every page.
    cache.copy_(torch.full(cache.shape, torch.nan).to(stored).view(cache.dtype))
    done = [0] * 4
    for counts in STEPS:
        spans = [(i, slice(done[i], done[i] + n)) for i, n in enumerate(counts) if n]
        for i, span in spans if window else ():
            # The pages behind the window have gone to others.
            freed = max(span.start - window + 1, 0) // PAGE
            tables[i][:freed] = [spare] * freed
        chunks = [Chunk([0] * counts[i], span.start, tables[i]) for i, span in spans]
        operands = [torch.cat([sequences[i][part][span] for i, span in spans]) for part in range(3)]
        mixed = attend(Layout(64, 4, 12, PAGE), chunks, cache, stored, layer, operands)
        wanted = torch.cat([expected[i][span] for i, span in spans])
        # The weights are rounded to the dtype before they meet the values, as on CUDA.
        tolerance = (
            {} if dtype == torch.float32 else {"atol": 2 * torch.finfo(dtype).eps, "rtol": 0.016}
        )
        assert_close(mixed[: len(wanted)], wanted.to(dtype), **tolerance)
        assert not mixed[len(wanted) :].any()
        done = list(map(sum, zip(done, counts, strict=True)))


CASES = [
    (torch.float32, (6, 2), 64),
    (torch.bfloat16, (2, 1), 128),
    (torch.float32, (2, 2), 24, 20, 1.5),
    (torch.float32, (2, 1), 64, 0, 0.0, torch.float8_e4m3fn),
]


@pytest.mark.parametrize("form", ["portable", "kernel"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_mixed_batches(form, case):
    with lowered_as(form):
        check(*case)


def test_float16():
    check(torch.float16, (4, 2), 16)


def test_the_other_float8():
    check(torch.bfloat16, (4, 2), 16, stored=torch.float8_e5m2)


@pytest.mark.parametrize("form", ["portable", "kernel"])
def test_two_way(form):
    texts = [torch.randn(3, length, 2, 64) for length in (1, 45, 7)]
    chunks = [
        Chunk([0] * text.shape[1], 0, range(1 + 3 * i, 4 + 3 * i)) for i, text in enumerate(texts)
    ]
    with lowered_as(form):
        (cache,) = CacheShape(1, PAGE, 2, 64, torch.float32).allocate(10)
        layout = Layout(64, 4, 3, PAGE, is_causal=False)
        mixed = attend(layout, chunks, cache, torch.float32, Layer(0, 0.1), torch.cat(texts, 1))
    expected = torch.cat([reference(*text, 0.1, 0, 0.0, is_causal=False) for text in texts])
    assert_close(mixed[:53], expected.float())
