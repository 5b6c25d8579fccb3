"""Paged attention as a Pallas kernel for a TPU. `_serving/attention.py` describes the operands.

A step of the grid is a tile of queries. The cache stays in HBM, and the step copies the pages that
it needs into one half of a buffer while it works on the other.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from .flash import LANES, Ref, dot, shift_for

_KEYS_AT_ONCE = 128
_SUBLANES = 16


@dataclasses.dataclass(frozen=True)
class _Kernel:
    rows: int
    scale: float
    window: int
    soft_cap: float
    is_causal: bool
    page_size: int
    # Where a head's value starts in its entry, or 0 if keys and values are read as one.
    value_offset: int

    @property
    def pages_at_once(self) -> int:
        return max(_KEYS_AT_ONCE // self.page_size, 1)

    @property
    def keys(self) -> int:
        return self.pages_at_once * self.page_size

    def __call__(self, tiles: Ref, _blocks: Ref, _sequences: Ref, *refs: Ref) -> None:
        row, count, position = (tiles[4 * pl.program_id(0) + field] for field in (1, 2, 3))
        pl.when(count > 0)(lambda: self._tile(lax.rem(row, self.rows), count, position, *refs))

    def _tile(self, offset: Array, count: Array, position: Array, *refs: Ref) -> None:
        pages, query, cache, output, buffer, signals, peak, total, mixed = refs
        heads, height, width = query.shape
        entry_size, end = buffer.shape[2] // heads, position + count
        begin = jnp.maximum(position - self.window + 1, 0) if self.window else jnp.int32(0)
        first, last = lax.div(begin, self.keys), lax.div(end - 1, self.keys)

        def copies(turn: Any) -> list[Any]:
            half = lax.rem(turn, 2)
            return [
                pltpu.make_async_copy(
                    cache.at[
                        pages[0, jnp.minimum(turn * self.pages_at_once + i, pages.shape[1] - 1)]
                    ],
                    buffer.at[half, pl.ds(i * self.page_size, self.page_size)],
                    signals.at[half],
                )
                for i in range(self.pages_at_once)
            ]

        def start(turn: Any) -> None:
            for copy in copies(turn):
                copy.start()

        def rank(columns: int) -> Array:
            """Each row's place in the tile."""
            return (
                lax.rem(lax.broadcasted_iota(jnp.int32, (height, columns), 0), self.rows) - offset
            )

        def add(turn: Array, _: None) -> None:
            pl.when(turn < last)(lambda: start(turn + 1))
            for copy in copies(turn):
                copy.wait()
            own = position + (rank(self.keys) if self.is_causal else count - 1)
            at = turn * self.keys + lax.broadcasted_iota(jnp.int32, (height, self.keys), 1)
            visible = (at <= own) & (at > own - self.window) if self.window else at <= own
            place = turn * self.keys + lax.broadcasted_iota(jnp.int32, (self.keys, width), 0)
            in_use = (place >= begin) & (place < end)
            for head in range(heads):
                keys, values = (
                    buffer[lax.rem(turn, 2), :, pl.ds(head * entry_size + shift, width)]
                    for shift in (0, self.value_offset)
                )
                # What lies outside may be another request's, and 0 x NaN would pass its NaN on.
                values = jnp.where(in_use, values.astype(jnp.float32), 0).astype(query.dtype)
                scores = dot(query[head], keys.astype(query.dtype), 1) * self.scale
                if self.soft_cap:
                    scores = jnp.tanh(scores / self.soft_cap) * self.soft_cap
                scores = jnp.where(visible, scores, -jnp.inf)
                highest = jnp.maximum(peak[head], scores.max(1, keepdims=True))
                weights = jnp.exp(scores - shift_for(highest))
                decay = jnp.exp(peak[head] - shift_for(highest))
                peak[head] = highest
                total[head] = total[head] * decay + weights.sum(1, keepdims=True)
                mixed[head] = mixed[head] * decay + dot(weights, values)

        start(first)
        peak[...] = jnp.full_like(peak, -jnp.inf)
        total[...], mixed[...] = jnp.zeros_like(total), jnp.zeros_like(mixed)
        lax.fori_loop(first, last + 1, add, None)
        # The tiles that share a block follow each other, so it stays in VMEM between them.
        inside = (rank(width) >= 0) & (rank(width) < count)
        for head in range(heads):
            output[head] = jnp.where(inside, mixed[head] / total[head], output[head])

    def run(self, query: Array, cache: Array, pages: Array, tiles: Array, blocks: Array) -> Any:
        """`query` is [block, head, row, lane], and `blocks` names each tile's."""
        _, heads, height, width = query.shape
        # An empty tile names what the last real one did, so that nothing is moved for it.
        steps = jnp.minimum(jnp.arange(len(tiles)), jnp.maximum((tiles[:, 2] > 0).sum() - 1, 0))
        block = pl.BlockSpec((None, heads, height, width), lambda i, _, at, __: (at[i], 0, 0, 0))
        table = pl.BlockSpec(
            (None, 1, pages.shape[1]), lambda i, _, __, at: (at[i], 0, 0), memory_space=pltpu.SMEM
        )
        return pl.pallas_call(
            lambda *refs: self(*refs),
            out_shape=jax.ShapeDtypeStruct(query.shape, jnp.float32),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=3,
                grid=(len(tiles),),
                in_specs=[table, block, pl.BlockSpec(memory_space=pl.ANY)],
                out_specs=block,
                scratch_shapes=[
                    pltpu.VMEM((2, self.keys, cache.shape[2]), cache.dtype),
                    pltpu.SemaphoreType.DMA((2,)),
                    *(pltpu.VMEM((heads, height, n), jnp.float32) for n in (1, 1, width)),
                ],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=[pltpu.ARBITRARY]),
            name="paged_attention",
        )(tiles.ravel(), blocks[steps], tiles[steps, 0], pages[:, None], query, cache)


def attention(
    rows: float,
    scale: float,
    window: float,
    soft_cap: float,
    is_causal: float,
    query: Array,
    cache: Array,
    pages: Array,
    tiles: Array,
) -> list[Array]:
    tokens, heads, group, features = query.shape
    # A narrow head's query gets zeros where the entry has its value, so no lane has to move.
    apart = features % LANES == 0
    width = features if apart else cache.shape[2] // heads
    kernel = _Kernel(
        int(rows), scale, int(window), soft_cap, bool(is_causal), cache.shape[1], apart * features
    )
    size, first_rows, counts = kernel.rows, tiles[:, 1], tiles[:, 2]
    # Lone queries are picked out first, since each is padded to a block of its own.
    chosen = query[first_rows] if size == 1 else query
    blocks = jnp.arange(len(tiles)) if size == 1 else first_rows // size
    stacked = chosen.reshape(-1, size, heads, group, features).transpose(0, 2, 3, 1, 4)
    stacked = stacked.reshape(-1, heads, group * size, features)
    padding = (0, 0), (0, 0), (0, -group * size % _SUBLANES), (0, width - features)
    mixed = kernel.run(jnp.pad(stacked, padding), cache, pages, tiles, blocks)
    lane = 0 if apart else features
    mixed = mixed[:, :, : group * size, lane : lane + features].astype(query.dtype)
    mixed = mixed.reshape(-1, heads, group, size, features).transpose(0, 3, 1, 2, 4)
    mixed = mixed.reshape(chosen.shape)
    rank = jnp.arange(tokens)[:, None] - first_rows
    inside = (rank >= 0) & (rank < counts)
    if size == 1:
        mixed = mixed[inside.argmax(1)]
    return [jnp.where(inside.any(1)[:, None, None, None], mixed, 0)]
