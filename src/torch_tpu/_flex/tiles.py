"""Cuts attention's scores into tiles, and loops on the device over those that a mask keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.utils import _pytree as pytree

from .._control_flow import ops
from .._control_flow.body import Body
from .kinds import ALL, PART, block_sizes, divide_up, tile_kinds

_LONGEST_TILE = 256


class Tile(NamedTuple):
    # Its place among the tiles of keys, in a vector of one.
    keys: Tensor
    # The batch, head, query and key of its scores, as a vector for each.
    coordinates: list[Tensor]
    is_kept: Tensor


class _Row(NamedTuple):
    """What the mask says of one row of tiles, for one group of the batch."""

    number: Tensor
    # By head and column.
    kinds: Tensor
    # The first `count` of these columns are visited.
    columns: Tensor
    count_kept: Tensor


def for_each_score(function: Callable[..., Any], scored: int, out_dims: Any = 0) -> Any:
    """Maps a function of `scored` numbers and their four coordinates over a tile."""
    for dim in reversed(range(4)):
        in_dims = (*[0] * scored, *(0 if i == dim else None for i in range(4)))
        function = torch.vmap(function, in_dims, out_dims)

    def mapped(*arguments: Tensor) -> Any:
        # Or `table[i]` would read `i` on the host.
        with TransformGetItemToIndex():
            return function(*arguments)

    return mapped


def _tile_length(block: int, length: int) -> int:
    """No tile lies in two blocks."""
    if block >= length:
        return divide_up(length, divide_up(length, _LONGEST_TILE))
    return max(size for size in range(1, _LONGEST_TILE + 1) if block % size == 0)


def _body(function: Callable[..., Any], *example: Any) -> Body:
    structure = pytree.tree_structure(example)
    return Body(
        lambda leaves: pytree.tree_leaves(function(*pytree.tree_unflatten(leaves, structure))), True
    )


def _like(example: Any, leaves: Sequence[Any]) -> Any:
    return pytree.tree_unflatten(leaves, pytree.tree_structure(example))


class Tiling:
    """A tile has all heads. It has the whole batch too, unless each example has its own mask."""

    def __init__(self, query: Tensor, key: Tensor, block_mask: Sequence[Any]) -> None:
        tall, wide = block_sizes(block_mask)
        self._mask_mod, self._device = block_mask[-1], query.device
        batch, self._heads, self._queries, _ = query.shape
        self._keys = key.size(2)
        self._height = _tile_length(tall, self._queries)
        self._width = _tile_length(wide, self._keys)
        self._rows = divide_up(self._queries, self._height)
        self._columns = divide_up(self._keys, self._width)

        kinds = tile_kinds(query, key, block_mask, self._height, self._width)
        self._groups = len(kinds)
        self._key_groups, self._examples = min(self._groups, len(key)), batch // self._groups
        kinds = kinds.transpose(1, 2).flatten(0, 1)
        is_skipped = (kinds.amax(1) == 0).int()
        order = is_skipped.argsort(dim=1, stable=True).int()
        count = (1 - is_skipped).sum(1, dtype=torch.int32)
        self._plan = _Row(self._range(len(kinds)), kinds, order, count)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._device)

    def by_rows(self, x: Tensor) -> Tensor:
        """From [batch, head, position, feature] to [tile, batch, head, position, feature]."""
        return self._split(x, self._groups, self._height)

    def by_columns(self, x: Tensor) -> Tensor:
        return self._split(x, self._key_groups, self._width)

    def from_rows(self, tiles: Tensor) -> Tensor:
        return self._join(tiles, self._groups)[:, :, : self._queries]

    def from_columns(self, tiles: Tensor) -> Tensor:
        return self._join(tiles, self._key_groups)[:, :, : self._keys]

    @staticmethod
    def _split(x: Tensor, groups: int, length: int) -> Tensor:
        x = F.pad(x, (0, 0, 0, -x.size(2) % length))
        x = x.unflatten(2, (-1, length)).unflatten(0, (groups, -1))
        return x.movedim(3, 1).flatten(0, 1).contiguous()

    @staticmethod
    def _join(tiles: Tensor, groups: int) -> Tensor:
        tiles = tiles.unflatten(0, (groups, -1))
        return tiles.movedim(1, 3).flatten(3, 4).flatten(0, 1)

    def fold(
        self,
        visit: Callable[..., Any],
        start_row: Callable[[Any], Any],
        rows: Any,
        totals: Any,
        shared: Any,
        mask_captures: Sequence[Any],
    ) -> tuple[Any, Any]:
        """Runs `sums, totals = visit(tile, sums, totals, row, shared)` for each tile that is kept.

        A row's sums begin as `start_row(row)`. It returns those of all rows, and the totals. These
        are nests of tensors. A loop can reach only its arguments, so all others go in `shared`.
        """
        sums = None

        def is_left(state: Any, others: Any) -> Any:
            return state[0] < others[0].count_kept

        def visit_next(state: Any, others: Any) -> Any:
            (step, *so_far), (plan, row, (common, captures)) = state, others
            return step + 1, visit(self._tile(plan, step, captures), *so_far, row, common)

        def fold_row(totals: Any, plan: _Row, row: Any, constants: Any) -> Any:
            nonlocal sums
            state = (torch.zeros_like(plan.count_kept), start_row(row), totals)
            others = (plan, row, constants)
            test, body = (_body(function, state, others) for function in (is_left, visit_next))
            ended = ops.while_loop(test, body, *map(pytree.tree_leaves, (state, others)))
            _, sums, totals = _like(state, ended)
            return totals, sums

        constants = (shared, tuple(mask_captures))
        leaves = map(pytree.tree_leaves, (totals, (self._plan, rows), constants))
        ended = ops.scan(_body(fold_row, totals, self._plan, rows, constants), *leaves)  # type: ignore[arg-type]
        totals, sums = _like((totals, sums), ended)
        return sums, totals

    def _tile(self, row: _Row, step: Tensor, captures: Sequence[Any]) -> Tile:
        column, group = row.columns.index_select(0, step), row.number // self._rows
        queries = row.number % self._rows * self._height + self._range(self._height)
        keys = column * self._width + self._range(self._width)
        # The user's functions may index with these, so the padding repeats the last position.
        coordinates = [
            group * self._examples + self._range(self._examples),
            self._range(self._heads),
            queries.clamp(max=self._queries - 1),
            keys.clamp(max=self._keys - 1),
        ]
        allowed = for_each_score(lambda *at: self._mask_mod(*at, *captures), 0)(*coordinates)
        kind = row.kinds.index_select(1, column).unsqueeze(2)
        is_kept = (kind == ALL) | ((kind == PART) & allowed)
        if self._queries % self._height or self._keys % self._width:
            is_kept = is_kept & (queries < self._queries).unsqueeze(1) & (keys < self._keys)
        return Tile(group % self._key_groups * self._columns + column, coordinates, is_kept)
