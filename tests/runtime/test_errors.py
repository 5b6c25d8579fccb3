"""Bad input raises, and leaves the device working and other tensors whole."""

import traceback

import pytest
import torch
import torch.nn.functional as F

from tests.support import to_cpu

AT_THE_CALL = {
    "broadcast": lambda x: x + x.T,
    "matmul shapes": lambda x: x @ x,
    "matmul dtypes": lambda x: x @ x.T.double(),
    "dimension": lambda x: x.sum(2),
    "view": lambda x: x.view(5),
    "cat": lambda x: torch.cat([x, x.T]),
    "in-place broadcast": lambda x: x[0].add_(x),
    "in-place cast": lambda x: x.long().mul_(0.5),
    "float index": lambda x: x[x],
    "too large a number": lambda x: x.to(torch.int8).fill_(300),
    "integer softmax": lambda x: x.long().softmax(0),
    "labels": lambda x: F.cross_entropy(x, x.new_zeros(5, dtype=torch.long)),
    "division by a zero": lambda x: x.long() // 0,
    "empty range": lambda x: x.long().random_(2**62, 2**62),
    "negative size": lambda x: x.new_empty(-1),
    "empty max": lambda x: x[:0].max(),
}

WHEN_READ = {
    "index": lambda x, bad: x[bad],
    "negative index": lambda x, bad: x[-bad],
    "index beyond 32 bits": lambda x, bad: x[bad * 2**32],
    "assignment": lambda x, bad: x.clone().index_put_((bad,), x[0]),
    "embedding": lambda x, bad: F.embedding(bad, x),
    "gather": lambda x, bad: x.gather(1, bad[:, None]),
    "scatter": lambda x, bad: x.scatter(1, bad[:, None], 1.0),
    "label": lambda x, bad: F.cross_entropy(x, bad),
    "division": lambda x, bad: bad // (bad - 7),
    "remainder": lambda x, bad: bad % (bad - 7),
    "probabilities": lambda x, bad: torch.multinomial(-x, 1),
}


def operands(device):
    return torch.arange(6.0, device=device).view(2, 3), torch.tensor([1, 7], device=device)


def error_of(function, *arguments):
    with pytest.raises(Exception) as caught:
        function(*arguments)
    return caught.type


@pytest.mark.parametrize("name", AT_THE_CALL)
def test_wrong_arguments_raise_at_the_call(mode, name):
    x = operands("tpu")[0]
    assert error_of(AT_THE_CALL[name], x) is error_of(AT_THE_CALL[name], operands("cpu")[0])
    assert (x + 1).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("name", WHEN_READ)
def test_wrong_data_raises_by_the_read(mode, name):
    x, bad = operands("tpu")
    bystander = x * 2
    want = error_of(WHEN_READ[name], *operands("cpu"))
    assert error_of(lambda: to_cpu(WHEN_READ[name](x, bad) + 1)) is want
    assert bystander.tolist() == [[0, 2, 4], [6, 8, 10]]


def test_mixed_devices(mode):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="tpu") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).add_(torch.ones(2, device="tpu"))


@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
def test_a_failure_stays_with_its_values_until_they_are_overwritten(eager_mode):
    with torch.tpu.set_eager_mode(eager_mode):
        x, bad = operands("tpu")
        failed = x[bad]
        assert x.sum().item() == 15
        derived = failed.exp()
        for value in (derived, failed, derived):
            with pytest.raises(IndexError, match=r"index 7 .* size 2.*aten::index"):
                value.cpu()
        assert failed.fill_(1).sum().item() == 6


def test_synchronize_raises_an_unread_failure_once():
    x, bad = operands("tpu")
    x[bad]
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    torch.tpu.synchronize()


@pytest.mark.parametrize(
    ("fault", "error", "op"),
    [
        (lambda x, bad: x[bad], IndexError, "aten::index"),
        (lambda x, bad: (x - 3).sqrt(), RuntimeError, "NaN.*aten::sqrt"),
        (lambda x, bad: x.expand(2**19, 2**18, 2, 3) + 1, torch.OutOfMemoryError, "aten::add"),
        (lambda x, bad: x @ x, RuntimeError, "2x3 and 2x3.*aten::mm"),
    ],
)
def test_debug_raises_at_the_line_and_names_the_op(fault, error, op):
    with torch.tpu.set_eager_mode("debug"), pytest.raises(error, match=f"(?s){op}") as caught:
        fault(*operands("tpu"))
    assert traceback.extract_tb(caught.tb)[-1].lineno == fault.__code__.co_firstlineno


def test_debug_leaves_the_target_of_a_failed_write_whole():
    with torch.tpu.set_eager_mode("debug"):
        x, bad = operands("tpu")
        with pytest.raises(IndexError):
            x[bad] = 9.0
        assert x.sum().item() == 15


def test_the_nan_check_passes_old_nans_and_can_be_switched_off():
    with torch.tpu.set_eager_mode("debug"):
        assert (torch.full((1,), torch.nan, device="tpu") + 1).isnan().item()
        torch.tpu.check_nan = False
        try:
            assert torch.tensor([-1.0], device="tpu").sqrt().isnan().item()
        finally:
            torch.tpu.check_nan = True


def test_an_allocation_that_cannot_fit(mode):
    x = torch.ones(3, device="tpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"4096\.00 GiB|4\.00 TiB"):
        torch.zeros(2**40, device="tpu")
    assert x.sum().item() == 3


def test_a_memory_fraction_is_a_limit():
    total = torch.tpu.mem_get_info()[1]
    torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_allocated() + 2**24) / total)
    try:
        kept = torch.ones(3 << 20, device="tpu")
        with pytest.raises(torch.OutOfMemoryError, match=r"12\.00 MiB"):
            kept + 1
        assert kept.sum().item() == 3 << 20
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)


def test_a_device_that_does_not_exist():
    with pytest.raises(RuntimeError, match=r"no tpu:99.*tpu:0"):
        torch.ones(1, device="tpu:99")


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="debug, strict, fused"):
        torch.tpu.eager_mode = "lazy"
    assert torch.tpu.eager_mode == "fused"


@pytest.fixture(scope="module")
def cpu_only_op():
    library = torch.library.Library("test_errors", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    yield torch.ops.test_errors.twice
    library._destroy()


def test_a_fallback_is_counted_and_warned_of_once(cpu_only_op, fallback_allowed, capfd, recwarn):
    x = torch.ones(2, device="tpu")
    results = [cpu_only_op(x) for _ in range(3)]
    # From torch.ops, PyTorch prints a C++ warning and does not hand it to Python.
    warned = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert warned.count("test_errors::twice falls back") == 1
    assert torch.tpu.metrics()["fallbacks"]["test_errors::twice"] == 3
    assert results[0].is_tpu
    assert results[0].tolist() == [2, 2]


def test_a_broken_invariant_is_no_fallback(fallback_allowed, recwarn):
    """Once the CPU is made to accept these shapes, the builder's complaint is a bug of ours."""
    x, before = torch.ones(2, 3, device="tpu"), torch.tpu.metrics()["fallbacks"]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", lambda a, b: a + b, "CPU", allow_override=True)
        with pytest.raises(RuntimeError, match=r"Systole has a bug: .* aten::mm .*cannot multiply"):
            x @ x
    assert torch.tpu.metrics()["fallbacks"] == before


def test_a_fallback_can_be_forbidden(cpu_only_op):
    with pytest.raises(NotImplementedError, match=r"test_errors::twice.*TORCH_TPU_FALLBACK"):
        cpu_only_op(torch.ones(2, device="tpu"))


def test_token_id_beyond_the_vocabulary(device):
    """An out-of-range token id raises IndexError instead of giving some other row.

    pytorch/pytorch#154235
    """
    table = torch.arange(14.0, device=device).view(7, 2)
    for bad in (7, -1):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([0, bad], device=device), table).cpu()
    assert F.embedding(torch.tensor([6], device=device), table).tolist() == [[12, 13]]


def test_index_add_with_a_bad_index(device):
    """index_add with a negative or too large index raises; the process goes on.

    intel/torch-xpu-ops#4284
    """
    bins, counts = torch.zeros(5, device=device), torch.ones(2, device=device)
    for bad in (-2, 5):
        with pytest.raises(IndexError):
            bins.index_add(0, torch.tensor([1, bad], device=device), counts).cpu()
    good = bins.index_add(0, torch.tensor([1, 4], device=device), counts)
    assert good.tolist() == [0, 1, 0, 0, 1]
