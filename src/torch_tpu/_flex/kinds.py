"""How much of each tile of scores a `BlockMask` keeps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Zero is nothing. For a part, the mask's function decides.
PART, ALL = 1, 2


def divide_up(total: int, size: int) -> int:
    return -(-total // size)


def block_sizes(block_mask: Sequence[Any]) -> tuple[int, int]:
    """A mask's tuple grows in the middle from one torch to the next."""
    return block_mask[-3], block_mask[-2]


def _listed_blocks(counts: Tensor, columns: Tensor, width: int) -> Tensor:
    is_listed = torch.arange(columns.size(-1), device=counts.device) < counts.unsqueeze(-1)
    marks = counts.new_zeros(*counts.shape, width, dtype=torch.int32)
    return marks.scatter_add(-1, columns.where(is_listed, 0).long(), is_listed.int()) > 0


def tile_kinds(
    query: Tensor, key: Tensor, block_mask: Sequence[Any], height: int, width: int
) -> Tensor:
    """As [batch or 1, head or 1, row, column], for tiles of which none lies in two blocks."""
    counts, columns, full_counts, full_columns = block_mask[2:6]
    tall, wide = block_sizes(block_mask)
    blocks = divide_up(key.size(2), wide)
    kinds = _listed_blocks(counts, columns, blocks) * PART
    if full_counts is not None:
        kinds = torch.where(_listed_blocks(full_counts, full_columns, blocks), ALL, kinds)
    # As on CUDA, a mask with another batch or other heads repeats.
    for dim in (0, 1):
        if kinds.size(dim) > 1:
            places = torch.arange(query.size(dim), device=kinds.device)
            kinds = kinds.index_select(dim, places % kinds.size(dim))
    for dim, length, tile, block in (
        (2, query.size(2), height, tall),
        (3, key.size(2), width, wide),
    ):
        starts = torch.arange(0, length, tile, dtype=torch.int32, device=kinds.device)
        kinds = kinds.index_select(dim, starts // block)
    return kinds.int()
