"""Makes "tpu_dist" known to `torch.distributed`, and chooses each group's transport."""

import atexit
import dataclasses
import datetime
import itertools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from _systole import variables

from .. import _C, _libtpu, _settings
from .._patches import on_request
from . import launch

NAME = "tpu_dist"
# The version of what the ranks put in the Store.
PROTOCOL = f"{NAME}-2"
# A device's id, and its coordinates.
Chip = tuple[int, list[int]]


class _Links(NamedTuple):
    """What XLA's collectives need. Sends go by Gloo, in a group of `ranks`."""

    chips: _C.World
    gloo: Any = None
    ranks: Sequence[int] = ()


@dataclasses.dataclass
class _World:
    default_store: dist.Store
    watchdog: _C.Watchdog
    links: _Links | None = None
    number: int = dataclasses.field(default_factory=itertools.count().__next__)


# By rank, since ranks may be threads.
_worlds: dict[int, _World] = {}
absent_chips: list[Chip] = []
_absent_overlap_options: dict[str, _settings.Option] = {}


def register() -> None:
    # "tpu" is Google's other name for it.
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu"])
    atexit.register(leave)
    os.register_at_fork(after_in_child=_worlds.clear)


def stand_in_for_world(chips: Sequence[Chip], rank: int = 0, generation: str | None = None) -> None:
    """From now on this process is one rank of a world whose other ranks do not exist.

    `chips` has one for each rank. Tapes hold the real collectives for those devices, and
    what runs in their place gives the results of peers that are copies of this rank.
    """

    def rendezvous(*_args: Any, **_kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.HashStore(), rank, len(chips)

    def replace_handlers() -> None:
        from torch.distributed.rendezvous import _rendezvous_handlers

        _rendezvous_handlers.update(dict.fromkeys(_rendezvous_handlers, rendezvous))

    absent_chips[:] = chips
    _absent_overlap_options.update(_libtpu.overlap_options(generation))
    on_request.PREFLIGHT_RENDEZVOUS.apply(replace_handlers)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(chips)), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def coordinates() -> list[Any]:
    """Of each rank: the number of its slice, and its chip's place there. All ranks must call it."""
    places: list[Any] = [(0, place) for _, place in absent_chips]
    if not places:
        places = [None] * dist.get_world_size()
        place = _C.chip()[1]
        dist.all_gather_object(places, (launch.slice_number(), place))
    return places


def note_group(name: str, ranks: Sequence[int]) -> None:
    """Of any group but the world's, whether or not this rank is in it."""
    if (world := _worlds.get(dist.get_rank())) and world.links:
        world.links.chips.note_group(name, list(ranks))


def fusing_world() -> int | None:
    """A number for the present world, if its collectives can share a program with compute."""
    world = _worlds.get(dist.get_rank()) if dist.is_initialized() else None
    return world.number if world and world.links and variables.FUSE_COLLECTIVES.read() else None


def _has_xla_collectives() -> bool:
    """Between processes. The CPU plugin has them only between the devices of one."""
    # `_C.runs_on()` would open the plugin.
    simulated, lowered_for = _C.Target.named("simulated"), _settings.current().lowered_for
    return (simulated if variables.is_simulated() else lowered_for).links_processes


def _create(options: Any, _backend_options: Any) -> Any:
    is_world = not options.global_ranks_in_group
    ranks = options.global_ranks_in_group or list(range(options.group_size))
    position, timeout = options.group_rank, options.timeout
    if is_world:
        world = _join(options.store.underlying_store, ranks[position], len(ranks), timeout)
    else:
        world = _join(c10d._get_default_store(), ranks[position], dist.get_world_size(), timeout)
    group = _C.GroupSetup(world.watchdog, options.group_id, ranks, position, timeout, is_world)
    store = dist.PrefixStore(PROTOCOL, options.store)
    if absent_chips or _has_xla_collectives():
        # If the world's group is another backend's, each of ours is linked by itself.
        links = world.links or _link(group, store, ranks, position, timeout)
        if is_world:
            world.links = links
        return group.over_xla(*links)
    if is_world and len(ranks) > 1 and launch.generation():
        launch.open_with(group)
    return group.over_gloo(dist.ProcessGroupGloo(store, position, len(ranks), timeout))


def _link(
    group: _C.GroupSetup, store: Any, ranks: list[int], position: int, timeout: datetime.timedelta
) -> _Links:
    if absent_chips:
        return _Links(_C.World(dict(enumerate(absent_chips)), False, _absent_overlap_options))
    if len(ranks) == 1:
        return _Links(_C.World({ranks[0]: (0, [])}, True, {}))
    launch.open_with(group)
    store.set(f"chip/{ranks[position]}", json.dumps(_C.chip()))
    options = _accepted(_libtpu.overlap_options(launch.generation()))
    group.wait_for_chips()
    chips = map(json.loads, store.multi_get([f"chip/{rank}" for rank in ranks]))
    world = _C.World(dict(zip(ranks, chips, strict=True)), True, options)
    return _Links(world, dist.ProcessGroupGloo(store, position, len(ranks), timeout), ranks)


def _accepted(options: dict[str, _settings.Option]) -> dict[str, _settings.Option]:
    """libtpu's options come and go with its versions, and one that it lacks fails a compile."""
    try:
        if options:
            _C.check_compile_options(options)
    except RuntimeError as error:
        warnings.warn(f"Collectives will overlap less with compute: {error}", stacklevel=1)
        return {}
    return options


def _join(default_store: Any, rank: int, size: int, timeout: datetime.timedelta) -> _World:
    if earlier := _worlds.get(rank):
        if earlier.default_store is default_store:
            return earlier
        earlier.watchdog.leave("")
    store: Any = dist.PrefixStore(PROTOCOL, default_store)
    if not absent_chips:
        launch.find_hosts(store, rank, size)
    on_rank_zero = (
        isinstance(default_store._underlying_non_prefix_store, dist.TCPStore)
        and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    )
    # With a connection of its own, it beats while this thread waits on the Store.
    watchdog = _C.Watchdog(store.clone(), rank, size, timeout, on_rank_zero)
    _worlds[rank] = _World(default_store, watchdog)
    return _worlds[rank]


def leave() -> None:
    """At exit: tells the other ranks, and with what exception."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    text = traceback.format_exception_only(error)[0].strip() if error else ""
    for world in _worlds.values():
        world.watchdog.leave(text.encode(errors="replace").decode())
