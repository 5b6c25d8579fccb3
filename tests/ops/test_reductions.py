"""What op_db misses in reductions, sorting, indexing and shapes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.support import moved, on_both

NAN, INF = math.nan, math.inf
SOURCE = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=SOURCE)


def integers(end, *shape):
    return torch.randint(end, shape, generator=SOURCE)


def gradient_of(function):
    def program(x, *rest):
        y = function(x.requires_grad_(), *rest)
        return y.detach(), torch.autograd.grad(y, x, y.detach().cos())

    return program


def bags(mode):
    return gradient_of(lambda w, ids, at: F.embedding_bag(ids, w, at, mode=mode, padding_idx=2))


EDGES = torch.tensor([[1, NAN, -INF, -NAN, 0], [-INF, -INF, 2, INF, INF], [3, -0.0, 3, 1, 1]])
IMAGES = floats(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
BAGS = floats(9, 4), integers(9, 20), torch.tensor([0, 0, 7, 7, 15, 20])

VALUES = {
    "extremes": (lambda x: (x.cummax(1), x.cummin(1), x.aminmax(dim=1), x.nansum(0)), EDGES),
    "logcumsumexp": (lambda x: (x.logcumsumexp(1), x.logcumsumexp(0)), EDGES),
    "long scans": (lambda x: (x.logcumsumexp(0), x.cummax(0), (x > 0).cumsum(0)), floats(50_000)),
    "medians": (lambda x: (x.median(1), x.nanmedian(1), x.median(), x.nanmedian()), EDGES),
    "mode": (lambda x: x.mode(1), integers(3, 4, 12)),
    "topk": (lambda x: (x.topk(4)[0], x.topk(4, largest=False)[0]), EDGES),
    "topk keeps -0": (lambda x: x.topk(1)[0].signbit(), torch.tensor([-1, -0.0])),
    "unique": (lambda x: x.unique(True, True, True), EDGES),
    "unique rows": (lambda x: x.unique(True, True, True, 1), integers(2, 3, 40)),
    "search": (torch.searchsorted, floats(2, 2000).sort()[0], EDGES[:2]),
    "search past NaN": (torch.searchsorted, torch.tensor([1, 2, NAN]), EDGES),
    "isin": (torch.isin, EDGES, torch.cat([floats(2000), EDGES[0], EDGES[0]])),
    "histc": (lambda x: (x.histc(4, 0, 2), x[2].histc(2000)), EDGES),
    "bincount": (torch.bincount, integers(3000, 500), floats(500)),
    "repeats": (lambda n: n.repeat_interleave(n), integers(3, 100)),
    "expanded index": (
        gradient_of(lambda x, i: x.gather(1, i.expand(2, 6, 3))),
        *(floats(3, 5, 4), integers(5, 2, 6, 1)),
    ),
    "expanded mask": (
        gradient_of(lambda source, x, mask: x.masked_scatter(mask.expand_as(x), source)),
        *(floats(7, 5), floats(2, 4, 3), integers(2, 2, 4, 1).bool()),
    ),
    "integer mean": (
        lambda x, i, y: x.scatter_reduce(0, i, y, "mean", include_self=False),
        *(integers(9, 6), integers(5, 20), -integers(9, 20)),
    ),
    "bag sum": (bags("sum"), *BAGS),
    "bag mean": (bags("mean"), *BAGS),
    "bag max": (bags("max"), *BAGS),
    "long windows": (gradient_of(lambda x: x.unfold(1, 290, 3)), floats(2, 300, 2)),
    "patches": (lambda x: x.unfold(0, 3, 2).unfold(1, 4, 1) * 2, floats(9, 8)),
    "far windows": (gradient_of(lambda x: x.unfold(0, 2, 2**40)), floats(5)),
    "empty": (
        lambda x: (x.unique(dim=0), x.unique(), x.nonzero(), x.cummax(0), x.histc(), x.mode(1)),
        floats(0, 3),
    ),
    "mask of itself": (lambda m: m.index_put_((m,), m.new_zeros(())), integers(2, 5).bool()),
    "fill from itself": (lambda x: x.masked_fill_(x > 0, x[0]), floats(5)),
    "out is self": (lambda x, i: torch.index_add(x, 0, i, -x, out=x), floats(4), integers(4, 4)),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    program, *arguments = VALUES[name]
    got, want = (tree_leaves(program(*moved(arguments, device))) for device in ("tpu", "cpu"))
    torch.testing.assert_close(moved(got, "cpu"), want, equal_nan=True)


def test_memory_formats():
    def strides(x):
        order = torch.tensor([1, 0], device=x.device)
        results = x[order], F.pad(x, (1, 1)), F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2)
        return [
            y.stride()
            for y in (*results, x.sort(1)[0], x.roll(1, 2), x.flip(2), torch.cat([x, x], 1))
        ]

    assert strides(IMAGES.to("tpu")) == strides(IMAGES)


# Each gets x = [0., 1., 2., 3.] and i = [0, 1, 2, 3].
REFUSED = {
    "take": lambda x, i: x.take(i + 1),
    "put": lambda x, i: x.put(i - 5, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i - 1, x, "amax"),
    "index_add": lambda x, i: x[:, None].index_add(0, i + 1, x[:, None]),
    "short source": lambda x, i: x.masked_scatter(i > 0, x[:2]),
    "sorter": lambda x, i: torch.searchsorted(x, x, sorter=i + 1),
    "infinite range": lambda x, i: x.log().histc(),
    "negative bin": lambda x, i: (i - 1).bincount(),
    "negative repeats": lambda x, i: x.repeat_interleave(i - 1),
    "wrong output_size": lambda x, i: x.repeat_interleave(i, output_size=5),
    "bag index": lambda x, i: F.embedding_bag(i + 1, x[:, None], i),
    "first offset": lambda x, i: F.embedding_bag(i, x[:, None], i + 1),
    "last offset": lambda x, i: F.embedding_bag(i, x[:, None], i * 2),
    "lengths": lambda x, i: torch.segment_reduce(x, "sum", lengths=i),
    "assertion": lambda x, i: torch._assert_async(x[0]),
    "gather into self": lambda x, i: torch.gather(x, 0, i, out=x),
    "scatter of self": lambda x, i: x.scatter_(0, i, x),
    "cat into input": lambda x, i: torch.cat([x], out=x),
    "index_put of self": lambda x, i: x.index_put_((i,), x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input(name):
    def run(device):
        i = torch.arange(4).to(device)
        moved(REFUSED[name](i.float(), i), "cpu")
        torch.tpu.synchronize()

    with pytest.raises((IndexError, RuntimeError)) as expected:
        run("cpu")
    with pytest.raises(expected.type):
        run("tpu")


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_put_((i,), x.new_ones(())),
        lambda x, i: x.index_fill_(0, i, 1),
        lambda x, i: x.masked_fill_(torch.arange(3, device="tpu")[:, None] == i, 1),
    ],
)
def test_a_write_to_an_expanded_tensor_warns(write):
    base = torch.zeros(2, device="tpu")
    with pytest.warns(UserWarning, match="expanded tensors"):
        write(base.expand(3, 2), torch.tensor([1], device="tpu"))
    assert base.tolist() == [1, 1]


def test_histc_counts_integers_as_cuda_does():
    ids = integers(8, 100).int()
    assert ids.to("tpu").histc(8, 0, 7).tolist() == ids.bincount(minlength=8).tolist()


def test_empty_operands(device):
    """Products and reductions of empty tensors give empty results or identities.

    pytorch/pytorch#137406
    """
    rows = torch.empty(0, 4, device=device)
    assert (rows @ torch.ones(4, device=device)).cpu().shape == (0,)
    assert (rows.T @ rows).tolist() == [[0] * 4] * 4
    assert rows.sum(0).tolist() == [0] * 4
    assert rows.prod().item() == 1
    assert math.isnan(rows.mean().item())


def test_nan_wins_max_and_argmax(device):
    """max, min, argmax and argmin all pick the NaN in a row.

    pytorch/pytorch#130295
    """
    x = torch.tensor([[4, math.inf, math.nan, -1], [2, 8, -3, 8]], device=device)
    assert math.isnan(x.max().item())
    assert x.argmax(1).tolist() == [2, 1]
    assert x.argmin(1).tolist() == [2, 2]
    assert_close(x.min(1).values.cpu(), torch.tensor([math.nan, -3]), equal_nan=True)


def test_half_precision_statistics_accumulate_wide(device):
    """layer_norm and sum of 16-bit floats accumulate in float32.

    pytorch/xla#3658
    """
    for dtype in (torch.float16, torch.bfloat16):
        rows = (torch.tensor([96.0, 104.0]).repeat(2, 512)).to(device, dtype)
        assert F.layer_norm(rows, (1024,)).tolist() == [[-1, 1] * 512] * 2
        assert torch.ones(6144, dtype=dtype, device=device).sum().item() == 6144


def test_duplicate_indices_accumulate(device):
    """Expert outputs routed to one token are all summed, in every spelling.

    torch-spyre/torch-spyre#3638
    """
    token = torch.tensor([2, 0, 2, 2, 0], device=device)
    parts = torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0], device=device)
    start = torch.full((4,), 100.0, device=device)
    want = [118, 100, 113, 100]
    assert start.index_add(0, token, parts).tolist() == want
    assert start.scatter_add(0, token, parts).tolist() == want
    assert start.index_put((token,), parts, accumulate=True).tolist() == want


def test_large_sums_and_softmaxes():
    def program(device):
        x = torch.randn(96, 64).to(device)
        x[3, 5], x[7, 9], x[11] = torch.nan, torch.inf, -torch.inf
        return x.sum(0), x.mean(1), x.softmax(1), x.log_softmax(0)

    assert_close(*on_both(program), equal_nan=True)


def test_long_column_sums():
    assert_close(*on_both(lambda device: torch.rand(24, 512, 3).to(device).sum((0, 1))))
