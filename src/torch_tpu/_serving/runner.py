"""Runs an engine's model on the batches that its scheduler makes."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import _C, _settings
from .attention import Attention, Batch, CacheShape, Chunk, Integers, pack
from .buckets import Buckets, target, upload
from .fixed import fixed
from .sampling import Logprobs, Sampler, Sampling
from .tracing import TracedFunction


class Model(Protocol):
    module: torch.nn.Module

    def hidden_states(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor: ...
    def logits(self, hidden_states: Tensor) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Limits:
    """The scheduler's: tokens and sequences in a step, and tokens in a sequence."""

    tokens: int
    sequences: int
    length: int


class Pass(NamedTuple):
    """The hidden states of a step's tokens from `first` on, padded beyond `length`."""

    first: int
    length: int
    states: Tensor


class Runner:
    def __init__(
        self, model: Model, cache: CacheShape, pages: int, limits: Limits, sampler: Sampler
    ) -> None:
        self._sampler, self._page_size = sampler, cache.page_size
        # Weights and caches of several sizes must not be taken for sizes that vary.
        with _settings.within(dynamic_shapes=False):
            if target().tuning.prefers_transposed_weights:
                _store_transposed(model.module)
            self._caches = cache.allocate(pages)
        self._table_width = min((limits.length - 1) // cache.page_size + 1, pages)
        # Beyond this a pass gains no speed, so a larger step takes several and needs no bucket.
        self._tokens = Buckets(min(limits.tokens, target().tuning.most_tokens_per_pass))
        self._rows = Buckets(limits.sequences)
        self._body = TracedFunction(functools.partial(_hidden_states, model))
        self._head = TracedFunction(functools.partial(_first_logits, model))
        self._no_states: Tensor | None = None

    def warm_up(self, report: Callable[[str], None]) -> None:
        """Compiles every program that a step can need. It writes only to page 0."""
        start, before = time.monotonic(), _C.metrics()
        total = len(self._tokens.sizes) + len(self._rows.sizes)
        for done, size in enumerate(self._tokens.sizes, 1):
            passes = [Pass(0, 1, self._forward([Chunk([0], 0, [0])], size))]
            self._pick(passes, [0]).cpu()
            report(f"tpu warm-up {done}/{total}: the model, for {size} tokens")
        for done, size in enumerate(self._rows.sizes, len(self._tokens.sizes) + 1):
            self._sampler.warm_up(self._logits(passes, [0] * size))
            report(f"tpu warm-up {done}/{total}: sampling, for {size} requests")
        compiles, hits = (_C.metrics()[name] - before[name] for name in ("compiles", "disk_hits"))
        report(
            f"tpu warm-up took {time.monotonic() - start:.1f} s: {compiles} programs were "
            f"compiled, and {hits} came from the disk cache"
        )

    def forward(self, chunks: Sequence[Chunk]) -> list[Pass]:
        """Starts a step, whose rows are the chunks' tokens in order. It waits for nothing."""
        passes, first = [], 0
        for part in _divided(chunks, self._tokens.largest):
            count = sum(len(chunk.tokens) for chunk in part)
            passes.append(Pass(first, count, self._forward(part, self._tokens.fit(count))))
            first += count
        return passes

    def sample(
        self, passes: Sequence[Pass], rows: Integers, samplings: Sequence[Sampling]
    ) -> tuple[list[int], Logprobs | None]:
        """The token that follows each of the rows."""
        return self._sampler(self._logits(passes, rows), samplings) if samplings else ([], None)

    def score(self, passes: Sequence[Pass], first_row: int, tokens: Integers) -> Logprobs:
        """The logprobs of `tokens`, the first of which follows `first_row`."""
        parts = []
        for done in range(0, len(tokens), self._rows.largest):
            some = tokens[done : done + self._rows.largest]
            logits = self._logits(passes, np.arange(len(some)) + first_row + done)
            parts.append(self._sampler.score(logits, some))
        return Logprobs.joined(parts)

    @torch.no_grad()
    def _forward(self, chunks: Sequence[Chunk], size: int) -> Tensor:
        table = min(size, self._rows.largest), self._table_width
        return self._body(*pack(chunks, size, table, self._page_size), *self._caches)

    @torch.no_grad()
    def _logits(self, passes: Sequence[Pass], rows: Integers) -> Tensor:
        return self._head(self._pick(passes, rows), rows=self._rows.fit(len(rows)))

    def _pick(self, passes: Sequence[Pass], rows: Integers) -> Tensor:
        """The rows' states, padded to the most rows.

        Otherwise each pair of a bucket of tokens and a bucket of rows would need a program.
        """
        if self._no_states is None:
            self._no_states = _zero_rows(passes[0].states, self._rows.largest)
        wanted = np.full(self._rows.largest, -1)
        wanted[: len(rows)] = rows
        picked = self._no_states
        for first, count, states in passes:
            inside = (wanted >= first) & (wanted < first + count)
            if inside.any():
                picked = _take(upload(np.where(inside, wanted - first, -1)), states, picked)
        return picked


def _hidden_states(model: Model, *inputs: Tensor) -> Tensor:
    """Takes a batch's tensors, and then the caches, which it writes in place."""
    batch, caches = Batch(*inputs[: len(Batch._fields)]), inputs[len(Batch._fields) :]
    return model.hidden_states(batch.tokens, batch.positions, Attention(batch, caches))


def _first_logits(model: Model, states: Tensor, rows: int) -> Tensor:
    # The logits may be a view of a padded vocabulary, for which sampling has no programs.
    return model.logits(states[:rows]).float().clone(memory_format=torch.contiguous_format)


@fixed
def _zero_rows(states: Tensor, count: int) -> Tensor:
    return states.new_zeros(count, states.shape[1])


@fixed
def _take(places: Tensor, states: Tensor, others: Tensor) -> Tensor:
    """The rows of `states` at `places`, and those of `others` where a place is negative."""
    return torch.where(places[:, None] >= 0, states[places], others)


def _store_transposed(module: torch.nn.Module) -> None:
    """XLA's CPU backend multiplies a few rows by [in, out] four times as fast as by [out, in]."""
    for parameter in module.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.t().contiguous().t()
            torch.accelerator.synchronize()


def _divided(chunks: Sequence[Chunk], most: int) -> Iterator[list[Chunk]]:
    """In order, since a chunk may attend to pages that an earlier one of the same step fills."""
    part, room = [], most
    for tokens, start, pages in chunks:
        done = 0
        while done < len(tokens):
            count = min(len(tokens) - done, room)
            part.append(Chunk(tokens[done : done + count], start + done, pages))
            done, room = done + count, room - count
            if room == 0:
                yield part
                part, room = [], most
    if part:
        yield part
