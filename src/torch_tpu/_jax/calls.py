"""What PyTorch needs to know of `systole::jax`: its results' shapes, and its derivative."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from .. import _C
from . import FUNCTIONS, Function, WithStatics, lowering


def call(operands: Sequence[Tensor], function: str) -> list[Tensor]:
    results: list[Tensor] = torch.ops.systole.jax.default(operands, function)
    return results


@functools.lru_cache(maxsize=1024)
def _result_types(function: str, *operands: tuple[torch.dtype, tuple[int, ...]]) -> Any:
    return lowering.result_types(FUNCTIONS[function], [_C.ArrayType(*x) for x in operands])


def _fake(operands: list[Tensor], function: str) -> list[Tensor]:
    # A kernel's grid needs numbers, so a symbolic size is fixed here.
    types = _result_types(function, *((x.dtype, tuple(map(int, x.shape))) for x in operands))
    like = next(x for x in operands if x.device.type == "tpu")
    return [like.new_empty(result.shape, dtype=result.dtype) for result in types]


def _pullback(function: Function, wanted: Sequence[bool], *arrays: Any) -> list[Any]:
    """From the operands and the inexact results' gradients to the wanted operands' gradients."""
    operands, gradients = arrays[: len(wanted)], arrays[len(wanted) :]

    def inexact_results(varied: dict[int, Any]) -> list[Any]:
        results = function(*(varied.get(i, operand) for i, operand in enumerate(operands)))
        return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

    try:
        _, pull = jax.vjp(inexact_results, {i: x for i, x in enumerate(operands) if wanted[i]})
        # JAX's complex gradients are the conjugates of PyTorch's.
        (pulled,) = pull([jnp.conj(gradient) for gradient in gradients])
    except Exception as error:
        error.add_note(
            "JAX could not differentiate a jax_op. A Pallas kernel needs a jax.custom_vjp. If no "
            "gradient is needed, detach the op's inputs."
        )
        raise
    return [jnp.conj(pulled[i]) for i in sorted(pulled)]


def save(ctx: Any, operands: Sequence[Tensor], function: str, results: Sequence[Tensor]) -> None:
    """Backward computes the function again. XLA drops what of that it does not need."""
    ctx.save_for_backward(*operands)
    ctx.function = function
    ctx.wanted = [operand.requires_grad for operand in operands]
    ctx.inexact = [x.is_floating_point() or x.is_complex() for x in results]


def gradients(ctx: Any, by_results: Sequence[Tensor]) -> list[Tensor | None]:
    """One for each operand."""
    function = f"the gradient for {ctx.wanted} of {ctx.function}"
    if function not in FUNCTIONS:
        forward = FUNCTIONS[ctx.function]
        pullback = functools.partial(_pullback, forward, ctx.wanted)
        FUNCTIONS[function] = WithStatics(pullback, forward.dtypes)
    given = [gradient for gradient, used in zip(by_results, ctx.inexact, strict=True) if used]
    operands = ctx.saved_tensors
    results = iter(call([*operands, *given], function))
    return [
        next(results).to(operand.device) if wanted else None
        for operand, wanted in zip(operands, ctx.wanted, strict=True)
    ]


torch.library.register_fake("systole::jax", _fake)
torch.library.register_autograd(
    "systole::jax",
    lambda ctx, by_results: (gradients(ctx, by_results), None),
    setup_context=lambda ctx, inputs, output: save(ctx, inputs[0], inputs[1], output),
)
