"""What PyTorch can only do, or can do well, on a copy on the host."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._tensor_str import PRINT_OPTS

from .. import _C
from .patch import Patch, When


def _format(original: Any, self: Tensor, indent: int) -> Any:
    return original(_fetch(self.detach()) if self.device.type == "tpu" else self, indent)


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


def _byteswap(original: Any, self: torch.UntypedStorage, element_size: int) -> None:
    if self.device.type != "tpu":
        original(self, element_size)
        return
    on_host = self.cpu()
    original(on_host, element_size)
    self.copy_(on_host)


PATCHES = [
    Patch(
        "printing",
        "A tensor is formatted on the host. On the device, dozens of ops would each compile",
        {"torch._tensor_str:_tensor_str(self, indent)": _format},
        when=When.FIRST_USE,
    ),
    Patch(
        "byteswap",
        "A storage's bytes are swapped on the host. PyTorch would follow its made-up address",
        {"torch:UntypedStorage._byteswap": _byteswap},
        when=When.FIRST_USE,
    ),
    Patch(
        "cpu_convolutions",
        "`convolution_overrideable` and its backward get CPU kernels, so that they can fall back",
        function=_C.register_cpu_convolutions,
        when=When.FIRST_USE,
    ),
    Patch(
        "cpu_arena",
        "The CPU plugin's calls of `posix_memalign` and `free` go to an arena with huge pages. "
        "It would fault in each result and all scratch memory anew at each launch",
        function=_C.use_arena_in_cpu_plugin,
        when=When.FIRST_USE,
        checked_with="xla-cpu-pjrt 0.0.1",
    ),
]
