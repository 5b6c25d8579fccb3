"""What the device is told of one pass through the model, in one array of integers.

A batch is a flat run of tokens, which the host divides into tiles: (sequence, first row, number of
rows, first position), ended by an empty one. The device visits only those tiles, and only the
pages up to each one's last position, so a step costs what is in use, whatever the shapes are.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from .buckets import TILE_ROWS

Integers = Sequence[int] | npt.NDArray[np.integer]
NO_ADAPTER = -1


class Image(NamedTuple):
    """The embeddings that take the place of a sequence's tokens from `position` on."""

    position: int
    embeddings: Tensor


class Chunk(NamedTuple):
    """The next tokens of a sequence, from position `start`.

    The token `~row` stands for the one that was last sampled for that row, which the host may not
    have seen yet. `pages` covers all up to the chunk's end, and may have a row for each group of
    layers.
    """

    tokens: Integers
    start: int
    pages: Integers | Sequence[Integers]
    # Its slot among the adapters on the device.
    adapter: int = NO_ADAPTER
    images: Sequence[Image] = ()
    # For models that tell the two texts of a pair apart: the position at which the second starts.
    second_text: int | None = None


class Batch(NamedTuple):
    """On the host its fields are arrays, and on the device tensors."""

    # By token.
    tokens: Any
    positions: Any
    token_types: Any
    adapters: Any
    is_image: Any
    # The row of the pass's result to which its hidden state is added.
    rows: Any
    # By group of layers: the page for each token's key and value, and each sequence's pages.
    token_pages: Any
    pages: Any
    # The tiles of the chunks of one token, and of the others.
    single_tiles: Any
    block_tiles: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes to which a batch is padded."""

    tokens: int
    sequences: int
    pages: int
    page_size: int
    groups: int = 1
    # If not, a token sees all of its chunk, which is a whole sequence.
    is_causal: bool = True

    @property
    def block(self) -> int:
        return min(self.tokens, TILE_ROWS)

    @functools.cached_property
    def _fields(self) -> list[tuple[slice, tuple[int, ...]]]:
        shapes = [
            *[(self.tokens,)] * 6,
            (self.groups, self.tokens),
            (self.groups, self.sequences, self.pages),
            (self.sequences, 4),
            (self.sequences + self.tokens // self.block, 4),
        ]
        edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return list(zip(itertools.starmap(slice, edges), shapes, strict=True))

    def fields_of(self, packed: Any) -> Batch:
        return Batch(*(packed[place].reshape(shape) for place, shape in self._fields))

    def pack(self, chunks: Sequence[Chunk]) -> npt.NDArray[np.int32]:
        """All but `Batch.rows` and `Batch.is_image`, which stay 0."""
        packed = np.zeros(self._fields[-1][0].stop, np.int32)
        batch, row = self.fields_of(packed), 0
        singles: list[tuple[int, ...]] = []
        blocks: list[tuple[int, ...]] = []
        sequences = np.zeros(self.tokens, np.int32)
        for sequence, chunk in enumerate(chunks):
            count = len(chunk.tokens)
            rows, used = slice(row, row + count), (chunk.start + count - 1) // self.page_size + 1
            pages = np.array(chunk.pages, ndmin=2, copy=None)
            batch.pages[:, sequence, :used] = pages[:, :used]
            batch.tokens[rows], batch.adapters[rows] = chunk.tokens, chunk.adapter
            batch.positions[rows] = np.arange(chunk.start, chunk.start + count)
            sequences[rows] = sequence
            if chunk.second_text is not None:
                batch.token_types[rows] = batch.positions[rows] >= chunk.second_text
            if count == 1:
                singles.append((sequence, row, 1, chunk.start))
            else:
                blocks += self._tiles(sequence, rows, chunk.start)
            row += count
        places = batch.positions[:row] // self.page_size
        batch.token_pages[:, :row] = batch.pages[:, sequences[:row], places]
        for table, tiles in ((batch.single_tiles, singles), (batch.block_tiles, blocks)):
            table[: len(tiles)] = np.reshape(tiles, (-1, 4))
        return packed

    def _tiles(self, sequence: int, rows: slice, start: int) -> Iterator[tuple[int, int, int, int]]:
        """Where attention is two-way, each tile is said to be the sequence's last."""
        for edge in range(rows.start - rows.start % self.block, rows.stop, self.block):
            first = max(edge, rows.start)
            count = min(edge + self.block, rows.stop) - first
            before = first if self.is_causal else rows.stop - count
            yield sequence, first, count, start + before - rows.start


def divided(chunks: Sequence[Chunk], most: int, splits: bool) -> Iterator[list[Chunk]]:
    """In order, since a chunk may attend to pages that an earlier one of the same step fills."""
    part, room = list[Chunk](), most
    for chunk in chunks:
        while len(chunk.tokens) > room:
            if splits and room:
                part.append(chunk._replace(tokens=chunk.tokens[:room]))
                chunk = chunk._replace(tokens=chunk.tokens[room:], start=chunk.start + room)
            elif not part:
                raise ValueError(f"A sequence has {len(chunk.tokens)} tokens, and only {most} fit.")
            yield part
            part, room = [], most
        part.append(chunk)
        room -= len(chunk.tokens)
    yield part
