"""The Dynamo backend "tpu"."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._inductor
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .. import _C
from .._capture import is_random
from .debugging import CompileDebug
from .runner import GraphRunner
from .updates import Boxed, guarding_weights

# Google's backend takes these. Here only `debug_callback` has an effect.
OPTIONS = (
    "async_compile",
    "bucket_size",
    "custom_module_name",
    "debug_callback",
    "name",
    "num_dynamic_buckets",
    "serializable",
)


def uses_tpu(graph: fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "tpu" for value in values)


def compile_graph(
    graph: fx.GraphModule,
    inputs: list[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Every `mode` gives the same programs: XLA tunes them, and each is one launch already."""
    _check_options(options or {})
    callback, debug = (options or {}).get("debug_callback"), CompileDebug()

    def runner(stage: str, part: fx.GraphModule, _inputs: list[Any]) -> Boxed:
        if callback is not None:
            debug.note(stage, part)
        return guarding_weights(GraphRunner(part), part)

    trace = aot_autograd(
        fw_compiler=functools.partial(runner, "post_autograd_fx_forward"),
        bw_compiler=functools.partial(runner, "post_autograd_fx_backward"),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    # Other ranks that are waiting for this one can then say why.
    _C.note_tracing(1)
    try:
        # PyTorch would trace a backward that the host drives, while that of eager code is a loop.
        compiled = graph.forward if _differentiates_while_loop(graph) else trace(graph, inputs)
    finally:
        _C.note_tracing(-1)
    if callback is not None:
        debug.note("pre_autograd_fx", graph)
        callback(debug)
    return _with_users_bounds(compiled, inputs)


def _differentiates_while_loop(graph: fx.GraphModule) -> bool:
    return any(
        getattr(value, "requires_grad", False)
        for module in graph.modules()
        if isinstance(module, fx.GraphModule)
        for node in module.graph.find_nodes(
            op="call_function", target=torch.ops.higher_order.while_loop
        )
        for value in tree_leaves(node.meta.get("example_value"))
    )


def _check_options(options: Mapping[str, Any]) -> None:
    for name in sorted(set(options) - set(OPTIONS)):
        if name.replace("-", "_") not in torch._inductor.list_options():
            raise ValueError(
                f"The tpu backend has no option {name!r}. It accepts Inductor's options and "
                f"{', '.join(OPTIONS)}. For XLA's own options, use "
                "torch.tpu.compiler.custom_compiler_options."
            )


def _with_users_bounds(compiled: Callable[..., Any], inputs: list[Any]) -> Callable[..., Any]:
    """Passes on what `torch._dynamo.mark_dynamic` said of the inputs."""
    marks = [
        (position, marked.dim, marked.max or 0)
        for position, value in enumerate(inputs)
        for marked in getattr(value, "_dynamo_dynamic_range", ())
        if value.device.type == "tpu"
    ]

    @functools.wraps(compiled)
    def marking(*arguments: Any) -> Any:
        for position, dim, bound in marks:
            _C.mark_dynamic(arguments[position], dim, bound)
        return compiled(*arguments)

    return marking if marks else compiled


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    # To redo a random op in backward, PyTorch saves the generator in a way that rejects our device.
    for node in joint.graph.nodes:
        if is_random(node):
            for saved in (node, *(user for user in node.users if user.target is operator.getitem)):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)
