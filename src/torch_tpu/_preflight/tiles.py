"""How well shapes suit a TPU, which keeps arrays in tiles and multiplies them in squares."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

from .trace import Call

LANES, SUBLANES = 128, 8
_LEAST_BYTES, _LEAST_FLOPS = 256 << 10, 1e7
_WORST_FILL = 0.7


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def shape_of(type: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", type.partition("[")[2])]


def _item_bytes(type: str) -> int:
    bits = int(re.findall(r"\d+", type)[0]) * (2 if type.startswith("complex") else 1)
    return max(bits // 8, 1)


def bytes_of(type: str) -> int:
    return _item_bytes(type) * math.prod(shape_of(type))


def _padded_elements(shape: list[int]) -> int:
    """If XLA lays the array out in the best way, so it takes no less."""

    def with_innermost(minor: int, major: int) -> int:
        rows = min(SUBLANES, 1 << (major - 1).bit_length())
        others = math.prod(shape) // (minor * major)
        return others * _round_up(minor, LANES) * _round_up(major, rows)

    if 0 in shape:
        return 0
    pairs = itertools.permutations(shape, 2)
    return min(itertools.starmap(with_innermost, pairs), default=_round_up(math.prod(shape), LANES))


def padded_bytes_of(type: str) -> int:
    return _item_bytes(type) * _padded_elements(shape_of(type))


def fill(shape: list[int]) -> float:
    """The part of its tiles that an array fills."""
    return math.prod(shape) / _padded_elements(shape)


def mean_passes(calls: Iterable[Call]) -> float:
    """What a program's FLOPs cost, in FLOPs of bfloat16. libtpu's count ignores precision."""
    products = [product for call in calls for product in call.products]
    total = sum(product.flops for product in products)
    return sum(product.flops * product.passes for product in products) / total if total else 1


def wasteful(calls: Iterable[Call], matrix_unit: int) -> list[dict[str, Any]]:
    """Arrays and then products that are mostly padding, the costliest of each first."""
    arrays: dict[str, tuple[float, float, Call]] = {}
    products: dict[str, tuple[float, float, Call]] = {}
    for call in calls:
        # XLA seldom stores a view.
        for type in call.results if call.op != "view" else ():
            if bytes_of(type) and (part := fill(shape_of(type))) < _WORST_FILL:
                arrays.setdefault(type, (bytes_of(type) / part / _LEAST_BYTES, part, call))
        for product in (product for product in call.products if product.is_dot):
            rows, depth, columns = product.rows, product.depth, product.columns
            down, *across = (n / _round_up(n, matrix_unit) for n in (depth, rows, columns))
            if (part := down * max(across)) < _WORST_FILL:
                name = f"[{rows}, {depth}] @ [{depth}, {columns}]"
                products.setdefault(name, (product.flops / part / _LEAST_FLOPS, part, call))
    units = (arrays, f"{SUBLANES}x{LANES} tiles"), (products, f"{matrix_unit}-wide matrix unit")
    return [
        {"shape": shape, "unit": unit, "fill": part, "op": call.op, "line": call.line}
        for found, unit in units
        for shape, (cost, part, call) in sorted(found.items(), key=lambda item: -item[1][0])[:5]
        if cost >= 1
    ]
