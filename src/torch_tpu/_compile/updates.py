"""A compiled optimizer is a graph that writes to weights. It too is all or nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._recovery import transaction

Boxed = Callable[[list[Any]], Any]


def guarding_weights(run: Boxed, graph: fx.GraphModule) -> Boxed:
    """Call while AOTAutograd compiles the graph, since only it knows which inputs are weights."""
    context = torch._guards.TracingContext.try_get()
    inputs = context.fw_metadata.input_info if context and context.fw_metadata else []
    if not any(one.mutates_data and one.is_leaf and one.requires_grad for one in inputs):
        return run
    written = [
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if any(_overwrites(user, node) for user in node.users)
    ]

    def guarded(arguments: list[Any]) -> Any:
        with transaction([arguments[position] for position in written]):
            return run(arguments)

    guarded._boxed_call = True  # type: ignore[attr-defined]
    return guarded if written else run


def _overwrites(user: fx.Node, node: fx.Node) -> bool:
    return user.target is torch.ops.aten.copy_.default and user.args[0] is node
