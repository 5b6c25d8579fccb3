"""Which of a graph's functional collectives can stay in its programs."""

from collections.abc import Sequence

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._distributed import groups

_NAMES = {
    "_c10d_functional::all_gather_into_tensor",
    "_c10d_functional::all_gather_into_tensor_coalesced",
    "_c10d_functional::all_reduce",
    "_c10d_functional::all_reduce_coalesced",
    "_c10d_functional::all_to_all_single",
    "_c10d_functional::broadcast",
    "_c10d_functional::reduce_scatter_tensor",
    "_c10d_functional::reduce_scatter_tensor_coalesced",
    "_dtensor::shard_dim_alltoall",
}


def _name(node: fx.Node) -> str:
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""


def is_collective(node: fx.Node) -> bool:
    return _name(node) in _NAMES


def is_wait(node: fx.Node) -> bool:
    return _name(node) == "_c10d_functional::wait_tensor"


def can_fuse(nodes: Sequence[fx.Node]) -> bool:
    """Not if the graph's sizes vary, since one rank's might change without the others'."""
    if not any(map(is_collective, nodes)) or groups.fusing_world() is None:
        return False
    values = tree_leaves([node.meta.get("val") for node in nodes[0].graph.nodes])
    sizes = [size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    return not any(isinstance(size, torch.SymInt) for size in sizes)
