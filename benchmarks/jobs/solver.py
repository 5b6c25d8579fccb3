"""torchdiffeq fits a neural ODE to a spiral, backpropagating through an adaptive solver."""

from __future__ import annotations

import torch
from torch import nn
from torchdiffeq import odeint

from . import scaled

BATCH = 256


def ode(device: str, scale: float) -> list[float]:
    """The solver takes a number of steps that depends on the batch and on the weights."""
    torch.manual_seed(0)
    layers = nn.Linear(2, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)
    field = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(field.parameters(), 3e-3)
    spiral, losses = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]]), []
    for _ in range(scaled(800, scale, least=3)):
        start, times = torch.randn(BATCH, 2), torch.linspace(0, 1 + 2 * torch.rand(()).item(), 8)
        path = (start @ torch.linalg.matrix_exp(times[:, None, None] * spiral)).to(device)
        guess = odeint(lambda _, y: field(y), path[0], times.to(device), rtol=1e-4, atol=1e-5)
        loss = (guess - path).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
