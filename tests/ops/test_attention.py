"""Attention on short sequences: dropout, biases, masks and higher derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.support import on_both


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


def test_fully_masked_attention_row(both):
    """A query that may attend to nothing gives zeros and finite gradients.

    pytorch/pytorch#156707
    """

    def program(dev):
        q, k, v = (torch.randn(1, 2, 3, 8).to(dev).requires_grad_() for _ in range(3))
        mask = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]], device=dev).bool()
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        out.square().sum().backward()
        return out, q.grad, k.grad, v.grad

    got, want = both(program)
    assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert got[0][0, :, 1].tolist() == [[0] * 8] * 2
