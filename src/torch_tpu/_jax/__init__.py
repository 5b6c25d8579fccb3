"""JAX functions in our programs. Importing this package does not import JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# From arrays to arrays.
Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class WithStatics:
    """A jax_op's function of its arrays alone. `dtypes` are those of its other arguments."""

    function: Function
    dtypes: Sequence[object]

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        return self.function(*arrays)


# What `systole::jax` can call, by the name that it is given.
FUNCTIONS: dict[str, WithStatics] = {}
# The ops that are nothing but such a call, so that a compiled graph can hold them.
OPS = {"systole::jax"}
