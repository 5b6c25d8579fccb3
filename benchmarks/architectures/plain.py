"""Models in plain PyTorch."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .network import Network, classifier


def _two_convolutions(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (before, after):
        convolution = nn.Conv3d(width, after, 3, padding=1)
        layers += [convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU()]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_two_convolutions(a, b) for a, b in pairwise((1, *widths)))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(_two_convolutions(2 * b, b) for _, b in rising)
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Any:
        skipped: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool3d(x, 2) if skipped else x)
            skipped.append(x)
        for enlarge, block, skip in zip(self.enlarge, self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


def unet3d(batch: int = 1) -> Network:
    """3-D convolutions: a U-Net of widths 32 to 256, on patches of 32 x 32 x 32."""
    volumes, labels = torch.randn(batch, 1, 32, 32, 32), torch.randint(4, (batch, 32, 32, 32))
    return classifier(UNet3d((32, 64, 128, 256), 4), (volumes,), labels)


class Tagger(nn.Module):
    """Gives each token a class."""

    def __init__(self, words: int, recurrent: nn.RNNBase, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, recurrent.input_size)
        self.recurrent = recurrent
        self.head = nn.Linear(recurrent.hidden_size * (1 + recurrent.bidirectional), classes)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.recurrent(self.embed(tokens))[0].flatten(0, 1))


def lstm(batch: int = 16) -> Network:
    """A recurrent language model: two LSTM layers of 650, over 35 of 10,000 words."""
    model = Tagger(10_000, nn.LSTM(650, 650, 2, dropout=0.5), 10_000)
    words = torch.randint(10_000, (36, batch))
    return classifier(model, (words[:-1],), words[1:].flatten())


def gru(batch: int = 32) -> Network:
    """A recurrent tagger: two bidirectional GRU layers of 256, over 128 words."""
    model = Tagger(30_000, nn.GRU(300, 256, 2, bidirectional=True), 17)
    words, tags = torch.randint(30_000, (128, batch)), torch.randint(17, (128 * batch,))
    return classifier(model, (words,), tags)


class GraphSage(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.own = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.others = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(widths))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        degree = x.new_zeros(len(x)).index_add_(0, target, x.new_ones(len(target))).clamp(min=1)
        for depth, (own, others) in enumerate(zip(self.own, self.others, strict=True)):
            x = x.relu() if depth else x
            total = torch.zeros_like(x).index_add_(0, target, x.index_select(0, source))
            x = own(x) + others(total / degree[:, None])
        return x


def graphsage(batch: int = 32) -> Network:
    """Graphs: three GraphSAGE layers of 256. An example is 1,024 nodes with 8 edges each."""
    nodes = 1024 * batch
    graph = torch.randn(nodes, 128), torch.randint(nodes, (2, 8 * nodes))
    return classifier(GraphSage((128, 256, 256, 40)), graph, torch.randint(40, (nodes,)))
