"""What makes programs compile and launch, and what must not."""

import time

import pytest
import torch
from torch.testing import assert_close

from tests.support import compiles, resident_mib, total

pytestmark = pytest.mark.filterwarnings("ignore:XLA has compiled")

CHANGING = {
    "scalar": lambda x, i: x * (i + 0.25) + i,
    "alpha": lambda x, i: x.add(x, alpha=i),
    "exponent": lambda x, i: x.abs() ** (i / 2),
    "comparison": lambda x, i: x > i / 10,
    "fill": lambda x, i: torch.full_like(x, i),
    "host tensor": lambda x, i: x / torch.tensor(i + 1.0),
    "arange": lambda x, i: torch.arange(i, i + 4, device=x.device),
    "row": lambda x, i: x[i] + 1,
    "column": lambda x, i: x[:, i] + 1,
    "window": lambda x, i: x[i : i + 3, 2 * i : 2 * i + 4] + 1,
    "flat window": lambda x, i: x.view(-1)[i : i + 4] + 1,
    "write a row": lambda x, i: (x.__setitem__(i, x[0] * 2), x)[1],
    "write a number": lambda x, i: (x.__setitem__((i, i), i), x)[1],
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_number_stops_compiling_after_its_second_value(mode, name):
    want = torch.randn(16, 32)
    got = want.to("tpu")
    for i in range(1, 12):
        if i == 3:
            before = compiles()
        assert_close(CHANGING[name](got, i).cpu(), CHANGING[name](want, i))
    assert compiles() == before


@pytest.mark.parametrize("length", [1, 7, 50])
def test_a_loop_that_never_reads_is_cut_and_settles(length):
    x = torch.zeros(4, dtype=torch.int32, device="tpu")
    one = torch.ones_like(x)

    def run(ops):
        nonlocal x
        for _ in range(ops // (length + 2)):
            for _ in range(length):
                x = x + one
            x = -(-x)  # noqa: B002
        return ops // (length + 2) * length

    count = run(12_000)
    before = torch.tpu.metrics()
    count += run(30_000)
    after = torch.tpu.metrics()
    assert after["compiles"] == before["compiles"]
    assert 7 <= after["launches"] - before["launches"] <= 100
    assert x.tolist() == [count] * 4


def test_each_mode_launches_as_it_says(mode):
    x = torch.ones(4).to("tpu")
    before = total("launches")
    y = (x + x).sin() * x
    assert torch.tpu.metrics()["launches"] - before == {"debug": 3, "strict": 3, "fused": 0}[mode]
    assert_close(y.cpu(), torch.full((4,), 2.0).sin())


def test_a_launch_returns_before_its_work_is_done():
    """The work grows until it outlasts its launch, however fast the device is."""
    size, finished, seconds = 256, True, 0
    # If launches did wait, it would grow for ever.
    while finished and seconds < 10:
        size *= 2
        x, factor = torch.eye(size).to("tpu"), torch.eye(size).to("tpu")
        with torch.tpu.set_eager_mode("strict"):
            for _ in range(2):
                torch.tpu.synchronize()
                start = time.monotonic()
                for _ in range(6):
                    x.copy_(x @ factor).neg_()
            finished, seconds = torch.tpu.current_stream().query(), time.monotonic() - start
        assert x[5, 5].item() == 1
    assert not finished


def test_an_unreachable_result_is_never_computed():
    x = torch.ones(4).to("tpu")
    before = total("launches")
    x.exp().sum()
    assert total("launches") == before


def one_off_shapes(sizes):
    for size in sizes:
        assert (torch.ones(size, 3).to("tpu") * 2).sum().item() == 6 * size


@pytest.mark.slow
def test_one_off_shapes_take_little_memory(exact_sizes):
    one_off_shapes(range(1, 10))
    before = resident_mib()
    one_off_shapes(range(10, 910))
    assert resident_mib() - before < 100


def test_a_long_cycle_of_small_programs_is_kept_in_the_end(exact_sizes):
    inputs = [torch.ones(size, 7, 1).to("tpu") for size in range(1, 281)]
    counts = []
    for _ in range(3):
        before = compiles()
        assert all((-x).cpu().eq(-1).all() for x in inputs)
        counts.append(compiles() - before)
    assert counts[0] == 280
    assert counts[1] > 0, "the cache is not bounded"
    assert counts[2] == 0


@pytest.mark.slow
def test_a_full_cache_still_learns_a_new_loop():
    def loop(sizes, repeats=1):
        for size in sizes:
            x = torch.ones(size).to("tpu")
            for _ in range(repeats):
                x.neg()

    with torch.tpu.set_eager_mode("strict"):
        # More than the cache holds, each used twice so that it is kept.
        loop(range(1, 4000), repeats=2)
        for _ in range(2):
            loop(range(5000, 5020))
        before = compiles()
        loop(range(5000, 5020))
    assert compiles() == before
