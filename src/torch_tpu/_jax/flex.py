"""FlexAttention's Pallas kernels: flash attention, with the user's formula and blocks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from .._flex.formula import COMPARISONS, Formula, Slot
from .._flex.kinds import ALL, PART
from . import flash
from .flash import LANES, Ref, Steps

# A kernel's block has up to 4 by 4 of the mask's. Their kinds take two bits each of one word.
_SIDE = 4
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "bitwise_and": operator.and_,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "div": operator.truediv,
    "rsub": lambda a, b: b - a,
    "_to_copy": lambda x: x,
}


def _evaluate(formula: Formula, inputs: Sequence[Array]) -> tuple[Array, Array]:
    """The scores, and whether the mask's function keeps them."""
    values = list(inputs)

    def constant(number: float) -> Array:
        return jnp.full(
            inputs[0].shape, number, "float32" if isinstance(number, float) else "int32"
        )

    for name, arguments, dtype in formula.steps:
        operands = [values[x.number] if isinstance(x, Slot) else constant(x) for x in arguments]
        common = jnp.dtype(dtype)
        if name in COMPARISONS:
            common = jnp.dtype(
                "float32" if any(x.dtype == "float32" for x in operands) else "int32"
            )
        kept = [operands.pop(0).astype(bool)] if name == "where" else []
        function = _FUNCTIONS.get(name) or getattr(operator, name, None) or getattr(jnp, name)
        values.append(function(*kept, *(x.astype(common) for x in operands)))
    scores, is_allowed = (values[slot.number] for slot in formula.results)
    return scores.astype(jnp.float32), is_allowed.astype(bool)


def _nearest_kept(is_kept: Array, axis: int) -> Array:
    """The latest block that is visited, or else the first."""
    place = lax.broadcasted_iota(jnp.int32, is_kept.shape, axis)
    first = lax.argmax(is_kept.astype(jnp.int32), axis, jnp.int32)
    return jnp.maximum(lax.cummax(jnp.where(is_kept, place, 0), axis), jnp.expand_dims(first, axis))


class _Flex(flash.Attention):
    def __init__(self, formula: Formula, scale: float, *operands: Array) -> None:
        query, key, value, kinds, *vectors = operands
        super().__init__(False, scale, query, key, value)
        self.formula, self.mask_sizes = formula, kinds.shape[:2]
        self.sides = ["row"] * formula.by_query + ["column"] * (len(vectors) - formula.by_query)
        self.bias = [self._vector(x, side) for x, side in zip(vectors, self.sides, strict=True)]
        tall, wide = self.rows // LANES, self.columns // LANES
        kinds = flash.padded(flash.padded(kinds, 2, tall), 3, wide)
        kinds = kinds.reshape(*self.mask_sizes, self.row_blocks, tall, self.column_blocks, wide)
        places = (lax.broadcasted_iota(jnp.int32, kinds.shape, axis) for axis in (3, 5))
        words = (kinds << self._shift(*places)).sum((3, 5), dtype=jnp.int32)
        # A step that is skipped names the blocks of its neighbour, so that nothing is fetched.
        tables = words, _nearest_kept(words != 0, 3), _nearest_kept(words != 0, 2)
        self.tables = [table.ravel() for table in tables]

    def _vector(self, x: Array, side: str) -> Array:
        """The padding repeats the last position, so that the formula stays finite there."""
        extra = -x.shape[2] % (self.rows if side == "row" else self.columns)
        return jnp.pad(x, [(0, 0), (0, 0), (0, extra)], "edge")[:, :, None]

    @staticmethod
    def _shift(row: Array, column: Array) -> Array:
        return 2 * (row * _SIDE + column)

    def _entry(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        groups, heads = self.mask_sizes
        mask = (b if groups > 1 else 0) * heads + (h if heads > 1 else 0)
        return (mask * self.row_blocks + i) * self.column_blocks + j

    def keys_innermost(self, *step: Any) -> tuple[Any, Any, Any, Any]:
        b, h, i, j, _, columns, _ = step
        return b, h, i, columns[self._entry(b, h, i, j)]

    def queries_innermost(self, *step: Any) -> tuple[Any, Any, Any, Any]:
        b, k, j, g, i, _, _, rows = step
        h = k * self.group + g
        return b, h, rows[self._entry(b, h, i, j)], j

    def begin_step(self, by_keys: bool, tables: Sequence[Ref]) -> None:
        if by_keys:
            b, k, j, g, i = map(pl.program_id, range(5))
            h = k * self.group + g
        else:
            b, h, i, j = map(pl.program_id, range(4))
        self.word = tables[0][self._entry(b, h, i, j)]

    def bias_blocks(self, steps: Steps) -> Any:
        return [self.blocks(steps, side, x) for side, x in zip(self.sides, self.bias, strict=True)]

    def if_visible(self, i: Array, j: Array) -> Callable[[Callable[[], None]], None]:
        return pl.when(self.word != 0)

    def _changed(self, vectors: Sequence[Ref], j: Array, raw: Array) -> tuple[Array, Array]:
        inputs = [
            jnp.broadcast_to(flash.as_column(x[...]) if side == "row" else x[...], raw.shape)
            for side, x in zip(self.sides, vectors, strict=True)
        ]
        scores, is_allowed = _evaluate(self.formula, [raw, *inputs])
        row, column = (lax.broadcasted_iota(jnp.int32, raw.shape, axis) for axis in (0, 1))
        lanes = jnp.int32(LANES)
        kind = (self.word >> self._shift(lax.div(row, lanes), lax.div(column, lanes))) & 3
        is_kept = (kind == ALL) | ((kind == PART) & is_allowed)
        is_kept &= column + j * self.columns < self.keys
        return jnp.where(is_kept, scores, -jnp.inf), is_kept

    def scores(self, query: Ref, key: Ref, bias: Ref, i: Array, j: Array) -> Array:
        return self._changed(bias, j, flash.dot(query[...], key[...], 1) * self.scale)[0]

    def scores_and_pullback(self, *block: Any) -> tuple[Array, Callable[[Array], Array]]:
        query, key, vectors, _, j = block
        raw = flash.dot(query[...], key[...], 1) * self.scale
        changed = functools.partial(self._changed, [x[...] for x in vectors], j)
        scores, pull, is_kept = jax.vjp(changed, raw, has_aux=True)
        return scores, lambda slopes: jnp.where(is_kept, pull(slopes)[0], 0)


def forward(formula: Formula, scale: float, *operands: Array) -> list[Array]:
    """The output, and the log of each query's total weight and its highest score."""
    a = _Flex(formula, scale, *operands)
    output, shift, total = a.forward()
    statistics = shift + jnp.log(total), jnp.where(total == 0, -jnp.inf, shift)
    return [output[:, :, : a.queries], *(x[:, :, 0, : a.queries] for x in statistics)]


def backward(
    formula: Formula, scale: float, grad: Array, shift: Array, mean_slope: Array, *operands: Array
) -> list[Array]:
    """The gradients of the query, key and value."""
    a = _Flex(formula, scale, *operands)
    return flash.gradients(a, grad, shift[:, :, None], None, mean_slope[:, :, None])
