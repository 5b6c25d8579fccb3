"""Quantization through torchao."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, on_both, total

slow = pytest.mark.slow
# The config, and the most memory that it may take over bfloat16's.
CONFIGS = {
    "int8": ("Int8WeightOnlyConfig", 0.55),
    "float8": ("Float8WeightOnlyConfig", 0.55),
    "int4": ("Int4WeightOnlyConfig", 0.3),
    "dynamic int8": ("Int8DynamicActivationInt8WeightConfig", 0.55),
    "dynamic float8": ("Float8DynamicActivationFloat8WeightConfig", 0.55),
}


def quantized(name, layer):
    from torchao import quantization

    config = getattr(quantization, CONFIGS[name][0])(set_inductor_config=False)
    quantization.quantize_(layer, config)
    return layer


def error_of(got, want):
    return ((got.cpu().float() - want.float()).norm() / want.float().norm()).item()


@pytest.mark.parametrize(
    "name", [x if x == "int4" else pytest.param(x, marks=slow) for x in CONFIGS]
)
@torch.no_grad()
def test_weights_stay_small_and_nothing_is_read(name, device):
    layer, x = nn.Linear(1024, 1024).bfloat16(), torch.randn(3, 1024).bfloat16()
    want, x, before = layer(x), x.to(device), torch.tpu.memory_allocated()
    small = quantized(name, copy.deepcopy(layer).to(device))
    torch.tpu.synchronize()
    assert error_of(small(x), want) < {"int8": 0.01, "dynamic int8": 0.02, "int4": 0.08}.get(
        name, 0.05
    )
    assert torch.tpu.memory_allocated() - before <= CONFIGS[name][1] * layer.weight.nbytes
    held, counts = [small(x)], (compiles(), total("bytes_from_device"))
    held.append(small(x))
    assert (compiles(), total("bytes_from_device")) == counts


@slow
@pytest.mark.parametrize("name", ["int8", "float8", "dynamic int8"])
@torch.no_grad()
def test_as_on_the_cpu(name):
    def program(device):
        layer = quantized(name, nn.Linear(200, 130)).to(device)
        return [layer(torch.randn(rows, 200).to(device)) for rows in (5, 40)]

    assert_close(*on_both(program), rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_compiled(name):
    torch._dynamo.reset()
    layer, x = quantized(name, nn.Linear(128, 32).to("tpu")), torch.randn(4, 128).to("tpu")
    assert_close(torch.compile(layer, fullgraph=True)(x).cpu(), layer(x).cpu())


@slow
def test_int4_weights_are_stored_with_their_version():
    layer = quantized("int4", nn.Linear(128, 4).to("tpu"))
    torch.save(layer.state_dict(), file := io.BytesIO())
    weight = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["weight"]
    assert_close(weight.dequantize(), layer.weight.dequantize().cpu())
    weight.version += 1
    with pytest.raises(ValueError, match="version 2"):
        weight.dequantize()


def trained(device, prepare):
    """For one step. After it, a weight's last bit could decide how it is rounded."""
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16)).to(device)
    x = torch.randn(16, 32).to(device)
    prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).square().mean().backward()
    optimizer.step()
    return list(model.parameters())


def in_float8(model):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    is_cpu = next(model.parameters()).is_cpu
    convert_to_float8_training(model, config=Float8LinearConfig(emulate=is_cpu))


def aware_of_int4(model):
    from torchao.quantization import qat, quantize_

    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=16)
    quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))


@slow
@pytest.mark.parametrize("prepare, tolerance", [(in_float8, 2e-4), (aware_of_int4, 1e-6)])
def test_training(prepare, tolerance):
    """In float8, an activation's last bit can move it to the next of the few values."""
    assert_close(*on_both(lambda device: trained(device, prepare)), rtol=0, atol=tolerance)
