"""The kernels that programs on the CPU plugin call, over seeded shapes and layouts.

The numbers are small integers, so that any order of summing gives the CPU's result exactly.
"""

import random
import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import dumped_programs, moved, on_tpu
from torch_tpu import _C, _settings

pytestmark = [
    pytest.mark.skipif(_settings.current().lowered_for.name != "cpu", reason="they are the CPU's"),
    pytest.mark.usefixtures("exact_sizes"),
]
KERNELS = ["product", "fold", "running_sums", "copy", "scatter_rows", "order_rows", "find_top"]


def numbers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def scrambled(x, draw):
    """The same tensor, with its dimensions in another order in memory."""
    order = draw.sample(range(x.ndim), x.ndim)
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.ndim)])


def kernels_in(texts):
    return {KERNELS[int(n)] for n in re.findall(r"numbers = array<i64: (\d+)", "".join(texts))}


def assert_by_kernel(kernel, function, *arguments, reference=None):
    with dumped_programs() as texts:
        got = on_tpu(function, *arguments)
    want = (reference or function)(*moved(arguments, "cpu"))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert kernel in kernels_in(texts)


def in_float32(function):
    return lambda *xs: function(*(x.float() for x in xs)).to(xs[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_products(seed, dtype):
    draw = random.Random(seed)
    batch, rows = draw.choice([1, 1, 3]), draw.choice([1, 2, 5, 16, 17, 103])
    depth, columns = draw.choice([63, 64, 517, 4999]), draw.choice([1, 7, 16, 70, 261])
    columns += 70 * (rows * depth * columns < 4096)
    a = scrambled(numbers(batch, rows, depth + 2, dtype=dtype), draw)
    b = scrambled(numbers(batch, depth, columns, dtype=dtype), draw)

    def multiply(a, b):
        return a[..., 1:-1] @ b

    assert_by_kernel("product", multiply, a, b, reference=in_float32(multiply))


@pytest.mark.parametrize("seed", range(4))
def test_products_of_bytes(seed):
    draw = random.Random(seed)
    rows, depth, columns = draw.randint(9, 40), draw.randint(30, 1200), draw.randint(17, 99)
    a, b = torch.randint(-128, 128, (rows, depth)), torch.randint(-128, 128, (depth, columns))
    got = on_tpu(torch._int_mm, scrambled(a.char(), draw), scrambled(b.char(), draw))
    assert torch.equal(got, (a @ b).int())


def test_a_product_reads_views_where_they_lie():
    def attend(qkv, shared):
        q, k, _ = qkv.unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return (q @ k.mT).flip(3) @ shared.expand(2, 4, 33, 20)

    assert_by_kernel("product", attend, numbers(2, 33, 192), numbers(33, 20))


def test_a_product_reads_a_window_that_moves():
    a, b = numbers(400, 64), numbers(5, 64, 48)
    on_device = moved((a, b), "tpu")
    for i in range(5):
        got = on_device[0][70 * i : 70 * i + 30] @ on_device[1][i]
        assert torch.equal(got.cpu(), a[70 * i : 70 * i + 30] @ b[i])


def test_a_nan_stays_in_its_row_and_column():
    a, b = numbers(19, 40), numbers(40, 21)
    a[3, 7], b[39, 20] = torch.nan, torch.inf
    assert_by_kernel("product", torch.mm, a, b)


def with_gradients(function):
    def run(*inputs):
        result = function(*(x.requires_grad_() for x in inputs))
        slopes = (torch.arange(result.numel()) % 5 - 2).view(result.shape).to(result)
        return result, torch.autograd.grad(result, inputs, slopes)

    return run


@pytest.mark.parametrize("seed", range(40))
def test_convolutions(seed):
    draw = random.Random(seed)
    rank, transposed = draw.choice([1, 2, 2, 3]), draw.random() < 0.3
    groups, before, after = draw.choice(
        [(1, 3, 20), (1, 128, 9), (1, 17, 33), (3, 5, 2), (4, 1, 3), (37, 1, 1), (128, 1, 1)]
    )

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    kernel, dilation = each(1, 2, 3, 5), each(1, 1, 2)
    options = {"stride": each(1, 1, 2, 3), "padding": each(0, 1, 2), "dilation": dilation}
    sides = [k * d + draw.randint(4, 30 // rank) for k, d in zip(kernel, dilation, strict=True)]
    x = scrambled(numbers(draw.randint(1, 3), groups * before, *sides), draw)
    channels = (groups * before, after) if transposed else (groups * after, before)
    weight = scrambled(numbers(*channels, *kernel), draw)
    convolve = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    run = with_gradients(lambda x, w: convolve(x, w, groups=groups, **options))

    def exactly(x, w):
        result, gradients = run(x.double().contiguous(), w.double().contiguous())
        return result.float(), [gradient.float() for gradient in gradients]

    assert_by_kernel("product", run, x, weight, reference=exactly)


@pytest.mark.parametrize("groups", [1, 24])
def test_convolutions_of_bfloat16_over_many_pixels(groups):
    x, weight = numbers(2, 24, 60, 60), numbers(24, 24 // groups, 3, 3)
    run = with_gradients(lambda x, w: F.conv2d(x, w, padding=1, groups=groups))

    def rounded(x, w):
        result, gradients = run(x.float(), w.float())
        return result.bfloat16(), [gradient.bfloat16() for gradient in gradients]

    assert_by_kernel("product", run, x.bfloat16(), weight.bfloat16(), reference=rounded)


@pytest.mark.parametrize("of_formula", [False, True])
@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("shape", [(67, 45, 211), (40, 36, 1100)], ids=str)
def test_sums(shape, dims, of_formula):
    x = scrambled(numbers(*shape), random.Random(sum(dims)))
    assert_by_kernel("fold", lambda x: (x.abs() if of_formula else x).sum(dims), x)


def test_a_long_sum_keeps_its_small_terms():
    x = torch.full((1 << 22,), 0.1)
    assert on_tpu(torch.sum, x).item() == pytest.approx(x.double().sum().item(), rel=1e-6)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_with_numbers_that_are_not_finite(dim):
    x = torch.randn(90, 130)
    x[3, 4], x[7, 9], x[20], x[:, 50] = torch.nan, torch.inf, -torch.inf, -torch.inf
    torch.testing.assert_close(on_tpu(torch.softmax, x, dim), x.softmax(dim), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_running_sums(dim, dtype):
    x = numbers(7, 31, 600, dtype=dtype)
    assert_by_kernel("running_sums", lambda x: x.cumsum(dim, dtype=dtype), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 531, 300), (9, 17, 259), (40, 49, 18)], ids=str)
def test_transposes(shape, dtype):
    x = torch.randn(shape).to(dtype)
    assert_by_kernel("copy", lambda x: x.mT.contiguous(), x)


def test_transposed_operands_are_not_copied_for_an_elementwise_op():
    x, y = numbers(300, 200), numbers(300, 200)
    with dumped_programs() as texts:
        got = on_tpu(lambda x, y: (x.T * 2 + y.T).relu(), x, y)
    assert torch.equal(got, (x.T * 2 + y.T).relu())
    assert not kernels_in(texts)


LAYOUT_STEPS = [
    lambda x, y: x + y,
    lambda x, y: torch.where(y > 0, x, -x),
    lambda x, y: x - x.sum(2, keepdim=True) % 3,
    lambda x, y: x - y.amax((0, 3), keepdim=True),
    lambda x, y: torch.cat([x[:, :5], y[:, 5:]], 1),
    lambda x, y: F.pad(x, (1, 0, -1, 1))[..., :-1],
    lambda x, y: x.flip(1).roll(3, 3),
    lambda x, y: x.mT.flatten(1).view(x.shape),
    lambda x, y: x.transpose(1, 3).contiguous().transpose(1, 3),
    lambda x, y: x[:, :, ::2].repeat_interleave(2, 2),
    lambda x, y: x[:, :, torch.arange(x.shape[2], device=x.device) * 7 % x.shape[2]],
    lambda x, y: F.max_pool2d(x, 3, 1, 1),
    lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear")[:, :, 1::2, ::2] * 16 % 5,
    lambda x, y: (x @ y.mT @ y) % 5,
    lambda x, y: x.cumsum(2) % 7,
    lambda x, y: x.sort(1).values,
    lambda x, y: x.bfloat16().mT.float().mT,
]


@pytest.mark.parametrize("seed", range(12))
def test_chains_of_ops_on_large_arrays_in_any_order(seed):
    draw = random.Random(seed)
    steps = draw.sample(LAYOUT_STEPS, 6)
    x, y = (scrambled(numbers(3, 20, 34, 27), draw) for _ in range(2))

    def chain(x, y):
        for step in steps:
            x = step(x, y)
        return x

    assert torch.equal(on_tpu(chain, x, y), chain(x, y))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_resizing_large_images(mode, memory_format):
    x = torch.randn(2, 24, 21, 30).contiguous(memory_format=memory_format)

    def resize(x):
        y = F.interpolate(x.requires_grad_(), (50, 41), mode=mode)
        return y, torch.autograd.grad(y, x, y)

    torch.testing.assert_close(on_tpu(resize, x), resize(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "count", "width"), [(20, 300, 9), (9000, 2000, 131)])
def test_rows_that_are_added_or_replaced(rows, count, width, dtype):
    table, updates = numbers(rows, width, dtype=dtype), numbers(count, width, dtype=dtype)
    repeated = torch.randint(rows, (count,))
    assert_by_kernel(
        "scatter_rows", lambda t, *rest: (t.index_add(0, *rest), t), table, repeated, updates
    )
    once = torch.randperm(max(rows, count))[:count]
    table = numbers(max(rows, count), width, dtype=dtype)
    assert_by_kernel("scatter_rows", lambda t, *rest: t.index_copy_(0, *rest), table, once, updates)


def test_rows_that_come_from_their_own_table():
    def shuffle(x, order):
        x[order] = x.clone()
        doubled = x * 2
        doubled.index_add_(0, order, x * 2)
        return doubled

    assert_by_kernel("scatter_rows", shuffle, numbers(300, 40), torch.randperm(300))


def test_added_rows_of_bfloat16_round_to_even():
    table, updates = torch.randn(2, 64, 64).bfloat16()
    table[0, :3] = torch.tensor([torch.nan, torch.inf, 3.3e38])
    updates[0, :3] = torch.tensor([1, -torch.inf, 3.3e38])
    rows = torch.arange(64)
    assert_by_kernel("scatter_rows", lambda t, *rest: t.index_add(0, *rest), table, rows, updates)


def awkward(shape, dtype):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        x = torch.randint(limits.min, limits.max, shape, dtype=dtype)
        return torch.where(torch.rand(shape) < 0.5, x, x % 7)
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1])
    chosen = special[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.3, chosen, torch.randn(shape, dtype=torch.double)).to(
        dtype
    )


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int64], ids=str
)
@pytest.mark.parametrize(("shape", "dim"), [((9001,), 0), ((40, 70), 0), ((40, 70), 1)], ids=str)
def test_sorts(shape, dim, dtype, descending):
    x = awkward(shape, dtype)
    assert_by_kernel(
        "order_rows", lambda x: x.sort(dim=dim, descending=descending, stable=True)[:], x
    )


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 50, 700])
def test_the_best_k(k, largest):
    def best(x):
        values, indices = x.topk(k, largest=largest)
        distinct = indices.sort().values.diff().ne(0).all()
        return values, x.gather(1, indices), distinct

    assert_by_kernel("find_top", best, awkward((5, 700), torch.float32))


def test_a_long_product_is_not_run_by_the_thread_that_launches_it():
    x = numbers(600, 600)
    with dumped_programs() as texts:
        assert torch.equal(on_tpu(torch.mm, x, x), x @ x)
    (call,) = re.findall(r"custom_call.*", "".join(texts))
    assert "tensor<4096xi32>" in call, "XLA counts no work for the call itself"


def several_kernels(x, weight):
    return F.conv2d(x, weight, padding=1).flatten(1).cumsum(1).sort().values


def test_without_kernels_the_results_are_the_same():
    x, weight = numbers(2, 8, 20, 20), numbers(8, 8, 3, 3)
    with _settings.within(lowered_for=_C.Target.named("plain_cpu")), dumped_programs() as texts:
        got = on_tpu(several_kernels, x, weight)
    assert torch.equal(got, several_kernels(x, weight))
    assert "custom_call" not in "".join(texts)


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(x.masked_fill(x.isnan(), 0).view(torch.int16) for x in (got, want)))


def test_a_large_array_rounds_to_bfloat16_as_the_cpu_does():
    # Each bfloat16, and what lies just above it, around the tie, and just below the next.
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = (upper | lower).view(torch.float32)
    assert_same_bits(on_tpu(torch.Tensor.bfloat16, x), x.bfloat16())


@pytest.mark.parametrize(
    "function",
    [torch.maximum, torch.minimum, lambda a, b: torch.where(a > b, -a, b.abs())],
    ids=["maximum", "minimum", "where"],
)
def test_a_large_array_of_bfloat16_is_chosen_from_exactly(function):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    a = every[~(every.abs() < torch.finfo(torch.bfloat16).tiny)]
    b = a[torch.randperm(len(a))]
    assert_same_bits(on_tpu(function, a, b), function(a, b))


PRODUCT = """
    import torch
    x = torch.ones(64, 64).to("tpu")
    print((x @ x).sum().item(), "loaded", torch.tpu.metrics()["disk_hits"] > 0)
"""


def test_the_switch(python, tmp_path):
    assert "262144.0" in python(
        PRODUCT, TORCH_TPU_CPU_KERNELS="0", TORCH_TPU_DUMP_DIR=str(tmp_path)
    )
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "dot_general" in text and "custom_call" not in text


def test_programs_with_kernels_come_from_the_disk_cache(python, tmp_path):
    for loaded in (False, True):
        assert f"262144.0 loaded {loaded}" in python(PRODUCT, TORCH_TPU_CACHE_DIR=str(tmp_path))
