"""Writes checkpoints as the tools that quantize them do."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file


def _compressed(kind, bits, **weights):
    scheme = {"type": kind, "num_bits": bits, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


# Each config, and how many rows and columns share a scale. 0 is all.
FORMATS = {
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, (0, 0)),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, (48, 48)),
    "compressed fp8": (_compressed("float", 8, strategy="channel"), (1, 0)),
    "compressed int8": (_compressed("int", 8, strategy="channel"), (1, 0)),
    "compressed int4": (_compressed("int", 4, group_size=16), (1, 16)),
    "compressed int4 with zeros": (_compressed("int", 4, group_size=32, symmetric=False), (1, 32)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, (1, 32)),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": False}, (1, 16)),
    "gptq int8": (
        {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        (1, 0),
    ),
}


def _words(codes, bits, order=slice(None)):
    """Packs each row, the first code into the lowest bits."""
    groups = codes.long().unflatten(1, (-1, 32 // bits))[..., order]
    return (groups << torch.arange(0, 32, bits)).sum(2).int().contiguous()


def quantized(weight, name):
    """The checkpoint's tensors for one matrix, and the numbers that they stand for."""
    config, block = FORMATS[name]
    scheme = config.get("config_groups", {}).get("group_0", {}).get("weights", {})
    bits = config.get("bits") or scheme.get("num_bits", 8)
    down, across = (
        torch.arange(n) // (size or n) for n, size in zip(weight.shape, block, strict=True)
    )
    shape, half = (int(down[-1]) + 1, int(across[-1]) + 1), 1 << bits - 1

    def spread(table):
        return table[down][:, across]

    largest = 400 if "fp8" in name else half - 1
    scales = (weight.abs().max() / largest * (1 + torch.rand(shape) / 2)).half()
    if "fp8" in name:
        codes = (weight / spread(scales)).to(torch.float8_e4m3fn)
        parts = {
            "fp8": {"weight_scale": scales.sum(), "input_scale": torch.tensor(0.1)},
            "fp8 blocks": {"weight_scale_inv": scales.float()},
        }.get(name, {"weight_scale": scales})
        return parts | {"weight": codes}, codes.float() * spread(scales)
    zeros = torch.randint(-2, 3, shape) * (not scheme.get("symmetric", False))
    codes = ((weight / spread(scales)).round() + spread(zeros)).clamp(-half, half - 1)
    numbers = (codes - spread(zeros)) * spread(scales)
    if name == "compressed int8":
        return {"weight": codes.to(torch.int8), "weight_scale": scales}, numbers
    codes, zeros = codes + half, zeros + half
    if scheme:
        parts = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        if not scheme["symmetric"]:
            parts["weight_zero_point"] = _words(zeros.T, bits).T.contiguous()
        return parts | {"weight_shape": torch.tensor(weight.shape)}, numbers
    if name == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes.T, bits, order), "qzeros": _words(zeros.T, bits, order)}
    else:
        parts = {"qweight": _words(codes, bits).T.contiguous(), "g_idx": across.int()}
        parts["qzeros"] = _words(zeros.T - int("checkpoint_format" not in config), bits)
    return parts | {"scales": scales.T.contiguous()}, numbers


def quantize(folder, name):
    """Rewrites a checkpoint. Returns transformers' model of the numbers that it now stands for.

    With the name "at load" the checkpoint stays as it is.
    """
    stored, plain = {}, load_file(folder / "model.safetensors")
    for key, weight in plain.items():
        if not re.search(r"(_proj|\.w[123])\.weight$", key):
            stored[key] = weight
        elif name == "at load":
            scales = weight.abs().amax(1, keepdim=True) / 448
            stored[key], plain[key] = (
                weight,
                (weight / scales).to(torch.float8_e4m3fn).float() * scales,
            )
        else:
            parts, plain[key] = quantized(weight, name)
            stored |= {key.removesuffix("weight") + part: x for part, x in parts.items()}
    (folder / "plain").mkdir()
    shutil.copy(folder / "config.json", folder / "plain")
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    if name != "at load":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": FORMATS[name][0]})
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", attn_implementation="eager", dtype=torch.float32
    )
    shutil.rmtree(folder / "plain")
    return model
