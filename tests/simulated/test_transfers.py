"""Copies overlap the host's work as on CUDA, and cost no more round trips than they must."""

import pytest
import torch
from torch.testing import assert_close

from tests import faults
from tests.simulated.support import DOWNLOAD, EXECUTE, Counted, cut, in_background
from tests.support import compiles, poisoned_padding
from tools import simulator


def recorded():
    return torch.tpu.current_stream().record_event()


def test_an_upload_from_pinned_memory_ends_with_its_event():
    pinned = torch.arange(4.0).pin_memory()
    before = recorded()
    with simulator.held("upload"):
        x = pinned.to("tpu", non_blocking=True)
        after = recorded()
        assert (before.query(), after.query()) == (True, False)
    after.synchronize()
    pinned.zero_()
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("pins", "non_blocking"), [(False, False), (False, True), (True, False)])
def test_any_other_source_can_be_overwritten_at_once(pins, non_blocking):
    host = torch.ones(4, pin_memory=pins)
    with simulator.held("upload"):
        x = host.to("tpu", non_blocking=non_blocking)
        host.zero_()
    assert x.tolist() == [1] * 4


def test_pinned_memory_outlives_its_tensor_while_it_is_copied():
    with simulator.held("upload"), simulator.held("download"):
        pinned = torch.ones(1 << 20).pin_memory()
        x = pinned.to("tpu", non_blocking=True)
        del pinned
        x.to("cpu", non_blocking=True)
        others = [torch.zeros(1 << 20).pin_memory() for _ in range(4)]
    torch.tpu.synchronize()
    assert x.sum().item() == 1 << 20
    assert not any(other.any() for other in others)


ENDS = {
    "event": lambda: recorded().synchronize(),
    "query": lambda: any(iter(recorded().query, None)),
    "stream": lambda: torch.tpu.current_stream().synchronize(),
    "device": torch.tpu.synchronize,
    "a later read": lambda: torch.ones(1).to("tpu").item(),
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("kind", ["launch", "download"])
def test_a_download_to_pinned_memory_returns_at_once(device, kind, end):
    x = torch.arange(4.0).to(device)
    with simulator.held(kind):
        host = (x + 1).to("cpu", non_blocking=True)
        assert host.is_pinned()
        assert not recorded().query()
        simulator.delay("download", 0.02)
    ENDS[end]()
    assert host.tolist() == [1, 2, 3, 4]


def test_a_download_has_the_value_from_its_call(device):
    x = torch.zeros(4).to(device)
    with simulator.held("download"):
        copies = [x.add_(1).to("cpu", non_blocking=True) for _ in range(3)]
        x.zero_()
        cut()
    torch.tpu.synchronize()
    assert [copy[0].item() for copy in copies] == [1, 2, 3]


@pytest.mark.parametrize(
    "part",
    [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0].expand(2, 4), lambda x: x.cfloat().conj()],
)
@pytest.mark.parametrize("dtype", [None, torch.complex64])
def test_views_and_conversions_do_not_block_either(part, dtype):
    x = torch.arange(12.0).view(3, 4)
    source = part(x.to("tpu"))
    with simulator.held("download"):
        host = source.to("cpu", dtype, non_blocking=True)
    torch.tpu.synchronize()
    assert_close(host, part(x).to(dtype))


@pytest.mark.parametrize("back_to", ["tpu:0", "tpu:1"])
def test_copies_through_one_pinned_buffer_keep_their_order(back_to):
    pinned, results = torch.zeros(4).pin_memory(), []
    for seed, kind in enumerate(("upload", "download", "launch")):
        simulator.delay(kind, 0.01, seed=seed)
    for value in range(6):
        pinned.copy_(torch.full((4,), float(value), device="tpu"), non_blocking=True)
        results.append(pinned.to(back_to, non_blocking=True))
    assert [x.tolist() for x in results] == [[value] * 4 for value in range(6)]


def test_slices_of_one_pinned_buffer_do_not_wait_for_each_other():
    pinned, x = torch.zeros(2, 4).pin_memory(), torch.ones(4).to("tpu")
    with simulator.held("download"):
        for row in pinned:
            row.copy_(x, non_blocking=True)
    torch.tpu.synchronize()
    assert pinned.sum() == 8


@pytest.mark.parametrize("end", ENDS)
def test_whatever_ends_the_download_of_a_failed_value_raises(end):
    faults.bad_index(torch.ones(3).to("tpu")).to("cpu", non_blocking=True)
    with pytest.raises(IndexError):
        ENDS[end]()


def test_each_thread_that_waits_for_such_a_download_raises_once():
    faults.bad_index(torch.ones(3).to("tpu")).to("cpu", non_blocking=True)
    event = recorded()

    def wait_twice():
        with pytest.raises(IndexError):
            event.synchronize()
        event.synchronize()

    with in_background(wait_twice) as other:
        other.result()
    wait_twice()


def test_a_failed_value_leaves_the_target_of_a_blocking_copy_whole():
    host = torch.zeros(3)
    with pytest.raises(IndexError):
        host.copy_(faults.bad_index(torch.ones(3).to("tpu")))
    assert host.tolist() == [0, 0, 0]


def test_an_event_does_not_wait_for_later_work():
    x = torch.ones(3).to("tpu") + 1
    event = recorded()
    x.cpu()
    with simulator.held("launch"):
        y = x * 2
        cut()
        event.synchronize()
        assert event.query()
    assert y.tolist() == [4] * 3


def test_a_timed_event_neither_blocks_nor_ends_early():
    start, end = (torch.tpu.Event(enable_timing=True) for _ in range(2))
    x = torch.ones(3).to("tpu")
    with simulator.held("launch"):
        start.record()
        _y = x + 1
        end.record()
        start.synchronize()
        assert not end.query()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_a_read_travels_with_its_check():
    table, index = torch.arange(5.0).to("tpu"), torch.tensor([3]).to("tpu")
    downloads, trips = Counted("downloads_begun"), Counted("round_trips")
    with simulator.held("launch"), in_background(lambda: table[index].item()) as value:
        downloads.reach(2)
        simulator.reset()
    assert (value.result(), downloads(), trips()) == (3, 2, 1)


def test_a_status_on_its_way_holds_up_no_launch():
    x, index = torch.arange(5.0).to("tpu"), torch.tensor([3]).to("tpu")

    def chain(length):
        value = x[index]
        for _ in range(length):
            cut()
            value = value + 1
        cut()
        return value

    chain(1).item()
    launches = Counted(EXECUTE)
    with simulator.held("download"):
        value = chain(40)
        launches.reach(41)
    assert value.item() == 43


@pytest.mark.parametrize("width", [4, 1 << 14])
def test_a_ragged_batch_is_never_downloaded(width):
    downloads, before = Counted(DOWNLOAD), compiles()
    batches = [torch.randn(length, width) for length in range(33, 48)]
    sums = []
    with poisoned_padding():
        for batch in batches:
            sums.append(batch.to("tpu").square().sum())
            cut()
    assert downloads() == 0
    assert compiles() - before <= 3
    assert_close([x.cpu() for x in sums], [x.square().sum() for x in batches], rtol=1e-4, atol=0)


def test_batches_that_were_uploaded_together_compile_nothing_for_each_length():
    batches = [torch.ones(length).to("tpu") for length in range(33, 48)]
    before = compiles()
    assert [batch.sum().item() for batch in batches] == list(range(33, 48))
    assert compiles() - before <= 2


def test_an_old_upload_that_cannot_be_fetched_for_padding_raises():
    *others, last = [torch.ones(length, 1024).to("tpu") for length in range(70, 78)]
    assert all(batch.amax().item() == 1 for batch in others)
    simulator.fail(DOWNLOAD)
    with pytest.raises(RuntimeError, match="in a copy to the host"):
        last.amax().item()
    with pytest.raises(RuntimeError, match="in a copy to the host"):
        last.cpu()


def test_a_cache_passes_its_bounds_on_the_device():
    def program(device):
        cache = torch.zeros(2, 3, 1024, device=device)
        for step in range(150):
            cache = torch.cat([cache, cache[:, -1:] + step % 3], 1)
            cut()
        return cache

    downloads, before = Counted(DOWNLOAD), compiles()
    with poisoned_padding():
        cache = program("tpu")
    assert downloads() == 0
    assert compiles() - before < 20
    assert_close(cache.cpu(), program("cpu"))


def test_padding_with_gaps_changes_on_the_device():
    def program(device):
        results = []
        for length in (5, 7, 6, 9):
            rows = torch.arange(3.0 * length * 2, device=device).view(3, length, 2).exp2().log2()
            flat = rows.flatten(0, 1) + 1
            cut()
            with torch.tpu.set_dynamic_shapes(length != 6):
                results.append(flat.cumsum(0))
                cut()
        return results

    downloads = Counted(DOWNLOAD)
    with poisoned_padding():
        results = program("tpu")
    assert downloads() == 0
    assert_close([x.cpu() for x in results], program("cpu"))
