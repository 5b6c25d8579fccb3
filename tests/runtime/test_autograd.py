"""Checkpointing, hooks, higher derivatives, inference mode and torch.func."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support import on_both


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


def test_inference_mode(both):
    """A model built normally runs under inference_mode, in-place views included.

    cambrian-mllm/cambrian#76
    """

    def program(dev):
        model = nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10)).to(dev).eval()
        with torch.inference_mode():
            out = model(torch.randn(2, 3, 6).to(dev))
            out[:, -1].mul_(3)
        assert out.is_inference()
        return out

    assert_close(*both(program), rtol=1e-4, atol=1e-5)


def test_backward_hooks_that_read_gradients(both):
    """Backward hooks that copy gradients to the host see the CPU's values and order.

    pytorch/xla#1726
    """

    def program(dev):
        seen = []
        model = nn.Sequential(
            nn.Conv1d(2, 3, 3), nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(3, 1, 2, 2)
        ).to(dev)
        for layer in model:
            layer.register_full_backward_hook(
                lambda _layer, _inputs, outputs: seen.append(outputs[0].cpu().tolist())
            )
        x = torch.randn(2, 2, 9).to(dev).requires_grad_()
        x.register_hook(lambda grad: grad * 2)
        model(x).square().sum().backward()
        assert len(seen) == 3
        return seen, x.grad

    assert_close(*both(program), rtol=1e-4, atol=1e-5)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * x * x * grad


def test_gradient_penalty(both):
    """A gradient penalty differentiates twice through Linear and a custom Function.

    pytorch/pytorch#105834
    """

    def program(dev):
        first, second = nn.Linear(3, 5).to(dev), nn.Linear(5, 1).to(dev)
        x = torch.randn(4, 3).to(dev).requires_grad_()
        score = second(Cube.apply(first(x)).tanh()).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        return slope, first.weight.grad, first.bias.grad, second.weight.grad

    assert_close(*both(program), rtol=1e-4, atol=1e-5)
