"""Makes "tpu_dist" known to `torch.distributed`, and chooses each group's transport."""

import atexit
import dataclasses
import datetime
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from _systole import variables

from .. import _C, _settings
from .._patches import on_request
from . import launch

NAME = "tpu_dist"
# The version of what the ranks put in the Store.
PROTOCOL = f"{NAME}-1"
# A device's id, and its coordinates.
Chip = tuple[int, list[int]]


@dataclasses.dataclass
class _World:
    default_store: dist.Store
    watchdog: _C.Watchdog


# By rank, since ranks may be threads.
_worlds: dict[int, _World] = {}
absent_chips: list[Chip] = []


def register() -> None:
    # "tpu" is Google's other name for it.
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu"])
    atexit.register(leave)
    os.register_at_fork(after_in_child=_worlds.clear)


def stand_in_for_world(chips: Sequence[Chip], rank: int = 0) -> None:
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
    on_request.PREFLIGHT_RENDEZVOUS.apply(replace_handlers)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(chips)), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def coordinates() -> list[Any]:
    """Of each rank's chip. All ranks must call it."""
    places: list[Any] = [place for _, place in absent_chips]
    if not places:
        places = [None] * dist.get_world_size()
        dist.all_gather_object(places, _C.chip()[1])
    return places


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
    if absent_chips:
        return group.without_peers(absent_chips)
    if _has_xla_collectives():
        return group.over_xla(store)
    return group.over_gloo(dist.ProcessGroupGloo(store, position, len(ranks), timeout))


def _join(default_store: Any, rank: int, size: int, timeout: datetime.timedelta) -> _World:
    if earlier := _worlds.get(rank):
        if earlier.default_store is default_store:
            return earlier
        earlier.watchdog.leave("")
    store: Any = dist.PrefixStore(PROTOCOL, default_store)
    if not absent_chips:
        launch.complete(store, rank, size)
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
