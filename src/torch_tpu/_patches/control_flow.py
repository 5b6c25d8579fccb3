"""Gives PyTorch's control-flow operators kernels for the device."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan, scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.utils import _pytree as pytree

from .._control_flow import gradients, ops
from .._control_flow.body import Body, on_device
from .patch import Patch

Function = Callable[..., Any]
Values = Sequence[Any]


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Values) -> Any:
    # The results are nested as the branches' are.
    structures = []

    def flatten(results: Any) -> list[Any]:
        leaves, structure = pytree.tree_flatten(results)
        structures.append(structure)
        return leaves

    leaves = ops.cond(predicate, Body.of(if_true, flatten), Body.of(if_false, flatten), operands)
    return pytree.tree_unflatten(leaves, structures[-1])


def _while_loop(
    test: Function, body: Function, state: Values, others: Values, mutated_arg_indices: str = ""
) -> tuple[Any, ...]:
    run = ops.while_loop_from_host if mutated_arg_indices else ops.while_loop
    return tuple(run(Body.of(test), Body.of(body), state, others))


def _scan(body: Function, state: Values, sequences: Values, others: Values) -> tuple[Any, ...]:
    return tuple(ops.scan(Body.of(body), state, sequences, others))


def _is_ours_to_differentiate(looped: Values, others: Values) -> bool:
    values = [*looped, *others]
    return (
        torch.is_grad_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and all(map(on_device, looped))
        and all(map(gradients.is_plain, values))
        and any(isinstance(value, Tensor) and value.requires_grad for value in values)
    )


def _while_loop_with_grad(
    test: Function, body: Function, state: Values, others: Values, **options: Any
) -> Any:
    if state and not options and _is_ours_to_differentiate(state, others):
        tested, repeated = Body.of(test), Body.of(body)
        if all(gradients.can_repeat(part, [*state, *others]) for part in (tested, repeated)):
            return tuple(gradients.WhileLoop(tested, repeated, len(state))(*state, *others))
    return while_loop_op.py_kernels[DispatchKey.Autograd](test, body, state, others, **options)


def _scan_with_grad(body: Function, state: Values, sequences: Values, others: Values) -> Any:
    if _is_ours_to_differentiate([*state, *sequences], others):
        repeated = Body.of(body)
        if gradients.can_repeat(repeated, [*state, *(x[0] for x in sequences), *others]):
            loop = gradients.Scan(repeated, len(state), len(sequences))
            return tuple(loop(*state, *sequences, *others))
    return scan_op.py_kernels[DispatchKey.Autograd](body, state, sequences, others)


def _register_kernels() -> None:
    cond_op.py_impl(DispatchKey.PrivateUse1)(_cond)
    while_loop_op.py_impl(DispatchKey.PrivateUse1)(_while_loop)
    while_loop_op.py_impl(DispatchKey.AutogradPrivateUse1)(_while_loop_with_grad)
    scan_op.py_impl(DispatchKey.PrivateUse1)(_scan)
    scan_op.py_impl(DispatchKey.AutogradPrivateUse1)(_scan_with_grad)
    autocast = torch._C._dispatch_key_parse("AutocastPrivateUse1")
    for name in ("cond", "while_loop", "while_loop_stack_output", "scan"):
        getattr(torch.ops.higher_order, name).fallthrough(autocast)


def _associative_scan(
    original: Function,
    combine_fn: Function,
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """PyTorch's tree of slices has another shape for each length, and its other mode is CUDA's."""
    leaves, structure = pytree.tree_flatten(xs)
    if (
        not leaves
        or not all(map(on_device, leaves))
        or combine_mode not in ("pointwise", "generic")
    ):
        return original(combine_fn, xs, dim, reverse, combine_mode)
    if callable(combine_fn) and isinstance(reverse, bool) and _can_scan(leaves, dim):
        if torch.compiler.is_dynamo_compiling():
            return _folded(combine_fn, leaves, structure, dim, reverse)
        untraceable = importlib.import_module("torch._dynamo.exc")
        with contextlib.suppress(
            untraceable.TorchDynamoException, untraceable.FailOnRecompileLimitHit
        ):
            return _folded(combine_fn, leaves, structure, dim, reverse)
    return original(combine_fn, xs, dim, reverse, "generic")


def _can_scan(leaves: list[Tensor], dim: object) -> bool:
    """`scan` has no rules for transforms, forward-mode derivatives or other dispatch modes.

    A total in a narrow float would soon stop growing, so that needs PyTorch's tree too.
    """
    rank = leaves[0].dim()
    return (
        isinstance(dim, int)
        and -rank <= dim < rank
        and all(x.dim() > dim % rank and x.size(dim % rank) > 1 for x in leaves)
        and not any(x.is_floating_point() and x.element_size() < 4 for x in leaves)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and (torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack())
    )


def _folded(
    combine: Function, leaves: list[Tensor], structure: pytree.TreeSpec, dim: int, reverse: bool
) -> Any:
    """The function is associative, so it can as well take the elements one after another."""

    def step(total: list[Tensor], element: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        sides = [pytree.tree_unflatten(side, structure) for side in (total, element)]
        combined = pytree.tree_leaves(combine(*sides))
        return _copies(combined), _copies(combined)

    dim %= leaves[0].dim()
    rows = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in leaves]
    _, totals = scan(step, _copies([x[0] for x in rows]), _copies([x[1:] for x in rows]))
    wholes = [torch.cat([x[:1], rest]) for x, rest in zip(rows, totals, strict=True)]
    results = [(x.flip(0) if reverse else x).movedim(0, dim) for x in wholes]
    return pytree.tree_unflatten(results, structure)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """`scan` takes no tensors that share memory, and a state that keeps its strides."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


_SCAN_PARAMETERS = "associative_scan(combine_fn, xs, dim, reverse, combine_mode)"
PATCHES = [
    Patch(
        "control_flow",
        "`cond`, `while_loop` and `scan` [run on the device](compilation.md#loops-and-branches)",
        function=_register_kernels,
        needs=[
            "torch._higher_order_ops.cond:CondOp.__call__(self, pred, true_fn, false_fn, operands)",
            "torch._higher_order_ops.scan:ScanOp.__call__(self, combine_fn, init, xs, ...)",
            "torch._higher_order_ops.while_loop:WhileLoopOp.__call__(self, cond_fn, body_fn, ...)",
        ],
    ),
    Patch(
        "associative_scan",
        "`associative_scan` is a loop on the device, in both of its modes",
        {
            f"torch._higher_order_ops.associative_scan:{_SCAN_PARAMETERS}": _associative_scan,
            f"torch._higher_order_ops:{_SCAN_PARAMETERS}": _associative_scan,
        },
    ),
]
