"""Quantized matrices and experts, against the numbers that they stand for."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torch_tpu._serving import checkpoints, experts, weights

from .quantizing import FORMATS, quantized


class LinearBase(nn.Module):
    """As little of an engine's layer as loading needs."""

    def __init__(self, rows, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns, device="tpu"), requires_grad=False)

    def weight_loader(self, param, loaded):
        param.data.copy_(loaded)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            parameter = getattr(self, name.removeprefix("layer."))
            parameter.weight_loader(parameter, tensor)


def method_of(config, asked=None):
    holder = types.SimpleNamespace(quantization_config=config)
    checkpoints.settle_method(holder, asked)
    return checkpoints.method_of(holder)


def loaded(parts, config):
    layer = LinearBase(56, 128)
    weights.take_over_loading(layer, method_of(config), 1)
    layer.load_weights((f"layer.{part}", tensor) for part, tensor in parts.items())
    return layer


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    parts, numbers = quantized(torch.randn(56, 128) / 8, name)
    layer = loaded(dict(reversed(parts.items())), FORMATS[name][0])
    assert layer.weight.nbytes == numbers.numel() // (1 if "8" in name else 2)
    inputs = [torch.randn(rows, 128) for rows in (2, 40)]
    products = [layer.quant_method.apply(layer, x.to("tpu")) for x in inputs]
    for x, product in zip(inputs, products, strict=True):
        assert_close(product.cpu(), F.linear(x, numbers))


def test_every_float8():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    matrix = torch.zeros(256, 64, dtype=torch.uint8).view(codes.dtype)
    matrix[:, 9] = codes
    for rows in (1, 20):
        operands = (x.to("tpu") for x in (torch.ones(rows, 64), matrix, torch.ones(256, 1)))
        product = torch.ops.systole.quantized_linear(*operands, None, None).cpu()
        assert_close(product, codes.float().expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (FORMATS["gptq"][0] | {"desc_act": True}, "desc_act"),
        (FORMATS["gptq"][0] | {"bits": 3}, "3 bits"),
        (FORMATS["awq"][0] | {"version": "gemv"}, "gemv"),
        (FORMATS["compressed int8"][0] | {"transform_config": {"a": 1}}, "transforms"),
    ],
)
def test_a_format_is_refused_by_name(config, cause):
    with pytest.raises(NotImplementedError, match=cause):
        method_of(config)


def test_a_checkpoint_that_is_not_as_its_config_says():
    parts, _ = quantized(torch.randn(56, 128), "gptq")
    config = FORMATS["gptq"][0]
    with pytest.raises(NotImplementedError, match="activation order"):
        loaded(parts | {"g_idx": parts["g_idx"].flip(0)}, config)
    with pytest.raises(ValueError, match="do not fit"):
        loaded(parts, config | {"group_size": 32})
    with pytest.raises(ValueError, match="has only qweight"):
        loaded({"qweight": parts["qweight"]}, config)
    with pytest.raises(ValueError, match="does not explain"):
        loaded({"weight": torch.ones(56, 128).to(torch.int8)}, None)
    with pytest.raises(ValueError, match="quantized by gptq"):
        method_of(config, "fp8")


@pytest.mark.parametrize("is_quantized", [False, True])
def test_experts(is_quantized):
    layer, matrices = nn.Module(), []
    for name, shape in (("w13_weight", (6, 64, 32)), ("w2_weight", (6, 32, 32))):
        matrices.append(torch.randn(shape) / 4)
        parts = {"": matrices[-1]}
        if is_quantized:
            parts[""], parts["_scale"] = weights.as_float8(matrices[-1])
            matrices[-1] = parts[""].float() * parts["_scale"]
        for suffix, tensor in parts.items():
            setattr(layer, name + suffix, nn.Parameter(tensor.to("tpu"), requires_grad=False))
    x, logits = torch.randn(19, 32), torch.randn(19, 6)
    logits[:, 2] = -99
    mixed = experts.mix(layer, x.to("tpu"), *experts.route(logits.to("tpu"), 2, True), "silu")
    gate, up = (x @ matrices[0].mT).chunk(2, 2)
    shares = logits.masked_fill(logits < logits.topk(2).values[:, 1:], -torch.inf).softmax(1)
    expected = ((F.silu(gate) * up) @ matrices[1].mT * shares.T[..., None]).sum(0)
    assert_close(mixed.cpu(), expected)
