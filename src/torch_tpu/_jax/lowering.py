"""Turns a JAX function into StableHLO that our programs can call. Nothing runs in JAX."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax._src import callback, config, debugging
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.pallas import mpmd
from jax.extend.mlir import ir

from .. import _C
from . import Function, WithStatics, widths
from .widths import Wide

# Pallas asks about the chip even in its interpreter.
_STAND_IN_CHIP = "TPU v5 lite"
_CHIPS_WITH_TWO_CORES = ("TPU v4", "TPU v5", "TPU v5p")
_CALLBACKS = (
    callback.pure_callback_p,
    callback.io_callback_p,
    debugging.debug_callback_p,
    debugging.debug_print_p,
)


def _interpret_on_a_mesh(context: Any, *operands: Any, **parameters: Any) -> Any:
    """JAX would hand a `pl.kernel` to Mosaic, even one that is to be interpreted."""
    return mpmd._mpmd_map_fallback_lowering(context, *operands, **parameters | {"interpret": True})


_PORTABLE_RULES = (
    # The other linear algebra that JAX emits for a TPU needs no LAPACK, so any plugin runs it.
    (linalg.lu_p, mlir.lower_fun(linalg._lu_python, multiple_results=True)),
    (mpmd.mpmd_map_p, _interpret_on_a_mesh),
)


def _refuse_callback(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "A jax_op cannot call back into Python, nor print. Return the array as a result."
    )


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _array_type(array: Any) -> _C.ArrayType:
    dtype = getattr(torch, str(array.dtype), None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"A JAX function returned an array of {array.dtype}, which PyTorch lacks.")
    return _C.ArrayType(dtype, array.shape)


def chip_name() -> str:
    """As JAX knows it."""
    name: str = torch.get_device_module("tpu").get_device_name()
    return name.removesuffix(" (simulated)") if name.startswith("TPU") else _STAND_IN_CHIP


@contextlib.contextmanager
def _traced(
    function: Function, operands: Sequence[_C.ArrayType], portable: bool, wide: Wide
) -> Iterator[Any]:
    chip = chip_name()
    device = jax.sharding.AbstractDevice(chip, 2 if chip in _CHIPS_WITH_TWO_CORES else 1, "tpu")

    def main(*arrays: Any) -> list[Any]:
        return list(function(*arrays))

    interpret = config.pallas_tpu_interpret_mode_context_manager
    previous = interpret.swap_local(portable or None)
    try:
        with (
            widths.tracing(wide, for_mosaic=not portable),
            jax.sharding.use_abstract_mesh(
                jax.sharding.AbstractMesh((), (), abstract_device=device)
            ),
            # Else a Mosaic kernel holds the call stack, and no cache would know it again.
            config.traceback_in_locations_limit(0),
            config.include_full_tracebacks_in_locations(True),
        ):
            shapes = [jax.ShapeDtypeStruct(x.shape, jax_dtype(x.dtype)) for x in operands]
            yield jax.jit(main, keep_unused=True).trace(*shapes)
    finally:
        interpret.set_local(previous)


def _inspect(function: Function, operands: Sequence[_C.ArrayType]) -> tuple[Wide, Any]:
    """What the function needs 64 bits for, and its jaxpr."""
    statics = function.dtypes if isinstance(function, WithStatics) else ()
    wide = widths.needed_by([*statics, *(x.dtype for x in operands)])
    try:
        with _traced(function, operands, True, wide) as traced:
            return wide, traced.jaxpr
    except ValueError as error:
        if (asked := widths.asked_for_in(error)) <= wide:
            raise
    with _traced(function, operands, True, asked) as traced:
        return asked, traced.jaxpr


def result_types(function: Function, operands: Sequence[_C.ArrayType]) -> list[_C.ArrayType]:
    return [_array_type(array) for array in _inspect(function, operands)[1].out_avals]


def _module(
    function: Function, operands: Sequence[_C.ArrayType], portable: bool, wide: Wide
) -> tuple[Any, Any]:
    """The MLIR module, and the jaxpr."""
    with _traced(function, operands, portable, wide) as traced:
        rules: Any = (widths.KERNEL_RULE, *((call, _refuse_callback) for call in _CALLBACKS))
        settings = mlir.LoweringParameters(rules + _PORTABLE_RULES if portable else rules)
        lowered = traced.lower(lowering_platforms=("tpu",), _private_parameters=settings)
        return lowered.compiler_ir("stablehlo"), traced.jaxpr


def _definitions(module: Any, symbol: str) -> str:
    """The module's functions, under names that no other module has. `main` becomes `symbol`."""
    with module.context:
        parts = [part.operation for part in module.body.operations]
        for number, part in enumerate(parts):
            old = ir.SymbolTable.get_symbol_name(part).value
            new = symbol if old == "main" else f"{symbol}_{number}"
            ir.SymbolTable.replace_all_symbol_uses(old, new, module.operation)
            ir.SymbolTable.set_symbol_name(part, new)
            if part.name == "func.func":
                part.attributes["sym_visibility"] = ir.StringAttr.get("private")
        return "".join(f"{part.get_asm(use_local_scope=True)}\n" for part in parts)


def _stand_in(function: Function, operands: Sequence[_C.ArrayType], wide: Wide, symbol: str) -> str:
    return _definitions(_module(function, operands, True, wide)[0], symbol)


def lower(function: Function, operands: Sequence[_C.ArrayType], for_tpu: bool) -> _C.JaxFunction:
    wide, jaxpr = _inspect(function, operands)
    if is_checked := widths.has_checks(jaxpr):
        function = widths.with_outcome(function)
    module, jaxpr = _module(function, operands, not for_tpu, wide)
    symbol = f"spliced_{hashlib.sha256(module.operation.get_asm().encode()).hexdigest()[:32]}"
    copies = [_C.ArrayType(x.dtype, x.shape) for x in operands]
    return _C.JaxFunction(
        symbol,
        _definitions(module, symbol),
        functools.partial(_stand_in, function, copies, wide, symbol) if for_tpu else None,
        [_array_type(array) for array in jaxpr.out_avals],
        is_checked,
    )
