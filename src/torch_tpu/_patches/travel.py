"""Tensors that leave for another process, another library or another device's program."""

import functools
import io
import warnings
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import DLDeviceType

from .. import _tpu
from .patch import Patch, When

aten = torch.ops.aten
_ON_THE_HOST = (DLDeviceType.kDLCPU, 0)


def _storage_from(saved: bytes, index: int) -> Any:
    """An error here would leave a pool waiting for its result for ever."""
    try:
        _tpu.synchronize(index)
        place = None
    except RuntimeError as error:
        warnings.warn(f"A tensor from tpu:{index} arrives on the CPU. {error}", stacklevel=1)
        place = "cpu"
    return torch.load(io.BytesIO(saved), place, weights_only=True).untyped()


def _send_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "tpu":
        return reductions.reduce_storage(storage)
    torch.save(storage, saved := io.BytesIO())
    return _storage_from, (saved.getvalue(), storage.device.index)


def _dlpack_device(original: Any, self: Tensor) -> Any:
    return _ON_THE_HOST if self.device.type == "tpu" else original(self)


def _dlpack(original: Any, self: Tensor, **options: Any) -> Any:
    if self.device.type != "tpu":
        return original(self, **options)
    if (
        options.get("copy") is False
        or tuple(options.get("dl_device") or _ON_THE_HOST) != _ON_THE_HOST
    ):
        raise BufferError(
            "DLPack can only copy a tpu tensor to the host. Leave out `copy=False` and the device."
        )
    return original(self.cpu(), **options | {"copy": None})


def _decompose_portably(original: Any, self: Any, decomp_table: Any = None, **options: Any) -> Any:
    """The fused ops for attention and for recurrent cells have no kernels on the CPU."""
    values = tree_leaves([node.meta.get("val") for node in self.graph.nodes])
    if decomp_table == {} or not any(getattr(x, "is_tpu", False) for x in values):
        return original(self, decomp_table, **options)
    table = torch.export.default_decompositions() if decomp_table is None else decomp_table.copy()
    for cell in (aten._thnn_fused_gru_cell.default, aten._thnn_fused_lstm_cell.default):
        # That kernel makes a traced cell of plain ops.
        table[cell] = functools.partial(cell._op_dk, torch._C.DispatchKey.AutogradPrivateUse1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return original(self, table, **options)


PATCHES = [
    Patch(
        "process_copies",
        "`multiprocessing` sends [a copy](features.md#tensors-that-travel) of a tpu tensor",
        function=lambda: reduction.register(torch.UntypedStorage, _send_storage),
        needs=["torch.multiprocessing.reductions:reduce_storage(storage)"],
        when=When.FIRST_USE,
    ),
    Patch(
        "dlpack",
        "DLPack gets a copy on the host. Other libraries would follow the made-up address",
        {
            "torch:Tensor.__dlpack__(self, ..., dl_device, copy, ...)": _dlpack,
            "torch:Tensor.__dlpack_device__(self)": _dlpack_device,
        },
        when=When.FIRST_USE,
    ),
    Patch(
        "portable_export",
        "An exported program decomposes into ops that every device has",
        {
            "torch.export:ExportedProgram.run_decompositions"
            "(self, decomp_table, ...)": _decompose_portably
        },
    ),
]
