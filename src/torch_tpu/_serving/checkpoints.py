"""Reads the quantized checkpoints of several tools into one form.

There, a matrix is `weight`, with a byte for each code, and `weight_scale` and perhaps
`weight_zero`, with a column for each group of inputs. An element is `(code - zero) * scale`. Scales
of activations are dropped, since those stay in the model's dtype.
"""

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .engines import refuse

Named = Iterable[tuple[str, Tensor]]
AT_LOAD = "fp8 at load"
# What users may call each method. The names in a checkpoint's config come first.
_NAMES = {
    "fp8": ("fp8", "fp8_per_channel"),
    "compressed-tensors": ("compressed-tensors",),
    "awq": ("awq", "auto_awq", "awq_marlin"),
    "gptq": ("gptq", "auto_gptq", "gptq_marlin"),
}
_KINDS = (("int", 4), ("int", 8), ("float", 8))
_PARTS = {
    *("weight", "weight_scale", "weight_scale_inv"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("qweight", "qzeros", "scales", "g_idx"),
}
_UNUSED = re.compile(r"(input|output|q|k|v|kv|prob)_(scale|zero_point)")
# The places in a word at which AWQ puts eight codes that follow each other.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def settle_method(config: Any, asked: str | None) -> None:
    """Notes in a model's config how it is quantized, which the engine need not know."""
    stored: Any = getattr(config, "quantization_config", None)
    stored = dict(stored.to_dict() if hasattr(stored, "to_dict") else stored or {})
    if not stored:
        refuse({f"quantization ({asked}) at load": asked not in (None, *_NAMES["fp8"])})
        if asked:
            config.tpu_quantization = {"quant_method": AT_LOAD}
        return
    method = str(stored.get("quant_method")).lower()
    refuse({f"quantization ({method})": method not in _NAMES})
    if asked not in (None, *_NAMES[method]):
        raise ValueError(
            f"The checkpoint is quantized by {method}. Leave out --quantization {asked}."
        )
    refuse({f"{method} with {name}": used for name, used in _variants(method, stored).items()})
    config.tpu_quantization = stored | {"quant_method": method}


def method_of(config: Any) -> Mapping[str, Any]:
    return getattr(config, "tpu_quantization", {})


def _variants(method: str, config: Mapping[str, Any]) -> dict[str, object]:
    if method == "fp8":
        return {"scales that are exponents": config.get("scale_fmt") not in (None, "float")}
    if method == "compressed-tensors":
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        found = {"transforms": config.get("transform_config"), "sparsity": sparsity != "dense"}
        for weights in _weight_schemes(config):
            kind = weights.get("type", "int"), weights.get("num_bits")
            found["{} weights of {} bits".format(*kind)] = kind not in _KINDS
            found["activation order"] = found.get("activation order") or (
                weights.get("actorder") in (True, "group", "dynamic")
            )
        return found
    bits, layout = config.get("bits"), config.get("checkpoint_format") or config.get("version")
    layouts = ("none", "gemm") if method == "awq" else ("none", "gptq", "gptq_v2")
    return {
        f"{bits} bits": bits not in ((4,) if method == "awq" else (4, 8)),
        f"the layout {layout}": str(layout).lower() not in layouts and not isinstance(layout, int),
        "settings by layer": config.get("dynamic"),
        "activation order (desc_act)": config.get("desc_act")
        and config.get("group_size", -1) > 0
        and not config.get("static_groups"),
    }


def _weight_schemes(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = (config.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


class Reader:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        blocks = [scheme.get("block_structure") for scheme in _weight_schemes(config)]
        self._block = config.get("weight_block_size") or next(filter(None, blocks), None)
        # By the number of the layer, and by "k" or "v".
        self.cache_scales: dict[tuple[int, str], float] = {}

    def __call__(self, tensors: Named) -> Iterator[tuple[str, Tensor]]:
        """A matrix's parts may come in any order, and wait for each other."""
        waiting: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, tensor in tensors:
            module, _, part = name.rpartition(".")
            if _UNUSED.fullmatch(part):
                self._note_cache_scale(module, part, tensor)
            elif part in ("g_idx", "weight_g_idx"):
                refuse({f"activation order, which {name} has": (tensor.diff() < 0).any()})
            elif part in _PARTS and (part != "weight" or tensor.element_size() == 1):
                waiting[module][part] = tensor
                if self._is_complete(waiting[module]):
                    yield from self._restated(module, waiting.pop(module))
            else:
                yield name, tensor
        for module, parts in waiting.items():
            # Some checkpoints keep zeros though all are 0.
            if parts.keys() != {"weight_zero_point"} or parts["weight_zero_point"].float().any():
                raise ValueError(f"The checkpoint has only {', '.join(parts)} of {module}.")

    def _note_cache_scale(self, module: str, part: str, scale: Tensor) -> None:
        if (layer := re.search(r"\.(\d+)\.", module)) and part in ("k_scale", "v_scale"):
            self.cache_scales[int(layer[1]), part[0]] = float(scale.float().max())

    def _is_complete(self, parts: Mapping[str, Tensor]) -> bool:
        if "qweight" in parts:
            return {"qzeros", "scales"} <= parts.keys()
        schemes = _weight_schemes(self._config)
        has_zeros = schemes and not any(scheme.get("symmetric", True) for scheme in schemes)
        return (
            ("weight" in parts or {"weight_packed", "weight_shape"} <= parts.keys())
            and ("weight_scale" in parts or "weight_scale_inv" in parts)
            and ("weight_zero_point" in parts or not has_zeros)
        )

    def _restated(self, module: str, parts: Mapping[str, Tensor]) -> Named:
        read = self._from_words if "qweight" in parts else self._from_compressed
        codes, scales, zeros, (height, width) = read(parts)
        refuse({f"{module} in {codes.dtype}": codes.dtype not in (torch.int8, torch.float8_e4m3fn)})
        rows, columns = codes.shape
        if scales.shape != (math.ceil(rows / height), math.ceil(columns / width)):
            raise ValueError(f"The scales of {module} do not fit the checkpoint's config.")
        # A last group that is shorter than the rest makes all of them shorter.
        size = math.gcd(width, columns)
        yield f"{module}.weight", codes
        for name, table in (("scale", scales), ("zero", zeros)):
            if table is not None:
                table = table[torch.arange(rows) // height]
                yield f"{module}.weight_{name}", table[:, torch.arange(0, columns, size) // width]

    def _from_compressed(self, parts: Mapping[str, Tensor]) -> "_Matrix":
        scales = parts["weight_scale" if "weight_scale" in parts else "weight_scale_inv"]
        refuse({f"scales in {scales.dtype}": scales.element_size() == 1})
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        zeros = parts.get("weight_zero_point")
        if "weight" in parts:
            codes = parts["weight"]
        else:
            words, (rows, columns) = parts["weight_packed"], parts["weight_shape"].tolist()
            bits = 8 if words.shape[1] == math.ceil(columns / 4) else 4
            codes = _signed(_unpacked(words, bits)[:, :columns], bits)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _signed(_unpacked(zeros.T, bits).T[:rows], bits)
        refuse({"quantized weights that are no matrix": codes.dim() != 2})
        zeros = None if zeros is None else zeros.reshape(scales.shape).to(torch.int16)
        (rows, columns), (down, across) = codes.shape, scales.shape
        if self._block and scales.numel() > 1 and down < rows:
            return codes, scales, zeros, tuple(self._block)
        sizes = [scheme.get("group_size") or columns for scheme in _weight_schemes(self._config)]
        fitting = (size for size in sizes if size > 0 and math.ceil(columns / size) == across)
        return codes, scales, zeros, (rows // down, next(fitting, columns))

    def _from_words(self, parts: Mapping[str, Tensor]) -> "_Matrix":
        """AWQ and GPTQ store the transposed matrix."""
        config, bits = self._config, self._config["bits"]
        if config["quant_method"] == "awq":
            codes, zeros = (
                _unpacked(parts[name], bits).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
                for name in ("qweight", "qzeros")
            )
        else:
            codes, zeros = _unpacked(parts["qweight"].T, bits), _unpacked(parts["qzeros"], bits).T
            # The first version stores one less.
            if config.get("checkpoint_format") != "gptq_v2":
                zeros = (zeros.short() + 1) % (1 << bits)
        size = config.get("group_size", -1)
        block = 1, size if size > 0 else codes.shape[1]
        return _signed(codes, bits), parts["scales"].T, _signed(zeros, bits).short(), block


# Codes, scales, zeros, and how many rows and columns share a scale.
_Matrix = tuple[Tensor, Tensor, Tensor | None, tuple[int, ...]]


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """The codes along each row of int32, the lowest bits first."""
    pairs = words.contiguous().view(torch.uint8)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes.short() - (1 << bits - 1)).to(torch.int8)
