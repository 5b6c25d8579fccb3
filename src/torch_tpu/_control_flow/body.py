"""The function that a branch or a loop runs, and how it becomes a region of a program."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from .. import _C
from .._capture import Function, is_ours, is_random, is_refusal

# What a body must return in one place to be like another: a dtype and a shape, or the constant.
Kind = tuple[torch.dtype, torch.Size] | int | None


def kind_of(value: Any) -> Kind:
    return (value.dtype, value.shape) if isinstance(value, Tensor) else value


def on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "tpu"


def device_tensors(values: Sequence[Any]) -> list[Tensor]:
    return list(filter(on_device, values))


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def replacing(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


class Region(NamedTuple):
    """A body that was captured for one signature."""

    captured: _C.CapturedBody
    kinds: list[Kind]

    def with_constants(self, tensors: list[Tensor]) -> list[Any]:
        positions = [i for i, kind in enumerate(self.kinds) if isinstance(kind, tuple)]
        return replacing(self.kinds, positions, tensors)


class Body(NamedTuple):
    run: Function
    # False if running it once, on placeholders, would not stand for running it each time.
    is_pure: bool

    @staticmethod
    def of(function: Callable[..., Any], flatten: Callable[[Any], list[Any]] = as_list) -> "Body":
        """Only a graph is known to take all of its tensors as arguments."""
        # Calling the module would print each refusal as an error.
        call = function.forward if isinstance(function, fx.GraphModule) else function
        return Body(lambda arguments: flatten(call(*arguments)), is_pure(function))

    def region(self, arguments: Sequence[Any]) -> Region | None:
        """None if only the host can run it. Arguments on the host become constants of it."""
        positions = [i for i, value in enumerate(arguments) if on_device(value)]
        devices = {arguments[i].device for i in positions}
        if not self.is_pure or len(devices) > 1:
            return None
        device = (
            devices.pop()
            if devices
            else torch.device("tpu", torch.accelerator.current_device_index())
        )
        kinds: list[Kind] = []
        elsewhere = False

        def run(placeholders: list[Tensor]) -> list[Tensor]:
            nonlocal elsewhere
            results = self.run(replacing(arguments, positions, placeholders))
            kinds.extend(map(kind_of, results))
            tensors = [result for result in results if isinstance(result, Tensor)]
            elsewhere = any(x.device != device or x.layout != torch.strided for x in tensors)
            return [] if elsewhere else tensors

        try:
            captured = _C.capture_body(run, device_tensors(arguments), device.index)
        except RuntimeError as error:
            if not is_refusal(error):
                raise
            return None
        return None if elsewhere or captured.writes else Region(captured, kinds)


def is_pure(function: object) -> bool:
    """Whether it is a graph, all of whose effects are ops on the device."""
    return isinstance(function, fx.GraphModule) and all(
        _is_pure_node(function, node) for node in function.graph.nodes
    )


def _is_pure_node(module: fx.GraphModule, node: fx.Node) -> bool:
    op: Any = node.target
    if node.op == "get_attr":
        value = operator.attrgetter(op)(module)
        # A tensor on the device may be pending, and a capture can reach only its arguments.
        return not on_device(value) if isinstance(value, Tensor) else is_pure(value)
    if node.op in ("placeholder", "output") or op in (operator.getitem, torch.tensor):
        return True
    if isinstance(op, torch._ops.HigherOrderOperator):
        # The others wrap a custom op or an effect.
        return any(source.op == "get_attr" for source in node.all_input_nodes)
    if isinstance(op, torch._ops.OpOverloadPacket):
        op = getattr(op, op.overloads()[0])
    is_op = isinstance(op, torch._ops.OpOverload)
    if node.op == "call_module" or (is_op and not is_ours(op)):
        return False
    results = tree_leaves(node.meta.get("val", node.meta.get("example_value")))
    if not any(isinstance(result, Tensor) and result.is_cpu for result in results):
        return True
    # What the CPU computes is a constant of the region.
    return is_op and not is_random(node) and not op._schema.is_mutable
