"""Autocast and the scaling of gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import on_both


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


def test_grad_scaler_skips_an_overflowing_step(device):
    """Under float16 autocast, GradScaler skips an overflowing step and lowers its scale.

    pytorch/pytorch#142397
    """
    weight = nn.Parameter(torch.ones(1, 2, device=device))
    opt = torch.optim.SGD([weight], lr=0.125)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    history = []
    for size in (1.0, 512.0, 2.0):  # 512 * 1024 does not fit in float16
        opt.zero_grad()
        with torch.autocast(device.type, dtype=torch.float16):
            out = nn.functional.linear(torch.full((1, 2), size, device=device), weight)
        assert out.dtype == torch.float16
        scaler.scale(out.float().sum()).backward()
        scaler.step(opt)
        scaler.update()
        history.append((weight[0, 0].item(), scaler.get_scale()))
    assert history == [(0.875, 1024), (0.875, 512), (0.625, 512)]
