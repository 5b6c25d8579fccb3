"""The kernels of FlexAttention's two operators. Their statistics are in base 2."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import kernel
from .tiles import Tile, Tiling, for_each_score

_LN_2 = math.log(2)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of [batch, key head, row, column], with 16-bit floats summed into float32."""
    a, b = a.to(b.dtype), b.expand(len(a), -1, -1, -1)
    options: dict[str, Any] = {} if _wide(b) == b.dtype else {"out_dtype": _wide(b)}
    products = torch.bmm(a.flatten(0, 1), b.flatten(0, 1), **options)
    return products.view(*a.shape[:3], -1)


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """The heads that share a key head become one, so that keys are never repeated."""
    return x.reshape(len(x), keys.size(1), -1, x.size(3))


def _mix(x: Tensor, keys: Tensor) -> Tensor:
    return _product(_grouped(x, keys), keys).view(*x.shape[:3], -1)


def _collect(weights: Tensor, x: Tensor, keys: Tensor) -> Tensor:
    """For each key, the weighted sum of `x` over the queries. As a tile, to be added."""
    total = _product(_grouped(weights, keys).mT, _grouped(x, keys))
    return total.sum_to_size(keys.shape).unsqueeze(0)


def _scores(
    tile: Tile, raw: Tensor, score_mod: Callable[..., Tensor], captures: Sequence[Any]
) -> Tensor:
    changed = for_each_score(lambda *at: score_mod(*at, *captures), 1)(raw, *tile.coordinates)
    return torch.where(tile.is_kept, changed.to(raw.dtype), -math.inf)


def _finite(peak: Tensor) -> Tensor:
    """A query that may attend to nothing gets weights of zero."""
    return peak.where(peak != -math.inf, 0)


def _laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    order = [*sorted(range(3), key=model.stride, reverse=True), 3]
    copy = torch.empty_permuted(x.shape, order, dtype=model.dtype, device=x.device)
    return copy.copy_(x)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and highest score."""
    if len(key) not in (1, len(query)):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={len(query)} and Bkv={len(key)}")

    def start(queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total = queries.new_zeros(*queries.shape[:3], 1, dtype=_wide(query))
        return total - math.inf, total, total.new_zeros(*queries.shape[:3], value.size(3))

    def visit(tile: Tile, sums: Any, totals: Any, queries: Tensor, shared: Any) -> Any:
        """The sums are rescaled whenever a higher score comes."""
        (earlier, total, mixed), (*tiles, captures) = sums, shared
        keys, values = (x.index_select(0, tile.keys)[0].to(query.dtype) for x in tiles)
        scores = _scores(tile, _mix(queries, keys.mT) * scale, score_mod, captures)
        peak = earlier.maximum(scores.amax(3, keepdim=True))
        weights, decay = (scores - _finite(peak)).exp(), (earlier - _finite(peak)).exp()
        total = total * decay + weights.sum(3, keepdim=True)
        return (peak, total, mixed * decay + _mix(weights, values)), totals

    call = (query, key, value), score_mod, block_mask, scale, score_captures, mask_captures
    if query.numel() == 0 or key.numel() == 0:
        peak, total, mixed = start(query)
    elif results := kernel.run("forward", [], *call):
        return _laid_out_like(query, results[0]), results[1] / _LN_2, results[2] / _LN_2
    else:
        tiling = Tiling(query, key, block_mask)
        shared = tiling.by_columns(key), tiling.by_columns(value), tuple(score_captures)
        sums, _ = tiling.fold(visit, start, tiling.by_rows(query), (), shared, mask_captures)
        peak, total, mixed = map(tiling.from_rows, sums)
    output = _laid_out_like(query, mixed / total.where(total != 0, 1))
    return output, (peak + total.log()).squeeze(3) / _LN_2, peak.squeeze(3) / _LN_2


def _has_learned_captures(joint: Any) -> bool:
    """Its results are the gradients of the score, its four coordinates, and the captures."""
    return any(x is not None for x in tree_leaves(joint.graph.output_node().args)[5:])


def _through_score_mod(
    joint: Callable[..., Any], tile: Tile, raw: Tensor, slopes: Tensor, captures: Sequence[Any]
) -> tuple[Tensor, dict[int, Tensor]]:
    """The gradients of the raw scores, and of the captured tensors that need one, by position."""

    def gradients(score: Tensor, slope: Tensor, *at: Tensor) -> Any:
        by_score, _, _, _, _, *others = joint(score, *at, slope, *captures)
        given = {i: x for i, x in enumerate(others) if isinstance(x, Tensor)}
        # PyTorch has already summed those of the tensors that are indexed.
        tables = {i: x for i, x in given.items() if x.dim() > 0}
        numbers = {i: x for i, x in given.items() if x.dim() == 0}
        return torch.zeros_like(score) if by_score is None else by_score, numbers, tables

    mapped = for_each_score(gradients, 2, out_dims=(0, 0, None))
    by_score, numbers, tables = mapped(raw, slopes, *tile.coordinates)
    sums = {i: x.where(tile.is_kept, 0).sum(dtype=raw.dtype) for i, x in numbers.items()}
    return by_score.where(tile.is_kept, 0), tables | sums


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    by_output: Tensor | None,
    by_log_total: Tensor | None,
    score_mod: Callable[..., Tensor],
    joint: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """The gradients of the query, the key, the value and what `score_mod` captures."""
    wide = _wide(query)
    by_captures = {
        i: x.new_zeros(x.shape, dtype=_wide(x), device=query.device)
        for i, x in enumerate(score_captures)
        if isinstance(x, Tensor) and x.is_floating_point()
    }

    def start(row: Any) -> Tensor:
        return torch.zeros_like(row[0], dtype=wide)

    def visit(tile: Tile, by_queries: Tensor, totals: Any, row: Any, shared: Any) -> Any:
        (queries, by_outputs, shift, mean_slope), (*tiles, captures) = row, shared
        keys, values = (x.index_select(0, tile.keys)[0].to(query.dtype) for x in tiles)
        raw = _mix(queries, keys.mT) * scale
        weights = (_scores(tile, raw, score_mod, captures) - shift).exp()
        slopes = weights * (_mix(by_outputs, values.mT) - mean_slope)
        slopes, parts = _through_score_mod(joint, tile, raw, slopes, captures)
        return by_queries + _mix(slopes, keys), (
            totals[0].index_add(0, tile.keys, _collect(slopes, queries, keys)),
            totals[1].index_add(0, tile.keys, _collect(weights, by_outputs, values)),
            {i: x + parts[i] if i in parts else x for i, x in totals[2].items()},
        )

    by_output = torch.zeros_like(output) if by_output is None else by_output
    mean_slope = (by_output.to(wide) * output).sum(3, keepdim=True)
    if by_log_total is not None:
        mean_slope = mean_slope - by_log_total.unsqueeze(3) / _LN_2
    shift = _finite(log_total.unsqueeze(3) * _LN_2)
    call = (query, key, value), score_mod, block_mask, scale, score_captures, mask_captures
    if query.numel() == 0 or key.numel() == 0:
        by_query, by_key, by_value = map(torch.zeros_like, (query, key, value))
    elif not _has_learned_captures(joint) and (
        results := kernel.run("backward", [by_output, shift[..., 0], mean_slope[..., 0]], *call)
    ):
        by_query, by_key, by_value = results
    else:
        tiling = Tiling(query, key, block_mask)
        rows = [tiling.by_rows(x) for x in (query, by_output, shift, mean_slope)]
        tiles = tiling.by_columns(key), tiling.by_columns(value)
        totals = *(torch.zeros_like(x, dtype=wide) for x in tiles), by_captures
        shared = *tiles, tuple(score_captures)
        by_rows, totals = tiling.fold(visit, start, rows, totals, shared, mask_captures)
        by_query, by_key = tiling.from_rows(by_rows) * scale, tiling.from_columns(totals[0]) * scale
        by_value, by_captures = tiling.from_columns(totals[1]), totals[2]
    return (
        _laid_out_like(query, by_query),
        _laid_out_like(key, by_key),
        _laid_out_like(value, by_value),
        tuple(
            by_captures[i].to(x) if i in by_captures else None for i, x in enumerate(score_captures)
        ),
    )
