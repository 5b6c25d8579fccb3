"""Makes "tpu_dist" known to `torch.distributed`, and chooses each group's transport."""

from __future__ import annotations

import atexit
import dataclasses
import datetime
import functools
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.rendezvous import _rendezvous_handlers

from .. import _C
from . import attempts, launch

NAME = "tpu_dist"
# The version of what the ranks put in the Store.
_PROTOCOL = f"{NAME}-1"
# A device's id, and its coordinates.
Chip = tuple[int, list[int]]


@dataclasses.dataclass
class _World:
    default_store: dist.Store
    watchdog: _C.Watchdog


# By rank, since ranks may be threads.
_worlds: dict[int, _World] = {}
_absent_chips: list[Chip] = []
# XLA's collectives on the CPU plugin, which has them only between the devices of one process.
ranks_are_threads = False


def register() -> None:
    # "tpu" is Google's other name for it.
    for name in (NAME, "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu"])
    _serve_cpu_in_bare_groups()
    _wrap_group_creation()
    _watch_barriers()
    atexit.register(leave)
    os.register_at_fork(after_in_child=_worlds.clear)


def stand_in_for_world(chips: Sequence[Chip], rank: int = 0) -> None:
    """From now on this process is one rank of a world whose other ranks do not exist.

    `chips` has one for each rank. Tapes hold the real collectives for those devices, and
    what runs in their place gives the results of peers that are copies of this rank.
    """

    def rendezvous(*_args: Any, **_kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        yield dist.HashStore(), rank, len(chips)

    _absent_chips[:] = chips
    _rendezvous_handlers.update(dict.fromkeys(_rendezvous_handlers, rendezvous))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(chips)), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def coordinates() -> list[Any]:
    """Of each rank's chip. All ranks must call it."""
    places: list[Any] = [place for _, place in _absent_chips]
    if not places:
        places = [None] * dist.get_world_size()
        dist.all_gather_object(places, _C.chip()[1])
    return places


def _create(options: Any, _backend_options: Any) -> Any:
    is_world = not options.global_ranks_in_group
    ranks = options.global_ranks_in_group or list(range(options.group_size))
    position, timeout = options.group_rank, options.timeout
    if is_world:
        world = _join(options.store.underlying_store, ranks[position], len(ranks), timeout)
    else:
        world = _join(c10d._get_default_store(), ranks[position], dist.get_world_size(), timeout)
    group = _C.GroupSetup(world.watchdog, options.group_id, ranks, position, timeout, is_world)
    store = dist.PrefixStore(_PROTOCOL, options.store)
    if _absent_chips:
        return group.without_peers(_absent_chips)
    if ranks_are_threads or _C.get_target() == _C.Target.tpu:
        return group.over_xla(store)
    return group.over_gloo(dist.ProcessGroupGloo(store, position, len(ranks), timeout))


def _join(default_store: Any, rank: int, size: int, timeout: datetime.timedelta) -> _World:
    if earlier := _worlds.get(rank):
        if earlier.default_store is default_store:
            return earlier
        earlier.watchdog.leave("")
    store: Any = dist.PrefixStore(_PROTOCOL, default_store)
    if not _absent_chips:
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


def _serve_cpu_in_bare_groups() -> None:
    """A bare `init_process_group()` would serve only the accelerator, which is now ours."""
    configure = c10d.BackendConfig.__init__

    @functools.wraps(configure)
    def with_cpu(self: c10d.BackendConfig, backend: Any) -> None:
        bare = backend == dist.Backend.UNDEFINED
        configure(self, dist.Backend(f"cpu:gloo,tpu:{NAME}") if bare else backend)
        if _absent_chips and self.device_backend_map.get("cpu") == dist.Backend.GLOO:
            served = {"cpu", "tpu"}.intersection(self.device_backend_map)
            self.device_backend_map = dict.fromkeys(sorted(served), dist.Backend(NAME))

    c10d.BackendConfig.__init__ = with_cpu  # type: ignore[method-assign]


def _wrap_group_creation() -> None:
    make = c10d._new_process_group_helper
    kinds = dist.ProcessGroup.BackendType

    @functools.wraps(make)
    def with_default(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            size, rank, members, backend, store, *rest = args
            is_ours = backend == dist.Backend.UNDEFINED or "tpu" in backend
            if is_ours and not members and not _absent_chips:
                timeout = kwargs.get("timeout") or store.timeout
                number = attempts.agree(dist.PrefixStore(_PROTOCOL, store), rank, size, timeout)
                store = dist.PrefixStore(f"{_PROTOCOL}/{number}", store)
                args = size, rank, members, backend, store, *rest
        group, store = make(*args, **kwargs)
        # Once any outside backend is registered, PyTorch gives a "device:backend" group no default.
        if type(group) is dist.ProcessGroup and (_absent_chips or group.name() == "undefined"):
            names = {group._get_backend(device).name() for device in group._device_types}
            if names <= {"gloo", NAME}:
                group._set_default_backend(kinds.GLOO if "gloo" in names else kinds.CUSTOM)
        return group, store

    c10d._new_process_group_helper = with_default


def _watch_barriers() -> None:
    """A group that serves the CPU too holds its barriers there, where none is watched."""
    barrier: Any = dist.ProcessGroup.barrier

    def on_both(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        options, tpu = kwargs.get("opts"), torch.device("tpu")
        on_cpu = options and not options.asyncOp and options.device == torch.device("cpu")
        if on_cpu and tpu in self._device_types and self._get_backend(tpu).name() == NAME:
            ours: Any = self._get_backend(tpu)
            ours.barrier(options).wait()
        return barrier(self, *args, **kwargs)

    dist.ProcessGroup.barrier = on_both  # type: ignore[method-assign]
