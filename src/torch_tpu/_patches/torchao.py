"""torchao has no hook for a device, and takes any but the CPU for a GPU."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .patch import Patch


def _int8_product(original: Any, input: Tensor, mat2: Tensor) -> Any:
    return torch._int_mm(input, mat2) if input.device.type == "tpu" else original(input, mat2)


def _accept_float8(original: Any, granularities: Any) -> None:
    from torchao.quantization import PerRow, PerTensor

    if {type(granularity) for granularity in granularities} not in ({PerTensor}, {PerRow}):
        original(granularities)


def _pack_int4(original: Any, weight: Tensor, config: Any) -> Any:
    if weight.device.type != "tpu" or weight.size(-1) % config.group_size:
        return original(weight, config)
    if config.int4_choose_qparams_algorithm != "tinygemm":
        raise NotImplementedError(
            f"On tpu, int4 weights cannot be chosen by {config.int4_choose_qparams_algorithm}. "
            "Leave out int4_choose_qparams_algorithm."
        )
    from ..integrations.torchao import Int4Tensor

    return Int4Tensor.from_floats(weight, config.group_size)


def _allow_loading_int4() -> None:
    """Importing it tells `torch.load` that the class is safe."""
    importlib.import_module("torch_tpu.integrations.torchao")


def _patch(name: str, reason: str, target: str, wrapper: Any, **fields: Any) -> Patch:
    return Patch(name, reason, {target: wrapper}, checked_with="torchao 0.18", **fields)


PATCHES = [
    _patch(
        "torchao_int8",
        "torchao multiplies int8 on the device. It would print each input to learn its type",
        "torchao.kernel.intmm:safe_int_mm(input, mat2)",
        _int8_product,
    ),
    _patch(
        "torchao_float8",
        "torchao's float8 activations, by tensor or by row, do not ask for a GPU",
        "torchao.quantization.quant_api:_check_hardware_support(granularities)",
        _accept_float8,
    ),
    _patch(
        "torchao_int4",
        "torchao's int4 weights get [a format](features.md#quantization) that the device can read",
        "torchao.quantization.quant_api:_int4_weight_only_quantize_tensor(weight, config)",
        _pack_int4,
        function=_allow_loading_int4,
    ),
]
