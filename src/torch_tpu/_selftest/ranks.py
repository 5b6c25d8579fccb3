"""The stages that have a process for each chip."""

import functools
import itertools
import time

import torch
import torch.distributed as dist
from torch import Tensor

from .._distributed import groups
from .checks import Check, Checks, Skipped, is_real_tpu, require, require_close, tpu


def _of_rank(rank: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small integers, whose sums are exact."""
    return (torch.arange(24 * 35).reshape(24, 35) * (rank + 1) % 23).to(dtype)


def _own(dtype: torch.dtype = torch.float32) -> Tensor:
    return _of_rank(dist.get_rank(), dtype).to("tpu")


def _everyones(dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.stack([_of_rank(rank, dtype) for rank in range(dist.get_world_size())])


def _start() -> None:
    dist.init_process_group()
    tpu.set_device(dist.get_rank())
    require_close(_own() + 1, _of_rank(dist.get_rank()) + 1, 0)


def _slice() -> None:
    if not is_real_tpu():
        raise Skipped(
            "ranks meet over Gloo here, so libtpu's start and XLA's collectives are untried"
        )
    places = [(number, *place) for number, place in groups.coordinates()]
    require(len(set(places)) == len(places), f"the chips' coordinates are {places}")


def _all_reduce(dtype: torch.dtype) -> None:
    total, largest = _own(dtype), _own(dtype)
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    require_close((total, largest), (_everyones(dtype).sum(0), _everyones(dtype).amax(0)), 0)


def _all_gather() -> None:
    parts = [torch.empty_like(_own()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, _own())
    require_close(torch.stack(parts), _everyones(), 0)


def _reduce_scatter() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    part = torch.empty_like(_own())
    dist.reduce_scatter(part, [_own() + destination for destination in range(size)])
    require_close(part, (_everyones() + rank).sum(0), 0)


def _all_to_all() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    sent = torch.stack([_own() + destination for destination in range(size)])
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    require_close(received, _everyones() + rank, 0)


def _broadcast() -> None:
    x, last = _own(), dist.get_world_size() - 1
    dist.broadcast(x, last)
    dist.barrier()
    require_close(x, _of_rank(last), 0)


def _sends() -> None:
    """Between each two chips, since not all of them are neighbours."""
    for source, destination in itertools.permutations(range(dist.get_world_size()), 2):
        if dist.get_rank() == source:
            dist.send(_own(), destination)
        elif dist.get_rank() == destination:
            dist.recv(x := _own(), source)
            require_close(x, _of_rank(source), 0)


def _data_parallel() -> None:
    torch.manual_seed(0)
    layer = torch.nn.Linear(35, 4)
    (want,) = torch.autograd.grad(layer(_everyones()).tanh().mean(), layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer.to("tpu"))
    model(_own()).tanh().mean().backward()
    require_close(layer.weight.grad, want)


def _all_reduce_speed() -> dict[str, float]:
    if not is_real_tpu():
        raise Skipped("the chips' links are not used here")
    x, rounds = torch.zeros(1 << 26).to("tpu"), 8
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(x)
        tpu.synchronize()
    return {"all_reduce, GB/s": rounds * x.nbytes / (time.perf_counter() - start) / 1e9}


def _in_a_world(checks: dict[str, Check]) -> Checks:
    yield "start", _start
    if dist.is_initialized():
        yield "slice", _slice
        yield from checks.items()
        yield "end", dist.destroy_process_group


def collectives(quick: bool) -> Checks:
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64}
    checks: dict[str, Check] = {
        f"all_reduce_{name}": functools.partial(_all_reduce, dtype)
        for name, dtype in dtypes.items()
    }
    others = _all_gather, _reduce_scatter, _all_to_all, _broadcast, _sends, _data_parallel
    checks |= {check.__name__[1:]: check for check in (*others, _all_reduce_speed)}
    return _in_a_world(checks)


def _in_groups(*members: slice) -> None:
    for part in members:
        ranks = list(range(dist.get_world_size()))[part]
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            dist.all_reduce(x := _own(), group=group)
            require_close(x, _everyones()[part].sum(0), 0)


def _mesh() -> None:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    if (size := dist.get_world_size()) % 2 or size < 4:
        raise Skipped(f"{size} chips make no 2-D mesh")
    mesh, (left, right) = init_device_mesh("tpu", (2, size // 2)), _everyones()[:2]
    rows = distribute_tensor(left.T.to("tpu"), mesh, [Shard(0), Shard(1)])
    columns = distribute_tensor(right.to("tpu"), mesh, [Replicate(), Shard(0)])
    require_close(torch.mm(rows, columns).full_tensor(), left.T @ right, 0)  # type: ignore[attr-defined]


def subgroups(quick: bool) -> Checks:
    return _in_a_world(
        {
            "alternate_chips": functools.partial(_in_groups, slice(0, None, 2), slice(1, None, 2)),
            # The others launch nothing, which libtpu's launch barrier must allow.
            "while_others_idle": functools.partial(_in_groups, slice(-2, None)),
            "mesh": _mesh,
        }
    )
