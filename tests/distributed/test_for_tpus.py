"""What only a TPU could run: the XLA transport's programs, and the mesh.

Each test also runs without libtpu, on a plain grid of chips, and then compiles nothing for a TPU.
"""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from _systole.chips import Slice
from tests.distributed import collectives, strategies
from tests.distributed.ranks import (
    all_gather_single,
    alone,
    on_threads,
    reduce_scatter_single,
    seconds,
)
from torch_tpu import _C, _settings, _xla_options
from torch_tpu._distributed import groups, mesh
from torch_tpu._preflight import targets

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.libtpu)], ids=["here", "libtpu"]
)
def with_libtpu(request):
    return request.param


def chips_of(name, with_libtpu):
    target = Slice.named(name)
    if with_libtpu:
        return _C.chips_of(targets.topology(target))
    return targets.as_published(target)[0]


def compile_as_one_rank(target, program, with_libtpu):
    """Returns the text of each program that has collectives."""
    setup = _C.DryRun()
    setup.capacity, setup.local_options = 2**40, _xla_options.for_guests()
    setup.locate, setup.on_read = lambda: 0, lambda *_: False
    _C.begin_dry_run(setup)
    _xla_options.lower_for(_C.Target.named("tpu"))
    groups.stand_in_for_world(chips_of(target, with_libtpu), 1, Slice.named(target).generation)
    dist.init_process_group("tpu_dist")
    program()
    dist.destroy_process_group()
    texts = []
    for text, options, *_ in _C.dry_run_notes(_settings.current().lowered_for)["programs"].values():
        if "chips" in options:
            try:
                if with_libtpu:
                    targets.analyse(text, target, options)
            except RuntimeError as error:
                error.add_note(text)
                raise
            texts.append(text)
    return texts


def one_of_each():
    w = collectives.World(compares=False)
    _, x = w.values(w.size, 128)
    dist.all_reduce(x, dist.ReduceOp.AVG)
    reduce_scatter_single(part := w.empty(128), x)
    all_gather_single(x, part)
    dist.all_to_all_single(x, x.clone())
    dist.broadcast(x, 0)
    dist.send(x, w.size - 1)
    dist.all_reduce(x, group=dist.new_group(list(range(1, w.size, 2))))
    grid = DeviceMesh("tpu", torch.tpu.distributed.topology_aware_mesh((w.size // 4, 4)))
    for group in grid.get_all_groups():
        all_gather_single(w.empty(group.size(), 128), part, group)
    with torch.tpu.distributed.spmd_safe():
        dist.all_reduce(x.mul_(x))
        dist.all_reduce(x.tanh_())
    with torch.tpu.distributed.spmd_safe():
        for group in grid.get_all_groups():
            dist.all_reduce(x.tanh_(), group=group)


def whole_suite():
    collectives.run_all(compares=False)


def all_strategies():
    for strategy in (strategies.ddp, strategies.fsdp_bfloat16, strategies.sequence_parallel):
        strategies.run(strategy)
    strategies.run(strategies.tensor_parallel, "spmd_safe")
    strategies.run(strategies.simple_fsdp_in_two_dimensions, "compiled")


@pytest.mark.parametrize(
    ("target", "program"),
    [
        ("v6e-8", one_of_each),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("v5e-8", whole_suite),
                ("v6e-256", one_of_each),
                ("v5p-256", one_of_each),
                ("v4-8", one_of_each),
            ]
        ),
    ],
)
def test_the_programs_of_the_collectives(target, program, with_libtpu):
    texts = alone(compile_as_one_rank, target, program, with_libtpu)
    assert all(any(f"stablehlo.{kind}" in text for text in texts) for kind in KINDS)
    world = target.partition("-")[2]
    assert any(f"tensor<1x{world}xi64>" in text for text in texts)


@pytest.mark.slow
def test_the_programs_of_the_strategies(with_libtpu):
    texts = alone(compile_as_one_rank, "v6e-4", all_strategies, with_libtpu)
    assert any("all_reduce" in text and "dot_general" in text for text in texts)


def sum_among_absent_peers():
    groups.stand_in_for_world([(chip, [chip]) for chip in range(4)], rank=1)
    dist.init_process_group("tpu_dist")
    dist.all_reduce(x := torch.ones(2, device="tpu"))
    return x.tolist()


def test_absent_peers_need_no_dry_run():
    assert alone(sum_among_absent_peers) == [4, 4]


def launches_of_two_collectives(rank, store):
    dist.init_process_group("tpu_dist", store=store, rank=rank, world_size=2, timeout=seconds(60))
    x = torch.ones(4, device="tpu")

    def step():
        dist.all_reduce(x.mul_(3))
        dist.all_reduce(x.add_(1))
        x.sub_(2)

    counts = []
    for function in (step, torch.tpu.distributed.spmd_safe(step)):
        dist.barrier()
        before = torch.tpu.metrics()["launches"]
        dist.barrier()
        function()
        dist.barrier()
        counts.append((torch.tpu.metrics()["launches"] - before) // 2)
        dist.barrier()
    return counts, x.tolist()


def test_collectives_fuse_only_inside_spmd_safe():
    assert on_threads(launches_of_two_collectives, 2) == [([5, 1], [144] * 4)] * 2


def hops(a, b):
    return sum(abs(x - y) for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("v6e-8", (8,)),
        ("v6e-8", (2, 4)),
        ("v5e-256", (32, 8)),
        ("v5e-256", (16, 16)),
        ("v5p-256", (2, 8, 16)),
    ],
)
def test_a_meshs_last_dimension_runs_along_neighbouring_chips(target, shape, with_libtpu):
    places = [place for _, place in chips_of(target, with_libtpu)]
    places = [places[i] for i in torch.randperm(len(places))]
    ranks = mesh.arrange(places, shape)
    assert ranks.shape == shape and ranks.dtype == torch.int64
    assert sorted(ranks.flatten().tolist()) == list(range(len(places)))
    for group in ranks.flatten(0, -2).tolist() if len(shape) > 1 else [ranks.tolist()]:
        assert {hops(places[a], places[b]) for a, b in itertools.pairwise(group)} == {1}


def test_a_mesh_over_several_slices_keeps_its_inner_groups_within_one():
    """The ranks of two slices of four chips take turns."""
    places = [(rank % 2, [rank // 2 % 2, rank // 4]) for rank in range(8)]
    ranks = mesh.arrange_slices(places, (2, 2), (2, 1))
    assert (ranks % 2).tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
    assert sorted(ranks.flatten().tolist()) == list(range(8))
    assert all(hops(places[a][1], places[b][1]) == 1 for a, b in ranks.tolist())
    assert (mesh.arrange_slices(places, (1, 4), (2, 1)) % 2).tolist() == [[0] * 4, [1] * 4]
    for across in (None, (4, 1), (2,)):
        with pytest.raises(ValueError, match="the job's number of slices, 2"):
            mesh.arrange_slices(places, (2, 2), across)


def test_a_mesh_must_fit_the_world():
    with pytest.raises(ValueError, match=r"shape \(3, 2\) does not fit a world of 4 ranks"):
        mesh.arrange([[]] * 4, (3, 2))
