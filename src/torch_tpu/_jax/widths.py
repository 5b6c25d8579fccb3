"""Lets JAX compute in 64 bits where PyTorch would. Left alone, it cuts everything to 32.

JAX has one switch for integers and floats. Where only integers need it, the float64 that it brings
along is kept out of the results, and out of Pallas kernels, since Mosaic has no 64-bit types.
"""

import contextlib
import copy
import enum
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config
from jax._src.checkify import ErrorEffect
from jax._src.pallas import pallas_call
from jax.experimental import checkify

from .._patches import on_request
from .._patches.patch import wrap
from . import Function

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


class Wide(enum.IntEnum):
    """What has 64 bits."""

    NOTHING = enum.auto()
    INTEGERS = enum.auto()
    EVERYTHING = enum.auto()


_wide = ContextVar("wide", default=Wide.NOTHING)
_for_mosaic = ContextVar("for_mosaic", default=False)


def needed_by(dtypes: Iterable[object]) -> Wide:
    """`dtypes` are PyTorch's, or their names."""
    names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
    if config.enable_x64.value or names & {"float64", "complex128"}:
        return Wide.EVERYTHING
    return Wide.INTEGERS if names & {"int64", "uint64"} else Wide.NOTHING


def asked_for_in(error: Exception) -> Wide:
    """What a function that was traced in 32 bits has asked for by name, if that is its error."""
    words = str(error).removeprefix("Explicitly requested dtype ")
    if words == str(error):
        return Wide.NOTHING
    return needed_by(name for name in _NARROWER if name in words.partition("requested")[0])


@contextlib.contextmanager
def tracing(wide: Wide, for_mosaic: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_wide.reset, _wide.set(wide))
        stack.callback(_for_mosaic.reset, _for_mosaic.set(for_mosaic))
        stack.enter_context(jax.enable_x64(wide != Wide.NOTHING))
        if wide == Wide.NOTHING:
            stack.enter_context(config.explicit_x64_dtypes(config.ExplicitX64Mode.ERROR))
        yield


def _is_wide(array: Any, kind: Any = jnp.number) -> bool:
    return str(getattr(array, "dtype", "")) in _NARROWER and jnp.issubdtype(array.dtype, kind)


def _narrowed(array: Any) -> Any:
    if not _is_wide(array):
        return array
    narrow = jnp.asarray(array).astype(_NARROWER[str(array.dtype)])
    if _is_wide(array, jnp.integer):
        checkify.check(jnp.all(narrow == array), "an integer does not fit in 32 bits")
    return narrow


def as_result(array: Any) -> Any:
    stray = _wide.get() == Wide.INTEGERS and _is_wide(array, jnp.inexact)
    return _narrowed(array) if stray else array


def _kernel_in_32_bits(
    original: Any, kernel: Any, out_shape: Any, *, grid_spec: Any, **options: Any
) -> Any:
    if _wide.get() != Wide.INTEGERS:
        return original(kernel, out_shape, grid_spec=grid_spec, **options)
    if any(_is_wide(shape, jnp.integer) for shape in jax.tree.leaves(out_shape)):
        # Nothing could tell whether it had overflowed in 32 bits. The interpreter has 64.
        if _for_mosaic.get():
            raise TypeError(
                "On a TPU, a Pallas kernel cannot compute 64-bit integers. Give it int32, as "
                "with tensor.int(), and an out_shape of int32."
            )
        return original(kernel, out_shape, grid_spec=grid_spec, **options)

    grid_spec = copy.copy(grid_spec)
    grid_spec.grid = jax.tree.map(_narrowed, grid_spec.grid)
    out_shape = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, _NARROWER[str(x.dtype)]) if _is_wide(x) else x,
        out_shape,
    )
    call = original(kernel, out_shape, grid_spec=grid_spec, **options)

    def call_narrowed(*arrays: Any) -> Any:
        arrays = jax.tree.map(_narrowed, arrays)
        with jax.enable_x64(False):
            return call(*arrays)

    return call_narrowed


on_request.PALLAS_WIDTHS.apply(lambda: wrap(pallas_call, "_pallas_call", _kernel_in_32_bits))


def _lower_kernel(context: Any, *operands: Any, **parameters: Any) -> Any:
    """Lowering a kernel traces more of it, which must be in the bits that it was traced in."""
    # A `pallas_call` that was made before the trace does not know that it will be interpreted.
    parameters["interpret"] = parameters["interpret"] or not _for_mosaic.get()
    is_narrow = _wide.get() == Wide.INTEGERS and not any(map(_is_wide, context.avals_out))
    with jax.enable_x64(config.enable_x64.value and not is_narrow):
        return pallas_call._pallas_call_lowering(context, *operands, **parameters)


KERNEL_RULE = (pallas_call.pallas_call_p, _lower_kernel)


def has_checks(jaxpr: Any) -> bool:
    return any(isinstance(effect, ErrorEffect) for effect in jaxpr.effects)


def with_outcome(function: Function) -> Function:
    """One more result tells whether a check has failed."""

    def checked(*arrays: Any) -> list[Any]:
        error, results = checkify.checkify(function)(*arrays)
        return [*results, jnp.stack([jnp.any(x) for x in error._pred.values()]).any()]

    return checked
