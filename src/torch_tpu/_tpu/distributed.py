"""`torch.tpu.distributed`: what a TPU adds to `torch.distributed`."""

import contextlib as _contextlib
import os as _os
import typing as _typing
from collections import abc as _abc

import torch as _torch

from .. import _C
from .._distributed import mesh as _mesh
from . import _devices

__all__ = ["set_tpu_launch_env", "spmd_safe", "topology_aware_mesh"]

_Function = _typing.TypeVar("_Function", bound=_abc.Callable[..., _typing.Any])


@_contextlib.contextmanager
def _region() -> _abc.Iterator[None]:
    # In a launched job, every index stands for this rank's chip.
    launched = "LOCAL_WORLD_SIZE" in _os.environ
    with _contextlib.ExitStack() as stack:
        for index in range(_devices.device_count()) if launched else [_devices.current_device()]:
            _C.enter_spmd_region(index)
            stack.callback(_C.leave_spmd_region, index)
        yield


@_typing.overload
def spmd_safe(func: _Function) -> _Function: ...
@_typing.overload
def spmd_safe() -> _contextlib.AbstractContextManager[None]: ...
def spmd_safe(func: _typing.Any = None) -> _typing.Any:
    """Promises that all ranks run the same ops inside, so that collectives can fuse with them.

    It is a decorator, or with no argument a `with` block.
    """
    return _region() if func is None else _region()(func)


def topology_aware_mesh(
    mesh_shape: _abc.Sequence[int],
    *,
    dcn_mesh_shape: _abc.Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> _torch.Tensor:
    """Ranks for a `DeviceMesh`, in which the last dimension's groups are neighbouring chips.

    All ranks must call it. On several slices, `mesh_shape` is one slice's and `dcn_mesh_shape`
    says how many slices lie along each dimension. The last two arguments change nothing: a side of
    the grid is split where it has to be, and the groups of the last dimension are contiguous.
    """
    from .._distributed import groups

    return _mesh.arrange_slices(groups.coordinates(), mesh_shape, dcn_mesh_shape)


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """For a parent that starts its ranks without torchrun, such as by `multiprocessing.spawn`."""
    ranks_here = nproc_per_node or _devices.device_count()
    _os.environ.setdefault("LOCAL_WORLD_SIZE", str(ranks_here))
    _os.environ.setdefault("WORLD_SIZE", str(ranks_here * (nnodes or 1)))
