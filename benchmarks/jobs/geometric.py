"""torch_geometric classifies graphs. Each batch has its own numbers of nodes and edges."""

from __future__ import annotations

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, SAGEConv, global_max_pool, global_mean_pool

from . import scaled

BATCH, WIDTH = 32, 256


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [GCNConv(16, WIDTH), GATConv(WIDTH, WIDTH // 4, heads=4), SAGEConv(WIDTH, WIDTH)]
        )
        self.head = nn.Linear(2 * WIDTH, 2)

    def forward(self, graphs: Any) -> Any:
        x = graphs.x
        for layer in self.layers:
            x = layer(x, graphs.edge_index).relu()
        pooled = [pool(x, graphs.batch) for pool in (global_mean_pool, global_max_pool)]
        return self.head(torch.cat(pooled, 1))


def _graph(draw: random.Random) -> Any:
    """Its class is whether it is dense."""
    nodes, dense = draw.randint(10, 120), draw.randrange(2)
    edges = torch.randint(nodes, (2, nodes * (2 + 3 * dense)))
    return Data(torch.randn(nodes, 16), edges, y=torch.tensor([dense]))


def graphs(device: str, scale: float) -> list[float]:
    torch.manual_seed(0)
    draw, steps = random.Random(0), scaled(1100, scale, least=4)
    data = [_graph(draw) for _ in range(BATCH * min(steps, 50))]
    loader = DataLoader(data, BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    losses: list[float] = []
    while len(losses) < steps:
        for _, batch in zip(range(steps - len(losses)), loader, strict=False):
            batch = batch.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch), batch.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses
