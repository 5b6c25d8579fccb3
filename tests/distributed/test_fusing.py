"""Collectives that share programs with compute, on simulated chips with a thread a rank."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from tests.distributed.ranks import all_gather_single, on_threads, reduce_scatter_single, seconds
from tests.distributed.strategies import programs
from tools import simulator

slow = pytest.mark.slow
spmd_safe = torch.tpu.distributed.spmd_safe


def in_a_world(rank, store, size, program, *arguments):
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=seconds(100))
    return program(rank, *arguments)


def run(program, size, *arguments, **variables):
    return on_threads(in_a_world, size, size, program, *arguments, **variables)


def texts_in(folder):
    return [path.read_text() for path in Path(folder).glob("*.mlir")]


def counted(name, action):
    """All ranks count together, since they are one process."""
    dist.barrier()
    before = torch.tpu.metrics()[name]
    dist.barrier()
    action()
    dist.barrier()
    count = torch.tpu.metrics()[name] - before
    dist.barrier()
    return count


def values(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def across_a_mesh(x, rows, columns):
    return functional.all_reduce(functional.all_reduce(x @ x, "sum", rows).tanh(), "sum", columns)


def expected_across(rank):
    squares = [values(other, 4, 4) @ values(other, 4, 4) for other in range(4)]
    return (squares[0] + squares[2]).tanh() + (squares[1] + squares[3]).tanh()


def with_two_groups(rank, way):
    rows, columns = init_device_mesh("tpu", (2, 2)).get_all_groups()
    function = torch.compile(across_a_mesh) if way == "compiled" else spmd_safe(across_a_mesh)
    x, results = values(rank, 4, 4).to("tpu"), []
    function(x, rows, columns)
    if rank == 0:
        results.append(x.cos().sum().item())
    launches = counted("launches", lambda: results.append(function(x, rows, columns)))
    assert_close(results[-1].cpu(), expected_across(rank))
    return launches // 4


@pytest.mark.parametrize("way", ["compiled", "promised"])
def test_a_program_has_compute_and_the_collectives_of_two_groups(way, tmp_path):
    assert run(with_two_groups, 4, way, TORCH_TPU_DUMP_DIR=tmp_path) == [1] * 4
    fused = [text for text in texts_in(tmp_path) if "dot_general" in text]
    assert fused and all("[[0, 2], [1, 3]]" in x and "[[0, 1], [2, 3]]" in x for x in fused)


@slow
def test_the_variable_keeps_each_collective_apart():
    assert run(with_two_groups, 4, "compiled", TORCH_TPU_FUSE_COLLECTIVES=0) == [4] * 4


def two_sums(x, scale=None):
    total = functional.all_reduce(x.sin() if scale is None else x * scale, "sum", dist.group.WORLD)
    return functional.all_reduce(total.cos(), "sum", dist.group.WORLD)


def differing_from_the_start(rank, how):
    dist.group.WORLD.set_timeout(seconds(60))
    x, compiled = values(rank, 4).to("tpu"), torch.compile(two_sums)
    parts = [values(0, 4).sin(), values(1, 4).sin() if how == "eager" else values(1, 4) * 2]
    other = two_sums if how == "eager" else lambda x: compiled(x, 2)
    for _ in range(3):
        result = (other if rank else compiled)(x)
        assert_close(result.cpu(), 2 * sum(parts).cos())


@pytest.mark.parametrize("how", ["graph", pytest.param("eager", marks=slow)])
def test_ranks_whose_graphs_differ_get_right_values(how):
    run(differing_from_the_start, 2, how)


def one_corner_is_eager(rank):
    rows, columns = init_device_mesh("tpu", (2, 2)).get_all_groups()
    function = across_a_mesh if rank == 3 else torch.compile(across_a_mesh)
    for _ in range(2):
        result = function(values(rank, 4, 4).to("tpu"), rows, columns)
        assert_close(result.cpu(), expected_across(rank))


@slow
def test_a_rank_that_differs_is_noticed_by_those_that_share_no_group_with_it():
    run(one_corner_is_eager, 4)


def differing_later(rank):
    x, compiled = values(rank, 4).to("tpu"), torch.compile(two_sums)
    compiled(x).cpu()
    with pytest.raises(RuntimeError) as caught:
        (compiled(x, 2) if rank else compiled(x)).cpu()
    return str(caught.value)


@slow
def test_a_rank_whose_graph_changes_after_they_agreed_is_named():
    for rank, message in enumerate(run(differing_later, 2)):
        assert re.search(f"rank {1 - rank}: (ran another program|failed earlier)", message), message
        assert "TORCH_TPU_FUSE_COLLECTIVES=0" in message


def with_a_bad_index(rank):
    rows, columns = init_device_mesh("tpu", (2, 2)).get_all_groups()
    function = torch.compile(lambda x, index: across_a_mesh(x[index], rows, columns))
    x = values(rank, 4, 4).to("tpu")
    for is_bad in (False, True, False):
        result = function(x, torch.tensor([0, 1, 2, 9 if is_bad and rank == 3 else 3]).to("tpu"))
        if is_bad:
            with pytest.raises(IndexError, match="9" if rank == 3 else "rank 3"):
                result.cpu()
        else:
            assert_close(result.cpu(), expected_across(rank))


@slow
def test_a_failure_inside_a_graph_reaches_all_its_ranks_and_the_groups_go_on():
    run(with_a_bad_index, 4)


def layer(x, weight, reduce):
    for _ in range(4):
        x = torch.nn.functional.layer_norm((x @ weight).tanh() + x, [8])
    return reduce(x)


def summed(x):
    dist.all_reduce(x := x.clone(), dist.ReduceOp.AVG)
    return x


def deep_regions(rank):
    weight, counts = values(9, 8, 8), []
    for depth in (8, 24):
        got, want = values(rank, 3, 8).to("tpu"), [values(other, 3, 8) for other in range(2)]
        on_device = weight.to("tpu")
        dist.barrier()
        before = programs()
        dist.barrier()
        with spmd_safe():
            for _ in range(depth):
                got = layer(got, on_device, summed)
        for _ in range(depth):
            want = [sum(layer(x, weight, lambda y: y) for x in want) / 2] * 2
        assert_close(got.cpu(), want[0], rtol=0, atol=1e-3)
        dist.barrier()
        counts.append(programs() - before)
    return counts


def test_a_region_is_divided_so_that_more_layers_need_no_more_programs():
    for shallow, deep in run(deep_regions, 2):
        assert shallow > 0 and deep == 0


def every_collective(x):
    """Along a dimension whose size varies."""
    dist.all_reduce(x := x.tanh())
    all_gather_single(gathered := x.new_empty(2 * len(x), 3), x * (dist.get_rank() + 1))
    dist.all_to_all_single(swapped := torch.empty_like(gathered), gathered.cumsum(0))
    reduce_scatter_single(part := torch.empty_like(x), swapped + 1)
    dist.broadcast(part, 1)
    return part, swapped.mean()


def expected_of_every_collective(rank, length):
    total = sum(values(other, length, 3).tanh() for other in range(2))
    halves = torch.cat([total, 2 * total]).cumsum(0).chunk(2)
    return halves[0] + halves[1] + 2, halves[rank].mean()


def at_many_lengths(rank):
    for step, length in enumerate([33, 35, 34, 40, 37, 36, 39, 38, 33]):
        if step == 5:
            dist.barrier()
            warm = programs()
        x = values(rank, length, 3).to("tpu")
        # What one rank does by itself must not change how it pads.
        if rank == 0 and step < 5:
            (x[: 3 * step + 2].sum() + x.max()).item()
        with spmd_safe():
            got = every_collective(x)
        want = expected_of_every_collective(rank, length)
        assert_close([part.cpu() for part in got], list(want), rtol=1e-4, atol=1e-4)
    dist.barrier()
    return programs() - warm


def test_a_region_is_padded_to_bounds_alike_on_all_ranks():
    assert run(at_many_lengths, 2, TORCH_TPU_CHECK_PADDING=1) == [0, 0]


def only_one_pair(rank):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    simulator.set_patience(20)
    x = torch.full((4,), rank + 1.0).to("tpu")
    if rank >= 2:
        dist.all_reduce(x, group=pairs[1])
    return x.tolist()


def test_a_subgroup_runs_while_the_other_chips_do_nothing():
    assert run(only_one_pair, 4) == [[1] * 4, [2] * 4, [7] * 4, [7] * 4]


def one_stays_away(rank):
    """A program that all have run before is launched with no roll call."""
    x = torch.ones(4).to("tpu")
    for _ in range(2):
        dist.all_reduce(x)
    x.cpu()
    dist.all_reduce(torch.ones(1))
    simulator.set_patience(0.2)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"chips \[1\] did not make this launch"):
            dist.all_reduce(x)
            x.cpu()


def test_the_simulator_refuses_a_launch_that_an_assigned_chip_does_not_make():
    run(one_stays_away, 2)


def in_a_pair_of(rank, store, size):
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=seconds(100))
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.all_reduce(x := torch.ones(4).to("tpu"), group=pair)
        assert x.tolist() == [2] * 4
    dist.barrier()
    return len(list(Path(os.environ["TORCH_TPU_CACHE_DIR"]).rglob("*")))


@slow
def test_the_same_chips_of_another_slice_have_another_entry_in_the_cache(tmp_path):
    sizes = [4, 4, 8]
    entries = [on_threads(in_a_pair_of, n, n, TORCH_TPU_CACHE_DIR=tmp_path)[0] for n in sizes]
    assert entries[0] == entries[1] < entries[2]


def sends_first(rank):
    """Both send before either receives, and go on computing meanwhile."""
    x, received = values(rank, 1 << 14).to("tpu"), torch.empty(1 << 14, device="tpu")
    doubled = x * 2
    dist.barrier()
    with simulator.held("launch"):
        sent = dist.isend(doubled + 1, 1 - rank)
        assert not sent.is_completed()
        dist.all_reduce(torch.ones(1))
    doubled.zero_()
    assert_close(x.sum().cpu(), values(rank, 1 << 14).sum(), rtol=1e-3, atol=1e-3)
    dist.recv(received, 1 - rank)
    sent.wait()
    assert_close(received.cpu(), values(1 - rank, 1 << 14) * 2 + 1)


def exchanges_tokens(rank):
    x, group = torch.arange(8.0).add(10 * rank).to("tpu"), dist.group.WORLD
    results = []
    exchange = lambda: results.append(functional.all_to_all_single(x, None, None, group).wait())  # noqa: E731
    # Each collective's own check is a word that comes back.
    assert counted("bytes_from_device", exchange) <= 2 * 8
    return results[0].tolist()


def sends_and_exchanges(rank):
    sends_first(rank)
    return exchanges_tokens(rank)


def test_sends_hold_up_nothing_and_an_all_to_all_reads_nothing():
    assert run(sends_and_exchanges, 2) == [
        [0, 1, 2, 3, 10, 11, 12, 13],
        [4, 5, 6, 7, 14, 15, 16, 17],
    ]
