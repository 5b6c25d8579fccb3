"""Arithmetic is done as it is written, whatever XLA and LLVM would like to make of it."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.ops.extreme_programs import Program, kinds
from tests.support import on_both

pytestmark = pytest.mark.usefixtures("users_options", "exact_sizes")
slow = pytest.mark.slow


@pytest.fixture(params=["fused", "strict", "compiled"])
def run(request):
    """Calls a function with copies of tensors on the device, in each way that it can run."""

    def call(function, *tensors):
        if request.param == "compiled":
            torch.compiler.reset()
            function = torch.compile(function, backend="tpu", fullgraph=True, dynamic=False)
        return [result.cpu() for result in function(*(x.to("tpu") for x in tensors))]

    with torch.tpu.set_eager_mode("strict" if request.param == "strict" else "fused"):
        yield call


def minus_extreme(s):
    return torch.stack([s - s.max(), s - s.min()])


def added_at_zero(updates):
    index = torch.zeros(2, dtype=torch.int64, device=updates.device)
    return torch.zeros_like(updates).index_add(0, index, updates)


# A formula and its operands, on which some rewrite gives another zero, infinity, NaN or integer.
REWRITES = {
    "masked logsumexp": (lambda x: (x * (1 / 0.07)).logsumexp(0).isfinite(), [-1e9, -1e9]),
    "one product, two loops": (lambda x: minus_extreme(x * 0.3) == 0, [0.7, 1.0]),
    "one large product": (lambda x: minus_extreme(x * 0.3), [-1e30, -1e30]),
    "a * b + c": (lambda a, b, c: a * b + c, [1e30, 2e19], [1e30, 2e19], [-inf, -3e38]),
    "sum of products": (lambda a, b: (a * b).sum(), [0.3, -0.3], [0.7, 0.7]),
    "sum of sums": (lambda x: x.view(2, 2).sum(1).sum(), [1.0, 0.0, 1e30, -1e30]),
    "sum with a scatter": (lambda a, b: a + added_at_zero(b), [1.0, 1.0], [1e30, -1e30]),
    "a / b / c": (lambda a, b: a / b / b, [0.0, 2.0**-100], [2.0**-70, 2.0**-70]),
    "a / (b / c)": (lambda a, b: a / (b / a), [2.0**70], [2.0**100]),
    "a / constant": (lambda x: x.repeat(41).mean(), [1.0]),
    "a / broadcast": (lambda a, b: a / b[0], [41.0, 82.0], [41.0]),
    "a / sqrt": (lambda a, b: a / b.sqrt(), [41.0], [1681.0]),
    "a / exp": (lambda a, b: a / b.exp(), [inf], [88.0]),
    "a / pow": (lambda a, b, c: a / b**c, [inf], [2.0], [127.0]),
    "exp / exp": (lambda a, b: a.exp() / b.exp(), [100.0, -200.0], [100.0, -200.0]),
    "exp * exp": (lambda a, b: a.exp() * b.exp(), [200.0], [-200.0]),
    "pow of exp": (lambda a, b: a.exp() ** b, [100.0], [0.5]),
    "log of exp": (lambda x: x.exp().log(), [100.0, -200.0, 1e-30]),
    "log of pow": (lambda a, b: (a**b).log(), [1e30, -2.0], [2.0, 3.0]),
    "sqrt of a square": (lambda x: (x * x).sqrt(), [1e30, 1e-30]),
    "sqrt squared": (lambda x: x.abs().sqrt().square() == x, [2.0, 4.0]),
    "rsqrt": (lambda x: x.rsqrt() * x.sqrt(), [33.0**2, 69.0**2, 1.0]),
    "product with a mask": (lambda x: x * (x < 0), [nan, inf]),
    "outer product with a mask": (lambda x: x[:, None] @ (x < 0).float()[None], [nan, inf]),
    "mask / number": (lambda x: (x > 0) / 0.0, [1.0, -1.0]),
    "abs >= 0": (lambda x: x.abs() >= torch.zeros_like(x), [nan, 1.0]),
    "-0 + 0": (lambda x: 1 / (x + torch.zeros_like(x)), [-0.0]),
    "hardswish's slope": (torch.ops.aten.hardswish_backward, [2.0, 2.0], [nan, inf]),
    "erf": (torch.erf, [4.0, -100.0, inf]),
    "gelu": (F.gelu, [100.0, -100.0, -1e30]),
}


def assert_exact(got, want, names):
    wrong = {
        name: (ours, theirs)
        for name, ours, theirs in zip(names, got, want, strict=True)
        if not torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
    }
    assert not wrong, str(wrong)


def test_no_formula_is_rewritten(run):
    def program(*tensors):
        rest = iter(tensors)
        return [formula(*[next(rest) for _ in lists]) for formula, *lists in REWRITES.values()]

    tensors = [torch.tensor(numbers) for _, *lists in REWRITES.values() for numbers in lists]
    assert_exact(run(program, *tensors), program(*tensors), REWRITES)


@pytest.mark.parametrize(("last", "dtype"), [(49, torch.int64), (41, torch.float32)])
def test_linspace_with_a_step_of_one_gives_whole_numbers(last, dtype):
    points = torch.linspace(0, last, last + 1, dtype=dtype, device="tpu")
    assert points.tolist() == list(range(last + 1))


def test_a_constant_channel_has_no_variance():
    values = torch.tensor([0.3, 1e-20, 1e18, 7.0])
    mean, variance = torch.zeros(4, device="tpu"), torch.ones(4, device="tpu")
    x = values.to("tpu").view(1, 4, 1).repeat(3, 1, 41)
    assert not F.batch_norm(x, mean, variance, training=True, momentum=1).any()
    assert (mean.tolist(), variance.tolist()) == (values.tolist(), [0] * 4)


def test_equal_elements_have_no_spread():
    def program(device):
        x = torch.tensor([0.3, 1e-20, 1e18, 7.0]).to(device)[:, None].repeat(1, 41)
        return torch.var_mean(x, 1), x.std(1), F.layer_norm(x, [41])

    assert_close(*on_both(program), rtol=0, atol=0)
    x = torch.full((2, 2, 41), 0.3)
    assert not F.group_norm(x.to("tpu"), 1).any()


def test_a_deviation_whose_square_is_out_of_range():
    x = torch.tensor([[0.0, 1e-25], [1e30, 0.25], [1.0, 2.0], [inf, 0.0]])
    assert_close(x.to("tpu").std(1).cpu(), x.std(1), rtol=1e-6, atol=0, equal_nan=True)


def assert_same_kinds(run, seeds, dtype):
    programs = [Program(seed, dtype) for seed in seeds]

    def together(*tensors):
        rest = iter(tensors)
        return [y for program in programs for y in program(*[next(rest) for _ in program.inputs])]

    got = iter(run(together, *(x for program in programs for x in program.inputs)))
    for seed, program in zip(seeds, programs, strict=True):
        for want in program.expected:
            assert torch.equal(kinds(next(got)), kinds(want)), (seed, program.steps)


def test_random_programs_have_the_cpus_zeros_infinities_and_nans(run):
    assert_same_kinds(run, range(12), torch.float32)


@slow
@pytest.mark.parametrize(
    ("dtype", "first"),
    [(torch.float32, first) for first in range(100, 400, 50)]
    + [(torch.bfloat16, 400), (torch.float64, 450)],
    ids=str,
)
def test_more_random_programs(run, dtype, first):
    assert_same_kinds(run, range(first, first + 50), dtype)


def test_wide_and_negative_integers(device):
    """int64 stays exact past 2**31, and // and % follow Python.

    pytorch/pytorch#78848, llvm/torch-mlir#3581
    """
    values = [2**31, -(2**31) - 1, 2**53 + 1, -(2**60) - 5, -13, 0]
    x = torch.tensor(values, device=device)
    assert (x + 2**35).tolist() == [v + 2**35 for v in values]
    assert x.sum().item() == sum(values)
    for divisor in (6, -6):
        assert (x // divisor).tolist() == [v // divisor for v in values]
        assert (x % divisor).tolist() == [v % divisor for v in values]
    assert (torch.tensor([-5.5, 5.5], device=device) % 2).tolist() == [0.5, 1.5]


def test_fusing_keeps_each_rounding(mode):
    def program(device):
        x = torch.randn(64).bfloat16().to(device)
        return ((x * 0.1 + x) * x).float() * 3

    assert_close(*on_both(program), rtol=0, atol=0)


def test_numbers_are_not_reassociated(mode):
    x = torch.tensor([1.0, 3.0], device="tpu")
    assert ((x + 1e8) - 1e8).tolist() == [0, 0]
