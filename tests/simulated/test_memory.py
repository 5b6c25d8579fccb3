"""The device's memory as a TPU has it, and what happens when it runs out."""

import gc
import re

import pytest
import torch

from tests.simulated.support import COMPILE, EXECUTE, UPLOAD, Counted, cut
from tests.support import spare_memory, total
from tools import simulator
from torch_tpu import _C

MIB = 1 << 20


def leave_room(size):
    gc.collect()
    torch.tpu.synchronize()
    simulator.set_capacity(_C.memory_report(0).in_use + size)


@pytest.mark.parametrize(
    ("shape", "elements"),
    [((1000, 3), 1024 * 4), ((9, 130), 16 * 256), ((16, 64, 32, 32), 2 << 20), ((5,), 128)],
)
@pytest.mark.parametrize("made", ["uploaded", "computed"])
def test_a_tensor_counts_with_its_padding_to_tiles(shape, elements, made):
    x = torch.ones(shape).to("tpu")
    gc.collect()
    before = torch.tpu.memory_allocated()
    _y = torch.ones(shape).to("tpu") if made == "uploaded" else x + 1
    assert torch.tpu.memory_allocated() - before == 4 * elements


def test_what_is_reserved_includes_code_scratch_and_results_in_flight():
    x = torch.ones(512, 512).to("tpu")
    (x @ x @ x).cpu()
    idle = _C.memory_report(0)
    assert torch.tpu.memory_reserved() >= torch.tpu.memory_allocated() + idle.code > idle.tensors
    torch.tpu.reset_peak_memory_stats()
    launches = Counted(EXECUTE)
    with simulator.held("launch"):
        for _ in range(2):
            y = x @ x @ x
            cut()
        del y
        launches.reach(2)
        busy, (free, capacity) = _C.memory_report(0), torch.tpu.mem_get_info()
    assert min(busy.scratch, busy.in_flight) >= MIB
    assert capacity - free >= idle.tensors + 2 * MIB
    assert torch.tpu.max_memory_reserved() >= idle.tensors + 2 * MIB


def test_the_summary_names_the_lines_that_take_the_most():
    _C.clear_caches()
    large = torch.zeros(8, MIB, device="tpu")
    smaller = [torch.ones(MIB).to("tpu") for _ in range(2)]
    (large.view(2048, -1)[:, :2048].square().sort().values.sum() + smaller[0].sum()).cpu()
    summary = torch.tpu.memory_summary()
    tensors = summary.partition("Tensors\n")[2].splitlines()
    assert re.search(r"32\.0 MiB  1 made at test_memory\.py:\d+ `large = ", tensors[0])
    assert re.search(r" 8\.0 MiB  2 made at test_memory\.py:\d+ `smaller = ", tensors[1])
    assert re.search(r"Scratch.*\n.*program \d+, at test_memory\.py:\d+ `\(large", summary)
    assert "made at" not in torch.tpu.memory_summary(abbreviated=True)
    del large
    assert "`large = " not in torch.tpu.memory_summary()


def test_launches_run_ahead_as_far_as_memory_allows():
    x, results = torch.ones(8, MIB).to("tpu"), []

    def queue(count):
        for _ in range(count):
            results[:] = [x.neg()]
            cut()

    queue(1)
    launches = Counted(EXECUTE)
    with simulator.held("launch"):
        queue(12)
        launches.reach(12)
    leave_room(200 * MIB)
    launches = Counted(EXECUTE)
    simulator.delay("launch", 0.02)
    queue(12)
    torch.tpu.synchronize()
    assert launches() == 12


@pytest.mark.parametrize("call", [EXECUTE, UPLOAD])
def test_exhaustion_drains_the_queue_and_tries_once_more(call):
    x = torch.ones(3).to("tpu")
    (x + 1).cpu()
    compiles, calls = Counted(COMPILE), Counted(call)
    simulator.fail(call, out_of_memory=True)
    assert (torch.ones(3).to("tpu") + 1).tolist() == [2, 2, 2]
    assert (calls(), compiles()) == (2, 0)


def test_an_upload_gets_the_memory_that_queued_work_frees():
    x = torch.ones(4, MIB).to("tpu")
    x.sum().cpu()
    leave_room(MIB)
    simulator.delay("launch", 0.05)
    result = x.sum()
    cut()
    del x
    assert torch.ones(4, MIB).to("tpu")[0, 0].item() == 1
    assert result.item() == 4 * MIB


def test_results_that_do_not_fit_are_refused_with_no_more_compiles():
    x = torch.ones(4, MIB).to("tpu")
    leave_room(8 * MIB)
    compiles, splits = Counted(COMPILE), total("splits")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        x.exp().sin().cos().abs().cpu()
    assert (compiles(), total("splits")) == (1, splits)
    assert re.search(r"tensors take [\d.]+ MiB.*code.*plugin counts [\d.]+ MiB", str(caught.value))
    assert x[0, :2].tolist() == [1, 1]


def test_a_program_is_split_if_its_scratch_is_the_cause(exact_sizes):
    x = torch.full((512, 512), 1 / 512).to("tpu")
    leave_room(3 * MIB // 2)
    splits = total("splits")
    for _ in range(4):
        x = (x @ x).clamp_(max=1)
    x = x.sum()
    assert x.item() == 512
    assert total("splits") > splits


@pytest.mark.parametrize("short_in", ["the ledger", "the plugin"])
def test_batch_size_finders_know_the_error(short_in):
    from accelerate.utils.memory import should_reduce_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    if short_in == "the plugin":
        leave_room(MIB)
    with (
        spare_memory(MIB if short_in == "the ledger" else 64 * MIB),
        pytest.raises(torch.OutOfMemoryError) as caught,
    ):
        torch.ones(4, MIB, device="tpu").cpu()
    assert should_reduce_batch_size(caught.value)
    assert is_oom_error(caught.value)
