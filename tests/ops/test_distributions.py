"""Seeded statistical tests of the random ops. SciPy has the true distributions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats

from tests.for_tpu import compiling_for_tpu

N = 20_000
LEAST_P = 1e-4


def empty(dtype=torch.float32):
    return torch.empty(N, dtype=dtype, device="tpu")


def full(value, dtype=torch.float32):
    return torch.full((N,), value, dtype=dtype).to("tpu")


def beta(a, b):
    return torch._sample_dirichlet(torch.tensor([a, b]).repeat(N, 1).to("tpu"))[:, 0]


def multinomial(replacement):
    weights = torch.tensor(stats.binom(5, 0.4).pmf(range(7)), dtype=torch.float32)
    return weights.repeat(N, 1).to("tpu").multinomial(2, replacement)[:, 0]


CONTINUOUS = {
    "uniform": (lambda: empty().uniform_(-2, 5), stats.uniform(-2, 7)),
    "uniform float64": (lambda: empty(torch.float64).uniform_(), stats.uniform()),
    "normal": (lambda: empty().normal_(1, 3), stats.norm(1, 3)),
    "normal bfloat16": (lambda: empty(torch.bfloat16).normal_(), stats.norm()),
    "normal complex": (lambda: empty(torch.complex64).normal_().imag, stats.norm(0, 0.5**0.5)),
    "normal of means": (lambda: torch.normal(full(4), 2), stats.norm(4, 2)),
    "normal of deviations": (lambda: torch.normal(4, full(2)), stats.norm(4, 2)),
    "normal of both": (lambda: torch.normal(full(4), full(2)), stats.norm(4, 2)),
    "log_normal": (lambda: empty().log_normal_(1, 0.5), stats.lognorm(0.5, scale=math.e)),
    "cauchy": (lambda: empty().cauchy_(1, 2), stats.cauchy(1, 2)),
    "exponential": (lambda: empty().exponential_(4), stats.expon(scale=0.25)),
    "rrelu": (lambda: F.rrelu(full(-1), 0.1, 0.4, training=True), stats.uniform(-0.4, 0.3)),
    **{
        f"gamma {a}": (lambda a=a: torch._standard_gamma(full(a)), stats.gamma(a))
        for a in (0.1, 1, 3.5, 1e6)
    },
    **{f"beta {p}": (lambda p=p: beta(*p), stats.beta(*p)) for p in ((0.2, 0.7), (3.0, 40.0))},
}
DISCRETE = {
    "bernoulli": (lambda: empty().bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli of a tensor": (lambda: full(0.9).bernoulli(), stats.bernoulli(0.9)),
    "dropout": (lambda: F.dropout(full(0.75), 0.25).round(), stats.bernoulli(0.75)),
    "randint": (lambda: empty(torch.int64).random_(-3, 14), stats.randint(-3, 14)),
    "randint wide": (lambda: empty(torch.int64).random_(3 << 61) >> 58, stats.randint(0, 24)),
    "random_ uint8": (lambda: empty(torch.uint8).random_(), stats.randint(0, 256)),
    "randperm": (lambda: torch.randperm(N, device="tpu")[: N // 20], stats.randint(0, N)),
    "geometric": (lambda: empty(torch.int32).geometric_(0.2), stats.geom(0.2)),
    "multinomial": (lambda: multinomial(True), stats.binom(5, 0.4)),
    "multinomial without replacement": (lambda: multinomial(False), stats.binom(5, 0.4)),
    **{
        f"poisson {rate}": (lambda rate=rate: torch.poisson(full(rate)), stats.poisson(rate))
        for rate in (0.05, 3, 9.9, 10, 250, 1e7)
    },
    **{
        f"binomial {p}": (lambda p=p: torch.binomial(*map(full, p)), stats.binom(*p))
        for p in ((1, 0.5), (12, 0.8), (20, 0.5), (1000, 0.97), (10**7, 0.25), (10**9, 1e-8))
    },
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    draw, truth = CONTINUOUS[name]
    assert stats.kstest(draw().cpu().double().numpy(), truth.cdf).pvalue > LEAST_P


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete(name):
    draw, truth = DISCRETE[name]
    sample = draw().cpu().double().numpy()
    assert (truth.pmf(sample) > 0).all()
    edges = np.unique(truth.ppf(np.linspace(0.002, 0.998, 40)))
    edges = edges[edges < truth.support()[1]]
    seen = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
    expected = np.diff([0, *truth.cdf(edges), 1]) * len(sample)
    assert stats.chisquare(seen, expected).pvalue > LEAST_P


def test_draws_are_independent():
    first, second = (empty().normal_().cpu().numpy() for _ in range(2))
    for a, b in ((first, second), (first[1:], first[:-1])):
        assert stats.pearsonr(a, b).pvalue > LEAST_P


def test_rows_that_share_random_bits_have_independent_masks():
    kept = F.dropout(torch.ones(3, 6, 5000, device="tpu"), 0.3).cpu().flatten(0, 1) > 0
    assert kept.double().mean(1).sub(0.7).abs().max() < 0.03
    assert (kept.double().corrcoef() - torch.eye(18)).abs().max() < 0.06


def test_a_mask_depends_neither_on_padding_nor_on_the_other_rows():
    def kept(rows, marked):
        x = torch.ones(rows, 300).to("tpu")
        if marked:
            torch.tpu.mark_dynamic(x, 0, max=64)
        torch.manual_seed(3)
        return F.dropout(x, 0.5).cpu()

    whole = kept(37, False)
    assert torch.equal(kept(37, True), whole)
    assert torch.equal(kept(3, False), whole[:3])


def test_one_seed_gives_the_same_values_in_every_mode():
    def draws(mode):
        torch.manual_seed(7)
        with torch.tpu.set_eager_mode(mode):
            samples = [
                *(CONTINUOUS[name][0]() for name in ("uniform", "normal", "cauchy", "gamma 1")),
                *(DISCRETE[name][0]() for name in ("dropout", "randint", "randperm", "poisson 10")),
            ]
            return [sample.cpu() for sample in samples]

    want = draws("debug")
    for mode in ("strict", "fused"):
        torch.testing.assert_close(draws(mode), want, rtol=0, atol=0)


@pytest.mark.slow
def test_loops_compile_for_a_tpu(generations):
    x = torch.full((8, 128), 0.5).to("tpu")
    with compiling_for_tpu(*generations):
        draws = torch.poisson(x), torch.binomial(60 * x, x), torch._sample_dirichlet(x)
        slopes = (
            torch._standard_gamma_grad(x, torch._standard_gamma(x)),
            torch._dirichlet_grad(x, x, 3 * x),
        )
        assert torch.stack([*draws, *slopes]).isfinite().all()


def test_degenerate_parameters_end():
    def on_device(*values):
        return torch.tensor(values).to("tpu")

    assert (
        torch.poisson(on_device(0, math.inf, 1e30)).tolist()
        == on_device(0, math.inf, 1e30).tolist()
    )
    counts, chances = on_device(0, 7, 70, 70, math.nan), on_device(0.5, 0, 1, math.nan, 0.5)
    assert torch.binomial(counts, chances).tolist()[:3] == [0, 0, 70]
    assert torch._standard_gamma(on_device(0, 1e-30, math.nan, math.inf, -5)).cpu()[:2].min() > 0
    shares = torch._sample_dirichlet(torch.full((100, 3), 1e-4).to("tpu")).cpu()
    torch.testing.assert_close(shares.sum(1), torch.ones(100))
    assert empty(torch.bfloat16).random_(990, 1000).cpu().max() < 1000


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.poisson(full(-1)),
        lambda: torch.normal(0, full(-1)),
        lambda: empty().cauchy_(0, 0),
        lambda: empty().geometric_(1),
        lambda: empty().log_normal_(0, 0),
    ],
)
def test_bad_parameters_raise(draw):
    with pytest.raises(RuntimeError):
        draw().cpu()


def slope(quantile, shape):
    step = 1e-5 * shape
    return (quantile(shape + step) - quantile(shape - step)) / (2 * step)


def assert_slopes(op, arguments, want):
    got = op(*(torch.tensor(x, dtype=torch.float32).to("tpu") for x in arguments))
    np.testing.assert_allclose(got.cpu().numpy(), want, rtol=2e-4)


def test_gamma_gradient():
    a, level = np.meshgrid([0.1, 0.9, 1, 6, 50, 3000], [0.01, 0.3, 0.5, 0.8, 0.999])
    want = slope(lambda a: special.gammaincinv(a, level), a)
    assert_slopes(torch._standard_gamma_grad, (a, special.gammaincinv(a, level)), want)


def test_dirichlet_gradient():
    a, b, level = np.meshgrid([0.2, 1, 5, 200], [0.8, 2, 90], [0.02, 0.4, 0.6, 0.9])
    x = special.betaincinv(a, b, level)
    want = slope(lambda a: special.betaincinv(a, b, level), a) / (1 - x)
    assert_slopes(torch._dirichlet_grad, (x, a, a + b), want)
