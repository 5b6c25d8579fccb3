"""Full AdamW training steps. Each makes the same model and data on any device."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.mingpt.model import GPT

Step = Callable[[], Tensor]
Loss = Callable[..., Tensor]
# Such as torch.compile.
Transform = Callable[[Loss], Loss]
VOCABULARY = 128


def training(model: nn.Module, loss_of: Loss, device: str, *batch: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(*(part.to(device) for part in batch))
        loss.backward()
        optimizer.step()
        return loss

    return step


def gpt(
    device: str, transform: Transform, layers: int, width: int, heads: int, batch: int, tokens: int
) -> Step:
    model = GPT(VOCABULARY, tokens, layers, width, heads)
    return training(
        model, transform(model.loss), device, *torch.randint(VOCABULARY, (2, batch, tokens))
    )


def mlp(device: str, transform: Transform) -> Step:
    hidden = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(512, 10))
    batch = torch.randn(128, 512), torch.randint(10, (128,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


class HandWrittenGRU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)
        self.from_hidden = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 10)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = torch.zeros_like(inputs[0])
        for x in inputs.unbind(0):
            x_reset, x_keep, x_fresh = self.from_input(x).chunk(3, dim=1)
            h_reset, h_keep, h_fresh = self.from_hidden(hidden).chunk(3, dim=1)
            reset, keep = torch.sigmoid(x_reset + h_reset), torch.sigmoid(x_keep + h_keep)
            hidden = (1 - keep) * torch.tanh(x_fresh + reset * h_fresh) + keep * hidden
        logits: Tensor = self.head(hidden)
        return logits


def gru(device: str, transform: Transform) -> Step:
    model = HandWrittenGRU(128)
    batch = torch.randn(16, 32, 128), torch.randint(10, (32,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


def cnn(device: str, transform: Transform) -> Step:
    def stage(before: int, after: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    stages = stage(3, 16), stage(16, 32), stage(32, 64)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    batch = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


def eager(loss_of: Loss) -> Loss:
    return loss_of


WORKLOADS: dict[str, Callable[[str, Transform], Step]] = {
    "gpt-3x48": functools.partial(gpt, layers=3, width=48, heads=3, batch=16, tokens=32),
    "gpt-4x256": functools.partial(gpt, layers=4, width=256, heads=4, batch=8, tokens=128),
    "mlp": mlp,
    "gru": gru,
    "cnn": cnn,
}
