"""An op needs little memory beyond its operands and results.

The device refuses a program whose scratch memory, as the compiler reports it, does not fit.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.for_tpu import compiling_for_tpu
from tests.support import assert_as_on_cpu, moved, poisoned_padding, spare_memory, to_cpu

aten = torch.ops.aten
MIB = 1 << 20
ROWS, WIDTH = 1 << 15, 32


def within(spare, function, *arguments):
    arguments = moved(arguments, "tpu")
    torch.tpu.synchronize()
    with spare_memory(spare):
        return to_cpu(function(*arguments))


def bounded(function, *arguments, marked):
    """With the first dimension of the arguments at the `marked` positions padded."""
    arguments = moved(arguments, "tpu")
    for position in marked:
        torch.tpu.mark_dynamic(arguments[position], 0)
    with poisoned_padding():
        return to_cpu(function(*arguments))


def test_a_program_that_needs_more_is_refused():
    with pytest.raises(torch.OutOfMemoryError):
        within(MIB, torch.median, torch.zeros(MIB))


def test_many_draws_from_many_categories():
    weights = (torch.arange(100_000) % 4).float()
    drawn = within(8 * MIB, torch.multinomial, weights, 100_000, True)
    assert_close((drawn % 4).bincount() / 100_000, torch.arange(4) / 6, rtol=0.03, atol=0)
    assert abs(drawn.float().mean() - 50_000) < 500


@pytest.mark.parametrize("categories", [7, 300])
def test_more_draws_begin_with_the_same_ones(categories):
    """A few draws are compared with every category, and many are searched for."""
    weights = torch.rand(categories) * (torch.arange(categories) % 3 != 0)
    draws = []
    for count in (16, 50):
        torch.manual_seed(3)
        draws.append(bounded(torch.multinomial, weights, count, True, marked=[0])[:16])
    assert_close(*draws)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (torch.argmax, torch.uint8),
        (torch.argmin, torch.bfloat16),
        (lambda x: x.max(1), torch.bool),
        (torch.count_nonzero, torch.uint8),
        (torch.sum, torch.bool),
        (torch.sum, torch.uint8),
        (lambda x: x.sum(0, keepdim=True), torch.int8),
    ],
)
def test_a_reduction_makes_no_wider_copy(function, dtype):
    x = torch.randint(-100, 100, (2049, 4096), dtype=torch.int8).to(dtype)
    assert_close(within(MIB, function, x), function(x))


@pytest.mark.parametrize("extreme", [-(2**31), pytest.param(2**31 - 1, marks=pytest.mark.slow)])
def test_a_large_sum_of_integers_carries(extreme):
    x = torch.randint(-(2**31), 2**31, (8 * MIB + 5,), dtype=torch.int32)
    x[::2] = extreme
    assert bounded(torch.sum, x, marked=[0]) == x.sum()


@pytest.mark.parametrize("function", [torch.max, torch.min])
def test_the_first_extreme_of_many_wins_and_a_nan_beats_it(function):
    nan, inf = math.nan, math.inf
    rows = [[1, 3, 3, 1], [2, nan, inf, nan], [-inf] * 4, [inf] * 4]
    x = torch.tensor(rows, dtype=torch.bfloat16).T.repeat(MIB // 2 + 1, 1)
    assert_close(bounded(function, x, 0, marked=[0]), function(x[:4], 0), equal_nan=True)


@pytest.mark.slow
def test_the_extremes_of_a_large_convolution():
    x, kernel = (whole_numbers(*s, dtype=torch.bfloat16) for s in [(2, 2, 512, 512), (16, 2, 1, 1)])
    assert_as_on_cpu(lambda *both: [F.conv2d(*both).max(dim) for dim in (1, 3)], x, kernel)


def test_few_bins_count_many_elements():
    x = torch.randint(16, (MIB,)).float()
    assert_close(within(10 * MIB, torch.histc, x, 16), x.histc(16))


def test_distances_between_many_long_rows():
    def distances(a, b, grad):
        result = aten._cdist_forward(a, b, 1.0, None)
        return result, aten._cdist_backward(grad, a, b, 1.0, result)

    arguments = torch.randn(2, 203, 256), torch.randn(2, 200, 256), torch.randn(2, 203, 200)
    want = distances(*arguments)
    assert_close(within(32 * MIB, distances, *arguments), want, rtol=1e-5, atol=1e-4)
    a, b, grad = (x[0] for x in arguments)
    got = bounded(distances, a, b, grad, marked=[0, 2])
    assert_close(got, (want[0][0], want[1][0]), rtol=1e-5, atol=1e-4)


def ids_with_repeats(*shape):
    """Half of them are one row, whose sum a 16-bit float could not accumulate."""
    ids = torch.randint(ROWS, shape)
    ids[::2], ids[1], ids[3], ids[5] = 7, 0, ROWS - 1, 0
    return ids


def whole_numbers(*shape, dtype):
    return torch.randint(1, 9, shape).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "padding", "by_frequency"),
    [(torch.bfloat16, -1, False), (torch.bfloat16, 0, True), (torch.float16, 7, False)],
)
def test_an_embeddings_gradient_has_no_float32_table(dtype, padding, by_frequency):
    def gradient(grad, ids):
        return aten.embedding_dense_backward(grad, ids, ROWS, padding, by_frequency)

    grad, ids = whole_numbers(601, WIDTH, dtype=dtype), ids_with_repeats(601)
    want = gradient(grad.double(), ids).to(dtype)
    assert_close(within(ROWS * WIDTH * 4 - 1, gradient, grad, ids), want, rtol=0, atol=0)
    assert_close(bounded(gradient, grad, ids, marked=[0, 1]), want, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_bags_gradient_has_no_float32_table(generations, mode):
    def gradient(table, ids, grad):
        bags = F.embedding_bag(ids, table.requires_grad_(), mode=mode)
        return torch.autograd.grad(bags, table, grad)[0]

    table, ids = torch.randn(ROWS, WIDTH).bfloat16(), ids_with_repeats(300, 2)
    grad = whole_numbers(300, WIDTH, dtype=torch.bfloat16)
    with compiling_for_tpu(*generations) as texts:
        got = to_cpu(gradient(*moved((table, ids, grad), "tpu")))
    assert_close(got, gradient(table.double(), ids, grad.double()).bfloat16(), rtol=0, atol=0)
    assert f"{ROWS}x{WIDTH}xf32" not in "".join(texts)


UPDATES = {
    "scatter_add": lambda x, i, y: x.scatter_add(0, (i[:, None] + y.long()) % ROWS, y),
    "scatter_add of rows": lambda x, i, y: x.scatter_add(0, i[:, None].expand_as(y), y),
    "scatter_add in a corner": lambda x, i, y: x.scatter_add(1, y.long()[:, :9], y),
    "scatter mean": lambda x, i, y: x.scatter_reduce(
        0, i[:, None].expand_as(y), y, "mean", include_self=False
    ),
    "index_reduce": lambda x, i, y: x.index_reduce(0, i, y, "amax", include_self=False),
    "index_reduce of columns": lambda x, i, y: x.T.index_reduce(1, i, y.T, "mean"),
}


@pytest.mark.filterwarnings("ignore:.*is in beta")
@pytest.mark.parametrize("name", UPDATES)
def test_a_few_updates_widen_only_what_they_reach(generations, name):
    x, y = (whole_numbers(rows, WIDTH, dtype=torch.bfloat16) for rows in (ROWS, 601))
    update, ids = UPDATES[name], ids_with_repeats(601)
    want = update(x.double(), ids, y.double()).bfloat16()
    with compiling_for_tpu(*generations) as texts:
        assert_close(to_cpu(update(*moved((x, ids, y), "tpu"))), want, rtol=0, atol=0)
    for shape in (f"{ROWS}x{WIDTH}", f"{WIDTH}x{ROWS}"):
        assert f"{shape}xf32" not in "".join(texts)
        assert f"{shape}xi32" not in "".join(texts)
    assert_close(bounded(update, x, ids, y, marked=[1, 2]), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i, y: x.index_add(0, i, y),
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        lambda x, i, y: x.index_copy(0, i[:2], y[:2]),
        lambda x, i, y: x.index_fill(0, i, 3),
        lambda x, i, y: x.put_(i, y[:, 0], accumulate=True),
    ],
)
def test_the_plugin_widens_no_table_for_a_few_rows(update):
    x, y = (whole_numbers(rows, WIDTH, dtype=torch.bfloat16) for rows in (ROWS, 20))
    ids = ids_with_repeats(20)
    assert_close(within(2 * x.nbytes - 1, update, x, ids, y), update(x, ids, y), rtol=0, atol=0)
