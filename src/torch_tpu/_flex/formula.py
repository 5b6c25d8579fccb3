"""Divides the user's functions into what a TPU's kernel computes, and what is computed before it.

A kernel cannot index a tensor. But `documents[query] == documents[key]` needs only one vector over
the queries and one over the keys, and those may be made of any ops.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx.experimental.proxy_tensor import make_fx

from .tiles import for_each_score

COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
_IN_KERNEL = COMPARISONS | {
    *("_to_copy", "abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "div", "exp", "log"),
    *("logical_and", "logical_not", "logical_or", "maximum", "minimum", "mul", "neg", "rsub"),
    *("sub", "tanh", "where"),
}
_QUERY, _KEY = 1, 2
_BOTH = _QUERY | _KEY


@dataclasses.dataclass(frozen=True)
class Slot:
    """The scores are 0. The vectors follow, and then the steps' results."""

    number: int


@dataclasses.dataclass(frozen=True)
class Formula:
    # So many vectors are over the queries, and the rest over the keys.
    by_query: int
    # An op's name, its arguments, and its result's dtype.
    steps: tuple[tuple[str, tuple[Slot | float, ...], str], ...]
    # The scores, and whether they are kept.
    results: tuple[Slot, ...]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "_opname", "")


def _fits_kernel(node: fx.Node) -> bool:
    def is_operand(x: object) -> bool:
        if not isinstance(x, fx.Node):
            return isinstance(x, float) or (isinstance(x, int) and abs(x) < 2**31)
        value = x.meta.get("val")
        return isinstance(value, Tensor) and value.dim() == 0 and value.dtype != torch.float64

    return (
        _name(node) in _IN_KERNEL
        and node.meta["val"].dtype in (torch.bool, torch.int32, torch.float32)
        and (not node.kwargs or _name(node) == "_to_copy")
        and all(map(is_operand, node.args))
    )


def _vectors(
    module: fx.GraphModule, nodes: list[fx.Node], coordinates: list[Tensor], captures: Sequence[Any]
) -> list[Tensor]:
    """The nodes' values, as [batch, head, position]."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(module.graph, copies)
    graph.output([copies[node] for node in nodes])
    graph.eliminate_dead_code()
    part = fx.GraphModule(module, graph).forward
    values = for_each_score(lambda *at: part(None, *at, *captures), 0)(*coordinates)
    wide = (
        x.float() if x.is_floating_point() else x.int() if x.itemsize < 8 else x for x in values
    )
    return [x.flatten(2) for x in wide]


def split(
    query: Tensor,
    key: Tensor,
    score_mod: Callable[..., Tensor],
    mask_mod: Callable[..., Tensor],
    score_captures: Sequence[Any],
    mask_captures: Sequence[Any],
) -> tuple[Formula, list[Tensor]] | None:
    """The formula and its vectors. None if it has an op that the kernel lacks."""
    captures = [*score_captures, *mask_captures]

    def both(score: Tensor, *rest: Any) -> list[Tensor]:
        at, given, count = rest[:4], rest[4:], len(score_captures)
        with TransformGetItemToIndex():
            return [score_mod(score, *at, *given[:count]), mask_mod(*at, *given[count:])]

    scalars = [query.new_empty((), dtype=x) for x in (torch.float32, *[torch.int32] * 4)]
    with torch.no_grad():
        module = make_fx(both, tracing_mode="fake", _allow_non_fake_inputs=True)(
            *scalars, *captures
        )
    module.graph.eliminate_dead_code()
    score, _, _, row, column, *_ = module.graph.find_nodes(op="placeholder")
    output = module.graph.output_node()
    varies, inner = {score: _BOTH, row: _QUERY, column: _KEY}, []
    for node in module.graph.nodes:
        for source in node.all_input_nodes:
            varies[node] = varies.get(node, 0) | varies.get(source, 0)
        if varies.get(node) == _BOTH and node.op == "call_function":
            inner.append(node)
    if not all(map(_fits_kernel, inner)):
        return None
    read = dict.fromkeys(x for node in (*inner, output) for x in node.all_input_nodes)
    by_query = [node for node in read if not varies.get(node, 0) & _KEY]
    by_key = [node for node in read if varies.get(node) == _KEY]
    slots = {node: Slot(i) for i, node in enumerate([score, *by_query, *by_key, *inner])}
    steps: Any = tuple(
        (
            _name(node),
            tuple(slots[x] if isinstance(x, fx.Node) else x for x in node.args),
            str(node.meta["val"].dtype).removeprefix("torch."),
        )
        for node in inner
    )
    results: Any = output.args[0]
    b, h, i, j = (
        torch.arange(size, dtype=torch.int32, device=query.device)
        for size in (*query.shape[:3], key.size(2))
    )
    vectors = _vectors(module, by_query, [b, h, i, j[:1]], captures) if by_query else []
    vectors += _vectors(module, by_key, [b, h, i[:1], j], captures) if by_key else []
    return Formula(len(by_query), steps, tuple(slots[x] for x in results)), vectors
