"""Calls common ops one by one, forward and backward, for `make kernels` to bundle."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPES = ["1024x1024", "4096x4096", "8x1024x768", "4x2048x4096"]
DTYPES = ["bfloat16", "float32"]


def operations(x: Tensor) -> list[Callable[[], Tensor]]:
    width = x.shape[-1]
    y, weight, row = (x.new_empty(shape) for shape in (x.shape, (width, width), (width,)))
    for tensor in (x, y, weight, row):
        tensor.normal_().requires_grad_()
    other_dtype = torch.float32 if x.dtype == torch.bfloat16 else torch.bfloat16
    return [
        lambda: x + y,
        lambda: x - y,
        lambda: x * y,
        lambda: x / y,
        lambda: x * 0.3,
        lambda: x.to(other_dtype),
        lambda: x.exp(),
        lambda: x.tanh(),
        lambda: x.sigmoid(),
        lambda: x.relu(),
        lambda: F.gelu(x),
        lambda: F.silu(x),
        lambda: x.sum(),
        lambda: x.mean(),
        lambda: x.softmax(-1),
        lambda: x.log_softmax(-1),
        lambda: F.layer_norm(x, (width,), row, row),
        lambda: F.rms_norm(x, (width,), row),
        lambda: F.linear(x, weight),
        lambda: F.linear(x, weight, row),
        lambda: x @ weight,
    ]


def shape(text: str) -> list[int]:
    return [int(size) for size in text.split("x")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=shape, default=list(map(shape, SHAPES)))
    parser.add_argument("--dtypes", nargs="+", choices=[*DTYPES, "float16"], default=DTYPES)
    options = parser.parse_args()
    with torch.get_device_module("tpu").set_eager_mode("strict"):
        for sizes, dtype in itertools.product(options.shapes, options.dtypes):
            x = torch.empty(sizes, dtype=getattr(torch, dtype), device="tpu")
            for operation in operations(x):
                result = operation()
                result.backward(torch.ones_like(result))


if __name__ == "__main__":
    main()
