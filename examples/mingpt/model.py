"""A small GPT in the manner of Andrej Karpathy's minGPT. It knows nothing of the device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, gelu: str) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(gelu),
            nn.Linear(4 * width, width),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        merged = attended.transpose(1, 2).reshape(batch, length, width)
        x = x + self.dropout(self.mix(merged))
        out: Tensor = x + self.dropout(self.mlp(x))
        return out


class GPT(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        context: int,
        layers: int,
        width: int,
        heads: int,
        dropout: float = 0,
        gelu: str = "none",
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout, gelu) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, prompt: Tensor, temperature: float = 0.8) -> Iterator[int]:
        """Continues a prompt of one row, token by token, for as long as it is asked."""
        window = prompt[0, -self.context :].tolist()
        while True:
            # Padding keeps the shape fixed, and causal attention does not see it.
            padded = prompt.new_tensor([window + [0] * (self.context - len(window))])
            logits = self(padded)[:, len(window) - 1]
            token = int(torch.multinomial((logits / temperature).softmax(-1), 1))
            window = [*window, token][-self.context :]
            yield token
