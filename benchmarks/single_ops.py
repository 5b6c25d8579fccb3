"""Single ops over shapes, with their operands already on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

from .parts import Row, checked_error
from .speed import race, speed_part
from .steps import keep_freed_memory, to_channels_last
from .timing import tpu


class Op(NamedTuple):
    function: Callable[..., Tensor]
    # Takes the numbers of one shape.
    operands: Callable[..., tuple[Tensor, ...]]
    shapes: str
    # For a result that is random or not unique: something of it that is neither.
    compared: Callable[[Tensor], Tensor] = torch.clone


def _one(*shape: int) -> tuple[Tensor, ...]:
    return (randn(shape),)


def _two(*shape: int) -> tuple[Tensor, ...]:
    return randn(shape), randn(shape)


def _linear(rows: int, before: int, after: int) -> tuple[Tensor, ...]:
    return randn(rows, before), randn(after, before)


def _bytes(rows: int, before: int, after: int) -> tuple[Tensor, ...]:
    return randint(-9, 9, (rows, before)).char(), randint(-9, 9, (before, after)).char()


def _images(batch: int, channels: int, *sides: int) -> tuple[Tensor, ...]:
    return randn(batch, channels, *sides), randn(channels, channels, *[3] * len(sides))


def _depthwise(batch: int, channels: int, side: int, kernel: int) -> tuple[Tensor, ...]:
    return randn(batch, channels, side, side), randn(channels, 1, kernel, kernel)


def _table(rows: int, width: int, chosen: int) -> tuple[Tensor, ...]:
    return randn(rows, width), randint(rows, (chosen,)), randn(chosen, width)


def _bfloat16(operands: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *shape: tuple(
        x.bfloat16() if x.is_floating_point() else x for x in operands(*shape)
    )


def _positive_definite(size: int) -> tuple[Tensor, ...]:
    x = randn(size, size)
    return (x @ x.T / size + torch.eye(size),)


def _add_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return table.index_add_(0, rows, values)


_MATRICES, _FEATURE_MAPS = "4096x1024 32x50000", "8x64x112x112 32x512x14x14"
OPS = {
    "linear": Op(F.linear, _linear, "1x4096x4096 8x4096x4096 512x1024x1024"),
    "linear_bf16": Op(F.linear, _bfloat16(_linear), "8x4096x4096 512x1024x1024"),
    "int_mm": Op(torch._int_mm, _bytes, "32x2048x2048 256x1024x1024"),
    "bmm": Op(lambda a, b: a @ b.mT, _two, "96x128x64 8x1024x64"),
    "attention": Op(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        _two,
        "8x12x128x64 1x8x2048x64",
    ),
    "conv1d": Op(F.conv1d, _images, "8x256x1000"),
    "conv2d": Op(F.conv2d, _images, "8x64x56x56 8x512x7x7"),
    "conv3d": Op(F.conv3d, _images, "1x32x32x32x32 2x128x8x8x8"),
    "conv_transpose2d": Op(lambda x, w: F.conv_transpose2d(x, w, stride=2), _images, "4x64x32x32"),
    "depthwise": Op(
        lambda x, w: F.conv2d(x, w, padding="same", groups=len(w)),
        _depthwise,
        "8x144x56x3 8x96x56x7",
    ),
    "max_pool2d": Op(lambda x: F.max_pool2d(x, 3, 2, 1), _one, _FEATURE_MAPS),
    "interpolate": Op(
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), _one, "8x64x56x56"
    ),
    "batch_norm": Op(lambda x: F.batch_norm(x, None, None, training=True), _one, _FEATURE_MAPS),
    "layer_norm": Op(lambda x: F.layer_norm(x, x.shape[1:]), _one, _MATRICES),
    "softmax": Op(lambda x: x.softmax(1), _one, _MATRICES),
    "gelu": Op(F.gelu, _one, "4096x1024"),
    "add": Op(torch.add, _two, "256x256 4096x4096"),
    "cat": Op(lambda a, b: torch.cat([a, b], 1), _two, "4096x1024"),
    "transpose": Op(lambda x: x.T.contiguous(), _one, _MATRICES),
    "sum_rows": Op(lambda x: x.sum(1), _one, _MATRICES),
    "sum_columns": Op(lambda x: x.sum(0), _one, _MATRICES),
    "argmax": Op(lambda x: x.argmax(1), _one, _MATRICES),
    "cumsum": Op(lambda x: x.cumsum(1), _one, _MATRICES),
    "sort": Op(lambda x: x.sort().values, _one, "1024x1024 1000000"),
    "topk": Op(lambda x: x.topk(50).values, _one, _MATRICES),
    "median": Op(lambda x: x.median(-1).values, _one, "1024x1024 1000000"),
    "embedding": Op(lambda table, rows, _: F.embedding(rows, table), _table, "50000x768x4096"),
    "index_add": Op(_add_rows, _table, "50000x768x4096 10000x64x100000"),
    "index_add_bf16": Op(_add_rows, _bfloat16(_table), "200000x256x1024"),
    "masked_select": Op(lambda x: x[x > 0], _one, "1024x1024"),
    "rfft": Op(lambda x: torch.view_as_real(torch.fft.rfft(x)), _one, "4096x512"),
    "dropout": Op(F.dropout, _one, "4096x1024", lambda x: x.square().mean().round(decimals=1)),
    "randperm": Op(
        lambda x: torch.randperm(len(x), device=x.device), _one, "1000000", lambda x: x.sort()[0]
    ),
}
FACTORISATIONS = {
    "cholesky": Op(torch.linalg.cholesky, _positive_definite, "128 1024"),
    "qr": Op(lambda x: torch.linalg.qr(x).R, _positive_definite, "128 512", torch.abs),
    "eigh": Op(lambda x: torch.linalg.eigh(x).eigenvalues, _positive_definite, "64 256"),
    "svd": Op(lambda x: torch.linalg.svd(x).S, _positive_definite, "64 256"),
}


def _rows(ops: dict[str, Op]) -> Iterator[str]:
    return (f"{name}/{shape}" for name, op in ops.items() for shape in op.shapes.split())


def _prepared(row: str) -> tuple[Op, tuple[Tensor, ...]]:
    name, shape = row.split("/")
    op = (OPS | FACTORISATIONS)[name]
    torch.manual_seed(0)
    return op, op.operands(*map(int, shape.split("x")))


def _measure(row: str, rounds: int) -> Row:
    keep_freed_memory()
    op, operands = _prepared(row)
    on_device = [x.to("tpu") for x in operands]

    def ours() -> Tensor:
        result = op.function(*on_device)
        tpu.synchronize()
        return result

    def theirs(*values: Tensor) -> Any:
        return lambda: op.function(*values)

    got, want = op.compared(ours().cpu()), op.compared(op.function(*operands))
    error = checked_error([got], [want], 1e-2 if got.dtype == torch.bfloat16 else 1e-3)
    rivals = {"contiguous": theirs(*operands)}
    if operands[0].ndim >= 4:
        rivals["channels last"] = theirs(*map(to_channels_last, operands))
    return race(ours, rivals, rounds, turn_seconds=0.05) | {"error": error}


_QUICK = ("linear/8x4096x4096", "depthwise/8x96x56x7", "softmax/32x50000", "sort/1024x1024")
SINGLE_OPS = speed_part(tuple(_rows(OPS)), _QUICK, (0.7, 0.25), _measure)
MATRIX_FACTORISATIONS = speed_part(tuple(_rows(FACTORISATIONS)), (), (), _measure)
