"""When sizes are bounded and when they are not, and the user's control over that."""

import re
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, poisoned_padding, total
from torch_tpu import _C

WEIGHT = torch.linspace(-1, 1, 35).view(7, 5)


@pytest.fixture(autouse=True)
def cold():
    torch._dynamo.reset()
    _C.clear_caches()
    with poisoned_padding():
        yield


def formula(x):
    return (x @ WEIGHT.to(x.device)).softmax(1)[:, 1:].mean((0, 1))


def programs_for(lengths, function=formula, mark=lambda x: None):
    """How many each length compiles."""
    counts = []
    for length in lengths:
        x, before = torch.randn(3, length, 7), compiles()
        mark(on_device := x.to("tpu"))
        assert_close(function(on_device).cpu(), formula(x))
        counts.append(compiles() - before)
    return counts


def last_reason():
    return re.findall("why: (.*)", torch.tpu.explain())[-1]


def test_the_second_size_is_bounded_and_a_size_past_the_bound_takes_the_next():
    assert programs_for([20, 20, 30, 100, 128, 20]) == [1, 0, 1, 0, 0, 0]
    assert "f32[3, 128, 7]" in last_reason() and "padded to these bounds" in last_reason()
    assert programs_for([129, 256, 257]) == [1, 0, 1]


def test_costly_padding_gets_close_bounds(tmp_path):
    _C.set_dump_directory(str(tmp_path))
    for rows in (9, 3, 7, 20, 33, 50):
        assert (torch.ones(rows, 1 << 19).to("tpu") + 1).amax().item() == 2
    _C.set_dump_directory("")
    texts = "".join(path.read_text() for path in tmp_path.iterdir())
    signatures = "".join(re.findall(r"func\.func .*", texts))
    # The first large upload that needs padding gets it from a program.
    sizes = set(re.findall(r"<(\d+)x524288xf32", signatures))
    assert sizes == {"9", "3", "4", "16", "32", "48", "80"}


def test_a_cheap_programs_coarse_bound_does_not_spread_to_a_costly_one():
    for length in (33, 34, 35, 36, 37):
        x = torch.ones(length, 4096).to("tpu") + 1
        torch.tpu.synchronize()
        assert (x[:, :, None] * torch.ones(64, device="tpu")).amax().item() == 2
    assert "f32[48, 4096]" in last_reason()


def test_padding_in_many_dimensions_stays_small():
    for size in (3, 4, 5):
        assert torch.ones([size] * 6).to("tpu").exp().log().sum().item() == pytest.approx(size**6)
    assert "f32[8, 8, 8, 8, 8, 8]" in last_reason()


def test_tensors_keep_their_sizes_and_padding_stays_on_the_device():
    cache = torch.ones(2, 3, 64).to("tpu")
    for length in range(4, 12):
        moved = total("bytes_from_device") + total("bytes_to_device")
        cache = torch.cat([cache, cache[:, -1:] + 1], 1)
        torch.tpu.synchronize()
        assert (cache.shape, cache.stride()) == ((2, length, 64), (length * 64, 64, 1))
    assert total("bytes_from_device") + total("bytes_to_device") == moved
    assert cache.untyped_storage().nbytes() == cache.nbytes
    for device in ("cpu", "tpu:1"):
        assert cache.to(device)[1, :, 5].tolist() == [1, 1, *range(1, 10)]
    with torch.tpu.set_eager_mode("strict"):
        assert cache.sum().item() == 2 * 64 * 47


def test_another_model_of_the_same_kind_stays_exact():
    for width in (10, 20, 30):
        model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1)).to("tpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        before = compiles()
        for _ in range(3):
            model(torch.randn(8, 4).to("tpu")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        reasons = re.findall("why: .*", torch.tpu.explain())[before - compiles() :]
        assert len(reasons) == 3 and "padded" not in "".join(reasons)


def test_a_size_that_settles_becomes_exact_again():
    assert sum(programs_for([20] + [30] * 520)) == 3
    assert "padded" not in last_reason()


def test_an_op_that_cannot_be_bounded_runs_alone_and_is_named():
    for length in (9, 10, 11, 12):
        x, before = torch.randn(length, 4), compiles()
        got, want = (torch.fft.rfft(y.exp().mT).abs().mean() for y in (x.to("tpu"), x))
        assert_close(got.cpu(), want)
    assert compiles() - before == 1
    assert re.match(r"aten::_fft_r2c cannot be bounded", last_reason())


def test_the_switch(python):
    with torch.tpu.set_dynamic_shapes(False):
        assert programs_for([20, 30, 40]) == [1, 1, 1]
    assert programs_for([21, 31, 41]) == [1, 1, 0]
    with pytest.raises(TypeError, match="True or False"):
        torch.tpu.set_dynamic_shapes("off")
    program = """
        import torch
        print([torch.ones(n, device="tpu").sum().item() for n in range(2, 8)][-1])
        print(torch.tpu.metrics()["compiles"])
    """
    assert python(program, TORCH_TPU_DYNAMIC_SHAPES="0").split() == ["7.0", "6"]


@pytest.mark.parametrize("bound", [None, 300])
def test_a_mark_bounds_the_first_program(bound):
    lengths = [20, 9, 100, bound or 128]
    counts = programs_for(lengths, mark=lambda x: torch.tpu.mark_dynamic(x, -2, max=bound))
    assert counts == [1, 0, 0, 0]


def test_a_marks_bound_passes_to_what_is_computed_from_the_tensor():
    for length in (20, 200, 30):
        before, x = compiles(), torch.ones(length, device="tpu")
        torch.tpu.mark_dynamic(x, 0, 1, 200)
        y = x + 1
        torch.tpu.synchronize()
        assert y.sum().item() == 2 * length
        assert compiles() - before == (2 if length == 20 else 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dim": 1, "max": 8}, ValueError, "Dimension 1 has size 9, past its bound of 8"),
        ({"dim": 1, "min": 10}, ValueError, "Dimension 1 has size 9, below its bound of 10"),
        ({"dim": 2}, IndexError, "out of range"),
        ({"dim": 1, "max": 9.5}, TypeError, "float"),
        ({"dim": 0, "tensor": torch.ones(3)}, ValueError, "is on cpu"),
    ],
)
def test_a_bad_mark_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        torch.tpu.mark_dynamic(**{"tensor": torch.ones(3, 9, device="tpu")} | arguments)


@pytest.mark.parametrize("bound", [1 << 28, 1 << 40, 1 << 62])
def test_padding_that_would_not_fit_is_left_out(bound):
    torch.tpu.set_per_process_memory_fraction(1 / 64)
    try:
        assert programs_for([20, 30], mark=lambda x: torch.tpu.mark_dynamic(x, 1, max=bound))
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)
    assert "padded" not in last_reason()


def compiled_formula(**options):
    weight = WEIGHT.to("tpu")
    return torch.compile(lambda x: (x @ weight).softmax(1)[:, 1:].mean((0, 1)), **options)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_graphs_are_bounded(dynamic):
    counts = programs_for([20, 30, 40, 50, 60], compiled_formula(dynamic=dynamic))
    assert counts[3:] == [0, 0]


def test_dynamos_mark_gives_the_bound():
    def mark(x):
        torch._dynamo.mark_dynamic(x, 1, min=3, max=300)

    function = compiled_formula()
    assert programs_for([20, 9, 300], function, mark) == [1, 0, 0]
    with pytest.raises(RuntimeError, match=r"301 not in range \[3, 300\]"):
        programs_for([301], function, mark)


def test_bounded_programs_come_from_the_disk(python, tmp_path):
    program = """
        import sys, torch
        for length in (5, *map(int, sys.argv[1:])):
            assert torch.ones(length).to("tpu").mean().item() == 1
        print(*(torch.tpu.metrics()[name] for name in ("compiles", "disk_hits")))
    """
    (script := tmp_path / "lengths.py").write_text(textwrap.dedent(program))
    cache = {"TORCH_TPU_CACHE_DIR": str(tmp_path / "cache")}
    assert python([script, 8, 16], **cache).split() == ["2", "0"]
    assert python([script, 32, 64], **cache).split() == ["0", "2"]


def test_padding_stays_small_where_ops_only_move_data():
    before = total("bytes_to_device")
    for shape, groups in ((1, 4, 10, 10), 2), ((2, 6, 8, 8), 3), ((2, 8, 5, 5), 4):
        x = torch.randn(shape)
        assert_close(F.channel_shuffle(x.to("tpu"), groups).cpu(), F.channel_shuffle(x, groups))
    assert total("bytes_to_device") - before < 64 << 20
