"""Calls FlexAttention's Pallas kernels on a TPU, where they apply."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _settings
from .._jax import FUNCTIONS, WithStatics, loading
from .formula import split
from .kinds import block_sizes, tile_kinds

_LANES, _WIDEST_HEAD = 128, 256
# The kernel keeps three words in scalar memory for each 16 of these tiles.
_MOST_TILES = 16 << 14


def run(
    name: str,
    leading: Sequence[Tensor],
    operands: tuple[Tensor, Tensor, Tensor],
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    *captures: Sequence[Any],
) -> list[Tensor] | None:
    """The results of that function of `_jax/flex.py`. None where the loop has to do the work."""
    query, key, value = operands
    lengths = query.size(2), key.size(2)
    if not (
        _settings.current().lowered_for.runs_mosaic
        and {x.dtype for x in operands} in ({torch.bfloat16}, {torch.float32})
        and len(query) == len(key)
        and max(key.size(3), value.size(3)) <= _WIDEST_HEAD
        and min(lengths) >= _LANES
        and all(
            x % _LANES == 0 or x >= n for x, n in zip(block_sizes(block_mask), lengths, strict=True)
        )
        and math.prod([*block_mask[2].shape[:2], *lengths]) <= _MOST_TILES * _LANES**2
        and loading.has_kernels()
    ):
        return None
    if (found := split(query, key, score_mod, block_mask[-1], *captures)) is None:
        return None
    loading.load()
    from .._jax import calls, flex

    formula, vectors = found
    function = f"flex_{name}({formula}, {scale!r})"
    FUNCTIONS.setdefault(
        function, WithStatics(functools.partial(getattr(flex, name), formula, scale), ())
    )
    kinds = tile_kinds(query, key, block_mask, _LANES, _LANES)
    return calls.call([*leading, *operands, kinds, *vectors], function)
