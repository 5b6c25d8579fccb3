"""Export to StableHLO."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .. import _C


@dataclasses.dataclass(frozen=True)
class StableHLOModule:
    """`@main` takes the weights in order, then the tensor inputs, and returns the outputs, flat."""

    text: str
    weights: dict[str, Tensor]


def export_stablehlo(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> StableHLOModule:
    """Exports for the shapes of `args`, or those of an ExportedProgram's own examples."""
    from torch.export.graph_signature import InputKind, OutputKind
    from torch.export.passes import move_to_device_pass

    from .._compile.runner import GraphRunner

    if isinstance(model, torch.nn.Module):
        model = torch.export.export(model, args, kwargs)
    elif not isinstance(model, torch.export.ExportedProgram):
        raise TypeError(f"expected a Module or an ExportedProgram, not {type(model).__name__}")
    program = model.run_decompositions({})
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise NotImplementedError(
                f"The model writes to {output.target}, which StableHLO cannot express. Call "
                "eval() on it, or return the new value."
            )
    stored = program.state_dict | program.constants
    specs = program.graph_signature.input_specs
    names = [str(spec.target) for spec in specs if spec.kind != InputKind.USER_INPUT]
    weights = {name: stored[name].detach().to("cpu", copy=True) for name in names}

    program = move_to_device_pass(program, f"tpu:{torch.accelerator.current_device_index()}")
    traced = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    inputs = [
        torch.empty_strided(
            list(map(int, x.shape)), list(map(int, x.stride())), dtype=x.dtype, device="tpu"
        )
        for x in traced
        if isinstance(x, Tensor)
    ]

    def run(placeholders: list[Tensor]) -> list[Tensor]:
        given = iter(placeholders)
        values = [next(given) if isinstance(x, Tensor) else x for x in traced]
        results = GraphRunner(program.graph_module, op_by_op=True)(values)
        return [result for result in results if isinstance(result, Tensor)]

    return StableHLOModule(_C.capture_text(run, inputs), weights)
