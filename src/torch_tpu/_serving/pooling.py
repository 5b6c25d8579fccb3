"""The head of a model that gives one vector for a text: an embedding, or the scores of classes."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batches import Chunk
from .buckets import upload
from .runner import Model, Runner, Setup, Step
from .tracing import TracedFunction


class Pooling(enum.Enum):
    """Which tokens' states make the vector, under the engines' names."""

    CLS = slice(0, 1)
    LAST = slice(-1, None)
    MEAN = slice(None)


class Head(NamedTuple):
    pooling: Pooling
    # Both take a row of float32 for each text.
    projection: Callable[[Tensor], Tensor]
    activation: Callable[[Tensor], Tensor]


class Wish(NamedTuple):
    """What a request wants of its vector."""

    activated: bool = True
    # It is cut to so many before the activation.
    dimensions: int | None = None


class Pooler(Runner):
    def __init__(self, model: Model, setup: Setup, head: Head) -> None:
        super().__init__(model, setup, sum_dtype=torch.float32)
        self._head, self._traced_head = head, TracedFunction(self._vectors)

    def pool(
        self, chunks: Sequence[Chunk], wishes: Sequence[Wish | None]
    ) -> Callable[[], list[Tensor | None]]:
        """Starts a step, and returns what waits for each chunk's vector.

        A chunk that does not end its text has no wish, which only `Pooling.LAST` allows.
        """
        rows = [self._no_rows(len(chunk.tokens)) for chunk in chunks]
        for row, own in enumerate(rows):
            own[self._head.pooling.value] = row
        counts = [len(own[self._head.pooling.value]) for own in rows]
        vectors = self._finish(self._step(chunks, np.concatenate(rows)), counts, wishes)
        return lambda: [
            wish and vector[: wish.dimensions].clone()
            for wish, vector in zip(wishes, vectors.cpu(), strict=False)
        ]

    def _warm_up_head(self, step: Step, rows: int) -> None:
        self._finish(step, [1] * rows, [None] * rows)

    def _finish(self, step: Step, counts: list[int], wishes: Sequence[Wish | None]) -> Tensor:
        table = np.ones((self._rows.fit(len(counts)), 3), np.float32)
        for row, (count, wish) in enumerate(zip(counts, wishes, strict=True)):
            activated, dimensions = wish or Wish()
            table[row] = count, activated, dimensions or np.inf
        vectors: Tensor = self._traced_head(step.sums, upload(table))
        return vectors

    def _vectors(self, sums: Tensor, table: Tensor) -> Tensor:
        counts, activated, dimensions = table.split(1, 1)
        vectors = self._head.projection(sums[: len(table)] / counts).float()
        is_kept = torch.arange(vectors.shape[1], device=vectors.device) < dimensions
        vectors = torch.where(is_kept, vectors, 0)
        return torch.where(activated > 0, self._head.activation(vectors), vectors)
