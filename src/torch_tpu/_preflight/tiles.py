"""How well shapes suit a TPU, which keeps arrays in tiles and multiplies them in squares."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .schema import WastefulShape
from .trace import Call

LANES, SUBLANES = 128, 8
_LEAST_BYTES, _LEAST_FLOPS = 256 << 10, 1e7
_WORST_FILL = 0.7
_PRODUCT = re.compile(
    r'"stablehlo\.(dot_general|convolution)"(.*) : '
    r"\(tensor<(.*?)>, tensor<(.*?)>\) -> \(tensor<(.*)>"
)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def shape_of(type: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", type.partition("[")[2])]


def bytes_of(type: str) -> int:
    bits = int(re.findall(r"\d+", type)[0]) * (2 if type.startswith("complex") else 1)
    return max(bits // 8, 1) * math.prod(shape_of(type))


def fill(shape: list[int]) -> float:
    """The part of its tiles that an array fills, if XLA lays it out in the best way."""

    def of_pair(minor: int, major: int) -> float:
        rows = min(SUBLANES, 1 << (major - 1).bit_length())
        return minor / _round_up(minor, LANES) * major / _round_up(major, rows)

    return max(itertools.starmap(of_pair, itertools.permutations(shape, 2)), default=1)


class _Product(NamedTuple):
    attributes: str
    dtype: str
    left: list[int]
    right: list[int]
    result: list[int]

    def left_size(self, role: str) -> int:
        listed = re.search(rf"lhs_{role}_dimensions = \[(.*?)\]", self.attributes)
        return math.prod(self.left[int(d)] for d in re.findall(r"\d+", listed[1] if listed else ""))

    @property
    def flops(self) -> int:
        # A convolution's kernel has its output features last.
        dot = "lhs_contracting" in self.attributes
        depth = self.left_size("contracting") if dot else math.prod(self.right[:-1])
        return 2 * depth * math.prod(self.result)

    @property
    def passes(self) -> int:
        """How many products of bfloat16 it takes."""
        if self.dtype == "bf16" or not self.dtype.startswith("f"):
            return 1
        return 6 if "HIGHEST" in self.attributes else 3 if "HIGH" in self.attributes else 1


def _products(text: str) -> Iterator[_Product]:
    for _, attributes, *types in _PRODUCT.findall(text):
        shapes = ([int(size) for size in re.findall(r"(\d+)x", type)] for type in types)
        yield _Product(attributes, re.sub(r"^(\d+x)*", "", types[0]), *shapes)


def mean_passes(text: str) -> float:
    """What a program's FLOPs cost, in FLOPs of bfloat16. libtpu's count ignores precision."""
    products = list(_products(text))
    total = sum(product.flops for product in products)
    return sum(product.flops * product.passes for product in products) / total if total else 1


def wasteful(calls: Iterable[Call], matrix_unit: int) -> list[WastefulShape]:
    """Arrays and then products that are mostly padding, the costliest of each first."""
    arrays: dict[str, tuple[float, float, Call]] = {}
    products: dict[str, tuple[float, float, Call]] = {}
    for call in calls:
        # XLA seldom stores a view.
        for type in call.results if call.op != "view" else ():
            if bytes_of(type) and (part := fill(shape_of(type))) < _WORST_FILL:
                arrays.setdefault(type, (bytes_of(type) / part / _LEAST_BYTES, part, call))
        for product in _products(call.text):
            if "lhs_contracting" not in product.attributes:
                continue
            depth, batch = product.left_size("contracting"), product.left_size("batching")
            rows = math.prod(product.left) // (depth * batch)
            columns = math.prod(product.right) // (depth * batch)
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
