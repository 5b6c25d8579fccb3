"""The paged KV cache, and attention over it for a batch that mixes prefill and decode.

A layer's cache is [page, slot, head x entry], where an entry is a key and then its value. Page 0
belongs to no request, and takes the writes of the padding.

A batch is a flat run of tokens, which the host divides into tiles: (sequence, first row, number of
rows, first position), ended by an empty one. The device visits only those tiles, and only the
pages up to each one's last position, so a step costs what is in use, whatever the shapes are.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from .buckets import TILE_ROWS, target, upload
from .tracing import boundary

Integers = Sequence[int] | npt.NDArray[np.integer]
_LANES = 128


@dataclasses.dataclass(frozen=True)
class CacheShape:
    layers: int
    page_size: int
    heads: int
    features: int
    dtype: torch.dtype

    @property
    def entry_size(self) -> int:
        """Whole lanes for the Pallas kernel, so that its slices are aligned."""
        size = 2 * self.features
        return size + -size % _LANES if target().runs_mosaic else size

    @property
    def token_bytes(self) -> int:
        return self.layers * self.heads * self.entry_size * self.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        # XLA may widen all of a 16-bit cache to write a row of it. Only the kernel needs its dtype.
        as_bits = self.dtype.itemsize == 2 and not target().runs_mosaic
        dims = pages, self.page_size, self.heads * self.entry_size
        caches = []
        for _ in range(self.layers):
            caches.append(
                torch.zeros(dims, dtype=torch.int16 if as_bits else self.dtype, device="tpu")
            )
            torch.accelerator.synchronize()
        return caches


class Chunk(NamedTuple):
    """The next tokens of a sequence, from position `start`. `pages` covers all up to their end."""

    tokens: Integers
    start: int
    pages: Integers


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    # Where each token's key and value go.
    token_pages: Tensor
    token_slots: Tensor
    # By sequence.
    pages: Tensor
    # The tiles of the chunks of one token, and of the others.
    single_tiles: Tensor
    block_tiles: Tensor


def pack(chunks: Sequence[Chunk], size: int, table: tuple[int, int], page_size: int) -> Batch:
    """Pads to `size` tokens, and to a `table` of so many sequences and pages."""
    tokens, positions, token_pages = np.zeros((3, size), np.int64)
    pages = np.zeros(table, np.int32)
    block = min(size, TILE_ROWS)
    singles, blocks = [], []
    row = 0
    for sequence, chunk in enumerate(chunks):
        end = row + len(chunk.tokens)
        used = (chunk.start + len(chunk.tokens) - 1) // page_size + 1
        pages[sequence, :used] = chunk.pages[:used]
        tokens[row:end] = chunk.tokens
        positions[row:end] = np.arange(chunk.start, chunk.start + end - row)
        token_pages[row:end] = pages[sequence, positions[row:end] // page_size]
        if end == row + 1:
            singles.append((sequence, row, 1, chunk.start))
        else:
            for edge in range(row - row % block, end, block):
                first = max(edge, row)
                count = min(edge + block, end) - first
                blocks.append((sequence, first, count, chunk.start + first - row))
        row = end
    return Batch(
        tokens=upload(tokens),
        positions=upload(positions),
        token_pages=upload(token_pages),
        token_slots=upload(positions % page_size),
        pages=upload(pages),
        single_tiles=upload(_tiles(singles, table[0])),
        block_tiles=upload(_tiles(blocks, table[0] + size // block)),
    )


def _tiles(tiles: list[tuple[int, int, int, int]], most: int) -> npt.NDArray[np.int32]:
    table = np.zeros((most, 4), np.int32)
    if tiles:
        table[: len(tiles)] = tiles
    return table


class Attention(NamedTuple):
    """What a model's attention layers call during one forward."""

    batch: Batch
    caches: Sequence[Tensor]

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int = 0,
        soft_cap: float = 0.0,
    ) -> Tensor:
        """On [token, head, feature]. A query sees `window` keys, its own included, or all if 0."""
        boundary()
        batch, cache = self.batch, self.caches[layer]
        count, heads, features = key.shape
        entries = torch.cat([key, value], 2).to(query.dtype)
        entries = F.pad(entries, (0, cache.shape[2] // heads - 2 * features)).view(count, -1)
        cache.index_put_((batch.token_pages, batch.token_slots), entries.view(cache.dtype))
        grouped = query.reshape(count, heads, -1, features)

        def attend(tiles: Tensor, rows: int) -> Tensor:
            mixed: Tensor = torch.ops.systole.paged_attention(
                grouped, cache, batch.pages, tiles, rows, scale, window, soft_cap
            )
            return mixed.view(query.shape)

        # Single tokens and longer chunks attend apart. Each call gives zeros in the others' rows.
        mixed = attend(batch.single_tiles, 1)
        return mixed + attend(batch.block_tiles, min(count, TILE_ROWS)) if count > 1 else mixed
