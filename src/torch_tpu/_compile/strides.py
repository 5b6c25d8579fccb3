"""Keeps the strides that PyTorch traces equal to those that the device gives.

Strides decide whether `contiguous` and `reshape` copy, and so whether a later write is seen.
Tracing fixes those decisions, from rules that were written for other devices.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

from .. import _C

# The dimensions of a dense tensor, innermost first.
Order = list[int]
# For a size that depends on data. It is the one that Inductor assumes.
_UNKNOWN_SIZE = 8192


def with_our_strides(
    trace: Any, mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """Traces an op, and asks its lowering how its results lie in memory."""
    traced: Any = trace(mode, op, types, args, kwargs)
    results = traced if isinstance(traced, tuple | list) else [traced]
    chosen = [i for i, result in enumerate(results) if _has_a_layout(result)]
    if not chosen or not _makes_new_tensors(op):
        return traced
    if not _C.is_open() and not torch.compiler.is_compiling():
        return traced
    real = _without_values(op, args, kwargs, results[chosen[0]].fake_device)
    if len(real) != len(results):
        return traced
    restrided = list(results)
    with mode:
        for i in chosen:
            restrided[i] = _like(results[i], real[i])
    if isinstance(traced, tuple):
        return tuple(restrided)
    return restrided if isinstance(traced, list) else restrided[0]


def order_of(traced: object) -> Order | None:
    """None unless it is a dense tensor on the device."""
    if not isinstance(traced, Tensor) or not _has_a_layout(traced):
        return None
    return _dense_order(_hints(traced.shape), _hints(traced.stride()))


def in_order(result: Any, order: Order | None) -> Any:
    """The tensor itself if it lies in this order, or else a copy that does."""
    if order is None or not isinstance(result, Tensor) or result.dim() != len(order):
        return result
    strides = _dense_strides(result.shape, order)
    if result.numel() < 2 or _same_layout(result.shape, result.stride(), strides):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _has_a_layout(traced: object) -> bool:
    return (
        isinstance(traced, FakeTensor)
        and traced.fake_device.type == "tpu"
        and traced.layout == torch.strided
        and traced.dim() > 1
    )


def _makes_new_tensors(op: object) -> bool:
    """Only PyTorch's own ops are safe to run on tensors that hold nothing."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and "empty" not in op.name()
        and all(result.alias_info is None for result in op._schema.returns)
    )


def _without_values(op: Any, args: Any, kwargs: Any, device: torch.device) -> list[Any]:
    """The op's results on unwritten tensors, in a capture that is dropped. Empty if it raises."""
    results: list[Any] = []

    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if leaf.dim() == 0 and leaf.device.type != "tpu":
                return torch.ones((), dtype=leaf.dtype, device="cpu")
            sizes, strides = _hints(leaf.shape), _hints(leaf.stride())
            return torch.empty_strided(sizes, strides, dtype=leaf.dtype, device=device)
        if isinstance(leaf, torch.SymInt):
            return _hints([leaf])[0]
        if isinstance(leaf, torch.SymFloat | torch.SymBool):
            return 1.0 if isinstance(leaf, torch.SymFloat) else True
        return leaf

    def run(_inputs: list[Tensor]) -> list[Tensor]:
        real_args, real_kwargs = tree_map(stand_in, (args, dict(kwargs)))
        returned = op(*real_args, **real_kwargs)
        results.extend(returned if isinstance(returned, tuple | list) else [returned])
        return []

    if any(isinstance(x, Tensor) and x.layout != torch.strided for x in tree_leaves(args)):
        return []
    try:
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            _C.capture(run, [], device.index or 0, False, False)
    except (RuntimeError, IndexError, ValueError) as error:
        # The op needs values or the CPU, or else it will raise this again when the graph runs.
        if "Systole has a bug:" in str(error):
            raise
        return []
    return results


def _like(traced: FakeTensor, real: Tensor | None) -> Tensor:
    sizes = _hints(traced.shape)
    if real is None or list(real.shape) != sizes or real.numel() < 2 or traced.is_conj():
        return traced
    order = _dense_order(sizes, real.stride())
    if order is None or _same_layout(sizes, _hints(traced.stride()), real.stride()):
        return traced
    return traced.new_empty_strided(traced.shape, _dense_strides(traced.shape, order))


def _hints(numbers: Sequence[Any]) -> list[int]:
    """Example values, which add no guard. One that depends on data gets a made-up value."""
    from torch.fx.experimental import symbolic_shapes

    # Before torch 2.13 it is `size_hint`.
    hint = vars(symbolic_shapes).get("optimization_hint") or vars(symbolic_shapes)["size_hint"]
    return [hint(number, fallback=_UNKNOWN_SIZE) for number in numbers]


def _dense_order(sizes: Sequence[int], strides: Sequence[int]) -> Order | None:
    order = sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] > 1, -dim))
    dense = _dense_strides(sizes, order)
    return order if all(sizes[d] == 1 or strides[d] == dense[d] for d in order) else None


def _dense_strides(sizes: Sequence[Any], order: Order) -> list[Any]:
    strides, extent = [0] * len(order), 1
    for dim in order:
        strides[dim] = extent
        extent *= torch.sym_max(sizes[dim], 1)
    return strides


def _same_layout(sizes: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    # Only in an image or a volume does a dimension of size 1 matter: it can mean channels-last.
    all_count = len(sizes) in (4, 5)
    return all(x == y for size, x, y in zip(sizes, a, b, strict=True) if all_count or size > 1)
