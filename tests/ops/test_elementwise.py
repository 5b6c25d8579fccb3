"""What op_db misses in elementwise ops, activations, losses and creation ops."""

import math

import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch import special

from tests.support import assert_as_on_cpu, moved

NAN, INF = math.nan, math.inf
SOURCE = torch.Generator().manual_seed(0)


def signed(*sizes):
    return torch.tensor([*sizes, *(-size for size in sizes), NAN])


def pairs(a, b):
    return [part.contiguous() for part in torch.cartesian_prod(a, b).T]


def check(function, *arguments, rtol=1e-5, atol=1e-6):
    assert_as_on_cpu(function, *arguments, rtol=rtol, atol=atol)


def check_exactly(function, *arguments):
    check(function, *arguments, rtol=0, atol=0)


def with_gradient(function):
    def program(x, *rest):
        y = function(x.requires_grad_(), *rest)
        return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))

    return program


def name_of(function):
    return function.__name__


EDGES = signed(0.0, 1e-30, 1e-6, 0.3, 0.5, 0.999, 1, 2, 2.5, 3, 8.7, 21, 88, 1e4, 1e30, INF)
FEW_EDGES = signed(0.0, 1e-20, 0.5, 1, 2, 7.3, 100, INF)
UNARY = [
    *(torch.tan, torch.asin, torch.acos, torch.sinh, torch.cosh, torch.asinh, torch.acosh),
    *(torch.atanh, torch.exp2, torch.frac, torch.logit, torch.angle, torch.nan_to_num, torch.erfc),
    *(torch.erfinv, torch.i0, special.entr, special.erfcx, special.log_ndtr, special.ndtri),
    *(special.i1e, special.modified_bessel_k1),
]
BINARY = [torch.atan2, torch.hypot, torch.logaddexp, torch.xlogy, torch.remainder, torch.pow]
ACTIVATIONS = [F.elu, F.softplus, F.hardtanh, F.hardswish, F.mish, F.logsigmoid, F.softshrink]


@pytest.mark.parametrize("function", UNARY, ids=name_of)
def test_unary_edges(function):
    check(function, EDGES)


@pytest.mark.parametrize("function", BINARY, ids=name_of)
def test_binary_edges(function):
    check(function, *pairs(FEW_EDGES, FEW_EDGES))


@pytest.mark.parametrize("function", ACTIVATIONS, ids=name_of)
def test_activation_edges(function):
    check(function, EDGES)
    check(with_gradient(function), EDGES[EDGES.isfinite()])


@pytest.mark.parametrize(
    "function", [torch.sqrt, torch.asin, torch.acosh, torch.asinh, torch.sinc], ids=name_of
)
def test_both_sides_of_branch_cuts(function):
    parts = signed(0.0, 1e-10, 0.5, 3)[:-1]
    check(function, torch.complex(*pairs(parts, parts)))


def test_exact_results():
    exponents = torch.arange(-126, 128)
    check_exactly(torch.exp2, exponents.float())
    check_exactly(torch.log2, exponents.float().exp2())
    check_exactly(torch.ldexp, torch.tensor([[2.0**-126], [0.0]]), exponents + 126)
    check_exactly(torch.frexp, torch.cat([EDGES, torch.tensor([1e-42])]))
    check_exactly(torch.nextafter, *pairs(FEW_EDGES, FEW_EDGES))
    check_exactly(lambda x: x.round(decimals=2), torch.randn(500, generator=SOURCE))
    check_exactly(lambda a, b: a.copysign(b).signbit(), *pairs(FEW_EDGES, FEW_EDGES))
    check_exactly(torch.gcd, *pairs(*[torch.tensor([0, -12, 18, 2**62, 7540113804746346429])] * 2))


POSITIVE = torch.logspace(-3, 2.5, 200, dtype=torch.float64)
# The CPU's own float64 results for most of these have only six to nine digits.
AGAINST_SCIPY = {
    "j0": (special.bessel_j0, scipy.special.j0),
    "j1": (special.bessel_j1, scipy.special.j1),
    "y0": (special.bessel_y0, scipy.special.y0),
    "y1": (special.bessel_y1, scipy.special.y1),
    "airy": (lambda x: special.airy_ai(8 - x / 10), lambda x: scipy.special.airy(8 - x / 10)[0]),
    "trigamma": (lambda x: x.polygamma(1), lambda x: scipy.special.polygamma(1, x)),
    "igamma": (lambda x: x[:, None].igamma(x), lambda x: scipy.special.gammainc(x[:, None], x)),
}


@pytest.mark.parametrize("name", AGAINST_SCIPY)
def test_float64_digits(name):
    ours, theirs = AGAINST_SCIPY[name]
    want = torch.from_numpy(theirs(POSITIVE.numpy()))
    torch.testing.assert_close(ours(POSITIVE.to("tpu")).cpu(), want, rtol=1e-11, atol=1e-12)


def test_extreme_degrees_end():
    x, degrees = torch.tensor([-1.0, 1, 5]), torch.tensor([-3, 0, 9, 1e6, INF, NAN])
    for function in (special.chebyshev_polynomial_w, special.legendre_polynomial_p):
        check(function, *pairs(x, degrees))


@pytest.mark.parametrize(
    "dtype",
    [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz],
    ids=str,
)
def test_float8_casts(dtype):
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16)
    beside_ties = (halves.float() * (1 + nudge) for nudge in (0, 1e-6, -1e-6))
    for source in (halves, *beside_ties, halves.double() * (1 + 1e-10)):
        check_exactly(lambda x: x.to(dtype).float(), source)
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    check_exactly(lambda x: x.view(16, 16).T.contiguous().bfloat16(), codes)


def test_channels_last_stays():
    x = torch.rand(2, 4, 3, 3, generator=SOURCE).to("tpu", memory_format=torch.channels_last)
    weight = torch.ones(4, device="tpu")
    results = F.hardswish(x), F.prelu(x, weight), F.glu(x, 1), F.huber_loss(x, x, reduction="none")
    assert all(y.is_contiguous(memory_format=torch.channels_last) for y in results)


def test_rrelu_keeps_its_slopes_for_backward():
    x = torch.full((50,), -1.0, device="tpu")
    y, (grad,) = with_gradient(F.rrelu)(x, 0.1, 0.4, True)
    assert torch.equal(grad.cpu(), -y.cpu())


def test_glu_forward_mode():
    def tangents(x, v):
        gradient = torch.func.grad(lambda x: F.glu(x).square().sum())
        return torch.func.jvp(F.glu, (x,), (v,)), torch.func.jvp(gradient, (x,), (v,))

    check(tangents, *torch.randn(2, 3, 4, generator=SOURCE))


LOG_PROBS = torch.randn(12, 4, 5, generator=SOURCE).log_softmax(2)
LABELS = torch.tensor([[1, 1, 2, 2], [3, 4, 3, 0], [2, 2, 2, 2], [-1, -1, -1, -1]])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_empty_and_impossible_targets(zero_infinity):
    loss = with_gradient(lambda *a: F.ctc_loss(*a, reduction="none", zero_infinity=zero_infinity))
    check(loss, LOG_PROBS, LABELS, [12, 7, 5, 3], [4, 3, 4, 0], atol=1e-5)
    check(loss, LOG_PROBS, LABELS[0], [12, 0, 5, 0], [3, 0, 0, 1], atol=1e-5)
    check(loss, LOG_PROBS, LABELS[0, :0], [12, 1, 5, 2], [0, 0, 0, 0], atol=1e-5)


def test_ctc_lengths_do_not_recompile():
    def run(*lengths):
        F.ctc_loss(*moved((LOG_PROBS, LABELS), "tpu"), *lengths).item()
        return torch.tpu.metrics()["compiles"]

    assert run([12, 7, 9, 3], [4, 3, 4, 0]) == run([10, 11, 12, 6], [2, 1, 3, 0])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (F.binary_cross_entropy, (torch.tensor([0.5, 1.5]), torch.ones(2))),
        (F.binary_cross_entropy, (torch.tensor([0.5, NAN]), torch.ones(2))),
        (torch.masked_fill, (torch.tensor(1).char(), torch.tensor(True), torch.tensor(200))),
        (torch.masked_fill, (torch.tensor(1).half(), torch.tensor(True), torch.tensor(1e9))),
        (F.multi_margin_loss, (torch.ones(2, 3), torch.tensor([0, 3]))),
        (F.multilabel_margin_loss, (torch.ones(3), torch.tensor([0, 3, -1]))),
        (F.ctc_loss, (LOG_PROBS, LABELS, [12] * 4, [1] * 4)),
        (F.ctc_loss, (LOG_PROBS, LABELS, [13] * 4, [0] * 4)),
    ],
)
def test_bad_data_raises(function, arguments):
    with pytest.raises(RuntimeError):
        function(*moved(arguments, "tpu")).item()


@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.tril_indices(300, 70, -9, device=device),
        lambda device: torch.triu_indices(70, 300, 250, device=device),
        lambda device: torch.linspace(0, 999, 50, dtype=torch.int64, device=device),
        lambda device: torch.range(1, 4, 0.5, device=device),
        lambda device: torch.kaiser_window(33, device=device),
        lambda device: torch.kaiser_window(8, False, 3.5, device=device),
        lambda device: torch.hann_window(400, device=device),
        lambda device: torch.bartlett_window(9, device=device),
        lambda device: torch.blackman_window(9, device=device),
    ],
)
def test_creation(make):
    torch.testing.assert_close(make("tpu").cpu(), make("cpu"))
