"""Runs an FX graph of ATen ops as captured segments, with calls on the host between them."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import _C, _settings
from .._capture import BySignature, Function, Routine, Statement, capture, is_refusal, join
from .._control_flow import ops
from .._control_flow.body import Body, as_list, is_pure
from .._distributed.groups import fusing_world
from .._explain import capture_refusals
from . import collectives
from .grouping import groups
from .strides import Order, in_order, order_of

aten = torch.ops.aten
_BY_STRIDES = {
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.as_strided_copy.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
}


class GraphRunner:
    """Takes its arguments as a list, which it empties so that their buffers can be reused."""

    def __init__(self, module: fx.GraphModule, op_by_op: bool = False) -> None:
        # On the instance, since AOTAutograd's wrappers copy only its attributes.
        self._boxed_call = True
        graph = module.graph
        self._result: Any = graph.output_node().args[0]
        self._outputs = graph.output_node().all_input_nodes
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        fuses = collectives.can_fuse(nodes)
        self._routine = Routine(
            graph.find_nodes(op="placeholder"),
            list(map(_statement, nodes)) if op_by_op else _segmented(nodes, self._outputs, fuses),
            self._outputs,
            {node: _attribute(module, node) for node in graph.find_nodes(op="get_attr")},
        )

    def __call__(self, arguments: list[Any]) -> Any:
        values = dict(zip(self._outputs, self._routine(arguments), strict=True))
        result = fx.map_arg(self._result, values.__getitem__)
        return list(result) if isinstance(result, list | tuple) else result


def _segmented(
    nodes: list[fx.Node],
    results: Sequence[Any],
    with_collectives: bool,
    on_host: Collection[str] = (),
) -> list[Statement]:
    found = groups(nodes, on_host, with_collectives)
    joined = join([list(map(_statement, group.nodes)) for group in found], results)
    return [
        whole._replace(run=_Segment(whole, group.nodes, group.device)) if group.device else whole
        for group, whole in zip(found, joined, strict=True)
    ]


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    value = operator.attrgetter(str(node.target))(module)
    if not isinstance(value, fx.GraphModule) or any(
        x.target not in ops.BY_OPERATOR for x in node.users
    ):
        return value
    runner = GraphRunner(value)
    return Body(lambda arguments: as_list(runner(arguments)), is_pure(value))


def _statement(node: fx.Node) -> Statement:
    function: Any = ops.BY_OPERATOR.get(node.target, node.target)
    # A placeholder lacks its input's gaps, so a view of it may be impossible. The graph writes only
    # to its inputs, so a copy does as well.
    if function in (aten.view.default, aten._unsafe_view.default):
        function = aten.reshape.default
    inputs = node.all_input_nodes

    # `_lines.traced_line` finds the user's line by this function's name and its variable `node`.
    def run_node(operands: list[Any]) -> list[Any]:
        values = dict(zip(inputs, operands, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            return [_as_traced(node, function(*args, **kwargs))]
        except Exception as error:
            vars(error)["failed_node"] = node.name
            error.add_note(f"In {node.target}, compiled from:\n{node.stack_trace or 'no line'}")
            raise

    return Statement(run_node, inputs, [node])


def _is_alias(node: fx.Node) -> bool:
    """Whether the node hands on an operand, or a view of it."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        return any(result.alias_info is not None for result in op._schema.returns)
    return op is operator.getitem


def _as_traced(node: fx.Node, results: Any) -> Any:
    """Copies each result that lacks the traced strides, as a fallback's or a custom op's may."""
    if "tpu_orders" not in node.meta:
        # A collective's result is not there to be copied until its `wait_tensor`.
        name = str(node.target)
        skipped = _is_alias(node) or ("c10d" in name and "wait_tensor" not in name)
        traced = None if skipped else node.meta.get("val")
        several = traced if isinstance(traced, list | tuple) else [traced]
        node.meta["tpu_orders"] = [order_of(value) for value in several]
    orders: list[Order | None] = node.meta["tpu_orders"]
    if not any(orders):
        return results
    if isinstance(results, list | tuple):
        return [in_order(result, order) for result, order in zip(results, orders, strict=True)]
    return in_order(results, orders[0])


def _read_by_strides(nodes: list[fx.Node], inputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs whose whole storage an `as_strided` can reach."""
    bases = set()
    for node in nodes:
        if node.target in _BY_STRIDES:
            base = node.all_input_nodes[0]
            while base not in inputs and _is_alias(base):
                base = base.all_input_nodes[0]
            bases.add(base)
    return [i for i, node in enumerate(inputs) if node in bases]


def _is_whole(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


# Takes a segment's inputs, and those of them that are tensors, all on the device.
# It returns None if its ranks do not agree on it.
_SegmentCall = Callable[[list[Any], list[Tensor]], list[Any] | None]


class _Segment:
    """A run of device ops, captured once for each signature of its inputs."""

    def __init__(self, op_by_op: Statement, nodes: list[fx.Node], device: torch.device) -> None:
        self._op_by_op, self._nodes, self._device = op_by_op, nodes, device
        inputs: Sequence[Any] = op_by_op.inputs
        self._has_collectives = any(map(collectives.is_collective, nodes))
        self._with_offsets = any(node.target in _BY_STRIDES for node in nodes)
        self._read_by_strides = _read_by_strides(nodes, inputs)
        self._calls = BySignature[_SegmentCall](self._with_offsets)
        traced = [node.meta.get("val") for node in inputs]
        self._tensors = [i for i, value in enumerate(traced) if isinstance(value, Tensor)]
        # A branch or a loop's body is the same at each call.
        self._numbers = [
            i
            for i, x in enumerate(inputs)
            if not isinstance(traced[i], Tensor) and x.op != "get_attr"
        ]
        self._to_upload = [n for n, i in enumerate(self._tensors) if traced[i].is_cpu]

    def __call__(self, values: list[Any]) -> list[Any]:
        # A capture sees only an input's own elements, and not the rest of its storage.
        reads_more = self._read_by_strides and not all(
            _is_whole(values[i]) for i in self._read_by_strides
        )
        if reads_more or _settings.current().mode == _C.Mode.debug:
            return self._op_by_op.run(values)
        tensors = [values[i] for i in self._tensors]
        for position in self._to_upload:
            tensors[position] = tensors[position].to(self._device)
        numbers = [values[i] for i in self._numbers]
        if self._has_collectives:
            # A graph that is captured knows its groups, which another world has anew.
            if (world := fusing_world()) is None:
                return self._apart(values)
            numbers.append(world)
        call = self._calls.get(tensors, numbers, lambda: self._capture(values, tensors))
        results = call(values, tensors)
        return self._apart(values) if results is None else results

    @functools.cached_property
    def _apart(self) -> Function:
        """With each collective as a program of its own, for ranks whose graphs differ."""
        _, inputs, outputs = self._op_by_op
        return Routine(inputs, _segmented(self._nodes, outputs, with_collectives=False), outputs)

    def _capture(self, values: list[Any], tensors: list[Tensor]) -> _SegmentCall:
        def run(placeholders: list[Tensor]) -> list[Any]:
            given = dict(enumerate(values)) | dict(zip(self._tensors, placeholders, strict=True))
            return self._op_by_op.run(list(given.values()))

        try:
            index = self._device.index or 0
            captured = capture(run, tensors, index, self._with_offsets, self._has_collectives)
        except RuntimeError as error:
            if "failed_node" not in vars(error) or not is_refusal(error):
                raise
            divided = self._divided_around(vars(error)["failed_node"])
            return lambda values, _tensors: divided(values)
        return lambda _values, tensors: captured(tensors)

    def _divided_around(self, name: str) -> Function:
        """On real tensors, that node's op gets its values, falls back, or raises its own error."""
        op: Any = next(node.target for node in self._nodes if node.name == name)
        capture_refusals[op.name()] += 1
        _, inputs, outputs = self._op_by_op
        statements = _segmented(self._nodes, outputs, self._has_collectives, on_host={name})
        return Routine(inputs, statements, outputs)
