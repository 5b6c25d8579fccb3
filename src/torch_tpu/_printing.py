"""Formats a tensor on the host. On the device, that is dozens of ops which would each compile."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch._tensor_str
from torch import Tensor
from torch._tensor_str import PRINT_OPTS


def install() -> None:
    format_values = torch._tensor_str._tensor_str

    @functools.wraps(format_values)
    def from_the_host(self: Tensor, indent: int) -> Any:
        return format_values(_fetch(self.detach()) if self.device.type == "tpu" else self, indent)

    torch._tensor_str._tensor_str = from_the_host


def _fetch(tensor: Tensor) -> Tensor:
    """A CPU tensor that prints the same. Of a summary, only the elements it shows are copied."""
    edge = PRINT_OPTS.edgeitems
    long_dims = [dim for dim, size in enumerate(tensor.shape) if size > 2 * edge]
    if tensor.numel() <= max(PRINT_OPTS.threshold, 0) or not long_dims:
        return tensor.cpu()

    def ends(whole: Tensor) -> Tensor:
        for dim in long_dims:
            whole = whole.unfold(dim, edge, whole.size(dim) - edge)
        return whole

    sizes = [min(size, 2 * edge + 1) for size in tensor.shape]
    # The copy has to pass the threshold too, or its unwritten middle would be printed.
    sizes[long_dims[0]] *= int(max(PRINT_OPTS.threshold, 0)) // math.prod(sizes) + 1
    copy = torch.empty(sizes, dtype=tensor.dtype, device="cpu")
    ends(copy).copy_(ends(tensor))
    return copy
