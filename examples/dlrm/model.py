"""The recommendation model of Naumov et al. (2019). It knows nothing of the device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    """`rows` has each table's number of rows, and `bottom` and `top` the MLPs' hidden widths."""

    pairs: Tensor

    def __init__(
        self,
        rows: Sequence[int],
        width: int = 16,
        dense_features: int = 13,
        bottom: Sequence[int] = (512, 256),
        top: Sequence[int] = (512, 256),
    ) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(count, width, mode="sum") for count in rows)
        for weight in self.tables.parameters():
            nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)
        vectors = len(rows) + 1
        pairs = torch.tril_indices(vectors, vectors, offset=-1)
        self.register_buffer("pairs", pairs, persistent=False)
        self.bottom = mlp(dense_features, *bottom, width)
        self.top = mlp(width + pairs.size(1), *top, 1)[:-1]

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        """The logits of a click, from `dense[batch, features]` and `ids[batch, tables, bag]`."""
        bags = [table(bag) for table, bag in zip(self.tables, ids.unbind(1), strict=True)]
        return self.interact(self.bottom(dense), bags)

    def interact(self, dense: Tensor, bags: Sequence[Tensor]) -> Tensor:
        vectors = torch.stack([dense, *bags], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([dense, products], dim=1)).squeeze(1)
        return logits

    def loss(self, dense: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(dense, ids), clicks)
