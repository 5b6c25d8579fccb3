"""A number that leaves the result's shape alone can change without compiling."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import assert_as_on_cpu, compiles, poisoned_padding, to_cpu

ORDERS = [1.5, 2.5, 3, 0.5, 4.25]


def with_gradient(function):
    def both(x, number):
        x = x.detach().requires_grad_()
        y = function(x, number)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    return both


# Each takes a matrix of at least 5 x 5, and one of the numbers.
OPS = {
    "tril": (torch.tril, [0, 2, -3, 40, -(2**40), 2**62]),
    "triu_": (lambda x, n: x.clone().triu_(n), [1, -2, 3, -40, 2**40]),
    "kthvalue": (torch.kthvalue, [1, 5, 2, 4, 3]),
    "roll": (lambda x, n: x.roll((n, 1 - n), (0, -1)), [2, -3, 0, 1, 45, 2**62 + 1]),
    "flat roll": (torch.roll, [1, 7, 0, -100, -(2**61) - 1]),
    "nonzero_static": (lambda x, n: x.nonzero_static(size=99, fill_value=n), [-1, 7, 0, 2**40]),
    "vector_norm": (lambda x, p: torch.linalg.vector_norm(x, p, 1), [*ORDERS, -1, -2.5]),
    "norm": (lambda x, p: torch.ops.aten.norm(x, p, [0]), ORDERS),
    "renorm": (lambda x, p: x.renorm(p, 0, 1.5), ORDERS),
    "cdist": (with_gradient(lambda x, p: torch.cdist(x, x[:2].detach() + 3, p)), ORDERS),
    "pdist": (with_gradient(torch.pdist), ORDERS),
}


@pytest.mark.parametrize("name", OPS)
def test_later_numbers_compile_nothing(name):
    function, numbers = OPS[name]
    x, counts = torch.randn(5, 9), []
    for number in numbers:
        assert_as_on_cpu(function, x, number, rtol=1e-4, atol=1e-5)
        counts.append(compiles())
    assert counts[-1] == counts[1]


@pytest.mark.parametrize("name", OPS)
def test_on_bounded_sizes(name):
    function, numbers = OPS[name]
    before = compiles()
    with poisoned_padding():
        for step, (rows, columns) in enumerate([(7, 9), (8, 11), (7, 10), (8, 13), (7, 12)]):
            x, number = torch.randn(rows, columns), numbers[step % len(numbers)]
            got = to_cpu(function(x.to("tpu"), number))
            assert_close(got, function(x, number), rtol=1e-4, atol=1e-5)
    # The exact sizes, their bounds, and at most one better choice of those.
    assert compiles() - before <= 3


def attended(x, **options):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, **options)


def spectrogram(x, length):
    window = torch.hann_window(8).to(x.device)
    return torch.stft(x.flatten()[:length], 8, 2, window=window, return_complex=True).abs()


# These numbers are in the ops' plans, so it takes a family of tapes to see them vary.
FIXED_ARGUMENTS = {
    "scale": lambda x, n: attended(x, scale=1 / n),
    "dropout_p": lambda x, n: attended(x, dropout_p=n * 1e-12),
    "correction": lambda x, n: x.var(correction=n),
    "label_smoothing": lambda x, n: F.cross_entropy(x, x.argmin(1), label_smoothing=1 / n),
    "edges": lambda x, n: F.pad(x, (n, 40 - n)),
    "topk": lambda x, n: x.flatten().topk(n),
    "frames": spectrogram,
}


@pytest.mark.parametrize("name", FIXED_ARGUMENTS)
def test_a_fixed_argument_that_changes_stops_compiling(name):
    function, x, counts = FIXED_ARGUMENTS[name], torch.randn(5, 9), []
    with poisoned_padding():
        for number in (20, 28, 24, 32, 22):
            assert_as_on_cpu(function, x, number, rtol=1e-4, atol=1e-5)
            counts.append(compiles())
    assert counts[-1] == counts[1]


def test_an_order_with_its_own_formula_among_the_others():
    x = torch.randn(4, 6)
    for order in (3, 2, 1.5, math.inf, 0, 2.5, 1, -math.inf):
        assert_as_on_cpu(torch.linalg.vector_norm, x, order)


@pytest.mark.parametrize("shifts", [(1, 2), (3, 1), (1, 0)])
def test_a_shift_decides_the_strides_as_on_the_cpu(shifts):
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    assert x.to("tpu").roll(shifts, (2, 3)).stride() == x.roll(shifts, (2, 3)).stride()


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (torch.kthvalue, 2, 0, "k out of range"),
        (torch.kthvalue, 2, 4, "k out of range"),
        (lambda x, p: x.renorm(p, 0, 1), 3, -3, "non-positive"),
        (lambda x, p: torch.linalg.vector_norm(x[:0], p, 0), 3, -3, "empty"),
        (lambda x, p: torch.ops.aten._cdist_forward(x, x, p, None), 3.0, -3.0, "non-negative"),
    ],
)
def test_a_bad_number_raises_after_a_good_one(function, good, bad, message):
    x = torch.randn(2, 3)
    assert_as_on_cpu(function, x, good)
    for device in ("cpu", "tpu"):
        with pytest.raises(RuntimeError, match=message):
            function(x.to(device), bad)
