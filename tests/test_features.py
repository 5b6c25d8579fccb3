"""Training features: autocast, checkpointing, higher derivatives and torch.func."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support import compiles, on_both


def test_autocast_follows_cudas_lists_in_bfloat16():
    x = torch.randn(4, 4, device="tpu", requires_grad=True)
    with torch.autocast("tpu"):
        low = x @ x
        attended = F.scaled_dot_product_attention(*[x[None, None]] * 3)
        wide = [low.softmax(0), low.sum(), F.layer_norm(low, (4,)), torch.addcmul(low, x, low)]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x.sigmoid(), x.sigmoid())
    assert low.dtype == attended.dtype == torch.bfloat16
    assert {y.dtype for y in wide} == {torch.float32}
    wide[1].backward()
    ones, host = torch.ones(4, 4), x.detach().cpu()
    assert_close(x.grad.cpu(), ones @ host.T + host.T @ ones, rtol=0.03, atol=0.05)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_follows_the_cpu(fused):
    def program(device):
        weight = nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0, growth_interval=2)
        history = []
        for factor in (1.0, torch.inf, 2.0, -3.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.clone(), scaler.get_scale()))
        return history

    assert_close(*on_both(program))


def test_a_fused_optimizer_stops_compiling():
    weight = nn.Parameter(torch.ones(3, 11, device="tpu"))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for step in range(8):
        if step == 3:
            before = compiles()
        optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
    assert compiles() == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients_with_dropout(mode, reentrant):
    def block(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x, 0.3), dropout_p=0.5)

    def gradient(run):
        torch.manual_seed(0)
        x = torch.randn(1, 2, 5, 4).to("tpu").requires_grad_()
        run(x).square().sum().backward()
        return x.grad.cpu()

    assert_close(gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradient(block))


def test_attention_dropout_has_the_gradient_of_its_mask():
    def attend(q, k, v):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.4, enable_gqa=True)

    shapes = [(1, 4, 3, 2), (1, 2, 3, 2), (1, 2, 3, 2)]
    inputs = [torch.randn(shape).double().to("tpu").requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


@pytest.mark.parametrize("bias_shape", [(3, 5), (2, 1, 3, 5)])
def test_attention_with_shared_heads_and_a_learned_bias(bias_shape):
    def program(device):
        shapes = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), bias_shape]
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        out = F.scaled_dot_product_attention(*inputs, enable_gqa=True)
        return out, torch.autograd.grad(out.square().sum(), inputs)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


def test_second_derivatives_through_common_layers():
    def program(device):
        model = nn.Sequential(
            nn.Conv1d(2, 4, 3), nn.GELU(), nn.LayerNorm(4), nn.Flatten(), nn.Linear(16, 3)
        ).to(device)
        x = torch.randn(5, 2, 6).to(device).requires_grad_()
        loss = F.cross_entropy(model(x), torch.randint(3, (5,)).to(device))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


def test_torch_func():
    def program(device):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
        x = torch.randn(5, 3).to(device)

        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, row).square().sum()

        parameters = dict(model.named_parameters())
        return (
            torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x),
            torch.func.hessian(loss, 1)(parameters, x[0]),
            torch.func.jvp(model, (x,), (torch.ones_like(x),)),
            torch.func.functionalize(lambda y: y.clone().T.mul_(2))(x),
        )

    assert_close(*on_both(program), rtol=1e-4, atol=1e-5)


def test_fusing_keeps_each_rounding(mode):
    def program(device):
        x = torch.randn(64).bfloat16().to(device)
        return ((x * 0.1 + x) * x).float() * 3

    assert_close(*on_both(program), rtol=0, atol=0)


def test_numbers_are_not_reassociated(mode):
    x = torch.tensor([1.0, 3.0], device="tpu")
    assert ((x + 1e8) - 1e8).tolist() == [0, 0]


def test_large_sums_and_softmaxes():
    def program(device):
        x = torch.randn(96, 64).to(device)
        x[3, 5], x[7, 9], x[11] = torch.nan, torch.inf, -torch.inf
        return x.sum(0), x.mean(1), x.softmax(1), x.log_softmax(0)

    assert_close(*on_both(program), equal_nan=True)


def test_attention_under_vmap_and_twice_differentiated():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    def program(device):
        x = torch.randn(2, 1, 2, 3, 4).to(device).requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            (slope,) = torch.autograd.grad(attend(x[0]).square().sum(), x, create_graph=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash = attend(x[1])
        return torch.vmap(attend)(x), flash, torch.autograd.grad(slope.square().sum(), x)

    assert_close(*on_both(program), rtol=1e-4, atol=1e-4)


def test_long_column_sums():
    assert_close(*on_both(lambda device: torch.rand(24, 512, 3).to(device).sum((0, 1))))
