"""Padding reaches no value, gradient or check. Here it holds NaNs and extreme integers."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import compiles, poisoned_padding, to_cpu

WIDTH = 6


def positions(x):
    return torch.arange(x.size(1), device=x.device)


def written(x, _w):
    y = x.clone()
    y[:, 1:-1, ::2] = x[:, 2:, 1::2]
    y[:, -1] += 1
    return y


def in_a_cache(x, _w):
    cache = x.new_ones(x.size(0), 200, WIDTH)
    start = 200 - x.size(1)
    cache[:, start:] = x
    return cache[:, start - 1 : -1] + cache.mean(1, keepdim=True)


def convolved(x, w, **options):
    kernel = w[:, : WIDTH // options.get("groups", 1), None] * w[0, :3]
    return F.conv1d(x.mT, kernel, **options).mT


def attended(x, w, causal):
    q, k, v = (y.unflatten(2, (2, -1)).transpose(1, 2) for y in (x, x @ w, x))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def loss(x, _w):
    labels = (positions(x) % 7 - 1).repeat(x.size(0))
    return x * F.cross_entropy(x.reshape(-1, WIDTH), labels, ignore_index=-1)


# Each takes [batch, length, WIDTH] and a square weight, and may change the length.
STEPS = {
    "linear": lambda x, w: F.linear(x, w, w[0]).tanh(),
    "mean": lambda x, w: x - x.mean(1, keepdim=True) + x.mean(),
    "variance": lambda x, w: x / (x.var((0, 1)) + 1),
    "extremes": lambda x, w: x + x.amax(1, keepdim=True) - x.min(0).values,
    "argmax": lambda x, w: x + x.argmax(1, keepdim=True) / x.size(1) + x.argmin() / x.numel(),
    "product": lambda x, w: x * (1 + x / 100).prod(1, keepdim=True),
    "all": lambda x, w: x + x.isfinite().all() + (x > 99).any(1, keepdim=True),
    "softmax": lambda x, w: x.softmax(1) + x.log_softmax(0) / 3,
    "layer norm": lambda x, w: F.layer_norm(x, x.shape[1:]) + F.layer_norm(x, [WIDTH], w[0]),
    "batch norm": lambda x, w: F.batch_norm(x.mT, None, None, w[0], w[1], training=True).mT,
    "group norm": lambda x, w: F.group_norm(x.mT, 2, w[0], w[1]).mT,
    "attention": lambda x, w: attended(x, w, causal=False),
    "causal attention": lambda x, w: attended(x, w, causal=True),
    "matmul": lambda x, w: x @ (x.mT @ x) / x.size(1) / 3,
    "triangle": lambda x, w: (x @ x.mT).tril(-1) @ x / x.size(1) / 3,
    "cat": lambda x, w: torch.cat([x[:, :1], x * 2, x[:, 2:] + 1], 1),
    "slices": lambda x, w: x[:, 1:] * x[:, :-1] + x[:, -1:],
    "halves": lambda x, w: torch.cat([x[:, x.size(1) // 2 :] * 2, x[:, ::2]], 1),
    "write": written,
    "cache": in_a_cache,
    "flip and roll": lambda x, w: x.flip(0, 1) + 2 * x.roll(1, 1),
    "pad": lambda x, w: F.pad(x, (0, 0, 2, 1), value=0.5),
    "merge": lambda x, w: (x.flatten(0, 1).cumsum(0) / x.size(1)).view(x.shape),
    "regroup": lambda x, w: x.transpose(0, 1).reshape(x.shape) + x.mT.reshape(x.shape) / 2,
    "repeat": lambda x, w: (x.repeat(1, 2, 1) * x.repeat_interleave(2, 1))[:, 3:],
    "scans": lambda x, w: x.cumsum(1) / x.size(1) + x.cummax(1).values,
    "sort": lambda x, w: x.sort(dim=1, descending=True, stable=True).values,
    "top k": lambda x, w: x + x.topk(2, 1).values[:, 1:] + x.topk(x.size(1), 1, False).values,
    "index": lambda x, w: x[:, -1 - positions(x) * 2 % x.size(1)],
    "gather": lambda x, w: x.gather(1, (positions(x) // 2)[None, :, None].expand(x.shape)),
    "scatter": lambda x, w: x.index_add(1, positions(x) // 3, x),
    "embedding": lambda x, w: x * F.embedding(positions(x) % WIDTH, w),
    "mask": lambda x, w: x + x[:, positions(x) % 3 == 1].mean(1, keepdim=True),
    "convolution": lambda x, w: convolved(x, w, padding=1),
    "strided convolution": lambda x, w: convolved(x, w, stride=2, padding=4, groups=2),
    "pooling": lambda x, w: (F.max_pool1d(x.mT, 3, 1, 1) + F.avg_pool1d(x.mT, 3, 1, 1)).mT,
    "loss": loss,
    "fft": lambda x, w: torch.fft.fft(x, dim=1, norm="ortho").real,
}


def run(names, x, w, device):
    x, w = (t.to(device, copy=True).requires_grad_() for t in (x, w))
    y = x
    for name in names:
        y = STEPS[name](y, w)
    (y.sin().mean() + w.sum()).backward()
    return to_cpu([y, x.grad, w.grad])


def check(names, shapes):
    """Returns how many programs the last shape needed. In float64, rounding cannot hide a leak."""
    dtype = torch.float32 if len(names) == 1 else torch.float64
    w = torch.randn(WIDTH, WIDTH, dtype=dtype) / 2
    with poisoned_padding():
        for batch, length in shapes:
            before = compiles()
            x = torch.randn(batch, length, WIDTH, dtype=dtype)
            got, want = (run(names, x, w, device) for device in ("tpu", "cpu"))
            tolerance = 1e-5 if dtype == torch.float32 else 1e-9
            assert_close(got, want, rtol=10 * tolerance, atol=tolerance, msg=f"{names} {x.shape}")
    return compiles() - before


@pytest.mark.parametrize("name", STEPS)
def test_each_family_is_right_and_stops_compiling(name):
    new = check([name], [(3, 21), (3, 27), (3, 25), (3, 23)])
    assert (new > 0) == (name == "fft")


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.slow if n >= 8 else ()) for n in range(80)]
)
def test_random_programs_at_random_sizes(seed):
    choice = random.Random(seed)
    names = choice.sample(sorted(STEPS), 3)
    batches = [2, 3, 5] if seed % 2 else [4]
    check(names, [(choice.choice(batches), choice.randint(7, 40)) for _ in range(4)])
    assert "padded to these bounds" in torch.tpu.explain()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_other_dtypes(dtype):
    def program(x):
        return x.sort(dim=1, stable=True), x.cumsum(1), x.max(1), x.T.flatten()[1:], x.unique()

    with poisoned_padding():
        for length in (9, 12, 10):
            x = torch.randint(5, (3, length)).to(dtype)
            assert_close(to_cpu(program(x.to("tpu"))), program(x), rtol=0, atol=0)


def test_an_index_into_the_padding_raises():
    with poisoned_padding():
        for length in (9, 12, 10):
            x, index = torch.arange(length).to("tpu"), torch.arange(length)
            assert x[index.to("tpu")].tolist() == index.tolist()
        with pytest.raises(IndexError, match=r"index 10 is out of bounds .* size 10"):
            x[(index + 1).to("tpu")].tolist()


def test_random_numbers_do_not_depend_on_padding():
    def draw(length):
        torch.manual_seed(length)
        x = torch.ones(3, length, 5).to("tpu")
        return to_cpu(
            [
                torch.randn_like(x),
                torch.rand(3 * length, device="tpu").view(3, length),
                F.dropout(x, 0.5),
                torch.randint(length, (length, 2), device="tpu"),
                torch.randperm(length, device="tpu"),
                torch.multinomial(x[..., 0], 4),
            ]
        )

    lengths = (9, 13, 10, 11)
    with poisoned_padding():
        padded = [draw(length) for length in lengths[:-1]]
        with torch.tpu.forbid_compiles():
            padded.append(draw(lengths[-1]))
    with torch.tpu.set_dynamic_shapes(False):
        exact = [draw(length) for length in lengths]
    for (got_normal, *got), (want_normal, *want) in zip(padded, exact, strict=True):
        assert_close(got, want, rtol=0, atol=0)
        # The same bits go through erfinv, which two programs may round differently.
        assert_close(got_normal, want_normal)
