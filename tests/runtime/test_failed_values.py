"""A failure spoils the values that depend on it, and no others."""

import random

import pytest
import torch

from tests import faults
from tests.for_tpu import lowering_for_tpu
from tests.support import spare_memory, total
from torch_tpu import _settings

DEFERRED = [faults.bad_index, faults.failed_compile]


def is_readable(tensor):
    try:
        tensor.cpu()
    except (IndexError, RuntimeError):
        return False
    return True


@pytest.mark.parametrize("fault", DEFERRED)
@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
def test_overwriting_a_failed_row_heals_it(eager_mode, fault):
    with torch.tpu.set_eager_mode(eager_mode):
        buffer = torch.ones(3, 2, device="tpu")
        buffer[1] = fault(torch.ones(2, device="tpu"))
        assert buffer[0].tolist() == (buffer[2] * 1).tolist() == [1, 1]
        for spoiled in (buffer, buffer[:, 0], buffer[1] * 1, (buffer * 1)[0]):
            with pytest.raises(faults.ERRORS[fault]):
                spoiled.cpu()
        buffer[1] = 0
        assert buffer.tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize("seed", range(4))
def test_just_the_elements_that_were_last_written_from_a_failure_raise(seed):
    rng = random.Random(seed)
    buffer, spoiled = torch.zeros(4, 6, device="tpu"), torch.zeros(4, 6, dtype=torch.bool)
    failed = faults.bad_index(torch.ones((), device="tpu"))
    assert not is_readable(failed)

    def part():
        starts = [rng.randrange(size) for size in buffer.shape]
        return tuple(slice(at, at + rng.randint(1, 6), rng.randint(1, 2)) for at in starts)

    for _ in range(10):
        written, is_bad = part(), rng.random() < 0.4
        buffer[written], spoiled[written] = failed if is_bad else 1.0, is_bad
        if rng.random() < 0.6:
            for read in (part(), part(), ...):
                assert is_readable(buffer[read]) == (not spoiled[read].any())


def test_an_op_that_raised_does_not_spoil_the_next(mode):
    good, freed = torch.ones(2).to("tpu"), torch.ones(4).to("tpu")
    freed.untyped_storage().resize_(0)
    for rows in (3, 5):
        with pytest.raises(RuntimeError, match="0 bytes"):
            torch.ones(rows, 4).to("tpu") + freed
        assert (good * 2).tolist() == [2, 2]


def test_a_split_is_counted_and_explained(exact_sizes):
    x = torch.full((512, 512), 1 / 512).to("tpu")
    before = total("splits")
    for _ in range(4):
        x = (x @ x).clamp_(max=1)
    x = x.sum()
    with spare_memory(3 << 19):
        assert x.item() == 512
    assert total("splits") > before
    assert "because it could not run: TPU out of memory" in torch.tpu.explain()


def test_a_compile_error_is_explained():
    failed, bystander = (
        faults.failed_compile(torch.ones(9, device="tpu")),
        torch.ones(9, device="tpu"),
    )
    assert bystander.sum().item() == 9
    assert "no_such_kernel" in torch.tpu.explain()
    with pytest.raises(RuntimeError, match="no_such_kernel"):
        failed.cpu()


@pytest.mark.skipif(
    _settings.current().lowered_for.name != "cpu", reason="needs a fault of the CPU plugin"
)
def test_a_failed_launch_names_its_program_and_is_raised_once(mode):
    weight = torch.nn.Parameter(torch.ones(3).to("tpu"))
    with pytest.raises(RuntimeError, match=r"program \d+, made for \w+\.py:\d+ `.*systole::jax"):
        weight.grad = faults.failed_launch(weight.detach())
        torch.optim.SGD([weight], lr=0.5).step()
    torch.tpu.synchronize()
    assert (weight * 2).tolist() == [2, 2, 2]


def test_a_double_that_a_tpu_cannot_hold_is_refused():
    numbers = torch.tensor([3e38, -torch.inf, -1e39], dtype=torch.float64)
    with lowering_for_tpu():
        assert numbers[:2].to("tpu").tolist() == numbers[:2].tolist()
        with pytest.raises(RuntimeError, match="range of float32"):
            numbers.to("tpu")
