"""Loads the matrices of an engine's model, and multiplies by them, quantized or not.

The engine builds the model as if it were not. Its own loaders then fuse and shard each matrix on
the host, with the scales and zeros, which lie beside a matrix `x` as `x_scale` and `x_zero`. On the
device, codes are int8 or float8, or uint8 with two in a byte: a row's first half in the low bits,
and each plus 8.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checkpoints import AT_LOAD, Named, Reader
from .engines import refuse

_EXPERTS = ("w13_weight", "w2_weight")


def is_a(layer: nn.Module, *names: str) -> bool:
    """Both engines have the same names for these classes."""
    return any(kind.__name__ in names for kind in type(layer).__mro__)


def is_parallel_linear(layer: nn.Module) -> bool:
    return is_a(layer, "ColumnParallelLinear", "RowParallelLinear")


def multiply(x: Tensor, layer: nn.Module, name: str, ends: Tensor | None = None) -> Tensor:
    """`x` times the transposed matrix. For experts, `ends` has the end of each one's rows."""
    matrix, scales = getattr(layer, name), getattr(layer, f"{name}_scale", None)
    if scales is None:
        return F.linear(x, matrix) if ends is None else torch._grouped_mm(x, matrix.mT, ends)
    zeros = getattr(layer, f"{name}_zero", None)
    rows: Tensor = torch.ops.systole.quantized_linear(x.flatten(0, -2), matrix, scales, zeros, ends)
    return rows.reshape(*x.shape[:-1], rows.shape[-1])


class QuantizedLinear:
    """A layer's `quant_method`."""

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = multiply(x, layer, "weight")
        return product if bias is None else product + bias

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """They are ready by the time that a layer gets this method."""


def take_over_loading(model: Any, method: Mapping[str, Any], ranks: int) -> None:
    """Comes between building the model and loading it. It gets `tpu_cache_scales` from the load."""
    reader = Reader(method)

    def load_weights(tensors: Named, *args: Any, **options: Any) -> Any:
        del model.load_weights
        layers = list(model.modules())
        matrices = [
            _Matrix(layer, name, ranks)
            for layer in layers
            for name in _EXPERTS * hasattr(layer, _EXPERTS[0])
            + ("weight",) * is_a(layer, "LinearBase")
        ]
        tables = {layer.weight for layer in layers if is_a(layer, "VocabParallelEmbedding")}
        for table in tables:
            table.data = torch.zeros_like(table, device="cpu")
        loaded = model.load_weights(reader(tensors) if method else tensors, *args, **options)
        for table in tables:
            table.data = table.data.to("tpu")
        for matrix in matrices:
            matrix.upload(converts=method.get("quant_method") == AT_LOAD)
        model.tpu_cache_scales = reader.cache_scales
        return loaded

    model.load_weights = load_weights


def check_loaded(model: Any, method: Mapping[str, Any]) -> None:
    """Some loaders fill the parameters themselves."""
    if vars(model).pop("load_weights", None):
        refuse({"quantization with this --load-format": method})
        model.tpu_cache_scales = {}


class _Matrix:
    """On the host until it is whole. The checkpoint's first piece decides each part's dtype."""

    def __init__(self, layer: Any, name: str, ranks: int) -> None:
        self._layer, self._name, self._original = layer, name, getattr(layer, name)
        is_split = name == "w2_weight" or is_a(layer, "RowParallelLinear")
        # Into how many parts the ranks cut its inputs.
        self._parts = getattr(layer, "tp_size", ranks) if is_split else 1
        self._loaded: dict[str, Tensor] = {}
        for suffix in ("", "_scale", "_zero"):
            self._set(suffix, torch.empty(0, device="cpu"))
            parameter = getattr(layer, name + suffix)
            parameter.weight_loader = functools.partial(self._load, suffix)
            parameter.weight_loader.supports_moe_loading = True
            parameter.output_dim, parameter.input_dim, parameter.quant_method = 0, 1, "group"

    def _load(self, suffix: str, param: Any, loaded_weight: Tensor, *args: Any, **more: Any) -> Any:
        *rows, columns = self._original.shape
        dtype = loaded_weight.dtype
        if suffix:
            # Each rank needs whole groups.
            groups = math.lcm(loaded_weight.shape[-1], self._parts)
            loaded_weight = loaded_weight.repeat_interleave(groups // loaded_weight.shape[-1], -1)
            refuse({"groups that the ranks cut unevenly": columns * self._parts % groups})
            columns = groups // self._parts
        elif dtype.itemsize > 1:
            dtype = self._original.dtype
        if suffix not in self._loaded:
            self._loaded[suffix] = param.data = torch.zeros(
                *rows, columns, dtype=dtype, device="cpu"
            )
        mixed = (param.dtype, param.shape[-1]) != (dtype, columns)
        refuse({"matrices that are fused but quantized differently": mixed})
        load: Callable[..., Any] = self._layer.weight_loader
        return load(param, loaded_weight, *args, **more)

    def upload(self, converts: bool) -> None:
        layer, name, parts = self._layer, self._name, self._loaded
        for suffix in ("", "_scale", "_zero"):
            delattr(layer, name + suffix)
        setattr(layer, name, self._original)
        if "" not in parts:
            return
        # A router's choice is too easily tipped.
        if converts and (name in _EXPERTS or is_parallel_linear(layer)):
            parts[""], parts["_scale"] = as_float8(parts[""])
        if (parts[""].element_size() == 1) != ("_scale" in parts):
            raise ValueError(
                "The checkpoint has quantized weights that its config does not explain."
            )
        if "_scale" not in parts:
            self._original.data = parts.pop("").to("tpu")
            return
        if "_zero" in parts and not parts["_zero"].any():
            del parts["_zero"]
        parts[""] = _packed(parts[""])
        while parts:
            suffix, tensor = parts.popitem()
            self._set(suffix, tensor.to("tpu"))
        if name not in _EXPERTS:
            layer.quant_method = QuantizedLinear()

    def _set(self, suffix: str, tensor: Tensor) -> None:
        setattr(self._layer, self._name + suffix, nn.Parameter(tensor, requires_grad=False))


def as_float8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row."""
    largest = matrix.abs().amax(-1, keepdim=True).float()
    scales = torch.where(largest > 0, largest / torch.finfo(torch.float8_e4m3fn).max, 1)
    return (matrix / scales).to(torch.float8_e4m3fn), scales


def _packed(codes: Tensor) -> Tensor:
    if codes.dtype != torch.int8 or codes.shape[-1] % 2 or codes.min() < -8 or codes.max() > 7:
        return codes
    low, high = (codes + 8).to(torch.uint8).chunk(2, -1)
    return low | high << 4
