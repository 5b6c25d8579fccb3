"""`torch.tpu.pallas`: JAX functions and Pallas kernels as PyTorch ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from torch.library import CustomOpDef

from .._jax.loading import load as _load_jax

__all__ = ["jax_op"]


@overload
def jax_op(name: str, fn: Callable[..., Any], /, **options: Any) -> CustomOpDef: ...
@overload
def jax_op(name: str, /, **options: Any) -> Callable[[Callable[..., Any]], CustomOpDef]: ...
def jax_op(  # type: ignore[misc]
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: int | Sequence[int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
) -> Any:
    """Defines the op `name` ("library::op") as the JAX function `fn`, or decorates one.

    Parameters that are annotated `jax.Array` take tensors. The others are static: each new value
    compiles. The tensors at `donate_argnums` give their memory to the results, and cannot be
    read afterwards.
    """
    if not isinstance(name, str):
        raise TypeError('jax_op takes the op\'s name first: @jax_op("library::op").')
    if any(x is not None for x in (mesh, input_partition_specs, output_partition_specs)):
        raise NotImplementedError(
            "A jax_op runs on one chip, so it takes no mesh or partition specs. Pass it each "
            "rank's own shard, and use torch.distributed for collectives."
        )
    _load_jax()
    from .._jax.op import define

    donated = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums or ())
    decorate = functools.partial(define, name, donated=donated)
    return decorate if fn is None else decorate(fn)
