"""With shapes only, answers on the host where ranks would agree on something through the device.

A collective's result is a placeholder there, which would be no valid size, index or pickle. The
absent peers are copies of this rank, so they agree with it.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode

from .._patches.patch import wrap


class _OwnIndices(TorchDispatchMode):
    """Keeps the indices that DDP broadcasts on the host, and as they are."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.c10d.broadcast_.default:
            return args[0], FakeWork().boxed()
        if op is torch.ops.aten.empty.memory_format and kwargs.get("dtype") == torch.int32:
            kwargs["device"] = "cpu"
        return op(*args, **kwargs)


def _rebuild_buckets(rebuild: Any, reducer: Any) -> Any:
    with _OwnIndices():
        return rebuild(reducer)


def _all_gather(_: Any, object_list: list[Any], obj: Any, *_args: Any, **_kwargs: Any) -> None:
    object_list[:] = (copy.deepcopy(obj) for _ in object_list)


def _gather(
    _: Any, obj: Any, object_gather_list: list[Any] | None = None, *_args: Any, **_kwargs: Any
) -> None:
    _all_gather(None, object_gather_list or [], obj)


def _scatter(
    scatter: Any,
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if scatter_object_input_list:
        scatter_object_output_list[0] = copy.deepcopy(scatter_object_input_list[0])
    else:
        scatter(scatter_object_output_list, scatter_object_input_list, *args, **kwargs)


def install() -> None:
    wrap(dist, "_verify_params_across_processes", lambda *_: None)
    wrap(dist.Reducer, "_rebuild_buckets", _rebuild_buckets)
    wrap(dist, "all_gather_object", _all_gather)
    wrap(dist, "gather_object", _gather)
    wrap(dist, "scatter_object_list", _scatter)
