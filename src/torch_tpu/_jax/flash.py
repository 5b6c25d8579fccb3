"""Flash attention as Pallas kernels for a TPU, on [batch, head, position, feature].

Each kernel visits the blocks of the score matrix, and sums over its innermost steps in VMEM.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

LANES = 128
_LONGEST_BLOCK = 512
Ref = Any
# From a step of the grid to the batch, the query head, the block of queries and that of keys.
Steps = Callable[..., tuple[Any, Any, Any, Any]]


def _block_size(length: int) -> int:
    return int(pl.cdiv(length, pl.cdiv(length, _LONGEST_BLOCK) * LANES)) * LANES


def padded(x: Array, axis: int, block: int, fill: float = 0) -> Array:
    """An axis of one element is one that broadcasts."""
    widths = [(0, -n % block if i == axis and n > 1 else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=fill)


def dot(a: Array, b: Array, b_axis: int = 0) -> Array:
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(
        a.astype(b.dtype), b, (((1,), (b_axis,)), ((), ())), precision, jnp.float32
    )


# A number for each query lies in a row in HBM, where a column would be padded to 128 lanes.
def _as_row(column: Array) -> Array:
    return jnp.broadcast_to(column, (column.shape[0], LANES)).T[:1]


def as_column(row: Array) -> Array:
    return jnp.broadcast_to(row, (LANES, row.shape[1])).T[:, :1]


def shift_for(peak: Array) -> Array:
    """A query that may attend to nothing gets weights of zero."""
    return jnp.where(peak == -jnp.inf, 0, peak)


@dataclasses.dataclass
class Attention:
    is_causal: bool
    scale: float
    query: Array
    key: Array
    value: Array
    # One array, or a subclass's own.
    bias: Any = None
    # Numbers in scalar memory, which `begin_step` and `Steps` can look up.
    tables: Sequence[Array] = dataclasses.field(default=(), init=False)

    def __post_init__(self) -> None:
        self.batch, self.heads, self.queries, _ = self.query.shape
        self.group, self.keys = self.heads // self.key.shape[1], self.key.shape[2]
        self.rows, self.columns = _block_size(self.queries), _block_size(self.keys)
        self.row_blocks = pl.cdiv(self.queries, self.rows)
        self.column_blocks = pl.cdiv(self.keys, self.columns)
        self.query = padded(self.query, 2, self.rows)
        self.key, self.value = (padded(x, 2, self.columns) for x in (self.key, self.value))
        if self.bias is not None:
            self.bias = padded(padded(self.bias, 2, self.rows), 3, self.columns)

    def scores(self, query: Ref, key: Ref, bias: Ref, i: Array, j: Array) -> Array:
        block = dot(query[...], key[...], 1) * self.scale
        if bias is not None:
            block += bias[...].astype(jnp.float32)
        column = lax.broadcasted_iota(jnp.int32, block.shape, 1) + j * self.columns
        if self.is_causal:
            row = lax.broadcasted_iota(jnp.int32, block.shape, 0) + i * self.rows
            block = jnp.where(column <= row, block, -jnp.inf)
        return jnp.where(column < self.keys, block, -jnp.inf) if self.keys % self.columns else block

    def scores_and_pullback(self, *block: Any) -> tuple[Array, Callable[[Array], Array]]:
        """The pullback leads from the scores' gradient to that of the scaled products."""
        return self.scores(*block), lambda slopes: slopes

    def begin_step(self, by_keys: bool, tables: Sequence[Ref]) -> None:
        pass

    def bias_blocks(self, steps: Steps) -> Any:
        return self.blocks(steps, "score", self.bias)

    def if_visible(self, i: Array, j: Array) -> Callable[[Callable[[], None]], None]:
        return pl.when(j * self.columns < (i + 1) * self.rows if self.is_causal else True)

    # A step that is skipped names the blocks of its neighbour, so that nothing is fetched for it.
    def keys_innermost(self, *step: Any) -> tuple[Any, Any, Any, Any]:
        b, h, i, j = step
        last = lax.div((i + 1) * self.rows - 1, self.columns)
        return b, h, i, jnp.minimum(j, last) if self.is_causal else j

    def queries_innermost(self, *step: Any) -> tuple[Any, Any, Any, Any]:
        b, k, j, g, i = step
        first = jnp.minimum(lax.div(j * self.columns, self.rows), self.row_blocks - 1)
        return b, k * self.group + g, jnp.maximum(i, first) if self.is_causal else i, j

    def blocks(self, steps: Steps, kind: str, array: Any) -> Any:
        if array is None:
            return None
        sizes = {
            "query": (self.rows, array.shape[3]),
            "key": (self.columns, array.shape[3]),
            "row": (1, self.rows),
            "column": (1, self.columns),
            "score": (min(self.rows, array.shape[2]), min(self.columns, array.shape[3])),
        }[kind]

        def index(*step: Any) -> tuple[Any, ...]:
            b, h, i, j = steps(*step)
            indices = {
                "query": (b, h, i, 0),
                "key": (b, lax.div(h, self.group), j, 0),
                "row": (b, h, 0, i),
                "column": (b, h, 0, j),
                "score": (b, h, i, j),
            }[kind]
            return tuple(x if n > 1 else 0 for x, n in zip(indices, array.shape, strict=True))

        return pl.BlockSpec((None, None, *sizes), index)

    def run(
        self,
        kernel: Callable[..., None],
        by_keys: bool,
        inputs: Sequence[tuple[str, Array]],
        outputs: Sequence[tuple[str, Sequence[int], Any]],
        sums: Sequence[tuple[int, int]],
        features: int,
    ) -> Any:
        """`features` is the total width of the kernel's matmuls, for XLA's estimates."""
        grid: tuple[int, ...] = (self.batch, self.heads, self.row_blocks, self.column_blocks)
        steps: Steps = self.keys_innermost
        if by_keys:
            steps = self.queries_innermost
            grid = (self.batch, self.key.shape[1], self.column_blocks, self.group, self.row_blocks)
        shared = [("query", self.query), ("key", self.key), ("key", self.value)]
        operands = [*(x for _, x in shared), self.bias, *(x for _, x in inputs)]
        in_specs = [self.blocks(steps, kind, x) for kind, x in (*shared, *inputs)]
        in_specs.insert(len(shared), self.bias_blocks(steps))
        results = [jax.ShapeDtypeStruct(shape, dtype) for _, shape, dtype in outputs]
        scores = self.batch * self.heads * self.queries * self.keys // (2 if self.is_causal else 1)
        moved = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves([operands, results]))

        def step(*refs: Ref) -> None:
            self.begin_step(by_keys, refs[: len(self.tables)])
            kernel(self, *refs[len(self.tables) :])

        return pl.pallas_call(
            step,
            out_shape=results,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(self.tables),
                grid,
                in_specs,
                [self.blocks(steps, x[0], y) for x, y in zip(outputs, results, strict=True)],
                [pltpu.VMEM(shape, jnp.float32) for shape in sums],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=[pltpu.PARALLEL] * 3 + [pltpu.ARBITRARY] * (len(grid) - 3)
            ),
            cost_estimate=pl.CostEstimate(
                flops=2 * scores * features, transcendentals=scores, bytes_accessed=moved
            ),
            name=f"flash{kernel.__name__}",
        )(*self.tables, *operands)

    def forward(self) -> Any:
        """The output, and the shift and total of each query's weights. All are padded."""
        width = self.value.shape[3]
        row = ("row", (self.batch, self.heads, 1, self.query.shape[2]), jnp.float32)
        outputs = [("query", (*self.query.shape[:3], width), self.query.dtype), row, row]
        sums = [(self.rows, width), (self.rows, 1), (self.rows, 1)]
        return self.run(_forward, False, [], outputs, sums, self.key.shape[3] + width)


def _forward(a: Attention, query: Ref, key: Ref, value: Ref, bias: Ref, *refs: Ref) -> None:
    output, shift_row, total_row, mixed, peak, total = refs
    i, j = pl.program_id(2), pl.program_id(3)

    @pl.when(j == 0)
    def _start() -> None:
        mixed[...], total[...] = jnp.zeros_like(mixed), jnp.zeros_like(total)
        peak[...] = jnp.full_like(peak, -jnp.inf)

    @a.if_visible(i, j)
    def _add() -> None:
        block = a.scores(query, key, bias, i, j)
        higher = jnp.maximum(peak[...], block.max(1, keepdims=True))
        shift = shift_for(higher)
        weights, decay = jnp.exp(block - shift), jnp.exp(peak[...] - shift)
        total[...] = total[...] * decay + weights.sum(1, keepdims=True)
        mixed[...] = mixed[...] * decay + dot(weights, value[...])
        peak[...] = higher

    @pl.when(j == a.column_blocks - 1)
    def _finish() -> None:
        inverse = jnp.where(total[...] == 0, 0, 1 / total[...])
        output[...] = (mixed[...] * inverse).astype(output.dtype)
        shift_row[...], total_row[...] = _as_row(shift_for(peak[...])), _as_row(total[...])


def _weights_and_slopes(a: Attention, refs: Sequence[Ref], i: Array, j: Array) -> Any:
    """A block's weights, and the gradient of its scores."""
    query, key, value, bias, grad, shift, inverse_total, mean_slope = refs
    scores, pullback = a.scores_and_pullback(query, key, bias, i, j)
    weights = jnp.exp(scores - as_column(shift[...]))
    if inverse_total is not None:
        weights *= as_column(inverse_total[...])
    return weights, pullback(weights * (dot(grad[...], value[...], 1) - as_column(mean_slope[...])))


def _by_query(a: Attention, *refs: Ref) -> None:
    *inputs, result, total = refs
    i, j = pl.program_id(2), pl.program_id(3)

    @pl.when(j == 0)
    def _start() -> None:
        total[...] = jnp.zeros_like(total)

    @a.if_visible(i, j)
    def _add() -> None:
        total[...] += dot(_weights_and_slopes(a, inputs, i, j)[1], inputs[1][...])

    @pl.when(j == a.column_blocks - 1)
    def _finish() -> None:
        result[...] = (total[...] * a.scale).astype(result.dtype)


def _by_key_and_value(a: Attention, *refs: Ref) -> None:
    *inputs, by_key, by_value, key_total, value_total = refs
    j, g, i = pl.program_id(2), pl.program_id(3), pl.program_id(4)

    @pl.when((g == 0) & (i == 0))
    def _start() -> None:
        key_total[...], value_total[...] = jnp.zeros_like(key_total), jnp.zeros_like(value_total)

    @a.if_visible(i, j)
    def _add() -> None:
        weights, slopes = _weights_and_slopes(a, inputs, i, j)
        key_total[...] += dot(slopes.T, inputs[0][...])
        value_total[...] += dot(weights.T, inputs[4][...])

    @pl.when((g == a.group - 1) & (i == a.row_blocks - 1))
    def _finish() -> None:
        by_key[...] = (key_total[...] * a.scale).astype(by_key.dtype)
        by_value[...] = value_total[...].astype(by_value.dtype)


def forward(is_causal: float, scale: float, *operands: Array) -> list[Array]:
    """From the query, key, value and any bias to the output and the log of the total weights."""
    a = Attention(bool(is_causal), scale, *operands)
    output, shift, total = a.forward()
    return [output[:, :, : a.queries], (shift + jnp.log(total))[:, :, 0, : a.queries]]


def backward(
    is_causal: float, scale: float, grad: Array, output: Array, log_total: Array, *operands: Array
) -> list[Array]:
    """The gradients of the query, key and value."""
    a = Attention(bool(is_causal), scale, *operands)
    mean_slope = (grad.astype(jnp.float32) * output.astype(jnp.float32)).sum(3)[:, :, None]
    shift, inverse_total = shift_for(log_total[:, :, None]), None
    if a.bias is not None:
        # Beside a bias such as -1e38, the logarithm of the total is lost to rounding.
        _, shift, total = a.forward()
        inverse_total = jnp.where(total == 0, 0, 1 / total)
    return gradients(a, grad, shift, inverse_total, mean_slope)


def gradients(
    a: Attention, grad: Array, shift: Array, inverse_total: Array | None, mean_slope: Array
) -> list[Array]:
    """The last three are [batch, head, 1, query]."""
    inputs: list[Any] = [
        ("query", padded(grad, 2, a.rows)),
        ("row", padded(shift, 3, a.rows, jnp.inf)),
        ("row", inverse_total),
        ("row", padded(mean_slope, 3, a.rows)),
    ]
    key_width, value_width = a.key.shape[3], a.value.shape[3]
    (by_query,) = a.run(
        _by_query, False, inputs, [("query", a.query.shape, a.query.dtype)],
        [(a.rows, key_width)], 2 * key_width + value_width,
    )  # fmt: skip
    by_key, by_value = a.run(
        _by_key_and_value, True, inputs, [("key", x.shape, x.dtype) for x in (a.key, a.value)],
        [(a.columns, key_width), (a.columns, value_width)], 2 * (key_width + value_width),
    )  # fmt: skip
    return [by_query[:, :, : a.queries], by_key[:, :, : a.keys], by_value[:, :, : a.keys]]
