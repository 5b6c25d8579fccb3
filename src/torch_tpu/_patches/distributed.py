"""Makes `torch.distributed` serve the tpu and the CPU together, as it does a GPU and the CPU."""

import datetime
from typing import Any

import torch
import torch.distributed as dist

from .._distributed import attempts, groups, launch
from .._distributed.groups import NAME, PROTOCOL, absent_chips
from .patch import Patch


def _serving_the_cpu(configure: Any, self: Any, backend: Any) -> None:
    """A bare `init_process_group()` would serve only the accelerator, which is now ours."""
    bare = backend == dist.Backend.UNDEFINED
    configure(self, dist.Backend(f"cpu:gloo,tpu:{NAME}") if bare else backend)
    if absent_chips and self.device_backend_map.get("cpu") == dist.Backend.GLOO:
        served = {"cpu", "tpu"}.intersection(self.device_backend_map)
        self.device_backend_map = dict.fromkeys(sorted(served), dist.Backend(NAME))


def _make_group(
    make: Any,
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    store: Any,
    group_name: str,
    backend_options: Any = None,
    timeout: datetime.timedelta | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_ours = backend == dist.Backend.UNDEFINED or "tpu" in backend
    if is_ours and not global_ranks_in_group and not absent_chips:
        launch.begin(group_rank, group_size)
        ours = dist.PrefixStore(PROTOCOL, store)
        number = attempts.agree(ours, group_rank, group_size, timeout or store.timeout)
        store = dist.PrefixStore(f"{PROTOCOL}/{number}", store)
    if global_ranks_in_group:
        groups.note_group(group_name, global_ranks_in_group)
    ranks = group_size, group_rank, global_ranks_in_group
    group, store = make(
        *ranks, backend, store, group_name, backend_options, timeout, *args, **kwargs
    )
    # Once any outside backend is registered, PyTorch gives a "device:backend" group no default.
    if type(group) is dist.ProcessGroup and (absent_chips or group.name() == "undefined"):
        kinds = dist.ProcessGroup.BackendType
        names = {group._get_backend(device).name() for device in group._device_types}
        if names <= {"gloo", NAME}:
            group._set_default_backend(kinds.GLOO if "gloo" in names else kinds.CUSTOM)
    return group, store


def _barrier_on_both(barrier: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A group that serves the CPU too holds its barriers there, where none is watched."""
    tpu, cpu = torch.device("tpu"), torch.device("cpu")
    for given in (*args, *kwargs.values()):
        is_options = isinstance(given, torch._C._distributed_c10d.BarrierOptions)
        on_cpu = is_options and not given.asyncOp and given.device == cpu
        if on_cpu and tpu in self._device_types and self._get_backend(tpu).name() == NAME:
            self._get_backend(tpu).barrier(given).wait()
    return barrier(self, *args, **kwargs)


_C10D = "torch.distributed.distributed_c10d"
PATCHES = [
    Patch(
        "distributed_backend",
        'The backend `"tpu_dist"` is registered, and under Google\'s other name `"tpu"`',
        function=groups.register,
    ),
    Patch(
        "bare_groups",
        'A bare `init_process_group()` means `"cpu:gloo,tpu:tpu_dist"`',
        {f"{_C10D}:BackendConfig.__init__(self, backend)": _serving_the_cpu},
    ),
    Patch(
        "group_creation",
        "The TPU opens with the world's group, a restarted job keeps its keys apart in the Store, "
        "a group's siblings are noted, and it gets a default backend",
        {
            f"{_C10D}:_new_process_group_helper(group_size, group_rank, global_ranks_in_group, "
            "backend, store, group_name, backend_options, timeout, ...)": _make_group
        },
    ),
    Patch(
        "barrier",
        "A barrier on the CPU is first held on `tpu_dist`, whose watchdog names an absent rank",
        {f"{_C10D}:ProcessGroup.barrier": _barrier_on_both},
    ),
]
