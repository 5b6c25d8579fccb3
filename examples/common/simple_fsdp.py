"""SimpleFSDP: each weight is gathered where it is used, by a collective that autograd knows.

Unlike FSDP2's hooks, that can be traced. So a compiled layer is one program with its collectives,
which XLA can overlap with its compute. Under activation checkpointing, backward gathers again.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

# torch 2.13 renamed these two.
_all_gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
_reduce_scatter = getattr(collectives, "reduce_scatter_single", collectives.reduce_scatter_tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shard: Tensor, mesh: DeviceMesh, dtype: torch.dtype) -> Any:
        context.mesh, context.dtype = mesh, shard.dtype
        return collectives.wait_tensor(_all_gather(shard.to(dtype), 0, mesh))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        whole = gradient.to(context.dtype).contiguous()
        part = _reduce_scatter(whole, "avg", 0, context.mesh)
        return collectives.wait_tensor(part), None, None


def _gathered(module: Any, name: str) -> Tensor:
    weight: Tensor = _Gather.apply(module._parameters[name], module.data_mesh, module.compute_dtype)
    if (layout := module.layouts[name]) is None:
        return weight
    return DTensor.from_local(weight, *layout, run_check=False)


@functools.cache
def _gathering(kind: type, names: tuple[str, ...]) -> Any:
    """Modules of one kind share their class, so that layers share their compiled graph."""

    def reader(name: str) -> property:
        return property(lambda module: _gathered(module, name))

    return type(kind.__name__, (kind,), {name: reader(name) for name in names})


def shard(model: nn.Module, mesh: DeviceMesh, dtype: torch.dtype = torch.float32) -> None:
    """Leaves each rank of `mesh` its rows of each weight. Apply tensor parallelism first."""
    module: Any
    for module in model.modules():
        weights = dict(module.named_parameters(recurse=False))
        if not weights:
            continue
        module.data_mesh, module.compute_dtype, module.layouts = mesh, dtype, {}
        for name, weight in weights.items():
            is_split = isinstance(weight, DTensor)
            module.layouts[name] = (weight.device_mesh, weight.placements) if is_split else None
            rows = (weight.to_local() if is_split else weight).detach()
            if len(rows) % mesh.size():
                raise ValueError(f"{mesh.size()} ranks cannot share the {len(rows)} rows of {name}")
            own = rows.chunk(mesh.size())[mesh.get_local_rank()]
            setattr(module, name, nn.Parameter(own.to(mesh.device_type, copy=True)))
        kind: Any = type(module)
        module.__class__ = _gathering(kind, tuple(weights))
