"""Full AdamW steps. Each makes the same model and data on any device.

`transform` is applied to the loss function, as `torch.compile` can be.
"""

import torch
import torch.nn.functional as F
from torch import nn

from examples.mingpt.model import GPT


def training(model, loss_of, device, *batch):
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = loss_of(*(part.to(device) for part in batch))
        loss.backward()
        optimizer.step()
        return loss

    return step


def gpt(device, transform):
    model = GPT(128, 32, 3, 48, 3)
    return training(model, transform(model.loss), device, *torch.randint(128, (2, 16, 32)))


def mlp(device, transform):
    hidden = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(512, 10))
    batch = torch.randn(128, 512), torch.randint(10, (128,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


class HandWrittenGRU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)
        self.from_hidden = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, 10)

    def forward(self, inputs):
        hidden = torch.zeros_like(inputs[0])
        for x in inputs.unbind(0):
            x_reset, x_keep, x_fresh = self.from_input(x).chunk(3, dim=1)
            h_reset, h_keep, h_fresh = self.from_hidden(hidden).chunk(3, dim=1)
            reset, keep = torch.sigmoid(x_reset + h_reset), torch.sigmoid(x_keep + h_keep)
            hidden = (1 - keep) * torch.tanh(x_fresh + reset * h_fresh) + keep * hidden
        return self.head(hidden)


def gru(device, transform):
    model = HandWrittenGRU(128)
    batch = torch.randn(16, 32, 128), torch.randint(10, (32,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


def cnn(device, transform):
    def stage(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))

    stages = stage(3, 16), stage(16, 32), stage(32, 64)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))
    batch = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return training(model, transform(lambda x, y: F.cross_entropy(model(x), y)), device, *batch)


def eager(loss_of):
    return loss_of


TRAINING_STEPS = {step.__name__: step for step in (gpt, mlp, gru, cnn)}
