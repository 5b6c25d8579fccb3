"""Lays a logical mesh over a grid of chips."""

import itertools
import math
from collections.abc import Sequence

import torch


def arrange_slices(
    places: Sequence[tuple[int, Sequence[int]]], shape: Sequence[int], across: Sequence[int] | None
) -> torch.Tensor:
    """Each slice's ranks in `shape`, and the slices in `across`. The mesh has their product."""
    numbers = sorted({number for number, _ in places})
    across = across or [1] * len(shape)
    if len(across) != len(shape) or math.prod(across) != len(numbers) or min(across, default=1) < 1:
        raise ValueError(
            f"dcn_mesh_shape={tuple(across)} must have a number for each dimension of the mesh "
            f"{tuple(shape)}, and their product must be the job's number of slices, {len(numbers)}."
        )
    meshes = []
    for number in numbers:
        ranks = [rank for rank, (own, _) in enumerate(places) if own == number]
        meshes.append(torch.tensor(ranks)[arrange([places[rank][1] for rank in ranks], shape)])
    dims = len(shape)
    blocks = torch.stack(meshes).reshape(*across, *shape)
    blocks = blocks.permute([dim + part for dim in range(dims) for part in (0, dims)])
    return blocks.reshape([a * b for a, b in zip(across, shape, strict=True)])


def arrange(coordinates: Sequence[Sequence[int]], shape: Sequence[int]) -> torch.Tensor:
    """Ranks in `shape`, given each one's place. Later dimensions get the more compact blocks."""
    if math.prod(shape) != len(coordinates) or min(shape, default=0) < 1:
        raise ValueError(
            f"A mesh of shape {tuple(shape)} does not fit a world of {len(coordinates)} ranks."
        )
    grid = _grid_of_ranks(coordinates)
    # Each side of the grid is divided into a factor for each dimension of the mesh.
    remaining = list(grid.shape)
    blocks: list[tuple[int, ...]] = []
    for size in reversed(shape):
        blocks.insert(0, _block(remaining, size))
        remaining = [side // factor for side, factor in zip(remaining, blocks[0], strict=True)]
    axes, dims = grid.dim(), len(shape)
    factored = grid.reshape([block[axis] for axis in range(axes) for block in blocks])
    mesh = factored.permute([axis * dims + dim for dim in range(dims) for axis in range(axes)])
    mesh = mesh.reshape(tuple(shape))
    for dim, block in enumerate(blocks):
        mesh = mesh.index_select(dim, torch.tensor(_snake(block)))
    return mesh


def _grid_of_ranks(coordinates: Sequence[Sequence[int]]) -> torch.Tensor:
    ranks = sorted(range(len(coordinates)), key=lambda rank: list(coordinates[rank]))
    sides = [len(set(axis)) for axis in zip(*coordinates, strict=True)]
    if not sides or math.prod(sides) != len(ranks):
        return torch.tensor(ranks)
    return torch.tensor(ranks).reshape(sides)


def _block(sides: Sequence[int], size: int) -> tuple[int, ...]:
    """Whole sides if some make `size`, since those close into rings, and else the most compact."""
    divisors = [[n for n in range(1, side + 1) if side % n == 0] for side in sides]
    blocks = (block for block in itertools.product(*divisors) if math.prod(block) == size)

    def cost(block: tuple[int, ...]) -> tuple[bool, int]:
        splits = any(1 < factor < side for factor, side in zip(block, sides, strict=True))
        return splits, sum(block)

    return min(blocks, key=cost)


def _snake(block: Sequence[int]) -> list[int]:
    """The row-major positions of a block, in an order in which each is beside the next."""
    path = [0]
    for side in reversed(block):
        path = [i * len(path) + p for i in range(side) for p in (path[::-1] if i % 2 else path)]
    return path
