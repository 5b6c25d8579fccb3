"""Rules for tracing an op, where that of PyTorch applies the limits of CUDA to every device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_impls import register_op_impl

from .strides import trace_with_our_strides


def register() -> None:
    trace_with_our_strides()
    register_op_impl(lambda op: op is torch.ops.aten._grouped_mm.default)(_grouped_mm)


def _grouped_mm(
    mode: Any,
    _op: object,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """PyTorch's rule wants bfloat16 and aligned rows. The lowering checks the operands later."""
    ranks = (a.dim(), b.dim())
    if a.device.type != "tpu" or not set(ranks) <= {2, 3} or (offs is None) == (2 in ranks):
        return NotImplemented
    groups = [] if ranks[0] != ranks[1] else [(a if offs is None else offs).size(0)]
    with mode:
        return a.new_empty([*groups, a.size(-2), b.size(-1)], dtype=out_dtype)
