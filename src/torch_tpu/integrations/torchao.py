"""Weights of four bits for torchao, whose own formats need a GPU's kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.utils import TorchAOBaseTensor

__all__ = ["Int4Tensor"]

_VERSION = 1
_HIGHEST = 15


class Int4Tensor(TorchAOBaseTensor):  # type: ignore[misc]
    """An element is `code * scale + minimum`, with those two for each group along a row.

    The codes of a row's first half are the low bits of `qdata`, and those of its second the high.
    """

    tensor_data_names = ["qdata", "scale", "minimum"]  # noqa: RUF012
    tensor_attribute_names = ["version"]  # noqa: RUF012

    def __new__(cls, qdata: Tensor, scale: Tensor, minimum: Tensor, version: int) -> Any:
        shape = (*qdata.shape[:-1], 2 * qdata.size(-1))
        return Tensor._make_wrapper_subclass(cls, shape, dtype=scale.dtype, device=qdata.device)

    def __init__(self, qdata: Tensor, scale: Tensor, minimum: Tensor, version: int) -> None:
        super().__init__()
        self.qdata, self.scale, self.minimum, self.version = qdata, scale, minimum, version

    @classmethod
    def from_floats(cls, weight: Tensor, group_size: int) -> "Int4Tensor":
        groups = weight.detach().unflatten(-1, (-1, group_size))
        minimum, maximum = groups.aminmax(dim=-1, keepdim=True)
        scale = ((maximum.float() - minimum) / _HIGHEST).to(weight.dtype)
        steps = (groups.float() - minimum) / scale.where(scale != 0, 1)
        low, high = steps.round().clamp(0, _HIGHEST).to(torch.uint8).flatten(-2).chunk(2, dim=-1)
        return cls(low | high << 4, scale.squeeze(-1), minimum.squeeze(-1), _VERSION)

    def dequantize(self) -> Tensor:
        if self.version != _VERSION:
            raise ValueError(
                f"These int4 weights have version {self.version}, and this Systole reads version "
                f"{_VERSION}. Upgrade it."
            )
        codes = torch.cat([self.qdata & _HIGHEST, self.qdata >> 4], dim=-1)
        groups = codes.unflatten(-1, (self.scale.size(-1), -1)).float()
        floats: Tensor = groups * self.scale[..., None] + self.minimum[..., None]
        return floats.flatten(-2).to(self.dtype)


def _linear(_function: Any, _types: Any, args: Any, kwargs: Any) -> Tensor:
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
    return F.linear(given["input"], given["weight"].dequantize(), given.get("bias"))


Int4Tensor.implements(torch.ops.aten.linear.default)(_linear)
Int4Tensor.implements_torch_function(F.linear)(_linear)
torch.serialization.add_safe_globals([Int4Tensor])
