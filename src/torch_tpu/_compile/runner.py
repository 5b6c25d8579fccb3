"""Runs an FX graph of ATen ops as a list of captured programs and calls on the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from .. import _C
from . import capture_refusals
from .grouping import Group, groups
from .strides import in_order, order_of

aten = torch.ops.aten
Step = Callable[[list[Any]], list[Any]]
_MOST_SIGNATURES = 64
_BY_STRIDES = {
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.as_strided_copy.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
}
# How a capture says that an op needs the CPU, or a value on the host.
_REFUSALS = ("cannot be part of a program, because", "the host needs a value of the graph")


class Runner:
    """Takes its arguments as a list, which it empties so that their buffers can be reused."""

    def __init__(self, module: fx.GraphModule, on_host: Collection[str] = ()) -> None:
        # On the instance, since AOTAutograd's wrappers copy only its attributes.
        self._boxed_call = True
        graph = module.graph
        self._slots = {node: slot for slot, node in enumerate(graph.nodes)}
        self._arguments = [self._slots[node] for node in graph.find_nodes(op="placeholder")]
        self._initial: list[Any] = [None] * len(self._slots)
        for node in graph.find_nodes(op="get_attr"):
            self._initial[self._slots[node]] = _attribute(module, node)
        self._result: Any = graph.output_node().args[0]
        self._is_flat = isinstance(self._result, list | tuple) and not any(
            isinstance(part, list | tuple | dict) for part in self._result
        )

        # Each step comes with the slots that it reads, writes, and is the last to need.
        self._steps: list[tuple[Step, list[int], list[int], list[int]]] = []
        needed = set(graph.output_node().all_input_nodes)
        for group in reversed(groups(graph, on_host)):
            part, inputs, outputs = _extract(group)
            step = _Segment(part, group.device) if group.device else _host_step(part)
            last_uses = [node for node in inputs if node not in needed]
            reads, writes, frees = (
                [self._slots[n] for n in ns] for ns in (inputs, outputs, last_uses)
            )
            self._steps.insert(0, (step, reads, writes, frees))
            needed.update(inputs)

    def __call__(self, arguments: list[Any]) -> Any:
        values = self._initial.copy()
        for slot in reversed(self._arguments):
            values[slot] = arguments.pop()
        for step, reads, writes, frees in self._steps:
            for slot, value in zip(writes, step([values[slot] for slot in reads]), strict=True):
                values[slot] = value
            for slot in frees:
                values[slot] = None
        slots = self._slots
        if self._is_flat:
            return [values[slots[x]] if isinstance(x, fx.Node) else x for x in self._result]
        return fx.map_arg(self._result, lambda node: values[slots[node]])


def _cond(predicate: Any, if_true: Runner, if_false: Runner, operands: list[Any]) -> Any:
    return (if_true if predicate else if_false)(list(operands))


def _while_loop(test: Runner, body: Runner, state: list[Any], others: list[Any]) -> Any:
    # The results must not be the inputs, even if the body never runs.
    state = [value.clone() if isinstance(value, Tensor) else value for value in state]
    while test([*state, *others]):
        state = body([*state, *others])
    return state


# The host reads the condition, and the branches are programs.
_CONTROL_FLOW: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop}


def _control_flow(node: fx.Node) -> Callable[..., Any] | None:
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return _CONTROL_FLOW.get(node.target.__name__) if is_higher_order else None  # type: ignore[union-attr]


def _attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    value = functools.reduce(getattr, str(node.target).split("."), module)
    is_branch = isinstance(value, fx.GraphModule) and all(map(_control_flow, node.users))
    return Runner(value) if is_branch else value


def _extract(group: Group) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    members = set(group.nodes)
    sources = (source for node in group.nodes for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in members))
    outputs = [node for node in group.nodes if not members.issuperset(node.users)]
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
    for node in group.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule({}, graph), inputs, outputs


class Interpreter(fx.Interpreter):
    """Runs nodes, and sees that each new tensor has the strides that the graph was traced for."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.failed: fx.Node | None = None

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        function: Any = _control_flow(node) or node.target
        # A captured input has lost its gaps. The graph writes only to its inputs, so a copy does
        # as well as a view.
        if function in (aten.view.default, aten._unsafe_view.default):
            function = aten.reshape.default
        try:
            return _as_traced(node, function(*args, **kwargs))
        except Exception as error:
            self.failed = node
            error.add_note(f"In {node.target}, compiled from:\n{node.stack_trace or 'no line'}")
            raise


def _is_alias(node: fx.Node) -> bool:
    """Whether the node hands on an operand, or a view of it."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        return any(result.alias_info is not None for result in op._schema.returns)
    return op is operator.getitem


def _as_traced(node: fx.Node, results: Any) -> Any:
    """Copies each result whose strides differ, as those of a fallback or a custom op may."""
    if "tpu_orders" not in node.meta:
        # A collective's result is not there to be copied until its `wait_tensor`.
        name = str(node.target)
        skipped = _is_alias(node) or ("c10d" in name and "wait_tensor" not in name)
        traced = None if skipped else node.meta.get("val")
        several = traced if isinstance(traced, list | tuple) else [traced]
        node.meta["tpu_orders"] = [order_of(value) for value in several]
    orders = node.meta["tpu_orders"]
    if not any(orders):
        return results
    if isinstance(results, list | tuple):
        return [in_order(result, order) for result, order in zip(results, orders, strict=True)]
    return in_order(results, orders[0])


def _inputs_read_by_strides(graph: fx.Graph) -> list[int]:
    """The positions of the inputs whose whole storage an `as_strided` can reach."""
    bases = set()
    for node in graph.nodes:
        if node.target in _BY_STRIDES:
            base = node.all_input_nodes[0]
            while _is_alias(base):
                base = base.all_input_nodes[0]
            bases.add(base)
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in bases]


def _is_whole(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _host_step(module: fx.GraphModule) -> Step:
    return lambda values: Interpreter(module).run(*values, enable_io_processing=False)


def _is_refusal(error: RuntimeError) -> bool:
    text = str(error)
    return "Systole has a bug:" not in text and any(refusal in text for refusal in _REFUSALS)


class _Segment:
    """A run of device ops, captured once for each signature of its inputs."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self._module, self._device = module, device
        self._with_offsets = any(node.target in _BY_STRIDES for node in module.graph.nodes)
        self._read_by_strides = _inputs_read_by_strides(module.graph)
        self._steps: dict[tuple[Any, ...], Callable[[list[Any], list[Tensor]], list[Any]]] = {}
        traced = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._tensors = [i for i, value in enumerate(traced) if isinstance(value, Tensor)]
        self._numbers = [i for i, value in enumerate(traced) if not isinstance(value, Tensor)]
        self._to_upload = [n for n, i in enumerate(self._tensors) if traced[i].is_cpu]

    def __call__(self, values: list[Any]) -> list[Any]:
        # A capture sees only an input's own elements, and not the rest of its storage.
        reads_more = self._read_by_strides and not all(
            _is_whole(values[i]) for i in self._read_by_strides
        )
        if reads_more or _C.get_mode() == _C.Mode.debug:
            return _host_step(self._module)(values)
        tensors = [values[i] for i in self._tensors]
        for position in self._to_upload:
            tensors[position] = tensors[position].to(self._device)
        # By repr, because 1, 1.0 and True are equal, as are the two zeros.
        key = _C.layout_key(tensors, self._with_offsets), *(repr(values[i]) for i in self._numbers)
        step = self._steps.get(key)
        if step is None:
            if len(self._steps) >= _MOST_SIGNATURES:
                self._steps.pop(next(iter(self._steps)), None)
            step = self._steps[key] = self._capture(values, tensors)
        return step(values, tensors)

    def _capture(
        self, values: list[Any], tensors: list[Tensor]
    ) -> Callable[[list[Any], list[Tensor]], list[Any]]:
        interpreter = Interpreter(self._module)
        # The results that are no tensors, by position: the signature fixes them.
        constants: dict[int, Any] = {}

        def run(placeholders: list[Tensor]) -> list[Tensor]:
            given = dict(enumerate(values)) | dict(zip(self._tensors, placeholders, strict=True))
            results = interpreter.run(*given.values(), enable_io_processing=False)
            constants.update((i, x) for i, x in enumerate(results) if not isinstance(x, Tensor))
            return [result for result in results if isinstance(result, Tensor)]

        try:
            graph = _C.capture(run, tensors, self._device.index or 0, self._with_offsets)
        except RuntimeError as error:
            if interpreter.failed is None or not _is_refusal(error):
                raise
            capture_refusals[interpreter.failed.target.name()] += 1  # type: ignore[union-attr]
            # On real tensors the op gets its values, falls back, or raises its proper error.
            runner = Runner(self._module, on_host={interpreter.failed.name})
            return lambda values, _tensors: runner(values)

        def replay(_values: list[Any], tensors: list[Tensor]) -> list[Any]:
            results: list[Any] = graph(tensors)
            for position, constant in constants.items():
                results.insert(position, constant)
            return results

        return replay
