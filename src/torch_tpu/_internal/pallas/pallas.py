"""A JAX function that takes and returns tensors."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor

from ..._jax import FUNCTIONS, WithStatics, loading

_serials = itertools.count()


def jax_placeholder(tensor: Tensor) -> Any:
    loading.load()
    import jax

    from ..._jax import lowering

    return jax.ShapeDtypeStruct(tensor.shape, lowering.jax_dtype(tensor.dtype))


def get_default_pallas_mesh() -> NoReturn:
    raise NotImplementedError(
        "A kernel sees only its own rank's tensors. Call torch.distributed's collectives around it."
    )


class JaxCallable:
    # While this is empty, Helion takes no shortcut around `__call__`.
    output_shapes = ()

    def __init__(
        self,
        name: str,
        jit_fn: Callable[..., Any],
        trace_key: str,
        mesh: object = None,
        input_partition_specs: object = None,
        input_output_aliases: Mapping[int, int] | None = None,
    ) -> None:
        if mesh is not None:
            get_default_pallas_mesh()
        loading.load()
        import jax

        self._function, self._aliases = f"{name}#{next(_serials)}", input_output_aliases or {}
        FUNCTIONS[self._function] = WithStatics(lambda *x: jax.tree.leaves(jit_fn(*x)), ())

    def __call__(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        from ..._jax import calls

        results = calls.call([x.detach() for x in tensors], self._function)
        for source, result in self._aliases.items():
            tensors[source].detach().copy_(results[result])
        return results[0] if len(results) == 1 else tuple(results)
