"""Runs an engine's model on the batches that its scheduler makes."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C, _settings
from .adapters import Adapters
from .attention import Attention, CacheShape
from .batches import Batch, Chunk, Image, Layout, divided
from .buckets import Buckets, target, upload
from .tracing import TracedFunction

# A pass with at most this share of the most tokens is so short that its launches would show.
_SHORT_PASS = 1 / 8


class Model(Protocol):
    @property
    def module(self) -> torch.nn.Module: ...
    def hidden_states(self, batch: Batch, attention: Attention, images: Tensor | None) -> Tensor:
        """`images` has a row for each token, which counts where `batch.is_image` is set."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """The scheduler's: tokens and sequences in a step, and tokens in a sequence."""

    tokens: int
    sequences: int
    length: int
    # How many rows of a step can check drafts, beside one for each sequence.
    drafts: int = 0

    @property
    def rows(self) -> int:
        return self.sequences + self.drafts


@dataclasses.dataclass(frozen=True)
class Setup:
    cache: CacheShape
    # None if attention is two-way. A pass then has whole sequences, and keeps nothing of them.
    pages: int | None
    limits: Limits
    # Of layers that have the same pages.
    groups: int = 1
    adapters: Adapters | None = None
    # The embeddings of any image, if the model takes images. All have as many.
    image: Tensor | None = None


class Pass(NamedTuple):
    """The hidden states of a step's tokens from `first` on, padded beyond `length`."""

    first: int
    length: int
    states: Tensor


class Step(NamedTuple):
    passes: list[Pass]
    # For each row that was asked for, the sum of its tokens' states. It is padded to the most rows.
    sums: Tensor


class Runner:
    """The model's body. A subclass adds the head."""

    def __init__(self, model: Model, setup: Setup, sum_dtype: torch.dtype | None = None) -> None:
        self._model, self._setup, self._sum_dtype = model, setup, sum_dtype
        cache, limits, tuning = setup.cache, setup.limits, target().tuning
        self._is_causal = setup.pages is not None
        # Beyond this a pass gains no speed, so a larger step takes several and needs no bucket.
        most = min(limits.tokens, tuning.most_tokens_per_pass)
        self._tokens = Buckets(most if self._is_causal else max(most, limits.length))
        self._rows = Buckets(limits.rows)
        pages = setup.pages or self._tokens.largest // cache.page_size + limits.sequences + 1
        # Weights and caches of several sizes must not be taken for sizes that vary.
        with _settings.within(dynamic_shapes=False):
            if tuning.prefers_transposed_weights:
                _store_transposed(model.module)
            self._caches = cache.allocate(pages)
        width = (limits.length + limits.drafts - 1) // cache.page_size + 1
        self._layouts = {
            size: Layout(
                tokens=size,
                sequences=min(size, limits.sequences),
                pages=width,
                page_size=cache.page_size,
                groups=setup.groups,
                is_causal=self._is_causal,
            )
            for size in self._tokens.sizes
        }
        self._short = tuning.most_tokens_per_pass * _SHORT_PASS
        self._bodies = {joins: TracedFunction(self._body, joins) for joins in (False, True)}
        self._last_tokens = upload(np.zeros(self._rows.largest, np.int64))

    def warm_up(self, report: Callable[[str], None]) -> None:
        """Compiles every program that a step can need. It writes to no request's page."""
        start, before = time.monotonic(), _C.metrics()
        count, setup = len(self._tokens.sizes) + len(self._rows.sizes), self._setup
        images = [] if setup.image is None else [Image(0, setup.image)]
        if setup.adapters:
            setup.adapters.warm_up()
        for done, size in enumerate(self._tokens.sizes, 1):
            states, sums = self._pass([Chunk([0], 0, [0], images=images)], size, np.zeros(1, int))
            step = Step([Pass(0, 1, states)], _add(sums, _zero_rows(sums, count=len(sums))))
            self._warm_up_pass(step)
            report(f"tpu warm-up {done}/{count}: the model, for {size} tokens")
        for done, size in enumerate(self._rows.sizes, len(self._tokens.sizes) + 1):
            self._warm_up_head(step, size)
            report(f"tpu warm-up {done}/{count}: the head, for {size} requests")
        torch.accelerator.synchronize()
        compiles, hits = (_C.metrics()[name] - before[name] for name in ("compiles", "disk_hits"))
        report(
            f"tpu warm-up took {time.monotonic() - start:.1f} s: {compiles} programs were "
            f"compiled, and {hits} came from the disk cache"
        )

    def _warm_up_pass(self, step: Step) -> None:
        """Runs whatever else takes the states of a pass."""

    def _warm_up_head(self, step: Step, rows: int) -> None:
        raise NotImplementedError

    def _no_rows(self, count: int) -> npt.NDArray[np.int32]:
        """For tokens whose states are not wanted."""
        return np.full(count, self._rows.largest, np.int32)

    def _step(self, chunks: Sequence[Chunk], rows: npt.NDArray[np.integer]) -> Step:
        """`rows` goes by the chunks' tokens in order. This waits for nothing."""
        passes, all_sums, first = [], [], 0
        for part in divided(chunks, self._tokens.largest, splits=self._is_causal):
            count = sum(len(chunk.tokens) for chunk in part)
            states, sums = self._pass(part, self._tokens.fit(count), rows[first : first + count])
            passes.append(Pass(first, count, states))
            all_sums.append(sums)
            first += count
        return Step(passes, total(all_sums))

    def _pass(self, chunks: list[Chunk], size: int, rows: npt.NDArray[np.integer]) -> list[Tensor]:
        layout = self._layouts[size]
        packed = layout.pack(chunks if self._is_causal else self._with_own_pages(chunks))
        batch = layout.fields_of(packed)
        batch.rows[:], batch.rows[: len(rows)] = self._rows.largest, rows
        images = [] if self._setup.image is None else [self._lay_out_images(chunks, batch)]
        results: list[Tensor] = self._bodies[size <= self._short](
            upload(packed), self._last_tokens, *self._caches, *images, layout=layout
        )
        return results

    def _with_own_pages(self, chunks: list[Chunk]) -> list[Chunk]:
        placed, free = [], 1
        for chunk in chunks:
            count = (len(chunk.tokens) - 1) // self._setup.cache.page_size + 1
            placed.append(chunk._replace(pages=np.arange(free, free + count)))
            free += count
        return placed

    def _lay_out_images(self, chunks: list[Chunk], batch: Batch) -> Tensor:
        """A row for each token. A chunk may start or end inside an image."""
        size, row = len(batch.tokens), 0
        assert self._setup.image is not None
        merged: Tensor = _zero_rows(self._setup.image, count=size)
        for chunk in chunks:
            rows = slice(row, row + len(chunk.tokens))
            for position, embeddings in chunk.images:
                places = np.full(size, -1, np.int32)
                places[rows] = batch.positions[rows] - position
                places[(places < 0) | (places >= len(embeddings))] = -1
                if places.max() >= 0:
                    batch.is_image[places >= 0] = 1
                    merged = _take(upload(places), embeddings, merged)
            row = rows.stop
        return merged

    def _body(self, packed: Tensor, last: Tensor, *more: Tensor, layout: Layout) -> list[Tensor]:
        """`more` is the caches, which it writes in place, and then any images."""
        setup, batch = self._setup, layout.fields_of(packed)
        tokens = batch.tokens.long()
        batch = batch._replace(
            tokens=torch.where(tokens < 0, last[(~tokens).clamp(min=0)], tokens),
            positions=batch.positions.long(),
            token_types=batch.token_types.long(),
        )
        if setup.adapters:
            setup.adapters.choose(batch.adapters)
        attention = Attention(layout, batch, more[: len(self._caches)], setup.cache.dtype)
        states = self._model.hidden_states(
            batch, attention, None if setup.image is None else more[-1]
        ).contiguous()
        return [states, self._sum_rows(batch.rows, states)]

    def _sum_rows(self, rows: Tensor, states: Tensor) -> Tensor:
        """One more row takes the states that are not wanted."""
        states = states.to(self._sum_dtype or states.dtype)
        sums = states.new_zeros(self._rows.largest + 1, states.shape[1])
        return sums.index_add_(0, rows, states)[:-1].clone()


def total(sums: Sequence[Tensor]) -> Tensor:
    """Of the passes' sums."""
    return functools.reduce(_add, sums)


@TracedFunction
def _add(some: Tensor, others: Tensor) -> Tensor:
    return some + others


@TracedFunction
def _zero_rows(like: Tensor, count: int) -> Tensor:
    return like.new_zeros(count, like.shape[1])


@TracedFunction
def _take(places: Tensor, states: Tensor, others: Tensor) -> Tensor:
    """The rows of `states` at `places`, and those of `others` where a place is negative."""
    return torch.where(places[:, None] >= 0, states[places], others)


def _store_transposed(module: torch.nn.Module) -> None:
    """XLA's CPU backend multiplies a few rows by [in, out] four times as fast as by [out, in]."""
    for parameter in module.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.t().contiguous().t()
            torch.accelerator.synchronize()
